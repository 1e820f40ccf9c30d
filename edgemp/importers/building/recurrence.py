"""Recurrent layers, as one time step of a model with a state, or as a loop over a window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgemp.graph import cells
from edgemp.graph.layers import Activation, Dense, Input, Node, Recurrence, Scale, State
from edgemp.graph.network import Network
from edgemp.importers import refusals
from edgemp.importers.building.arithmetic import Arithmetic, finite
from edgemp.importers.building.states import new_state, shifted
from edgemp.importers.building.wiring import OTHER_ROW, Value
from edgemp.importers.refusals import Unsupported
from edgemp.support.arrays import Float32

MAX_UNROLLED_STEPS = 32


@dataclass(frozen=True)
class Cell(cells.CellWeights):
    kind: str
    """It is "rnn", "gru" or "lstm"."""
    gate_function: str = "sigmoid"
    value_function: str = "tanh"
    """Either function is an activation without parameters, "linear" or "hard_sigmoid"."""
    hard_sigmoid_slope: float = 0.2
    linear_before_reset: bool = True
    projection: Float32 | None = None

    def activation(self, kind: str, source: Node) -> Node:
        kind = self.gate_function if kind == "sigmoid" else self.value_function
        if kind != "hard_sigmoid":
            return source if kind == "linear" else super().activation(kind, source)
        ones = np.ones(source.width, np.float32)
        line = Scale(sources=(source,), scale=ones * self.hard_sigmoid_slope, shift=ones * 0.5)
        return Activation(name=f"{self.name}.{kind}", sources=(line,), kind="clip", parameters=(0.0, 1.0))

    def step(self, x: Node, states: Sequence[Node]) -> list[Node]:
        """Return the next h, and for an LSTM the next c."""
        if self.kind == "rnn":
            return [cells.rnn(self, x, states[0])]
        if self.kind == "gru":
            return [cells.gru(self, x, states[0], linear_before_reset=self.linear_before_reset)]
        h, c = cells.lstm(self, x, *states)
        if self.projection is not None:
            zeros = np.zeros(len(self.projection), np.float32)
            h = Dense(name=f"{self.name}.projection", sources=(h,), weight=self.projection, bias=zeros)
        return [h, c]


def with_a_site(builder: Arithmetic, x: Value, layer: str) -> Value:
    """Every gate and direction reads this one site, so that dropout can be declared ahead of the layer as a whole."""
    builder.name = f"before:{layer}"
    x = builder.dropout(x, 0)
    builder.name = layer
    return x


def recurrent_layer(
    builder: Arithmetic, cell: Cell, x: Value, initial: Sequence[Value], reverse: bool = False
) -> tuple[Value, list[Value]]:
    """Run a layer over x (steps, batch, features) from states (batch, size). Return every step's h, and the states."""
    steps, batch, _ = x.shape
    every_h = np.full((steps, *initial[0].shape), OTHER_ROW)
    last = [np.full(state.shape, OTHER_ROW) for state in initial]
    for row in range(batch):
        sequence, states = x[:, row], [state[row] for state in initial]
        units = np.concatenate([value.units.ravel() for value in (sequence, *states)])
        if (units == OTHER_ROW).any() and not (units >= 0).any():
            continue
        if steps > 1 and all(state.is_constant for state in states):
            results, ends = _looped(builder, cell, sequence, states, reverse)
        else:
            results, ends = _unrolled(builder, cell, sequence, states, reverse)
        builder.wiring.layer_states += zip(states, ends, strict=True)
        every_h[:, row] = results.units
        for whole, end in zip(last, ends, strict=True):
            whole[row] = end.units
    if (every_h == OTHER_ROW).all():
        raise Unsupported(refusals.MIXES_ROWS)
    return Value(np.zeros(every_h.shape), every_h), [Value(np.zeros(units.shape), units) for units in last]


def _looped(
    builder: Arithmetic, cell: Cell, sequence: Value, initial: list[Value], reverse: bool
) -> tuple[Value, list[Value]]:
    """One copy of the weights serves all of a window's steps."""
    starts = [finite(state.numbers) for state in initial]
    states: list[Node] = [State(size=len(start)) for start in starts]
    results = cell.step(Input(size=sequence.shape[1]), list(map(shifted, states, starts)))
    updates = {state: shifted(result, -start) for state, result, start in zip(states, results, starts, strict=True)}
    source = builder.wiring.vector(sequence.reshaped(-1))
    loop = Recurrence(name=cell.name, sources=(source,), cell=Network(results[0], updates=updates), reverse=reverse)
    every_h = builder.wiring.value_of(loop).reshaped(sequence.shape[0], -1)
    # Few models read an LSTM's last c, so it has a loop of its own, which is dropped unless they do.
    others = [replace(loop, cell=Network(result, updates=updates), every_step=False) for result in results[1:]]
    return every_h, [every_h[0 if reverse else -1], *map(builder.wiring.value_of, others)]


def _unrolled(
    builder: Arithmetic, cell: Cell, sequence: Value, initial: list[Value], reverse: bool
) -> tuple[Value, list[Value]]:
    """Each step has nodes of its own. A model with a state mostly takes just one."""
    wiring, steps = builder.wiring, sequence.shape[0]
    if steps > MAX_UNROLLED_STEPS:
        raise Unsupported(
            f"it runs {steps} steps from a state that is not constant, and the limit is {MAX_UNROLLED_STEPS}."
            " Call the model on one step at a time, or start each window from a constant."
        )
    wiring.check_usable(np.concatenate([state.units for state in initial]))
    is_carried = wiring.takes_runs and all(state.is_constant for state in initial)
    is_kept = any(np.isin(initial[0].units, units).any() for units in wiring.state_units.values())
    wiring.carries_backward |= reverse and (is_carried or is_kept)
    if is_carried:
        first = [new_state(wiring, cell.name, state.numbers)[0] for state in initial]
    else:
        first = [wiring.vector(state) for state in initial]
    states, every_h = first, {}
    for step in range(steps)[:: -1 if reverse else 1]:
        states = cell.step(wiring.vector(sequence[step]), states)
        ends = [wiring.value_of(state) for state in states]
        every_h[step] = ends[0]
    if is_carried:
        wiring.updates |= zip(first, ends, strict=True)
    return Value.joined([every_h[step] for step in range(steps)]).reshaped(steps, -1), ends
