"""Functions, products and reductions, from a module, from TorchScript and from ONNX."""

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgemp
from edgemp import reference
from edgemp.graph.layers import LayerNorm
from tests.importers.models import ROWS, Model, around, assert_same, layers
from tests.importers.onnx.test_models import export, pytestmark  # noqa: F401

WEIGHTS = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
ORDER = torch.tensor([3, 1])


def _rotated(x):
    """A matrix with constants among its entries."""
    cos, sin, zero = x[:, 0].cos(), x[:, 0].sin(), torch.zeros_like(x[:, 0])
    rotation = torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], 1).view(-1, 3, 3)
    return torch.bmm(rotation, x[:, 1:, None])


def _zeroes_by_index(x):
    x = x.clone()
    x[x > 0.5] = 0.25
    return x


EXPORTABLE = {
    "angles": lambda x: torch.cat([x.sin(), x.cos(), (x / 9).tan(), x.atan(), x.tanh().asin(), x.tanh().acos()], 1),
    "wrapped": lambda x: (3 * x + torch.pi) % (2 * torch.pi) - torch.pi,
    "fmod": lambda x: torch.fmod(3 * x, 1.1),
    "heading": lambda x: torch.atan2(x[:, :2], x[:, 2:]),
    "symlog": lambda x: x.sign() * x.abs().log1p(),
    "steps": lambda x: x.floor() + 2 * x.ceil() + 4 * x.round(),
    "powers": lambda x: x**3 + x**4 / 9 + (x.abs() + 1) ** -1.5 + 2**x + x.abs().sqrt() + x.exp() ** x.tanh(),
    "polynomial": lambda x: x ** torch.arange(4.0),
    "quotient": lambda x: x / (1 + x.flip(1) ** 2),
    "extremes": lambda x: torch.cat([torch.min(x, x.flip(1)), x.max(1, keepdim=True)[0], x.amin(1, keepdim=True)], 1),
    "clamp_to_inputs": lambda x: torch.clamp(x[:, :1], -x[:, 1:2].abs(), x[:, 2:3].abs()),
    "logic": lambda x: ((x > 0) & (x <= 1)).float() + 2 * ((x < -1) | ~(x >= 0.5)).float(),
    "guarded_root": lambda x: torch.where(x > 0, x.sqrt(), x),
    "hardswish": lambda x: F.hardswish(3 * x),
    "shrinks": lambda x: F.softshrink(x) + F.hardshrink(x, 0.7),
    "log_sigmoid_then_softsign": lambda x: F.softsign(F.logsigmoid(x)),
    "glu": F.glu,
    "lengths": lambda x: torch.stack([x.norm(dim=1), x.norm(1, 1), x.std(1), x[:, :3].prod(1), x.logsumexp(1)], 1),
    "running_sums": lambda x: x.cumsum(1),
    "cross": lambda x: torch.cross(x[:, :3], x[:, 1:], dim=1),
    "outer": lambda x: x[:, :, None] * x[:, None, :2],
    "matrix_times_vector": lambda x: x.view(-1, 2, 2).sin() @ x[:, :2, None],
    "rotation": _rotated,
    "einsum": lambda x: torch.einsum("bij,bj->bi", x.view(-1, 2, 2), x[:, 2:]),
    "members": lambda x: torch.einsum("bi,eoi->ebo", x, WEIGHTS).tanh().mean(0),
    "stacked_weights": lambda x: torch.baddbmm(WEIGHTS[:, None, :, 0], x.expand(2, -1, -1), WEIGHTS.transpose(1, 2))[1],
    "triangle": lambda x: F.pad(x.view(-1, 2, 2).tril(), (1, 0), value=2.0),
    "gate": lambda x: x[:, :3].softmax(1) * x[:, 1:],
    "group_norm": lambda x: F.group_norm(torch.cat([x, x.sin()], 1), 2, torch.arange(8.0), torch.ones(8)),
    "pointwise_conv": lambda x: F.conv1d(x.view(-1, 2, 2), WEIGHTS[0, :, :2, None], WEIGHTS[1, :, 0]).transpose(1, 2),
    "grouped_conv": lambda x: F.conv1d(x[:, :, None], WEIGHTS[0, :, :2, None], WEIGHTS[1, :, 0], groups=2),
    "covering_conv": lambda x: F.conv2d(x.view(-1, 1, 2, 2), WEIGHTS[0].view(6, 1, 2, 2), stride=2),
    "sanitised": lambda x: torch.where(x.isnan(), 0.0, x),
}
FUNCTIONS = EXPORTABLE | {
    "hyperbolic": lambda x: torch.cat([x.sinh(), x.cosh(), x.asinh(), (x * x + 1.5).acosh(), (x / 9).atanh()], 1),
    "others": lambda x: x.expm1() + x.abs().log10() + torch.hypot(x, x.flip(1)) + torch.lerp(x, x.flip(1), x.cos()),
    "more": lambda x: x.sigmoid().logit() + x.trunc() + x.nan_to_num() + F.threshold(x, 0.2, -1) + x // 0.7,
    "bilinear": lambda x: F.bilinear(x, torch.cat([x, x[:, :2]], 1), WEIGHTS.transpose(1, 2), torch.ones(2)),
    "rms_norm": lambda x: F.rms_norm(x, (4,), torch.arange(4.0)),
    "zeroes_by_index": _zeroes_by_index,
    "distances": lambda x: torch.cdist(x, WEIGHTS[0]),
    "prelu_of_many_units": lambda x: F.prelu(x.repeat(1, 20), torch.linspace(0, 0.5, 80)),
    "clamp_of_many_units": lambda x: x.repeat(1, 20).clamp(max=torch.linspace(0, 0.5, 80)),
    "decimals": lambda x: x.round(decimals=1),
    "heaviside": lambda x: torch.heaviside(x.relu(), torch.tensor(0.5)),
    "any_and_all": lambda x: x * (x > 1).any(1, keepdim=True) + x.relu()[:, :2].all(1, keepdim=True),
    "edges": lambda x: F.pad(x[:, None], (2, 1), "replicate") + F.pad(x[:, None], (1, 2), "reflect"),
    "scattered": lambda x: x.scatter(1, ORDER.expand(len(x), 2), x.sin()) + x.scatter(1, ORDER.expand(len(x), 2), 3),
    "by_index": lambda x: x.index_copy(1, ORDER, x[:, :2].sin()) + x.index_fill(1, ORDER[:1], 3),
    "diagonal": torch.diag_embed,
}


