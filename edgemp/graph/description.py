"""A layer in a few words, for tables and for comments in code. None of them is the user's."""

from typing_extensions import assert_never

from edgemp.graph import layers
from edgemp.graph.layers import Node, as_layer


def description(node: Node) -> str:
    match layer := as_layer(node):
        case layers.RoundedDense():
            return f"dense {layer.levels.dtype.name}"
        case layers.Input() | layers.Dense() | layers.Scale() | layers.Formula() | layers.Add() | layers.Concat():
            return type(layer).__name__.lower()
        case layers.Ensemble():
            return f"ensemble of {len(layer.sources)}"
        case layers.Dropout():
            return f"dropout {layer.rate:g}"
        case layers.Activation():
            return " ".join([layer.kind, *(f"{value:g}" for value in layer.parameters)])
        case layers.Operation():
            return layer.kind
        case layers.LayerNorm():
            return "layer_norm" if layer.centred else "rms_norm"
        case layers.Slice():
            return f"slice {layer.start}:{layer.stop}"
        case layers.Softmax():
            return "log_softmax" if layer.log else "softmax"
        case _:
            assert_never(layer)
