"""One time step of each recurrent cell, built from ordinary layers.

Each gate has dense layers of its own, so that no slopes need to be sliced and joined on the way back.
"""

from dataclasses import dataclass

import numpy as np

from edgemp.graph.layers import Activation, Add, Dense, Node, Operation, Scale
from edgemp.support.arrays import Float32


@dataclass(frozen=True)
class CellWeights:
    """The gates' rows are stacked in PyTorch's order: r, z, n for a GRU, and i, f, g, o for an LSTM."""

    name: str
    input_weight: Float32
    hidden_weight: Float32
    input_bias: Float32
    hidden_bias: Float32

    def products(self, x: Node, h: Node, gate: int, gates: int) -> tuple[Node, Node]:
        """Return what the input and the hidden state each add to one of the `gates`."""

        def dense(side: str, source: Node, weight: Float32, bias: Float32) -> Node:
            weight, bias = np.split(weight, gates)[gate], np.split(bias, gates)[gate]
            return Dense(name=f"{self.name}.{side}{gate}", sources=(source,), weight=weight, bias=bias)

        from_input = dense("input", x, self.input_weight, self.input_bias)
        return from_input, dense("hidden", h, self.hidden_weight, self.hidden_bias)

    def gate(self, kind: str, x: Node, h: Node, gate: int, gates: int) -> Node:
        return self.activation(kind, self.plus(*self.products(x, h, gate, gates)))

    def activation(self, kind: str, source: Node) -> Node:
        return Activation(name=f"{self.name}.{kind}", sources=(source,), kind=kind)

    def plus(self, left: Node, right: Node) -> Node:
        return Add(name=f"{self.name}.add", sources=(left, right))

    def times(self, left: Node, right: Node) -> Node:
        return Operation.of("multiply", left, right, name=f"{self.name}.multiply")


def rnn(cell: CellWeights, x: Node, h: Node, activation: str = "tanh") -> Node:
    """Return the next h."""
    return cell.gate(activation, x, h, 0, 1)


def gru(cell: CellWeights, x: Node, h: Node, *, linear_before_reset: bool = True) -> Node:
    """Return the next h. PyTorch applies the reset gate after the hidden weights, and ONNX may apply it before them."""
    reset, update = (cell.gate("sigmoid", x, h, gate, 3) for gate in (0, 1))
    if linear_before_reset:
        from_input, from_hidden = cell.products(x, h, 2, 3)
        candidate = cell.activation("tanh", cell.plus(from_input, cell.times(reset, from_hidden)))
    else:
        candidate = cell.gate("tanh", x, cell.times(reset, h), 2, 3)
    ones = np.ones(h.width, np.float32)
    rest = Scale(name=f"{cell.name}.rest", sources=(update,), scale=-ones, shift=ones)
    return cell.plus(cell.times(rest, candidate), cell.times(update, h))


def lstm(cell: CellWeights, x: Node, h: Node, c: Node) -> tuple[Node, Node]:
    """Return the next h and the next c."""
    kinds = "sigmoid", "sigmoid", "tanh", "sigmoid"
    input_gate, forget_gate, candidate, output_gate = (cell.gate(kind, x, h, at, 4) for at, kind in enumerate(kinds))
    c = cell.plus(cell.times(forget_gate, c), cell.times(input_gate, candidate))
    return cell.times(output_gate, cell.activation("tanh", c)), c