def featuring(function):
    return Model(lambda m, x: m.drop(function(x).flatten(1)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_from_a_module(name):
    model = featuring(FUNCTIONS[name])
    assert_same(edgemp.freeze(model, ROWS), model)


@pytest.mark.parametrize("name", EXPORTABLE)
def test_from_onnx(name, tmp_path):
    model = featuring(EXPORTABLE[name])
    assert_same(edgemp.freeze(export(model, tmp_path / "model.onnx", 17, batch=7), ROWS), model)


def test_from_torchscript():
    names = ("wrapped", "heading", "logic", "lengths", "einsum", "covering_conv", "rms_norm")
    model = featuring(lambda x: torch.cat([FUNCTIONS[name](x).flatten(1) for name in names], 1))
    traced = torch.jit.trace(model.train(), torch.tensor(ROWS), check_trace=False)
    assert_same(edgemp.freeze(traced, ROWS), model)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x * x.flip(1).sigmoid(),
        lambda x: x * (x.sigmoid() + 1e-3),
        lambda x: x * F.dropout(x, 0.1).sigmoid(),
        lambda x: torch.min(x, x.flip(1)),
        lambda x: x.sign() * x.abs().log1p(),
    ],
)
def test_behind_dropout_what_is_nearly_a_known_layer_stays_as_written(layer):
    bundle = edgemp.freeze(around(layer), ROWS)
    assert_same(bundle, around(layer))
    assert "Operation" in layers(bundle)


@pytest.mark.parametrize(
    ("layer", "fields"),
    [
        (nn.RMSNorm(6, eps=0.01), (False, 0.01, 0, 0)),
        (lambda x: F.normalize(x, dim=1), (False, 0, 0, 1e-12 / 6**0.5)),
        (lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-8), (False, 0, 1e-8 / 6**0.5, 0)),
        (lambda x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1e-5).sqrt(), (True, 1e-5 * 5 / 6, 0, 0)),
        (lambda x: x / x.norm(dim=1, keepdim=True), (False, 0, 0, 0)),
    ],
)
def test_a_norms_epsilon_stays_where_it_stood(layer, fields):
    (norm,) = edgemp.freeze(around(layer), ROWS).network.every(LayerNorm)
    np.testing.assert_allclose((norm.centred, norm.epsilon, norm.margin, norm.floor), fields, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("pool", [torch.mean, torch.amax])
def test_pooling_over_a_set_takes_a_layer_for_each_of_its_parts(pool):
    model = Model(lambda m, x: m.drop(pool(m.each(x.view(-1, 4, 1)).tanh(), 1)), each=nn.Linear(1, 100))
    bundle = edgemp.freeze(model, ROWS)
    assert_same(bundle, model)
    assert bundle.network.multiply_adds == 400 and len(bundle.network.nodes) < 25


def test_a_heading_from_onnx_has_no_pole(tmp_path):
    bundle = edgemp.freeze(export(featuring(EXPORTABLE["heading"]), tmp_path / "model.onnx", 17))
    np.testing.assert_allclose(reference.plain(bundle.network, [[1, -2, 0, 0]]), [[np.pi / 2, -np.pi / 2]], rtol=1e-6)


def test_a_controller_as_matlab_exports_it():
    model = onnx.parser.parse_model("""<ir_version: 3, opset_import: ["": 8]>
        g (float[1, 1, 1, 2] x) => (float[1, 1] y)
        <float[2, 1, 1, 2] w = {1, 2, 3, -4}, float[2] b = {0.5, 0}, float[1, 2, 1, 1] v = {1, -1}>
        { h = Conv <kernel_shape = [1, 2], pads = [0, 0, 0, 0]> (x, w, b) r = Relu(h)
          o = Conv(r, v) y = Flatten(o) }""")
    bundle = edgemp.freeze(model, allow_deterministic=True)
    assert layers(bundle) == ["Dense", "relu", "Dense"]
    np.testing.assert_allclose(reference.plain(bundle.network, [[1, 1], [2, 1]]), [[3.5], [2.5]])


def _copied_into_truth_values(x):
    flags = torch.zeros(x.shape, dtype=torch.bool)
    flags[:] = (x - 9).relu()
    return flags


@pytest.mark.parametrize("flags", [lambda x: (x > 9) + (x.abs() > 9), _copied_into_truth_values])
def test_truth_values_stay_0_or_1_far_from_the_checked_rows(flags):
    model = featuring(lambda x: x + flags(x))
    assert_same(edgemp.freeze(model, ROWS), model, 20 * ROWS)
