"""Small seeded networks and bundles, built without PyTorch."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from edgemp import Bundle, reference
from edgemp.bundle import CALIBRATED_METHODS, Calibration, MethodFit
from edgemp.bundle.guard import Distance, Guard
from edgemp.bundle.refinement import Correction, Refinement
from edgemp.fitting.quantization.layers import Quantizer
from edgemp.graph import guarded_layer, structure
from edgemp.graph.features import Sources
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
from edgemp.graph.stages import staged
from edgemp.importers.finishing.ensembles import joined
from edgemp.methods import METHODS, SINGLE_SHOTS
from edgemp.reference.sampling import with_states

FUNCTIONS = ["relu", "leaky_relu", "elu", "clip", "exp", "tanh", "sigmoid", "softsign", "silu", "softplus", "gelu"]
FUNCTIONS += ["gelu_tanh"]
MORE_FUNCTIONS = ["mish", "sin", "cos", "abs", "square"]
"""Those that came with format version 2."""
PARAMETERS = {"leaky_relu": (0.1,), "elu": (1.0,), "clip": (-0.5, 1.0)}


class Layers:
    """Makes nodes with random weights."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def dense(self, source, width, gain=1.2):
        weight = self.rng.normal(size=(width, source.width)) * gain / np.sqrt(source.width)
        return Dense(sources=(source,), weight=weight, bias=0.3 * self.rng.normal(size=width))

    def scale(self, source):
        return Scale(sources=(source,), scale=self._gains(source), shift=0.3 * self.rng.normal(size=source.width))

    def layer_norm(self, source, **form):
        shift = 0.3 * self.rng.normal(size=source.width)
        return LayerNorm(sources=(source,), gain=self._gains(source), shift=shift, **{"epsilon": 1e-5} | form)

    def _gains(self, source):
        return self.rng.uniform(0.5, 1.5, source.width) * self.rng.choice([-1, 1], source.width)


def activation(source, kind="relu", parameters=None):
    return Activation(sources=(source,), kind=kind, parameters=parameters or PARAMETERS.get(kind, ()))


def dropout(source, rate=0.1):
    return Dropout(sources=(source,), rate=rate) if rate else source


op = Operation.of


def part(source, start, stop):
    return Slice(sources=(source,), start=start, stop=stop)


def affine(source, scale, shift=0.0):
    return Scale(sources=(source,), scale=np.full(source.width, scale), shift=np.full(source.width, shift))


