"""Round every layer that has weights, from the inputs that it typically meets."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.fitting.quantization import squares
from edgemp.fitting.quantization.balancing import balanced, is_delicate
from edgemp.fitting.quantization.rounding import Precision, rounded
from edgemp.graph.dense import Weighted
from edgemp.graph.layers import Convolution, Dropout, Node, QuantizedConvolution, QuantizedDense, Recurrence
from edgemp.graph.network import Network
from edgemp.reference.feature_maps import patches
from edgemp.reference.sampling import cell_leaves, one_call, rows_at_once
from edgemp.support.arrays import Float64, Table, as_float32

_EXAMPLES = 2_048  # A layer that runs many times in one call is fitted to about this many of its inputs.
_MOST_VALUES = 2**27  # Large feature maps get fewer rows.
_FEWEST_ROWS = 32


class Quantizer:
    """It makes networks in any mix of int8 and float16. Layers that share weights go on sharing them."""

    def __init__(self, network: Network, leaves: Table) -> None:
        """`leaves` are typical rows, each followed by the states that it meets."""
        self._random = np.random.default_rng(0)
        self._inputs: dict[Hashable, list[Float64]] = defaultdict(list)
        self._delicate: set[Hashable] = set()
        self._layers: dict[Hashable, Weighted] = {}
        self._network = self._prepared(network, leaves)
        self._factorisable = squares.worth_factorising(self._network)
        self._rounded = cache(self._round)

    @property
    def layers(self) -> list[Weighted]:
        """These are the layers that may become int8."""
        return [layer for key, layer in self._layers.items() if key not in self._delicate]

    @property
    def can_factorise(self) -> bool:
        return bool(self._factorisable)

    def network(self, in_float16: Collection[Weighted] = (), factorised: bool = False) -> Network:
        kept = self._delicate | {layer.weights_key for layer in in_float16}

        def change(old: Node, node: Node) -> Node:
            if isinstance(node, Recurrence):
                return replace(node, cell=node.cell.rewritten(change))
            if not isinstance(old, Weighted):
                return node
            key = old.weights_key
            tables = self._rounded(key, "float16" if key in kept else "int8")
            if factorised and old in self._factorisable and key not in kept:
                tables = tables | squares.factors(
                    old, tables["values"], self._factorisable[old], self._examples(key)[0]
                )
            others = {each.name: getattr(node, each.name) for each in fields(node) if each.name != "weight"}
            return (QuantizedConvolution if isinstance(old, Convolution) else QuantizedDense)(**others | tables)

        return self._network.rewritten(change)

    def int8_error(self, layer: Weighted) -> float:
        """Estimate how far rounding moves a layer's results, as a fraction of their spread."""
        tables, x = self._rounded(layer.weights_key, "int8"), self._examples(layer.weights_key)[0]
        error = layer.weight - tables["scales"][:, None] * tables["values"]
        operand_error = np.abs(x).max(1).mean() / 2**16
        lost = (x @ error.T).var(0) + operand_error**2 * np.square(layer.weight, dtype=np.float64).sum(1)
        whole = (x @ layer.weight.T).var(0)
        return float(np.sqrt(lost[whole > 0] / whole[whole > 0]).sum() / len(whole))

    def _prepared(self, network: Network, leaves: Table) -> Network:
        """Balance a network and the cells inside it, and note what each layer with weights multiplies."""
        units = sum(node.width for node in network.nodes)
        leaves = leaves[: max(_MOST_VALUES // units, _FEWEST_ROWS)]
        typical = self._typical_inputs(network, leaves)
        network = balanced(network, {node: x[0].mean(0) for node, x in typical.items()})
        typical = self._typical_inputs(network, leaves)

        def note(old: Node, node: Node) -> Node:
            if isinstance(node, Recurrence):
                return replace(node, cell=self._prepared(node.cell, typical[old][0]))
            if isinstance(old, Weighted):
                self._inputs[old.weights_key].append(typical[old])
                self._layers.setdefault(old.weights_key, old)
                if is_delicate(network, old):
                    self._delicate.add(old.weights_key)
            return node

        return network.rewritten(note)

    @np.errstate(all="ignore")
    def _typical_inputs(self, network: Network, leaves: Table) -> dict[Node, Float64]:
        """With dropout off, find what each layer's weights or cell take, in the shape (groups, rows, columns)."""
        parts: dict[Node, list[Float64]] = defaultdict(list)
        step, per_row = rows_at_once(network, len(leaves)), -(-_EXAMPLES // len(leaves))
        for start in range(0, len(leaves), step):
            values = one_call(network, leaves[start : start + step])
            for node in (node for node in network.nodes if isinstance(node, Weighted | Recurrence)):
                if not np.isfinite(values[node]).all():
                    raise EdgempError(f"Some of the inputs make {node!r} infinite or undefined. Remove those rows.")
                parts[node] += self._operands(node, values[node.source], per_row)
        return {node: np.concatenate(found, axis=1) for node, found in parts.items()}

    def _operands(self, node: Node, x: Float64, per_row: int) -> list[Float64]:
        if isinstance(node, Convolution):
            positions = math.prod(node.output_size)
            chosen = self._random.integers(positions, size=(min(per_row, positions), len(x)))
            return [patches(node, x, each) for each in chosen]
        if isinstance(node, Recurrence):
            times = self._random.integers(node.length, size=(min(per_row, node.length), len(x)))
            return list(cell_leaves(node, x)[times, np.arange(len(x))][:, None])
        return [x[None]]

    def _examples(self, key: Hashable) -> Float64:
        return np.concatenate(self._inputs[key], axis=1)

    def _round(self, key: Hashable, precision: Precision) -> dict[str, Any]:
        """Round each group of rows, and let the bias make up for the error on the average input."""
        layer, examples = self._layers[key], self._examples(key)
        rate = layer.source.rate if isinstance(layer.source, Dropout) else 0
        groups = []
        for weight, x in zip(np.split(layer.weight.astype(np.float64), len(examples)), examples, strict=True):
            centre, noise = x.mean(0), rate / (1 - rate) * np.square(x).mean(0)
            values, scales = rounded(weight, x - centre, noise, precision)
            groups.append((values, scales, (weight - scales[:, None] * values) @ centre))
        values, scales, shift = map(np.concatenate, zip(*groups, strict=True))
        bias = layer.bias if key in self._delicate else as_float32(layer.bias + shift, "bias")
        return {"values": values, "scales": as_float32(scales, "scales"), "bias": bias}
