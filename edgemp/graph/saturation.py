"""Which outputs end in a function that flattens out, and so loses the variance that reaches it."""

import math
from typing import NamedTuple

from edgemp.graph import structure
from edgemp.graph.layers import Activation, Add, Concat, Dropout, Node, Operation, Scale, Slice
from edgemp.graph.network import Network

_FLAT = ("clip", "relu")
_FLATTENING = ("tanh", "sigmoid", "softsign", "elu")

REMEDY = (
    "Freeze the model up to the layer before it (output='layer:NAME') and apply that function to the mean yourself."
    " Or run `guard`, whose status flags unfamiliar inputs whatever the variance."
)


class Saturation(NamedTuple):
    activation: Activation
    unit: int

    @property
    def is_hard(self) -> bool:
        """Say whether the variance becomes exactly 0, as past a clamp or a ReLU, and not just small."""
        return self.activation.kind in _FLAT


def saturating_outputs(network: Network) -> dict[int, Saturation]:
    """Find each output whose noise all goes through a saturating function. A hard one is named if there is any."""
    if len(network.members) > 1:  # Members that saturate also agree.
        first, *others = map(saturating_outputs, network.members)
        return {output: end for output, end in first.items() if all(output in other for other in others)}
    noisy = structure.downstream(network, network.every(Dropout) or [network.input])
    found = {output: _saturations(network.output, output, noisy) for output in range(network.output.width)}
    return {output: max(chain, key=lambda each: each.is_hard) for output, chain in found.items() if chain}


def _saturations(node: Node, unit: int, noisy: set[Node]) -> list[Saturation]:
    """Walk back for as long as the unit's noise comes from one unit alone."""
    chain, dropped = [], False
    while len(sources := [source for source in node.sources if source in noisy]) == 1 or isinstance(node, Concat):
        if isinstance(node, Concat):
            node, unit = next((part, unit - start) for part, start in node.parts() if unit < start + part.width)
            continue
        if isinstance(node, Slice):
            unit += node.start
        elif isinstance(node, Dropout):
            dropped = True  # A dropout adds noise of its own to anything but a zero.
        elif isinstance(node, Activation):
            if node.kind in (("relu",) if dropped else _FLAT + _FLATTENING):
                chain.append(Saturation(node, unit))
        elif isinstance(node, Operation) and node.kind in ("maximum", "minimum") and not dropped:
            # The bound may be a constant of each unit's own, or another value. Only its side matters here.
            bounds = (0, math.inf) if node.kind == "maximum" else (-math.inf, 0)
            chain.append(Saturation(Activation(sources=(sources[0],), kind="clip", parameters=bounds), unit))
        elif not isinstance(node, Scale | Add):
            break
        node = sources[0]
    return chain
