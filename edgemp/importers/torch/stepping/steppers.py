"""Call a model that has a state, so that each call starts afresh and the state can be followed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemp.importers import runs
from edgemp.importers.building.states import new_state
from edgemp.importers.building.wiring import Value
from edgemp.importers.capture import Feed
from edgemp.importers.torch.calling.calls import Caller
from edgemp.importers.torch.internals import tree_map_only
from edgemp.importers.torch.recording.observer import Observer
from edgemp.importers.torch.recording.recorder import Recorder
from edgemp.importers.torch.stepping.attributes import Attribute, copied, real_tensors
from edgemp.support.arrays import Float64

Place = Attribute | str
"""A state is kept in an attribute, or passed as the argument of this name."""
Memory = Mapping[Place, Any]
"""Each place holds a tensor, or tensors in tuples, lists and the like."""


@dataclass(frozen=True)
class Stepper(Caller):
    """It calls a model that takes one step at a time."""

    state: Memory = field(default_factory=dict)
    """Each call starts from this."""
    fresh: Memory = field(default_factory=dict)
    """The model's own first step starts from this, which may hold None where `state` holds tensors."""
    returned: Mapping[str, list[str]] = field(default_factory=dict)
    """For each argument in `state`, these outputs hold the next values of its tensors."""

    @staticmethod
    def of(caller: Caller) -> "Stepper":
        return Stepper(**vars(caller))

    def call(self, arguments: list[Tensor], observer: Observer | None = None) -> dict[str, Value]:
        state = copied(self.state)
        if not isinstance(observer, Recorder):
            return self._step(arguments, state, observer)[0]
        wiring, nodes = observer.builder.wiring, {}
        for place, tree in state.items():
            for position, tensor in enumerate(real_tensors(tree)):
                nodes[place, position], units = new_state(wiring, str(place), tensor.double().numpy())
                observer.mark(tensor, units)
        outputs, returned = self._step(arguments, state, observer)
        following: dict[Place, list[Value]] = dict(returned.items())
        for place in state:
            if isinstance(place, Attribute):
                following[place] = list(map(observer.result_of, real_tensors(place.get(self.module))))
        wiring.updates |= {node: following[place][at] for (place, at), node in nodes.items() if place in following}
        return outputs

    def run(self, feed: Feed, rows: Float64) -> Float64:
        return np.array([np.concatenate([each.ravel() for each in step.values()]) for step in self.steps(feed, rows)])

    def steps(self, feed: Feed, rows: Float64) -> Iterator[dict[str, Float64]]:
        state = dict(copied(self.fresh))
        for row in rows:
            outputs, returned = self._step(self.arguments(feed, row), state)
            yield {name: output.numbers for name, output in outputs.items()}
            # From here on the model keeps its attributes by itself.
            state = {name: filled(self.state[name], values) for name, values in returned.items()}

    def on_run(self, feed: Feed, axis: int, rows: Float64, observer: Observer | None = None) -> dict[str, Float64]:
        """Join the rows along the axis of time, and call the model once."""
        arguments = [torch.cat(parts, axis) for parts in zip(*(self.arguments(feed, row) for row in rows), strict=True)]
        return {name: each.numbers for name, each in self._step(arguments, copied(self.fresh), observer)[0].items()}

    def required_arguments(self) -> list[str]:
        return [name for name in super().required_arguments() if name not in self.state]

    def _step(
        self, arguments: list[Tensor], state: Memory, observer: Observer | None = None
    ) -> tuple[dict[str, Value], dict[str, list[Value]]]:
        """Return the chosen outputs, and the next values of the arguments that are states."""
        for place, value in state.items():
            if isinstance(place, Attribute):
                place.set(self.module, value)
        if not self.returned:
            return Caller.call(replace(self, state=state), arguments, observer), {}
        assert self.output is not None
        wanted = [*self.output, *(key for keys in self.returned.values() for key in keys)]
        every = Caller.call(replace(self, state=state, output=list(dict.fromkeys(wanted))), arguments, observer)
        returned = {name: [every[key] for key in keys] for name, keys in self.returned.items()}
        return {key: every[key] for key in self.output}, returned

    def _forward(self, arguments: list[Tensor]) -> Any:
        passed = {place: value for place, value in self.state.items() if isinstance(place, str)}
        if not passed:
            return super()._forward(arguments)
        if self.signature is not None:
            rest = iter(arguments)
            return super()._forward([passed[name] if name in passed else next(rest) for name in self.signature.names])
        names = self.required_arguments()
        named: dict[str, Any] = dict(zip(self.keys or names, arguments, strict=True))
        if set(named) != set(names):  # The keys are those of one argument.
            named = {names[0]: named}
        return (self.function if self.method else self.module)(**named, **passed)


@dataclass(frozen=True)
class RunCaller(Stepper):
    """It calls a model that takes whole runs. One step is recorded, and its recurrent layers are given a state."""

    time_axis: int = 0

    def call(self, arguments: list[Tensor], observer: Observer | None = None) -> dict[str, Value]:
        if isinstance(observer, Recorder):
            observer.builder.wiring.takes_runs = True
        return super().call(arguments, observer)

    def run(self, feed: Feed, rows: Float64) -> Float64:
        return runs.by_step(partial(self.on_run, feed, self.time_axis), rows)


def filled(template: Any, values: list[Value]) -> Any:
    """Return `template` with these values in place of its tensors."""
    rest = iter(values)
    return tree_map_only(
        Tensor, lambda old: torch.tensor(next(rest).numbers, dtype=old.dtype).view(old.shape), template
    )
