"""What cannot be frozen is refused by name, with its place."""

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


def _remembers(m, x):
    m.state = 0.5 * m.state + m.mlp(x)
    return m.mlp(x) + m.state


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
    "lstm": (lambda: Model(lambda m, x: m.drop(m.memory(x)[0]), memory=nn.LSTM(4, 3)), "'memory'.*LSTM.*recurrent"),
    "gru_cell": (lambda: Model(lambda m, x: m.drop(m.cell(x)), cell=nn.GRUCell(4, 3)), "'cell'.*GRUCell.*recurrent"),
    "conv": (lambda: Model(lambda m, x: m.conv(x[:, None]), conv=nn.Conv1d(1, 2, 3)), "'conv'.*Conv1d.*convolutional"),
    "conv_on_flat_rows": (lambda: nn.Sequential(nn.Conv2d(3, 2, 3)), "'0'.*Conv2d.*convolutional"),
    "alpha_dropout": (lambda: around(nn.AlphaDropout(0.1)), "'layer'.*AlphaDropout"),
    "channel_dropout": (
        lambda: Model(lambda m, x: m.layer(x.view(-1, 2, 2)), layer=nn.Dropout1d(0.1)),
        "'layer'.*Dropout1d.*channel dropout",
    ),
    "weight_dropout": (lambda: Model(lambda m, x: F.linear(x, m.drop(m.fc1.weight))), "'drop'.*dropout on weights"),
    "concrete_dropout": (lambda: around(_concrete_dropout), "rand_like.*concrete"),
    "noise": (lambda: around(lambda x: x + torch.randn(6)), "randn.*random"),
    "rrelu": (lambda: around(nn.RReLU()), "RReLU"),
    "distant_jump": (lambda: around(lambda x: torch.where(x > 500, 0.0, F.softplus(x))), "noise reaches.*jump"),
    "logarithm_behind_dropout": (lambda: Model(lambda m, x: (m.mlp(x) + 9).log()), "noise reaches.*'log'.*domain"),
    "erf": (lambda: around(torch.erf), "erf in the model's forward.*not among"),
    "autograd": (lambda: around(lambda x: torch.autograd.grad(x.sum(), x)[0]), "autograd.*linearize"),
    "bessel": (lambda: around(torch.i0), "i0 in the model's forward.*not among"),
    "strided_conv": (lambda: Model(lambda m, x: F.conv1d(x[:, None], torch.ones(1, 1, 1), stride=2)), "convolutional"),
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
    "numpy": (lambda: around(lambda x: x + torch.tensor(x.tolist())), "where the model gives"),
    "state": (lambda: Model(_remembers, state=torch.zeros(3)), "keep a state"),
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Values leave PyTorch")
@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    build, message = REFUSED[name]
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(build(), ROWS)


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


def test_masks_drawn_outside_pytorch_are_missed_aloud():
    draws = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="random numbers of its own"):
        edgemp.freeze(_in_training(lambda x: x * torch.tensor(draws.random(x.shape) > 0.5)), ROWS)


def test_noise_that_is_added_only_in_training_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="train mode"):
        bundle = edgemp.freeze(_in_training(lambda x: x + torch.randn_like(x)), ROWS)
    models.assert_same(bundle, Model(Model.mlp))


@pytest.mark.parametrize("read", [torch.Tensor.numpy, torch.Tensor.tolist, np.asarray])
def test_a_rare_branch_outside_pytorch_is_missed_aloud(read):
    with pytest.warns(UserWarning, match="Values leave PyTorch through (numpy|tolist|array) in the model's forward"):
        edgemp.freeze(around(lambda x: x if np.max(read(x)) < 99 else -x), ROWS)


@pytest.mark.filterwarnings("error")
def test_constants_may_leave_pytorch_and_select():
    model = around(lambda x: x[:, torch.ones(6, dtype=torch.bool)] * torch.ones(2).tolist()[0])
    models.assert_same(edgemp.freeze(model, ROWS), model)
