"""The papers' scripts, on data small enough for a test."""

import math
import sys

import numpy as np
import pytest
import torch

from benchmarks.papers import uci_table, uci_train
from benchmarks.papers.uci_networks import Networks


@pytest.fixture
def script(monkeypatch):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        module.main()

    yield run
    torch.set_flush_denormal(False)


def test_the_written_out_gradients_are_autograds():
    torch.manual_seed(0)
    rates = torch.tensor([[0.1, 0.4]])
    networks = Networks(splits=3, inputs=4, hidden=5, rates=rates)
    networks.hidden_bias.normal_()
    inputs, targets, decay = torch.randn(3, 1, 4, 16), torch.randn(3, 1, 1, 16), torch.tensor(0.01)
    torch.manual_seed(1)
    written_out = networks.gradients(inputs, targets, decay)

    torch.manual_seed(1)
    rate = rates[..., None, None]
    input_mask, hidden_mask = ((torch.rand(units, 16) >= rate) / (1 - rate) for units in (4, 5))
    first, first_bias, last, last_bias = parameters = [value.requires_grad_() for value in networks.parameters()]
    outputs = last @ (hidden_mask * torch.relu(first @ (input_mask * inputs) + first_bias)) + last_bias
    loss = ((outputs - targets) ** 2).mean(dim=-1).sum() + decay * (first.square().sum() + last.square().sum())
    torch.testing.assert_close(written_out, list(torch.autograd.grad(loss, parameters)))


def test_table_1_recovers_the_noise_of_a_linear_set(script, tmp_path, capsys):
    noise_std = 0.5
    random = np.random.default_rng(0)
    inputs = random.normal(size=(600, 2))
    files = {
        "data": np.column_stack([inputs, 50 + inputs @ [2, -1] + random.normal(0, noise_std, 600)]),
        "index_features": [0, 1],
        "index_target": [2],
        "n_splits": [2],
        "n_hidden": [20],
        "n_epochs": [20],
        "dropout_rates": [0.005, 0.5],
        "tau_values": [0.01, noise_std**-2],
    }
    for split in range(2):
        files[f"index_train_{split}"], files[f"index_test_{split}"] = np.split(random.permutation(600), [480])
    folder = tmp_path / "yacht" / "data"
    folder.mkdir(parents=True)
    for stem, values in files.items():
        np.savetxt(folder / f"{stem}.txt", values)

    script(uci_train, tmp_path, tmp_path / "cache", "--sets", "Yacht")
    script(uci_table, "accuracy", tmp_path, tmp_path / "cache", "--sets", "Yacht")

    lines = [line for line in capsys.readouterr().out.splitlines() if "Yacht" in line]
    rmse, nll = ([float(cell.split()[0]) for cell in line.split("|")[4:-1]] for line in lines)
    assert rmse == pytest.approx(3 * [noise_std], abs=0.07)
    assert nll == pytest.approx(4 * [math.log(noise_std * math.sqrt(2 * math.pi * math.e))], abs=0.15)
