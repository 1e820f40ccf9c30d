"""Convolutions, pooling and channel dropout, held to PyTorch under fixed masks and to ONNX Runtime."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import edgemp
from edgemp import reference
from edgemp.graph.layers import Dense, Dropout
from edgemp.methods import Method
from edgemp.reference import sampling
from tests.importers.models import Model, layers, sites, trained_batch_norm
from tests.importers.onnx.test_models import pytestmark  # noqa: F401
from tests.importers.onnx.test_other_exporters import DRAWS, assert_as_onnx_runtime


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, **self.parts)


def network(shape, *middle):
    torch.manual_seed(0)
    model, x = nn.Sequential(*middle, nn.Flatten(), nn.LazyLinear(3)).eval(), torch.randn(8, *shape)
    return model, x, model(x).detach()


def plain(bundle, x):
    return reference.plain(bundle.network, x.flatten(1))


def exported(model, x, path, dynamo=False):
    training = torch.onnx.TrainingMode.PRESERVE
    torch.onnx.export(model, (x[:1],), path, dynamo=dynamo, training=training, verbose=False)
    return path


def _gated(x, gate):
    return x * gate(x.mean((2, 3))).sigmoid()[..., None, None]


def _swap(x):
    return x.transpose(1, 2)


def _prelu(channels):
    layer = nn.PReLU(channels)
    layer.weight.data = torch.linspace(-0.5, 0.5, channels)
    return layer


def _trained_norm(channels):
    layer = nn.LayerNorm(channels)
    layer.weight.data, layer.bias.data = torch.linspace(0.5, 2, channels), torch.linspace(-1, 1, channels)
    return layer


SEQUENCE, IMAGE = (4, 13), (4, 9, 8)
NETWORKS = {
    "strided": (SEQUENCE, [nn.Conv1d(4, 6, 3, 2, 1, groups=2), trained_batch_norm(6), nn.ReLU(), nn.MaxPool1d(2)]),
    "reflected": (IMAGE, [nn.Conv2d(4, 3, (3, 2), padding=(2, 1), padding_mode="reflect"), nn.AvgPool2d(3, 2, 1)]),
    "replicated": (SEQUENCE, [nn.Conv1d(4, 3, 3, padding=2, dilation=2, padding_mode="replicate"), _prelu(3)]),
    "circular": (SEQUENCE, [nn.Conv1d(4, 3, 3, padding=1, padding_mode="circular"), nn.AvgPool1d(2, ceil_mode=True)]),
    "causal": (SEQUENCE, [nn.ConstantPad1d((4, 0), 0.5), nn.Conv1d(4, 3, 3, dilation=2), Lambda(lambda x: x[..., -1])]),
    "chomped": (SEQUENCE, [Lambda(lambda x, a: (x + a(x)[..., :-2].relu()).amax(-1), a=nn.Conv1d(4, 4, 3, padding=2))]),
    "time_first": (
        SEQUENCE,
        [Lambda(lambda x, a, b: b(_swap(a(_swap(x)))).mean(1), a=nn.Conv1d(13, 5, 2), b=nn.Linear(5, 4))],
    ),
    "separable": (IMAGE, [nn.Conv2d(4, 8, 3, padding="same", groups=4), nn.SiLU(), nn.Conv2d(8, 4, 1), nn.GELU()]),
    "gated": (IMAGE, [nn.Conv2d(4, 4, 3), Lambda(_gated, gate=nn.Linear(4, 4)), nn.MaxPool2d(3, 2, 1, ceil_mode=True)]),
    "joined": (IMAGE, [Lambda(lambda x, a: torch.cat([x, a(x)], 1).tanh(), a=nn.Conv2d(4, 2, 1)), nn.Conv2d(6, 2, 3)]),
    "normed": (SEQUENCE, [nn.Conv1d(4, 6, 3), nn.GroupNorm(2, 6), nn.GLU(1), nn.InstanceNorm1d(3), nn.MaxPool1d(11)]),
    "upsampled": (IMAGE, [nn.Conv2d(4, 4, 3), nn.Upsample(scale_factor=2), nn.PixelShuffle(2), nn.Conv2d(1, 2, 3, 4)]),
    "normed_by_position": (IMAGE, [nn.Conv2d(4, 5, 3), Lambda(lambda x: x.permute(0, 2, 3, 1)), _trained_norm(5)]),
    "global": (IMAGE, [nn.Conv2d(4, 5, 3), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)]),
    "pooled_features": ((12,), [nn.Linear(12, 8), nn.Unflatten(1, (2, 4)), nn.MaxPool1d(2)]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_module_and_its_export_give_pytorchs_outputs(name, tmp_path):
    shape, middle = NETWORKS[name]
    model, x, expected = network(shape, *middle)
    for source in (model, exported(model, x, tmp_path / "model.onnx")):
        bundle = edgemp.freeze(source, x, allow_deterministic=True)
        np.testing.assert_allclose(plain(bundle, x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("pool", [nn.AdaptiveAvgPool2d((3, 4)), nn.AdaptiveMaxPool2d((2, None))])
def test_adaptive_windows_of_unequal_lengths(pool):
    model, x, expected = network(IMAGE, nn.Conv2d(4, 2, 2), pool)
    bundle = edgemp.freeze(
        torch.jit.script(model) if None not in pool.output_size else model, x, allow_deterministic=True
    )
    np.testing.assert_allclose(plain(bundle, x), expected, atol=1e-5)


def test_nothing_is_transposed_between_the_layers_of_a_map():
    middle = nn.Conv1d(4, 6, 3), trained_batch_norm(6), nn.ReLU(), nn.Dropout(0.1), nn.MaxPool1d(2), nn.Conv1d(6, 2, 2)
    model, x, _ = network(SEQUENCE, *middle)
    expected = ["Gather", "Convolution", "relu", "Dropout", "Pool", "Convolution", "Dense"]
    assert layers(edgemp.freeze(model, x)) == expected


class _DroppingChannelOne(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.dropout2d:
            return args[0] * (torch.arange(args[0].shape[1]) != 1)[:, None, None] / 0.75
        return function(*args, **(kwargs or {}))


def _by_hand(x):
    return x * torch.bernoulli(torch.full((len(x), 4, 1, 1), 0.75)) / 0.75


@pytest.mark.parametrize(("way", "place"), [("module", 0), ("module", 1), ("by_hand", 0), ("newer_exporter", 1)])
def test_channel_dropout_drops_whole_channels(way, place, tmp_path):
    middle = [nn.Conv2d(4, 4, 3), nn.Tanh()]
    middle.insert(place, nn.Dropout2d(0.25))
    model, x, _ = network(IMAGE, *middle)
    with _DroppingChannelOne():
        expected = model(x).detach()
    if way == "by_hand":
        model[place] = Lambda(_by_hand)
    source = exported(model.train(), x, tmp_path / "model.onnx", dynamo=True) if way == "newer_exporter" else model
    frozen = edgemp.freeze(source, x).network
    assert [(site.rate, site.channels) for site in frozen.every(Dropout)] == [(0.25, 4)]
    actual = sampling.run(frozen, x.flatten(1), lambda site, values: values * (np.arange(site.width) % 4 != 1) / 0.75)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Declared dropout")
def test_dropout_may_be_declared_around_a_padded_convolution():
    model, x, _ = network(SEQUENCE, nn.Conv1d(4, 2, 3), nn.ReLU(), nn.Conv1d(2, 2, 3, padding=1))
    bundle = edgemp.freeze(model, x, dropout={"before:2": 0.1, "after:2": 0.2})
    assert [site.width for site in bundle.network.every(Dropout)] == [22, 22]
    assert list(sites(bundle).values()) == [0.1, 0.2]


def test_members_may_share_a_convolution():
    model, x, expected = network(SEQUENCE, nn.Conv1d(4, 2, 3), nn.Dropout1d(0.1), nn.MaxPool1d(2))
    bundle = edgemp.freeze(model.append(nn.Unflatten(1, (3, 1))), x, ensemble=True)
    np.testing.assert_allclose(plain(bundle, x)[:, 0], expected.mean(1), atol=1e-5)


def test_a_gate_is_repeated_over_a_small_map_without_a_matrix():
    model, x, _ = network((4, 16, 16), nn.Conv2d(4, 4, 1), Lambda(_gated, gate=nn.Linear(4, 4)), nn.MaxPool2d(8))
    assert edgemp.freeze(model, x, allow_deterministic=True).network.parameter_count < 200


def normed_at_each_position(channels, rate):
    first = nn.Conv1d(3, 32, 3), nn.ReLU(), nn.Dropout(rate), nn.Conv1d(32, channels, 1)
    return network((3, 40), *first, Lambda(_swap), _trained_norm(channels))[:2]


def test_a_norm_at_each_of_many_positions_follows_dropout():
    torch.manual_seed(0)
    model, x = normed_at_each_position(48, 0.1)
    bundle = edgemp.freeze(model, x)
    expected = model.train()(x[:1].expand(4000, -1, -1)).detach().std(0)
    variance = reference.expected(bundle, x[:1].flatten(1), Method()).variance[0]
    np.testing.assert_allclose(variance**0.5, expected, rtol=0.08)
    assert len(bundle.network.nodes) < 25


def test_a_narrow_norm_at_many_positions_is_refused_where_its_std_is_far_off():
    torch.manual_seed(0)
    with pytest.raises(edgemp.EdgempError, match=r"% off in the median, because .* a root or a quotient"):
        edgemp.freeze(*normed_at_each_position(4, 0.3))


def test_a_large_map_needs_no_large_matrix_or_table():
    middle = (
        nn.Conv2d(4, 4, 1),
        Lambda(lambda x: x * x.sigmoid()),
        Lambda(_gated, gate=nn.Linear(4, 4)),
        nn.MaxPool2d(30),
    )
    model, x, expected = network((4, 90, 90), *middle)
    bundle = edgemp.freeze(model, x, allow_deterministic=True)
    np.testing.assert_allclose(plain(bundle, x), expected, atol=1e-5)
    assert "silu" in layers(bundle)
    assert max(dense.weight.size for dense in bundle.network.every(Dense)) < 200
    assert max(len(table) for node in bundle.network.nodes for table in getattr(node, "offsets", ())) < 400


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [2, 2], "dilations": [2, 1]}),
        ("AveragePool", {"kernel_shape": [1, 1], "strides": [2, 3]}),
    ],
)
def test_a_pool_on_which_runtimes_disagree_is_refused(kind, attributes):
    with pytest.raises(edgemp.EdgempError, match="runtimes disagree"):
        assert_as_onnx_runtime(
            [make_node(kind, ["x"], ["y"], auto_pad="SAME_UPPER", **attributes)], [1, 2, 9, 9], opset=22
        )


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("Conv", {"auto_pad": "SAME_LOWER"}),
        ("Conv", {"pads": [0, 1, 2, 0], "dilations": [2, 1]}),
        ("MaxPool", {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ("MaxPool", {"pads": [1, 0, 0, 1], "dilations": [1, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("AveragePool", {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("AveragePool", {"pads": [1, 1, 1, 1], "strides": [2, 2], "count_include_pad": 1}),
        ("GlobalMaxPool", {}),
    ],
)
def test_onnx_with_channels_last_as_tf2onnx_writes_it(kind, attributes):
    window = {} if kind.startswith("Global") else {"kernel_shape": [3, 2]}
    nodes = [
        make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        make_node(kind, ["first", "w"][: 1 + (kind == "Conv")], ["map"], **window, **attributes),
        make_node("Transpose", ["map"], ["y"], perm=[0, 2, 3, 1]),
    ]
    assert_as_onnx_runtime(nodes, [1, 8, 7, 2], w=DRAWS.normal(size=(3, 2, 3, 2)))


@pytest.mark.parametrize(
    ("shape", "layer", "message"),
    [
        (SEQUENCE, nn.ConvTranspose1d(4, 2, 3), "transposed convolutions"),
        (IMAGE, nn.Upsample(scale_factor=2, mode="bilinear"), "only by nearest"),
        ((1, *IMAGE), nn.Conv3d(1, 2, 2), "3-D convolutions"),
        ((1, *IMAGE), nn.MaxPool3d(2), "3-D convolutions and pooling"),
    ],
)
def test_other_convolutions_are_refused_by_name(shape, layer, message, tmp_path):
    model, x, _ = network(shape, layer)
    for source in (model, exported(model, x, tmp_path / "model.onnx")):
        with pytest.raises(edgemp.EdgempError, match=message):
            edgemp.freeze(source, x)


def test_attention_is_refused_by_name():
    model = Model(lambda m, x: m.layer(x, x, x)[0], layer=nn.MultiheadAttention(13, 1, batch_first=True))
    with pytest.raises(edgemp.EdgempError, match="attention is not supported"):
        edgemp.freeze(model, torch.randn(8, *SEQUENCE))
