"""Refuse a network of a shape that the single shot follows badly, once Monte Carlo has confirmed the error."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.graph import structure
from edgemp.graph.layers import Activation, Convolution, Dense, Dropout, Formula, LayerNorm, Node, Operation, Pool
from edgemp.graph.network import Network
from edgemp.graph.stages import SMALL_NORM, staged
from edgemp.methods import Method

_FEWEST_ROWS, _MOST_ROWS = 2, 16
_FEWEST_MASKS, _MOST_MASKS = 250, 2_000
_AFFORDABLE_MULTIPLY_ADDS = 2e9
_LARGE_WINDOW = 32


class VarianceTooRough(EdgempError):
    """The bundle is sound but for its default method, so a caller that measures the methods itself may go on."""

    def __init__(self, message: str, bundle: Bundle) -> None:
        super().__init__(message)
        self.bundle = bundle


class _WeakCase(NamedTuple):
    tolerance: float
    """This is the largest median error of the std that is accepted."""
    cause: str


def check_weak_cases(bundle: Bundle) -> None:
    """Many networks of these shapes do well, so only a measured error refuses one."""
    cases = [case for member in bundle.network.members for case in _weak_cases(*staged(member))]
    if cases and (error := _median_std_error(bundle)) > min(cases).tolerance:
        raise VarianceTooRough(
            f"The std would be {error:.0%} off in the median, because {min(cases).cause}. Give the model itself to"
            " `edgemp deploy`, which refines it and measures it again. Or end the model earlier with output=layer:NAME,"
            " or switch that dropout off with dropout={SITE: 0}.",
            bundle,
        )


def _weak_cases(trunk: Network, tail: Network | None) -> Iterator[_WeakCase]:
    noisy = structure.downstream(trunk, trunk.every(Dropout))
    with_own_rule = structure.droq_blocks(trunk, None)
    narrow = [node for node in trunk.nodes if node in noisy and node.width <= SMALL_NORM and node not in with_own_rule]
    norms = [node for node in narrow if isinstance(node, LayerNorm)]
    if len(norms) > 1:
        yield _WeakCase(0.08, f"dropout's noise goes through {len(norms)} small norms, from {norms[0].name!r} on")

    for node in (*trunk.every(Activation), *trunk.every(Formula)):
        is_last = node in noisy and structure.downstream(trunk, [node]).isdisjoint(trunk.every(Dense))
        if is_last and (tail or node.sources[0] in norms):
            yield _WeakCase(0.15, f"{node.name!r} bends dropout's noise next to a final softmax or norm")

    for site in trunk.every(Dropout):
        behind = structure.downstream(trunk, [site]) if site.masks < site.width else set()
        if site.masks == 1 and any(map(structure.is_nonlinear, behind)):
            yield _WeakCase(0.08, f"{site.name!r} drops a whole layer at once, which is far from normal noise")
        elif any(map(structure.is_nonlinear, behind)):
            yield _WeakCase(0.15, f"{site.name!r} drops whole channels, which is far from normal noise")

    of_maps = [*trunk.every(Convolution), *(site for site in trunk.every(Dropout) if site.masks < site.width)]
    for norm in (noisy & structure.downstream(trunk, of_maps)).intersection(trunk.every(LayerNorm)):
        yield _WeakCase(0.08, f"dropout's noise goes through a norm behind a feature map, in {norm.name!r}")

    if not noisy.isdisjoint(trunk.states):
        yield _WeakCase(0.15, "dropout's noise goes through the state")

    for pool in trunk.every(Pool):
        if pool in noisy and pool.kind == "max" and math.prod(pool.window_size) > _LARGE_WINDOW:
            yield _WeakCase(0.08, f"{pool.name!r} takes the largest of many noisy values")

    for node in trunk.every(Formula):
        # A norm at each position of a large map is imported in this form.
        if node in noisy and not node.is_curve:
            yield _WeakCase(0.08, f"dropout's noise goes through a root or a quotient, in {node.name!r}")

    products = [node for node in narrow if _is_product(node) and noisy.issuperset(node.sources)]
    for product in products:
        if not structure.upstream(product.sources).isdisjoint([*products, *norms]):
            yield _WeakCase(0.15, f"dropout's noise goes through a chain of products and norms, up to {product.name!r}")


def _is_product(node: Node) -> bool:
    return isinstance(node, Operation) and node.kind == "multiply"


def _median_std_error(bundle: Bundle) -> float:
    passes = _AFFORDABLE_MULTIPLY_ADDS / (bundle.network.multiply_adds + 1)
    masks = int(np.clip(passes / _MOST_ROWS, _FEWEST_MASKS, _MOST_MASKS))
    rows = bundle.test_inputs[: int(np.clip(passes / masks, _FEWEST_ROWS, _MOST_ROWS))]
    swept, sampled = (reference.expected(bundle, rows, method).variance for method in (Method(), Method("mc", masks)))
    varies = np.isfinite(sampled) & (sampled > 0)
    return float(np.median(np.abs(np.sqrt(swept[varies] / sampled[varies]) - 1))) if varies.any() else 0
