"""A layer that a model uses several times is stored once."""

import numpy as np
import torch
from torch import nn

import edgemp
from edgemp.compiler.c.header import Header
from edgemp.methods import Method


def repeated(times):
    torch.manual_seed(0)
    block = [nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1)]
    return nn.Sequential(nn.Linear(3, 64), *block * times, nn.Linear(64, 2)).eval()


def test_a_layer_that_is_used_four_times_is_stored_once(tmp_path):
    rows = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    for times in (2, 4):
        edgemp.freeze(repeated(times), rows).save(tmp_path / f"{times}.emp")
    twice, four_times = (edgemp.load(tmp_path / f"{times}.emp") for times in (2, 4))
    layer_bytes = 4 * 64 * 64
    assert four_times.network.parameter_count == sum(each.numel() for each in repeated(4).parameters())
    assert (tmp_path / "4.emp").stat().st_size - (tmp_path / "2.emp").stat().st_size < layer_bytes / 4
    assert (
        Header(four_times, Method(), "scalar").weight_bytes - Header(twice, Method(), "scalar").weight_bytes
        < layer_bytes / 4
    )
    mean, _ = edgemp.compile(four_times, "plain")(rows)
    np.testing.assert_allclose(mean, repeated(4)(torch.tensor(rows)).detach(), atol=1e-5)
