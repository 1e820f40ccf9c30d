"""Try a model on a single row, each time on a fresh copy, and see what its recurrent layers are given."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from edgemp.errors import EdgempError
from edgemp.importers.capture import Examples, Feed
from edgemp.importers.refusals import refusal
from edgemp.importers.runs import rows_near
from edgemp.importers.torch.calling.calls import Caller
from edgemp.importers.torch.calling.feeds import divisions_of
from edgemp.importers.torch.internals import Arguments, name_of, storage_of
from edgemp.importers.torch.loading.borrowing import borrowed
from edgemp.importers.torch.recording.observer import Observer, tensors_in
from edgemp.importers.torch.recording.recurrent import CELLS, KERAS_LOOP, LAYERS
from edgemp.importers.torch.stepping.attributes import copied
from edgemp.importers.torch.stepping.steppers import RunCaller, Stepper
from edgemp.support.arrays import Float64

AnyCaller = TypeVar("AnyCaller", bound=Caller)


class Trial(Observer):  # type: ignore[no-untyped-call]
    outputs: Float64

    def __init__(self) -> None:
        super().__init__()
        self._steps: Counter[int] = Counter()
        self.batch = 0
        """It is the largest batch that a recurrent layer took."""
        self.longest = 0
        """It is the longest sequence of any one call."""
        self.channel_draws = 0
        self.packs = False

    @property
    def steps(self) -> int:
        """Count the time steps of the recurrent layer that took the most. A cell takes one in each call."""
        return max(self._steps.values(), default=0)

    def run(self, operation: Any, arguments: Arguments) -> Any:
        name = name_of(operation)
        if name in CELLS:
            self._steps[storage_of(arguments["w_hh"])] += 1
            self.batch = max(self.batch, len(arguments["input"]))
        elif name in (*LAYERS, KERAS_LOOP) and "input" in arguments:
            steps, batch = arguments["input"].shape[:2][:: -1 if arguments["batch_first"] else 1]
            self._steps[storage_of(arguments["params"][0])] += steps
            self.batch, self.longest = max(self.batch, batch), max(self.longest, steps)
        elif name == "feature_dropout" and arguments["p"]:
            self.channel_draws += arguments["input"].shape[:2].numel()
        self.packs |= name == "_pack_padded_sequence"
        return super().run(operation, arguments)


class _HalvingDropout(Observer):  # type: ignore[no-untyped-call]
    """Each dropout halves its values, which shows whether one lies between a recurrent layer's calls."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, list[list[Tensor]]] = {}
        self.changed_a_state = False

    def run(self, operation: Any, arguments: Arguments) -> Any:
        name, result = name_of(operation), super().run(operation, arguments)
        if "dropout" in name and arguments["p"]:
            tensors_in(result)[0].mul_(0.5)
        elif name in CELLS or name in LAYERS:
            layer = storage_of(arguments["w_hh"] if name in CELLS else arguments["params"][0])
            given = tensors_in(arguments["hx"])
            known = self._known.setdefault(layer, [copied(given)])  # A layer may serve several signals in turn.
            self.changed_a_state |= not any(all(map(torch.allclose, states, given)) for states in known)
            known.append(copied(tensors_in(result)[-len(given) :]))
        return result


def check_no_dropout_between_steps(runner: RunCaller, feed: Feed, row: Float64) -> None:
    """One recorded step cannot show such a dropout, and with dropout off the model agrees with that step."""
    observer = _HalvingDropout()
    with on_a_copy(runner) as copy:
        copy.on_run(feed, runner.time_axis, rows_near(row), observer)
    if observer.changed_a_state:
        raise refusal(
            "the model",
            "its loop over time drops or changes the state between two steps. Freeze a module that takes one step,"
            " with the state as an argument and as a result, and name those with state= (--state).",
        )


@contextmanager
def on_a_copy(caller: AnyCaller) -> Iterator[AnyCaller]:
    with borrowed(caller.module) as module, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about shapes that are only being tried.
        yield replace(caller, module=module)


def tried(caller: Caller, feed: Feed, row: Float64) -> Trial | None:
    trial = Trial()
    try:
        with on_a_copy(caller) as copy:
            trial.outputs = copy.outputs(feed, np.resize(row, feed.width), trial)
    except Exception:  # The user's code may raise anything.
        return None
    return trial


def one_row_feeds(stepper: Stepper, examples: Examples) -> list[Feed]:
    """List the ways to hand over one row: in a batch, as one time step in a batch, and bare."""
    if signature := stepper.signature:
        stated = zip(signature.names, signature.smallest_shapes, strict=True)
        return [Feed(tuple(shape for name, shape in stated if name not in stepper.state), None)]
    width, count = examples.rows.shape[1], len(stepper.required_arguments())
    divisions = [examples.shapes] if examples.shapes else divisions_of(width, count)
    return [Feed(tuple(axes + shape for shape in shapes), None) for axes in ((1,), (1, 1), ()) for shapes in divisions]


def likeliest_feed(stepper: Stepper, examples: Examples) -> Feed:
    """Several feeds may run and yet give different results, of which all but one are not what was trained."""
    row = rows_near(examples.rows[0], 1)[0]
    trials = {feed: trial for feed in one_row_feeds(stepper, examples) if (trial := tried(stepper, feed, row))}
    feed = next(iter(trials))
    # A layer for sequences also takes them without a batch axis, but the code around it seldom means that.
    with_time = Feed(tuple((1, *shape) for shape in feed.shapes), None)
    rivals = [other for other in trials if len(other.shapes[0]) == len(feed.shapes[0])]
    if trials[feed].longest and len(feed.shapes[0]) == 2 and with_time in trials:
        feed = with_time
    results = trials[feed].outputs
    for other in rivals:
        outputs = trials[other].outputs
        if outputs.shape == results.shape and not np.allclose(outputs, results, 1e-4, 1e-6, equal_nan=True):
            raise EdgempError(
                f"The model runs on arguments of shapes {list(feed.shapes)} and {list(other.shapes)}, with different"
                " results. Give a tuple of arrays if it takes several, and count its axes from the end, as in dim=-1."
            )
    return feed
