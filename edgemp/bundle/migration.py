"""Bring a bundle of format version 1 or 2 up to date.

Those versions did not store which layers form a formula, or what a fit reads. They worked it out as they loaded. Their
choices are repeated here, and must never change, so that a saved fit goes on reading what it was fitted to.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from edgemp.graph import formulas, structure
from edgemp.graph.features import Reads, noise_sites
from edgemp.graph.layers import Activation, Add, Dense, Dropout, LayerNorm, Node, Operation, Scale, Slice, is_curve
from edgemp.graph.network import Network
from edgemp.graph.stages import staged

_JOINED_ACTIVATIONS = ("sin", "cos", "abs", "square", "mish")
_MADE_UP_ROWS = 16


def from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Take a bundle's fields, with its fits still as dictionaries, and return them as version 3 has them."""
    fields = fields | {"made_up_rows": _were_made_up(fields["test_inputs"])}
    guard, calibration, refinement = fields["guard"], fields["calibration"], fields["refinement"]
    if not (guard or calibration or refinement):
        return fields
    network = _with_old_grouping(fields["network"])
    ranges = [(fit.pop("input_low"), fit.pop("input_high")) for fit in (guard, calibration) if fit]
    if guard:
        guard["hidden"]["layer"] = _hidden_position(network.members[0])
    if guard and guard["plain_hidden"]:
        guard["plain_hidden"]["layer"] = _hidden_position(structure.without_dropout(network.members[0]))
    for key, correction in refinement["corrections"].items() if refinement else ():
        method, _, member = key.partition(" ")
        reads = _reads(network.members[int(member or 0)], method, fields["input_variance"] is not None)
        correction["reads"] = vars(reads)
    return fields | {"network": network, "input_range": ranges[0] if ranges else None}


def _were_made_up(rows: Any) -> bool:
    """A bundle that was frozen without rows began its test inputs with these draws."""
    first = np.ravel(rows)[: _MADE_UP_ROWS * math.prod(np.shape(rows)[-1:])]
    return np.array_equal(first, np.random.default_rng(0).normal(size=first.size).astype(np.float32))


def _with_old_grouping(network: Network) -> Network:
    """Most chains of activations were no formula, and only a plain, last RMS or L2 norm was run on points."""
    chains = formulas.chains(network)
    heads = [part for member in network.members for part, _ in member.heads]
    last = {part.source if isinstance(part, Slice) else part for part in heads}

    def marked(old: Node, node: Node) -> Node:
        if isinstance(node, LayerNorm):
            is_standard = node.centred and not (node.margin or node.floor)
            return replace(node, own_rule=is_standard or old not in last)
        if isinstance(node, Activation | Add):
            return replace(node, own_rule=not any(map(_made_a_formula, chains[old])))
        return node

    return network.rewritten(marked)


def _made_a_formula(node: Node) -> bool:
    return isinstance(node, Operation) or (isinstance(node, Activation) and node.kind in _JOINED_ACTIVATIONS)


def _hidden_position(network: Network) -> int:
    trunk = staged(network).trunk
    candidates = [trunk.input]
    for node in (dense.source for dense in trunk.every(Dense)):
        while isinstance(node, Dense | Scale | Dropout):
            node = node.source
        candidates.append(node)
    wide = [node for node in candidates if node is not trunk.input and node.width > trunk.output.width]
    return structure.readable_layers(trunk).index((wide or candidates)[-1])


def _reads(network: Network, method: str, sensor_noise: bool) -> Reads:
    trunk = staged(network).trunk
    sites = noise_sites(trunk, sensor_noise)
    backward = method == "adjoint" or (method == "skew" and structure.input_cases(trunk) is None)
    blocks = structure.droq_blocks(trunk, None) if backward else {}
    units, shares = [], []
    for at, node in enumerate(sites):
        is_bounded = isinstance(node, Dropout) or (isinstance(node, Activation) and node.kind not in ("exp", "square"))
        if is_bounded and node not in blocks:
            units.append(at)
        if backward and any(map(is_curve, sites)) and (node not in blocks or is_curve(node)):
            shares.append(at)
    return Reads(tuple(units), tuple(shares), backward)
