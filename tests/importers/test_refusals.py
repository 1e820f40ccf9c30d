"""What cannot be frozen is refused by name, with its place."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgemp
from tests.importers import models
from tests.importers.models import ROWS, Model, around


def _concrete_dropout(x):
    noise = torch.rand_like(x)
    return x * torch.sigmoid(10 * (noise.log() - (1 - noise).log()))


class Branching(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() > 0) else -x


def _with_weight(value):
    model = models.sequential()
    model[4].weight.data[0, 0] = value
    return model


def _in_training(layer):
    return Model(lambda m, x: m.mlp(layer(x) if m.training else x))


REFUSED = {
    "conv_on_flat_rows": (lambda: nn.Sequential(nn.Conv2d(3, 2, 3)), "rows, channels, height, width"),
    "alpha_dropout": (lambda: around(nn.AlphaDropout(0.1)), "'layer'.*AlphaDropout"),
    "weight_dropout": (lambda: Model(lambda m, x: F.linear(x, m.drop(m.fc1.weight))), "'drop'.*dropout on weights"),
    "concrete_dropout": (lambda: around(_concrete_dropout), "rand_like.*concrete"),
    "noise": (lambda: around(lambda x: x + torch.randn(6)), "randn.*random"),
    "rrelu": (lambda: around(nn.RReLU()), "RReLU"),
    "distant_jump": (lambda: around(lambda x: torch.where(x > 500, 0.0, F.softplus(x))), "noise reaches.*jump"),
    "logarithm_behind_dropout": (lambda: Model(lambda m, x: (m.mlp(x) + 9).log()), "noise reaches.*'log'.*domain"),
    "erf": (lambda: around(torch.erf), "erf in the model's forward.*not among"),
    "autograd": (lambda: around(lambda x: torch.autograd.grad(x.sum(), x)[0]), "autograd.*linearize"),
    "bessel": (lambda: around(torch.i0), "i0 in the model's forward.*not among"),
    "argmax": (lambda: Model(lambda m, x: m.mlp(x).argmax(1)), "argmax.*layer:NAME"),
    "rounding": (lambda: around(lambda x: x.long().float()), "whole numbers"),
    "softplus_with_a_step": (lambda: around(nn.Softplus(threshold=1)), "threshold"),
    "inner_softmax": (lambda: around(nn.Softmax(-1)), "Softmax 'layer' feeds other layers"),
    "softmax_over_the_batch": (lambda: Model(lambda m, x: m.mlp(x).softmax(0)), "mixes the rows"),
    "batch_mean": (lambda: around(lambda x: x - x.mean(0)), "mixes the rows"),
    "batch_roll": (lambda: around(lambda x: x + x.roll(1, 0)), "mixes the rows"),
    "batch_statistics": (lambda: around(nn.BatchNorm1d(6, track_running_stats=False)), "running statistics"),
    "branch_on_values": (lambda: around(lambda x: x if x.sum() > 0 else -x), "depend on the input"),
    "rare_branch": (
        lambda: around(lambda x: x if x.allclose(x.clamp(max=99)) else -x),
        "allclose.*depend on the input",
    ),
    "branch_on_a_count": (lambda: around(lambda x: -x if len((x > 99).nonzero()) else x), "nonzero.*size.*where"),
    "empty_selection": (lambda: around(lambda x: x + x[x > 99].sum()), "index.*size.*where"),
    "adding_scatter": (
        lambda: around(lambda x: x.scatter(1, torch.zeros(len(x), 1).long(), 2, reduce="add")),
        "accumulates",
    ),
    "bits": (lambda: around(lambda x: x + ((x > 98).int() | 2 * (x > 99).int())), "whole numbers"),
    "scripted_branch": (lambda: torch.jit.script(Branching()), "depend on the input"),
    "numpy": (lambda: around(lambda x: x + torch.tensor(x.tolist())), "tolist.*NumPy or a list"),
    "rebuilt_from_elements": (
        lambda: around(lambda x: x if torch.tensor([x[0, 0], x[0, 1]]).max() < 99 else -x),
        "NumPy or a list",
    ),
    "batch_size": (lambda: around(lambda x: x / len(x)), "batch of 5.*batch of 1"),
    "single_row_branch": (lambda: around(lambda x: -x if len(x) == 1 else x), "batch of 1"),
    "batch_size_under_own_masks": (lambda: around(lambda x: x * (torch.rand_like(x) > 0.5) / len(x)), "batch of 1"),
    "broken_train_mode": (lambda: _in_training(lambda x: x @ x), "fails in train mode"),
    "constant": (lambda: Model(lambda m, x: m.fc1.bias), "does not depend on its input"),
    "nan_weight": (lambda: _with_weight(np.nan), "layer '4'.*not finite"),
    "infinite_weight": (lambda: _with_weight(np.inf), "layer '4'.*not finite"),
    "rate_of_one": (lambda: Model(Model.mlp, drop=nn.Dropout(1.0)), "'drop'.*rate is 1"),
    "quantised": (lambda: torch.ao.quantization.quantize_dynamic(models.sequential()), "layer '0'.*already quantised"),
    "meta_device": (lambda: models.sequential().to("meta"), "no weights"),
    "lazy": (lambda: nn.LazyLinear(3), "lazy"),
    "state_dict": (lambda: models.sequential().state_dict(), "state_dict has weights alone"),
    "not_a_model": (lambda: 3, "nn.Module, one of its methods or a file's path"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    build, message = REFUSED[name]
    with pytest.raises(edgemp.EdgempError, match=message) as refusal:
        edgemp.freeze(build(), ROWS)
    assert "Error" not in str(refusal.value)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.ones((3, 5)), "rows of 5 values, but the model takes 4"),
        (np.ones((0, 4)), "one or more rows"),
        ([[1, 2, 3, np.nan]], r"inputs\[0, 3\] is nan"),
        ([["a"] * 4], "real numbers"),
        ((np.ones((3, 2)), np.ones((2, 2))), "equally many"),
        ({}, "real numbers"),
        (7, "one or more rows"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(models.sequential(), inputs)


@pytest.mark.parametrize(
    "draw", [np.random.default_rng(0).random, np.random.random, lambda shape: np.full(shape, random.random() + 0.49)]
)
def test_masks_drawn_outside_pytorch_are_refused(draw):
    with pytest.raises(edgemp.EdgempError, match="random numbers outside PyTorch"):
        edgemp.freeze(_in_training(lambda x: x * torch.tensor(draw(x.shape) > 0.5)), ROWS)


def test_noise_that_is_added_only_in_training_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="train mode"):
        bundle = edgemp.freeze(_in_training(lambda x: x + torch.randn_like(x)), ROWS)
    models.assert_same(bundle, Model(Model.mlp))


@pytest.mark.parametrize(
    "factors", [lambda x: 1 + 0.3 * torch.randn_like(x), lambda x: torch.empty_like(x).normal_(1, 0.3)]
)
def test_gaussian_dropout_written_by_hand_is_refused(factors):
    with pytest.raises(edgemp.EdgempError, match="Gaussian dropout"):
        edgemp.freeze(_in_training(lambda x: x * factors(x)), ROWS)


@pytest.mark.parametrize("read", [torch.Tensor.numpy, torch.Tensor.tolist, np.asarray, np.from_dlpack])
def test_a_rare_branch_outside_pytorch_is_refused(read):
    with pytest.raises(edgemp.EdgempError, match=r"in the model's forward.*NumPy or a list"):
        edgemp.freeze(around(lambda x: x if np.max(read(x)) < 99 else -x), ROWS)


@pytest.mark.filterwarnings("error")
def test_constants_may_leave_pytorch_and_select():
    model = around(lambda x: x[:, torch.ones(6, dtype=torch.bool)] * torch.ones(2).tolist()[0])
    models.assert_same(edgemp.freeze(model, ROWS), model)
