"""Dropout sites: name them, and apply what the user declares."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from edgemp.errors import EdgempError
from edgemp.graph.formulas import fused
from edgemp.graph.layers import Dense, Dropout, Node, Scale
from edgemp.graph.network import Network
from edgemp.importers.building.softmaxes import with_softmaxes
from edgemp.support.arrays import Float64

_SIDES = ("before", "after")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Site(Node):
    """A site is dropout as the model has it. Its rate may be 0 or 1, because the user may yet change it."""

    rate: float
    channels: int | None = None
    """If this is set, whole channels of a feature map are dropped."""
    drawn: Float64 | None = None
    """For a mask that the model makes itself, these are its factors in the call that was followed."""

    @staticmethod
    def on(source: Node, name: str, rate: float) -> "Site":
        return Site(name=name, sources=(source,), rate=rate)


def with_dropout(network: Network, rates: Mapping[str, float] | None, aliases: Mapping[str, str]) -> Network:
    """Turn each `Site` into dropout or into nothing, and add the sites that `rates` declares."""
    changed: dict[Node, float] = {}
    added: dict[tuple[str, Node], float] = {}
    for site, rate in _checked(rates).items():
        side, _, layer = site.partition(":")
        if existing := _named(site, network.every(Site)):
            changed |= dict.fromkeys(existing, rate)
        elif side in _SIDES and (layers := _named(aliases.get(layer, layer), _layers(network))):
            for node in layers:
                neighbours = list(node.sources) if side == "before" else network.consumers[node]
                _check_free(site, neighbours)
                if not set(neighbours).intersection(layers):  # One layer, such as BatchNorm, may be several nodes.
                    added[side, node] = rate
        else:
            raise EdgempError(f"The model has no dropout site {site!r}. {_choices(network)}")
    for side, node in added:
        if side == "before" and ("after", node.source) in added:
            raise EdgempError(f"after:{node.source.name} and before:{node.name} are the same place. Declare one.")

    def dropped(source: Node, side: str, layer: Node) -> Node:
        return _dropout(source, f"{side}:{layer.name}", added.get((side, layer), 0), declared=True)

    def change(old: Node, node: Node) -> Node:
        if isinstance(old, Site):
            return _dropout(node.source, old.name, changed.get(old, old.rate), old in changed, old.channels)
        if ("before", old) in added:
            node = replace(node, sources=(dropped(node.source, "before", old),))
        return dropped(node, "after", old)

    result = with_softmaxes(network.rewritten(change))
    fused(result)  # It refuses dropout's noise at a jump or a pole.
    if any(added.values()) or any(rate for site, rate in changed.items() if site.name.startswith("before:")):
        warnings.warn(
            "Declared dropout is this network's uncertainty only if it was trained with those sites and rates.",
            stacklevel=4,
        )
    return result


def has_own_masks(network: Network) -> bool:
    return any(site.drawn is not None for site in network.every(Site))


def without_sites(network: Network, own_mask: Callable[[Site], ArrayLike | None] = lambda _: 1) -> Network:
    """Switch dropout off. A mask that the model makes itself is replaced by the factors that `own_mask` gives."""

    def change(_: Node, node: Node) -> Node:
        if not isinstance(node, Site):
            return node
        factors = np.full(node.width, 1 if node.drawn is None else own_mask(node), np.float32)
        return Scale(sources=node.sources, scale=factors, shift=0 * factors)

    return with_softmaxes(network.rewritten(change))


def no_dropout(network: Network) -> EdgempError:
    layers = [dense.name for dense in network.every(Dense)] or ["LAYER"]
    return EdgempError(
        "No dropout with a rate above 0 was found, so the model has no uncertainty of its own. The ways on:\n"
        "  - Export again. ONNX export in eval mode, torch.jit.freeze and run_decompositions() remove dropout;"
        " the nn.Module itself keeps it.\n"
        f"  - Declare the sites that it was trained with, as in --dropout before:{layers[-1]}=0.2"
        f" (dropout= in Python). The dense layers are {', '.join(layers)}.\n"
        "  - Go on with sensor noise alone: --allow-deterministic (allow_deterministic=True), and --input-variance"
        " here or with each call."
    )


def _checked(rates: Mapping[str, float] | None) -> dict[str, float]:
    if rates is None:
        return {}
    if not isinstance(rates, Mapping):
        raise EdgempError(f"dropout must map sites to rates, as in {{'before:fc2': 0.2}}, not be {rates!r}.")
    for site, rate in rates.items():
        if not isinstance(rate, Real) or not 0 <= rate < 1:
            raise EdgempError(f"The dropout rate of {site!r} is {rate!r}, but must be from 0 to below 1.")
    return {str(site): float(rate) for site, rate in rates.items()}


def _dropout(source: Node, name: str, rate: float, declared: bool, channels: int | None = None) -> Node:
    return Dropout(name=name, sources=(source,), rate=rate, declared=declared, channels=channels) if rate else source


def _layers(network: Network) -> list[Node]:
    return [node for node in network.nodes if node.name and len(node.sources) == 1 and not isinstance(node, Site)]


def _named(name: str, nodes: Sequence[Node]) -> list[Node]:
    """`drop` means every use of a shared module, and `drop#2` its second."""
    return [node for node in nodes if name and name in (node.name, node.name.rpartition("#")[0])]


def _check_free(site: str, neighbours: list[Node]) -> None:
    for node in neighbours:
        if isinstance(node, Site) and node.rate:
            raise EdgempError(f"There is already dropout at {site!r}. To change its rate, name it: {node.name!r}.")


def _choices(network: Network) -> str:
    sites = ", ".join(site.name for site in network.every(Site)) or "none"
    layers = ", ".join(dict.fromkeys(node.name for node in _layers(network)))
    return f"Its sites: {sites}. Declare a new one as before:LAYER or after:LAYER, with one of {layers}."
