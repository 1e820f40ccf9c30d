import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.graph import network
from edgemp.graph.layers import (
    Activation,
    Add,
    Concat,
    Dense,
    Dropout,
    Input,
    LayerNorm,
    Operation,
    Scale,
    Slice,
    Softmax,
)
from edgemp.graph.network import Network
from tests.networks import Layers, activation, dropout, every_layer

X = Input(size=2)


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        (Dense, {"weight": [[1, np.nan]], "bias": [0]}, "weight .* not finite"),
        (Dense, {"weight": [[1, 1e39]], "bias": [0]}, "not finite in float32"),
        (Dense, {"weight": [[1, 2, 3]], "bias": [0]}, r"\(1, 2\) is needed"),
        (Dense, {"weight": [[1, 2]], "bias": [np.inf]}, "bias .* not finite"),
        (Scale, {"scale": [1], "shift": [0, 0]}, r"\(2,\) is needed"),
        (Dropout, {"rate": 1}, "rate is 1,"),
        (Dropout, {"rate": 1 - 1e-12}, "rate is 1,"),
        (Dropout, {"rate": 0}, "rate is 0,"),
        (Dropout, {"rate": np.nan}, "rate is nan"),
        (Activation, {"kind": "swish"}, "no activation"),
        (Operation, {"kind": "tan", "constants": np.zeros((0, 2)), "constant_at": ()}, "no operation"),
        (Operation, {"kind": "atan2", "constants": np.zeros((0, 2)), "constant_at": ()}, "takes 2 operands"),
        (Operation, {"kind": "atan2", "constants": [[1, 1]], "constant_at": (2,)}, "no places"),
        (Activation, {"kind": "elu"}, "parameters"),
        (Activation, {"kind": "clip", "parameters": (1, 0)}, "lower bound"),
        (LayerNorm, {"gain": [1, 1], "shift": [0, 0], "epsilon": -1}, "epsilon"),
        (Slice, {"start": 1, "stop": 3}, "not inside"),
        (Add, {}, "cannot take 1"),
        (Add, {"sources": (X, Input(size=3))}, "widths 2 and 3"),
    ],
)
def test_an_impossible_layer_is_refused_by_name(kind, fields, reason):
    with pytest.raises(EdgempError, match=reason) as refusal:
        kind(**{"name": "fc7", "sources": (X,)} | fields)
    assert "fc7" in str(refusal.value)


def test_weights_are_read_only_copies():
    weight = np.ones((1, 2), np.float32)
    dense = Dense(sources=(X,), weight=weight, bias=[0])
    weight[:] = 5
    assert dense.weight.tolist() == [[1, 1]]
    assert not dense.weight.flags.writeable


def test_each_node_comes_once_and_after_its_sources():
    nodes = every_layer().network.nodes
    assert len(set(nodes)) == len(nodes)
    assert all(source in nodes[:position] for position, node in enumerate(nodes) for source in node.sources)


def test_sizes_are_counted():
    layers = Layers()
    graph = Network(layers.dense(layers.scale(layers.dense(X, 5)), 3))
    assert graph.multiply_adds == 2 * 5 + 5 * 3
    assert graph.parameter_count == graph.multiply_adds + 5 + 2 * 5 + 3


def test_rewriting_keeps_shared_nodes_shared_and_the_original_whole():
    shared = activation(dropout(X))
    graph = Network(Add(sources=(shared, shared)))
    rewritten = graph.rewritten(lambda _, node: node.source if isinstance(node, Dropout) else node)
    assert [type(node) for node in rewritten.nodes] == [Input, Activation, Add]
    assert [type(node) for node in graph.nodes] == [Input, Dropout, Activation, Add]


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (Add(sources=(X, Input(size=2))), "exactly one input"),
        (activation(Softmax(sources=(X,))), "must come last"),
        (Concat(sources=(Concat(sources=(Softmax(sources=(X,)),)),)), "must come last"),
        (Input(size=1_025), "1,025 outputs"),
    ],
)
def test_an_impossible_network_is_refused(output, reason):
    with pytest.raises(EdgempError, match=reason):
        Network(output)


def test_the_limit_on_parameters_is_exact(monkeypatch):
    monkeypatch.setattr(network, "MAX_PARAMETERS", 9)
    assert Network(Layers().dense(X, 3)).parameter_count == 9
    with pytest.raises(EdgempError, match="12 parameters, and the limit is 9"):
        Network(Layers().dense(X, 4))
