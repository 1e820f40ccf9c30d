"""Find a state that a model keeps by itself, and the values that every state starts from."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemp.graph.layers import MAX_NODES
from edgemp.importers.capture import Feed
from edgemp.importers.refusals import refusal
from edgemp.importers.runs import rows_near
from edgemp.importers.torch.internals import storage_of, tree_map_only
from edgemp.importers.torch.loading.borrowing import holders
from edgemp.importers.torch.recording.observer import tensors_in
from edgemp.importers.torch.stepping.attributes import (
    ABSENT,
    Attribute,
    attributes,
    changed,
    copied,
    is_alike,
    real_tensors,
    reset,
    snapshot,
)
from edgemp.importers.torch.stepping.steppers import Place, Stepper
from edgemp.importers.torch.stepping.trials import on_a_copy
from edgemp.support.arrays import Float64

_LONGEST_HISTORY = 128
# A test such as `count % 500 == 0` or `count > 1000` comes out differently for one of these than for a small count.
_COUNTS = (720_720 * 10_000, 720_720 * 10_000 - 1, 720_720 * 10_000 - 2)


def with_kept_state(stepper: Stepper, feed: Feed, row: Float64) -> tuple[Stepper, list[str]]:
    """Take the attributes that follow the model's inputs as its state. Return warnings, for a state that is read."""
    rows, keeper = rows_near(row, _LONGEST_HISTORY + 2), replace(stepper, spared=None)
    with on_a_copy(keeper) as copy:
        start, own = snapshot(copy.module), attributes(copy.module)
        first = later = _after(copy, feed, rows[0])
        in_place = {key: value for key, value in attributes(copy.module).items() if value is own.get(key)}
        for each in rows[2:]:  # A history may grow until it is full.
            for queue in (key.get(copy.module) for key, value in later.items() if isinstance(value, deque)):
                queue.extend(list(queue)[-1:] * (min(queue.maxlen or 0, MAX_NODES) - len(queue)))
            earlier, later = later, _after(copy, feed, each)
            if all(is_alike(earlier.get(key), value) for key, value in later.items()):
                break
        steady = {key: value for key, value in later.items() if is_alike(earlier.get(key), value)}
        moving = {*changed(earlier, later), *_reached(copy, feed, row, steady)}
    if not moving and not changed(start, first):
        return stepper, []
    with on_a_copy(keeper) as copy:
        moving.update(changed(first, _after(copy, feed, rows[1])))
    states = [key for key in steady if key in moving and real_tensors(later[key])]
    _check_unshared(states, {key: value for key, value in in_place.items() if isinstance(value, Tensor)})
    counters = {key: later[key] for key in later if key in moving and _is_count(later[key])}
    settled = [key for key in changed(start, later) if key not in moving]
    advice = list(_reset(stepper, start, states)) if states else []
    fresh: dict[Place, Any] = {key: start.get(key, ABSENT) for key in (*states, *counters, *settled)}
    state: dict[Place, Any] = {key: _initial(start.get(key), later[key]) for key in states}
    state.update({**counters, **{key: later[key] for key in settled if not real_tensors(later[key])}}.items())
    stepper = replace(stepper, state={**stepper.state, **state}, fresh={**stepper.fresh, **fresh}, spared=states)
    _check_counters(stepper, feed, rows[:3], counters)
    return stepper, advice


def _reached(stepper: Stepper, feed: Feed, row: Float64, values: Mapping[Attribute, Any]) -> set[Attribute]:
    """Find the attributes that the inputs reach. Their values may change only after many steps, or on a rare event."""
    found: dict[Any, Any] = {}
    while True:
        recorder = replace(stepper, state={**stepper.state, **found}).recorded(feed, row)[0]
        now = attributes(stepper.module)
        new = [key for key in values if key not in found and any(map(recorder.is_traced, tensors_in(now.get(key))))]
        if not new:
            return set(found)
        found |= {key: values[key] for key in new}