def summed(source, groups=1):
    """The sum of each of `groups` runs of units."""
    weight = np.kron(np.eye(groups), np.ones(source.width // groups))
    return Dense(sources=(source,), weight=weight, bias=np.zeros(groups))


def unit_length(source):
    n, root = source.width, np.sqrt(source.width)
    return LayerNorm(
        sources=(source,), gain=np.ones(n) / root, shift=np.zeros(n), epsilon=0, centred=False, floor=1e-12 / root
    )


CURVES = {
    "hardswish": lambda x: op("multiply", x, activation(affine(x, 1 / 6, 0.5), "clip", (0, 1))),
    "symlog": lambda x: op("multiply", op("sign", x), op("log1p", activation(x, "abs"))),
    "drag": lambda x: op("multiply", x, activation(x, "abs")),
    "snake": lambda x: Add(sources=(x, activation(activation(x, "sin"), "square"))),
    "leaky": lambda x: op("where", op("greater", x, 0), x, op("multiply", x, np.linspace(0.1, 0.3, x.width))),
    "log-above-one": lambda x: op("where", op("greater", x, 1), op("log", x), affine(x, 1, -1)),
}
NORMS = [{}, {"centred": False}, {"epsilon": 0, "margin": 0.1}, {"centred": False, "floor": 0.8}]


def features(x):
    """Functions with jumps and poles, which only sensor noise may reach."""
    first, positive = part(x, 0, 1), affine(activation(x, "square"), 1, 0.5)
    wrapped = affine(op("remainder", affine(x, 1, np.pi), 2 * np.pi), 1, -np.pi)
    heading = op("atan2", first, affine(part(x, x.width - 1, x.width), 1, 0.3))
    ratio = op("multiply", first, op("reciprocal", summed(positive)))
    return Concat(sources=(wrapped, heading, ratio, op("sqrt", summed(positive)), op("power", positive, 0.3)))


def bundle_of(output, name="net", rows=8, inputs=None, **fields):
    network = Network(output)
    inputs = np.float32(np.random.default_rng(1).normal(size=(rows, network.input.width)) if inputs is None else inputs)
    return Bundle(name, network, inputs, reference.plain(network, inputs), **fields)


def mlp(widths=(5, 12, 9, 3), kind="relu", rate=0.1, input_rate=0.0, seed=0, **fields):
    """A bundle with dropout after each hidden layer."""
    layers = Layers(seed)
    node = dropout(Input(size=widths[0]), input_rate)
    for width in widths[1:-1]:
        node = dropout(activation(layers.dense(node, width), kind), rate)
    return bundle_of(layers.dense(node, widths[-1]), **fields)


def every_layer(seed=0, **fields):
    """A bundle with each kind of node and activation, the DroQ block, and a softmax head beside a plain one."""
    layers, x = Layers(seed), Input(size=6)
    trunk = activation(layers.layer_norm(dropout(layers.dense(layers.scale(x), 18), 0.05)))
    parts = [activation(layers.dense(trunk, 3, gain=0.5), kind) for kind in FUNCTIONS]
    mixed = dropout(layers.scale(Concat(sources=(*parts, Slice(sources=(x,), start=1, stop=4)))))
    residual = layers.layer_norm(Add(sources=(trunk, layers.dense(mixed, 18))))
    heads = layers.dense(residual, 2), Softmax(sources=(layers.dense(residual, 3),))
    return bundle_of(Concat(sources=heads), **fields)


def every_formula(**fields):
    """A bundle with formulas, products and general norms, which ends in a unit vector and part of a softmax."""
    layers, x = Layers(), Input(size=3)
    node = CURVES["hardswish"](layers.layer_norm(dropout(layers.dense(features(x), 18), 0.05), **NORMS[2]))
    both = layers.dense(dropout(node), 14)
    gated = op("multiply", activation(part(both, 0, 7), "silu"), part(both, 7, 14))
    waves = [activation(layers.dense(gated, 2), kind) for kind in MORE_FUNCTIONS]
    node = layers.layer_norm(Concat(sources=(gated, *waves)), **NORMS[1])
    lower = op("minimum", layers.dense(node, 2), layers.dense(node, 2))
    length = op("sqrt", summed(activation(layers.dense(node, 3), "square")))
    heads = lower, length, unit_length(layers.dense(node, 4)), part(Softmax(sources=(layers.dense(node, 3),)), 1, 3)
    return bundle_of(Concat(sources=heads), **fields)


def random_graph(seed):
    """A bundle of random shape, with branches, and with dropout somewhere."""
    layers = Layers(seed)
    rng, kinds = layers.rng, [kind for kind in FUNCTIONS + MORE_FUNCTIONS if kind not in ("exp", "square")]
    x = Input(size=int(rng.integers(1, 10)))
    first = features(x) if seed % 5 == 3 else x
    nodes = [x, layers.dense(dropout(first, rng.choice([0, 0, 0.05])), width := int(rng.integers(3, 40)))]
    noisy_step = rng.integers(5)
    for step in range(7):
        node, earlier = nodes[-1], nodes[rng.integers(len(nodes))]
        if step == noisy_step or rng.random() < 0.25:
            node = dropout(node, rng.uniform(0.02, 0.4))
        match rng.integers(11):
            case 0:
                node = layers.scale(node)
            case 1 if node.width > 3:
                node = activation(layers.layer_norm(node, **rng.choice(NORMS)), str(rng.choice(kinds)))
            case 2:
                node = Add(
                    sources=(node, earlier if earlier.width == node.width else layers.dense(earlier, node.width))
                )
            case 3:
                node = Concat(sources=(earlier, node))
            case 4 if node.width > 3:
                node = Slice(sources=(node,), start=1, stop=node.width - 1)
            case 5:
                node = activation(node, str(rng.choice(kinds)))
            case 6:
                node = rng.choice(list(CURVES.values()))(node)
            case 7 | 8:
                gate = activation(layers.dense(rng.choice([node, earlier]), width), "tanh")
                node = op(str(rng.choice(["multiply", "multiply", "maximum"])), gate, layers.dense(node, width))
            case _:
                node = activation(layers.dense(node, int(rng.choice([width, 5, 17, 33]))), str(rng.choice(kinds)))
        nodes.append(node)
    output = layers.dense(nodes[-1], int(rng.choice([1, 2, 5, 9])))
    match rng.integers(7):
        case 0:
            output = Concat(sources=(output, Softmax(sources=(layers.dense(nodes[-1], 3),), log=bool(seed % 2))))
        case 1:
            output = activation(output, "tanh")
        case 2:
            output = Concat(sources=(unit_length(layers.dense(nodes[-1], 4)), output))
        case 3:
            output = part(Softmax(sources=(layers.dense(nodes[-1], 70),), log=bool(seed % 2)), 3, 8)
    return bundle_of(output)


def ensemble(*bundles, **fields):
    return bundle_of(joined([bundle.network for bundle in bundles]).output, **fields)


def in_int8(bundle, rows=None):
    """The bundle as `quantize` first rounds it, without the time that measuring it takes."""
    leaves = with_states(bundle.network, bundle.test_inputs if rows is None else rows)
    return replace(bundle, network=Quantizer(bundle.network, leaves).network(factorised=True))


@cache
def every_integer_rule():
    """A whole int8 bundle. It has ragged layers that are wide enough for thin factors and for slopes of 8 bits."""
    layers = Layers()
    node = dropout(activation(layers.dense(Input(size=5), 70), "leaky_relu"))
    node = dropout(activation(layers.dense(node, 66), "silu"))
    node = dropout(activation(layers.dense(node, 12), "relu"))
    rows = np.random.default_rng(0).normal(size=(256, 5))
    return calibrated(guarded(refined(in_int8(bundle_of(layers.dense(node, 5)), rows))), variance_limit=1e38)


def refined(bundle):
    """The bundle with a made-up correction of each single shot, whose factors range from 0.4 to 2.7."""
    rng, corrections = np.random.default_rng(3), {}
    for method, (index, member) in product(SINGLE_SHOTS, enumerate(bundle.network.members)):
        trunk = staged(member).trunk
        sources = Sources.of(trunk, METHODS[method], bundle.input_variance is not None)
        neutral = Correction.neutral(sources, trunk.output.width, "float32")
        tables = {name: rng.normal(0, 0.2, table.shape) for name, table in vars(neutral).items() if name != "reads"}
        limits = {"floors": neutral.floors / 100, "lowest": neutral.lowest - 1, "highest": neutral.highest + 1}
        corrections[Refinement.key(method, index)] = replace(
            neutral, **tables | limits | {"scales": 5 * tables["scales"]}
        )
    return replace(bundle, refinement=Refinement(corrections, {}))


def guarded(bundle):
    """The bundle with a made-up guard, which flags some rows of the standard normal and most that are larger."""
    rng = np.random.default_rng(3)

    def distance(clusters, network=None):
        trunk = staged(network or bundle.network.members[0]).trunk
        layer = guarded_layer.chosen(trunk)[0] if network else 0
        width = structure.readable_layers(trunk)[layer].width
        projection = rng.normal(size=(clusters, 5, width)) / np.sqrt(5 * width)
        centre, scale = 0.1 * rng.normal(size=width), rng.uniform(0.5, 1.5, width)
        return Distance(centre, scale, projection, 0.1 * rng.normal(size=(clusters, 5)), 2.5, layer=layer)

    bound, member = np.full(bundle.inputs, 4.0), bundle.network.members[0]
    distances = distance(3), distance(1, member), distance(1, structure.without_dropout(member))
    return replace(bundle, guard=Guard(100, *distances), input_range=(-bound, bound))


def calibrated(bundle, variance_limit=1e6, variance_heads=(), monitor_limit=None):
    """The bundle with a made-up calibration, whose inputs range from -4 to 4."""
    ramp = np.arange(1.0, bundle.outputs + 1)
    fit = MethodFit(
        2 * ramp, 0.01 * ramp, 1.6 + 0 * ramp, variance_limit + 0 * ramp, bundle.guard and 0.1 * ramp, monitor_limit
    )
    correlation = (-0.5) ** np.abs(ramp - ramp[:, None])
    bound = np.full(bundle.inputs, 4.0)
    calibration = Calibration(0.9, dict.fromkeys(CALIBRATED_METHODS, fit), variance_heads, correlation=correlation)
    return replace(bundle, calibration=calibration, input_range=bundle.input_range or (-bound, bound))
