"""Plan a loop over a window's time steps, with one copy of the cell's weights.

The backward sweep runs the loop in reverse. It sweeps each step again from its stored state, which takes far less
memory than keeping every gate.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from edgemp.compiler.language import operators
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.signals import AddNoise, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.steps import Place
from edgemp.graph.layers import Node, Recurrence
from edgemp.graph.network import Network
from edgemp.graph.stages import swept_cell
from edgemp.rules.basic import vectors

if TYPE_CHECKING:
    from edgemp.compiler.plan.methods.sweeps import Sweep

NewSweep = Callable[[PlanBuilder, Network, dict[Node, Signal]], "Sweep"]


class RecurrencePlanner:
    def __init__(self, builder: PlanBuilder, node: Recurrence, x: Signal, new_sweep: NewSweep) -> None:
        self._builder, self._node, self._x, self._new_sweep = builder, node, x, new_sweep
        self._cell = swept_cell(node.cell)

    def plan(self) -> LayerPlan:
        node, cell = self._node, self._cell
        carried = {state: self._zeros(state.width) for state in cell.states}
        self._history = {state: self._zeros(state.width * node.length) for state in cell.states}
        result = self._zeros(node.width)
        with self._each_time(node.reverse) as time:
            for state, signal in carried.items():
                self._put_signal(signal, self._history[state], time)
            sweep = self._swept(time, carried)
            self._put_signal(sweep.signals[cell.output], result, time if node.every_step else 0)
            # One state's next value may be another's present one, so all are copied aside before any is replaced.
            following = {state: self._taken_signal(sweep.signals[cell.updates[state]], 0, state) for state in carried}
            for state, signal in carried.items():
                self._put_signal(following[state], signal, 0)
        return LayerPlan(result, self._back)

    def _back(self, after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        builder, node, cell, rows = self._builder, self._node, self._cell, after.slopes.rows
        before = builder.zeros("slopes_before", node.source.width, rows)
        carried = {state: builder.zeros("state_slopes", state.width, rows) for state in cell.states}
        last_only = None if node.every_step else self._taken(after.slopes, 0, cell.output)
        with self._each_time(not node.reverse) as time:
            states = {state: self._taken_signal(self._history[state], time, state) for state in carried}
            seeds = [(cell.output, last_only or self._taken(after.slopes, time, cell.output))]
            seeds += [(cell.updates[state], self._taken(slopes, 0, state)) for state, slopes in carried.items()]
            ends = self._swept(time, states).pull_back(seeds, add_noise)
            self._put(ends[cell.input].slopes, before, time)
            for state, slopes in carried.items():
                self._put(ends[state].slopes, slopes, 0)
            if last_only:
                builder.call(vectors.clear, last_only.size, last_only)
        return [Sensitivity(before)]

    def _swept(self, time: int, states: dict[Node, Signal]) -> "Sweep":
        cell = self._cell
        sweep = self._new_sweep(
            self._builder, cell, states | {cell.input: self._taken_signal(self._x, time, cell.input)}
        )
        sweep.forward(cell.nodes)
        return sweep

    @contextmanager
    def _each_time(self, reverse: bool) -> Iterator[int]:
        length = self._node.length
        with self._builder.repeat("time", length) as time:
            yield cast(int, operators.binary("-", length - 1, time)) if reverse else time

    def _zeros(self, width: int) -> Signal:
        zeros, rows = self._builder.zeros, self._x.mean.rows
        return Signal(zeros("mean", width, rows), self._x.variance and zeros("variance", width, rows))

    def _taken(self, sequence: Place, time: int, like: Node) -> Place:
        """Copy one time step, which is as wide as `like`, into padded rows of its own."""
        part = self._builder.zeros("time_step", like.width, sequence.rows)
        source = _at(sequence, time, like.width)
        self._builder.call(vectors.copy, part.rows, part.width, source, sequence.stride, part, part.stride)
        return part

    def _put(self, part: Place, sequence: Place, time: int) -> None:
        target = _at(sequence, time, part.width)
        self._builder.call(vectors.copy, sequence.rows, part.width, part, part.step, target, sequence.stride)

    def _taken_signal(self, sequence: Signal, time: int, like: Node) -> Signal:
        variance = sequence.variance and self._taken(sequence.variance, time, like)
        return Signal(self._taken(sequence.mean, time, like), variance)

    def _put_signal(self, part: Signal, sequence: Signal, time: int) -> None:
        self._put(part.mean, sequence.mean, time)
        if part.variance and sequence.variance:
            self._put(part.variance, sequence.variance, time)


def _at(sequence: Place, time: int, width: int) -> Place:
    return replace(sequence, stride=width).row(time)
