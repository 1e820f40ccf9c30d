"""`quantize`: round a bundle's dense layers to small weights."""

import warnings
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.fitting.order import ready_for
from edgemp.fitting.rounding import Precision, column_sizes, rounded
from edgemp.graph.layers import Activation, Dense, Dropout, LayerNorm, Node, Operation, RoundedDense, Scale
from edgemp.graph.network import Network
from edgemp.graph.operations import LIMITED
from edgemp.graph.structure import downstream
from edgemp.reference.sampling import every_value
from edgemp.support.arrays import Float64, as_float32
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.moments import input_rows

MOST_ROWS = 2_048
WORST_ERROR = 0.05
"""Of a layer's results, as a share of their spread. Rounding usually stays under 0.01."""


def quantize(bundle: Bundle, inputs: Any = None, to: str = "int8") -> Bundle:
    """A bundle whose dense layers have "int8" or "float16" weights. Without `inputs`, its test rows serve."""
    return quantized(bundle, inputs, to, no_progress)


def quantized(bundle: Bundle, inputs: Any, to: Any, progress: Progress) -> Bundle:
    bundle = ready_for("quantize", bundle)
    if to not in get_args(Precision):
        raise EdgempError(f"Weights can be quantised to {' or '.join(get_args(Precision))}, not to {to!r}.")
    if bundle.network.precision != "float32":
        raise EdgempError(f"The bundle's weights are {bundle.network.precision} already. Start from the float32 one.")
    rows = bundle.test_inputs if inputs is None else input_rows(bundle, inputs)
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:MOST_ROWS]]
    return replace(bundle, network=_rounded(_balanced(bundle.network, rows), rows, to, progress))


def _balanced(network: Network, rows: Any) -> Network:
    """The same function, with columns of like size in each dense layer, and raw inputs centred."""
    values, raw, shared = _values(network, rows), {network.input}, set()

    def times(node: Node, factors: Float64) -> Node | None:
        """The node's result times positive factors, where the layers ahead can take them at no cost."""
        if node in shared:
            return None
        if isinstance(node, Dense):
            return node.scaled(factors)
        if isinstance(node, Scale):
            return _scale(node.source, factors * node.scale, factors * node.shift, node.name)
        if isinstance(node, Dropout) or (isinstance(node, Activation) and node.kind in ("relu", "leaky_relu")):
            source = times(node.source, factors)
            return source and replace(node, sources=(source,))
        return None

    def balance(old: Node, node: Node) -> Node:
        if isinstance(node, Dense) and not _is_delicate(network, old):
            weight = node.weight.astype(np.float64)
            sizes = column_sizes(weight)
            centre = values[old.source].mean(0) * (old.source in raw)
            source = _scale(node.source, sizes, -sizes * centre) if old.source in raw else times(node.source, sizes)
            if source:
                bias = as_float32(node.bias + weight @ centre, "bias")
                node = replace(node, sources=(source,), weight=as_float32(weight / sizes, "weight"), bias=bias)
        elif not isinstance(node, LayerNorm) and raw.intersection(old.sources):
            raw.add(old)
        if len(network.consumers[old]) > 1:
            shared.add(node)
        return node

    return network.rewritten(balance)


def _is_delicate(network: Network, layer: Node) -> bool:
    """Whether it only picks or sums, as of angles, or must stay positive for a root. Float16 alone keeps that."""
    weight, bias = layer.arrays["weight"], layer.arrays["bias"]
    if ((weight == 0) | (np.abs(weight) == np.abs(weight).max(1, keepdims=True))).all():
        return True
    later = (node.kind for node in downstream(network, [layer]) if isinstance(node, Operation))
    return bool(weight.min() >= 0 and bias.min() >= 0 and not LIMITED.isdisjoint(later))


def _scale(source: Node, scale: Float64, shift: Float64, name: str = "") -> Scale:
    return Scale(name=name, sources=(source,), scale=as_float32(scale, "scale"), shift=as_float32(shift, "shift"))


def _rounded(network: Network, rows: Any, precision: Precision, progress: Progress) -> Network:
    values, layers = _values(network, rows), network.every(Dense)

    def round_layer(old: Node, node: Node) -> Node:
        if not isinstance(old, Dense):
            return node
        progress("Rounding", layers.index(old) / len(layers))
        x, weight = values[old.source], old.weight.astype(np.float64)
        centre, rate = x.mean(0), old.source.rate if isinstance(old.source, Dropout) else 0
        noise = rate / (1 - rate) * np.square(x).mean(0)
        is_delicate = _is_delicate(network, old)
        levels, steps = rounded(weight, x - centre, noise, "float16" if is_delicate else precision)
        error = weight - steps[:, None] * levels
        _check_survival(old, error, x - centre, noise)
        bias = old.bias if is_delicate else as_float32(old.bias + error @ centre, "bias")
        return RoundedDense(
            name=old.name, sources=node.sources, levels=levels, steps=as_float32(steps, "steps"), bias=bias
        )

    return network.rewritten(round_layer)


def _check_survival(layer: Dense, error: Float64, x: Float64, noise: Float64) -> None:
    lost, whole = (np.square(x @ part.T).mean(0) + np.square(part) @ noise for part in (error, layer.weight))
    share = np.sqrt(lost[whole > 0] / whole[whole > 0]).sum() / layer.width
    if share > WORST_ERROR:
        warnings.warn(
            f"The layer {layer.name!r} does not survive rounding: its results move by {share:.0%} of their spread."
            " Quantise to float16, or keep float32.",
            stacklevel=2,
        )


def _values(network: Network, rows: Any) -> dict[Node, Float64]:
    """Every layer's results, with dropout off."""
    with np.errstate(all="ignore"):
        values = every_value(network, rows)
    for node in network.every(Dense):
        if not np.isfinite(values[node]).all():
            raise EdgempError(f"Some of the inputs make {node!r} infinite or undefined. Remove those rows.")
    return values