def with_layers_initial_values(stepper: Stepper, feed: Feed, row: Float64) -> Stepper:
    """A model that starts from None may then hand its recurrent layers something other than zeros."""
    if all(is_alike(stepper.fresh[place], tree) for place, tree in stepper.state.items()):
        return stepper
    recordings = []
    for state in (stepper.fresh, stepper.state):
        with on_a_copy(replace(stepper, state=state)) as copy:
            recordings.append(copy.recorded(feed, row)[0].builder.wiring)
    first, later = recordings
    values: dict[int, float] = {}
    for (given, _), (followed, _) in zip(first.layer_states, later.layer_states, strict=False):
        if given.is_constant and given.shape == followed.shape:
            values |= zip(followed.units.tolist(), given.numbers.tolist(), strict=True)
    state = copied(stepper.state)
    for tensor, units in zip(real_tensors(list(state.values())), later.state_units.values(), strict=True):
        numbers = map(values.get, units.ravel().tolist(), tensor.flatten().tolist())
        tensor.copy_(torch.tensor(list(numbers)).view(tensor.shape))
    return replace(stepper, state=state)


def _after(stepper: Stepper, feed: Feed, row: Float64) -> dict[Attribute, Any]:
    """Leave out the objects that the call makes, such as a distribution, since a fresh model lacks them."""
    before = holders(stepper.module)
    stepper.outputs(feed, row)
    lasting = {path for path, holder in holders(stepper.module).items() if holder is before.get(path)}
    return {key: value for key, value in snapshot(stepper.module).items() if key.path in lasting}


def _initial(start: Any, later: Any) -> Any:
    """A state that the first call creates is taken to start at zero. Stepping beside the model will tell."""
    return start if is_alike(start, later) else tree_map_only(Tensor, torch.zeros_like, later)


def _reset(stepper: Stepper, start: dict[Attribute, Any], states: list[Attribute]) -> Iterator[str]:
    """A used model holds what its last run left, so put what a reset leaves into `start`, and say so."""
    with on_a_copy(stepper) as copy:
        method = reset(copy.module)
        fresh = snapshot(copy.module)
    cleared = changed(start, fresh)
    for key in states:
        tensors = real_tensors(start.get(key))
        if key in cleared:
            start[key] = fresh[key]
            if any(map(torch.any, tensors)):
                yield f"A fresh state is what {method or 'reset'}() leaves, and not what {str(key)!r} holds now."
        elif method is None and any(tensor.min() < tensor.max() for tensor in tensors):
            advice = "If an earlier run left that, reset the model and freeze it again."
            yield f"A fresh state is what {str(key)!r} holds now. {advice}"


def _check_unshared(states: list[Attribute], in_place: Mapping[Attribute, Tensor]) -> None:
    """A state that is written in place also changes its views, which its copies would not."""
    for key, other in product(in_place.keys() & states, in_place):
        state, view = in_place[key], in_place[other]
        if key != other and storage_of(state) == storage_of(view) and np.shares_memory(state.numpy(), view.numpy()):
            reason = f"it shares its memory with {str(other)!r}. Keep one tensor, and take views of it in forward()."
            raise refusal(f"the state {str(key)!r}", reason)


def _is_count(value: object) -> bool:
    if isinstance(value, Tensor):
        return bool(value.numel()) and not real_tensors(value)
    return type(value) in (int, float)


def _check_counters(stepper: Stepper, feed: Feed, rows: Float64, counters: Mapping[Attribute, Any]) -> None:
    """A count may first matter long after the steps that are compared, as when a state is cleared now and then."""

    def outputs(counts: Mapping[Any, Any]) -> Float64 | None:
        with on_a_copy(replace(stepper, fresh={**stepper.fresh, **stepper.state, **counts})) as copy:
            try:
                return copy.run(feed, rows)
            except Exception:  # A count that is an index may be out of range.
                return None

    usual = outputs({}) if counters else None
    for key, value in counters.items():
        for count in _COUNTS:
            other = outputs({key: value * 0 + count})
            if usual is not None and (other is None or not np.array_equal(other, usual, equal_nan=True)):
                raise refusal(
                    f"the counter {str(key)!r}",
                    "the outputs depend on it, and only floating-point tensors can be a state. Keep it in one, or give"
                    " it as an input. For a ring buffer, shift the history with torch.cat or torch.roll.",
                )
