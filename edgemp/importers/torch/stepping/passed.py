"""Find a state that the caller passes in as arguments, and gets back among the outputs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemp.errors import EdgempError
from edgemp.importers.building.states import layer_ends, without_states
from edgemp.importers.building.wiring import Value
from edgemp.importers.capture import Examples, Feed
from edgemp.importers.torch.internals import method_names, tree_map_only
from edgemp.importers.torch.stepping import arguments
from edgemp.importers.torch.stepping.attributes import copied, real_tensors
from edgemp.importers.torch.stepping.steppers import Memory, Stepper, filled
from edgemp.importers.torch.stepping.trials import on_a_copy, one_row_feeds, tried

_MAX_TRIALS = 3_000
_FIRST_STATE = re.compile(r"_?(get_)?(init(ial)?|default|start)_(\w+_)?(hx?|hidden|states?|memory|carry)")
_STATE_NAME = re.compile(r"(\w+_)?(hx?s?|h0|hidden|states?|mem(ory)?|carry|hist(ory)?|buf(fer)?|cache)(_\w+)?")


def with_passed_state(plain: Stepper, examples: Examples, pairs: Mapping[str, str]) -> tuple[Stepper, Feed] | None:
    """Try likely shapes until the model gives back what it was given, one step on."""
    optional = [] if plain.signature else arguments.optional_arguments(plain)
    names = plain.signature.names if plain.signature else [*plain.required_arguments(), *optional]
    if strays := [name for name in pairs if name not in names]:
        raise EdgempError(f"state names the input {strays[0]!r}, but the model's arguments are {names}.")
    trial = tried(plain, one_row_feeds(plain, examples)[0], examples.rows[0]) if plain.signature and names[1:] else None
    if not (pairs or arguments.layer_states(plain.module) or (trial and trial.steps)):
        return None
    steppers = (replace(plain, state=state, output=None) for state in _states(plain, examples, pairs))
    candidates = ((stepper, feed) for stepper in steppers for feed in one_row_feeds(stepper, examples) if feed.shapes)
    misfit = None
    for stepper, feed in islice(candidates, _MAX_TRIALS):
        row = np.resize(examples.rows[0], feed.width)
        if not tried(stepper, feed, row):
            continue
        with on_a_copy(stepper) as copy:
            recorder, outputs = copy.recorded(feed, row)
        if not (returned := _returned(stepper, outputs, layer_ends(recorder.builder.wiring, outputs), pairs)):
            misfit = list(outputs)
            continue
        chosen = without_states(outputs, [key for keys in returned.values() for key in keys])
        if plain.output is not None:
            with on_a_copy(replace(stepper, output=plain.output)) as copy:
                chosen = list(copy.call(copy.arguments(feed, row)))
        state = stepper.state if set(stepper.state) & set(optional) else _first_state(stepper)
        fresh = {name: None if name in optional else tree for name, tree in state.items()}
        return replace(stepper, state=state, output=chosen, fresh=fresh, returned=returned), feed
    if pairs:
        seen = f"Its outputs are {misfit}, and none fits" if misfit else "It fails on every shape that was tried"
        raise EdgempError(
            f"The model cannot be stepped on rows of {examples.rows.shape[1]} values with the state {dict(pairs)}."
            f" {seen}. Leave the state out of inputs, and name all of it. If its shape is unusual, export the model"
            " with torch.export or to ONNX, which state the shapes."
        )
    return None


def _first_state(stepper: Stepper) -> Memory:
    """A model that learned where its state starts hands that out by a method such as `init_hidden`."""
    sizes = [tensor.numel() for tensor in real_tensors(stepper.state)]
    for name, batch in product(filter(_FIRST_STATE.fullmatch, method_names(stepper.module)), [(1,), ()]):
        with suppress(Exception), on_a_copy(stepper) as copy:  # The user's code may raise anything.
            first, again = (copied(real_tensors(getattr(copy.module, name)(*batch))) for _ in range(2))
            if [tensor.numel() for tensor in first] == sizes and all(map(torch.equal, first, again)):
                state: Memory = filled(stepper.state, [Value.of(tensor.numpy()) for tensor in first])
                return state
    return stepper.state


def check_no_unnamed_state(plain: Stepper, examples: Examples, takes_one_step: bool) -> None:
    """A model also runs without its optional state, but then it starts afresh at every call."""
    optional = [] if plain.signature else arguments.optional_arguments(plain)
    afresh = "If every call is meant to start afresh, freeze a module that takes no state."
    for name, position in product(filter(_STATE_NAME.fullmatch, optional), "10"):
        try:
            with_passed_state(plain, examples, {name: position})
        except EdgempError:
            continue
        raise EdgempError(
            f"The model takes {name!r} and returns what may be its next value, so it seems to have a state. Name that"
            f" with state={{{name!r}: {position!r}}} (--state {name}={position}). {afresh}"
        )
    if takes_one_step and not plain.signature and (optional or plain.keys or arguments.takes_keywords(plain)):
        raise EdgempError(
            "The recurrent layer takes one step and starts afresh at every call, since no state was found among the"
            f" optional arguments. Give the state an argument of its own, and name it with state= (--state). {afresh}"
        )


def _states(plain: Stepper, examples: Examples, pairs: Mapping[str, str]) -> Iterator[Memory]:
    if signature := plain.signature:
        feed = Feed(signature.smallest_shapes, None)
        zeros = dict(zip(signature.names, plain.arguments(feed, np.zeros(feed.width)), strict=True))
        # The shapes are known, so a part of the state would also run. The largest set must come first.
        for names in sorted(arguments.possible_states(signature.names, [], pairs), key=len, reverse=True):
            yield {name: zeros[name] for name in names}
        return
    required = plain.required_arguments()
    for name in (name for name in arguments.optional_arguments(plain) if set(pairs) <= {name}):
        for part in _nested_results(plain, examples):
            yield {name: part}
    for names in arguments.possible_states(required, arguments.optional_arguments(plain), pairs):
        if examples.shapes and not plain.keys and len(set(required) - set(names)) != len(examples.shapes):
            continue
        for guess in arguments.guesses(plain.module, len(names), examples.rows.shape[1] if pairs else None):
            yield dict(zip(names, guess, strict=True))


def _nested_results(plain: Stepper, examples: Examples) -> list[Any]:
    """Called without its state, a model shows how that is nested, as in a dict or a named tuple. Give it as zeros."""
    for feed in one_row_feeds(plain, examples)[:3]:
        with suppress(Exception), on_a_copy(plain) as copy, torch.no_grad():  # The user's code may raise anything.
            result = copy.function(*copy.arguments(feed, examples.rows[0]))
            parts = [part for part in result if isinstance(part, dict) or hasattr(part, "_fields")]
            return [tree_map_only(Tensor, torch.zeros_like, part) for part in parts]
    return []


def _returned(
    stepper: Stepper, outputs: Mapping[str, Value], ends: list[str | None], pairs: Mapping[str, str]
) -> dict[str, list[str]] | None:
    """Name the outputs that hold each argument's next values. `ends` has an entry for each tensor of the state."""
    returned, remaining = {}, iter(ends)
    for place, tree in stepper.state.items():
        name, sizes = str(place), [tensor.numel() for tensor in real_tensors(tree)]
        keys = [key for key in islice(remaining, len(sizes)) if key]
        if name in pairs:
            parts = [key for key in outputs if key.startswith(f"{pairs[name]}.")]
            keys = parts or [
                key for at, key in enumerate(outputs) if pairs[name] == (key if pairs[name] in outputs else str(at))
            ]
        if [outputs[key].units.size for key in keys] != sizes:
            return None
        returned[name] = keys
    return returned
