"""Tell whether a model has a state, takes whole runs, or takes windows with time ahead of the batch."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from edgemp.errors import EdgempError
from edgemp.importers import runs
from edgemp.importers.building.outputs import network_of
from edgemp.importers.capture import Examples, Feed
from edgemp.importers.refusals import refusal
from edgemp.importers.torch.calling.calls import Caller
from edgemp.importers.torch.loading.keras import KerasModel
from edgemp.importers.torch.recording.recurrent import PACKED
from edgemp.importers.torch.stepping.arguments import layer_states
from edgemp.importers.torch.stepping.attributes import reset
from edgemp.importers.torch.stepping.kept import with_kept_state, with_layers_initial_values
from edgemp.importers.torch.stepping.passed import check_no_unnamed_state, with_passed_state
from edgemp.importers.torch.stepping.steppers import RunCaller, Stepper
from edgemp.importers.torch.stepping.trials import Trial, likeliest_feed, on_a_copy, one_row_feeds, tried
from edgemp.support.arrays import Float64


def over_time(caller: Caller, examples: Examples, pairs: Mapping[str, str]) -> tuple[Feed, Caller] | None:
    """Return how to call the model, or None if it is called on a batch of rows like any other."""
    if caller.signature and not caller.signature.smallest_shapes:
        return None
    plain, row = Stepper.of(caller), examples.rows[0]
    passed = with_passed_state(plain, examples, pairs)
    if passed and not pairs and not caller.signature and _takes_windows(*passed, examples):
        passed = None
    stepper, feeds = (passed[0], [passed[1]]) if passed else (plain, one_row_feeds(plain, examples))
    time_first = None
    if examples.shapes and examples.are_windows and not passed and not caller.signature:
        time_first = Feed(tuple((*shape[:1], 1, *shape[1:]) for shape in examples.shapes), None)
        feeds.insert(1, time_first)
    feed, trial = next(((feed, trial) for feed in feeds if (trial := tried(stepper, feed, row))), (None, None))
    if trial is None and _needs_a_reset(stepper, feeds, row):
        reset(caller.module)
        return over_time(caller, examples, pairs)
    if not passed and not layer_states(caller.module):
        check_no_unnamed_state(plain, examples, takes_one_step=False)
    if feed and (stepped := _stepped(stepper, feed, examples)):
        return stepped
    is_recurrent = trial is None or trial.steps or trial.packs
    # Rows may be the steps of a run, and so may images that the recurrent layer takes one at a time.
    rank = max(map(len, examples.shapes or [()]))
    if rank > 2 and not caller.signature and (trial is None or trial.steps == 1):
        feeds = [each for each in feeds if max(map(len, each.shapes)) == rank + 2]
    elif examples.are_windows:
        feeds = []
    if is_recurrent and feeds and (whole := _taking_runs(plain, feeds, examples)):
        return whole
    if trial and trial.steps == 1:
        check_no_unnamed_state(plain, examples, takes_one_step=True)
    if feed is None or trial is None or not is_recurrent:
        return None
    _check_unpacked(trial)
    if caller.signature:  # Its first axis is no batch if the layer took just one sequence.
        if trial.steps > 1 or not isinstance(caller.module, KerasModel):  # That was no export, so it lost no state.
            runs.check_export(trial.steps, feed.width, None if examples.is_made_up else examples)
        if trial.batch != 1 or not (examples.is_made_up or feed.width == len(row)):
            return None
        if not examples.is_made_up:
            examples.check_keys(caller.signature.names)
            examples.check_fit(feed)
        return feed, caller
    if time_first and (trial.batch > 1 or feed is time_first):
        # The layer took the window's steps for a batch, or the model failed on them, so time must come first.
        trial = tried(caller, time_first, row)
        return (time_first, caller) if trial and trial.batch == 1 else None
    return None


def _needs_a_reset(stepper: Stepper, feeds: list[Feed], row: Float64) -> bool:
    """Training leaves a state for a whole batch of environments, which does not fit one row."""
    with on_a_copy(stepper) as copy:
        return bool(layer_states(copy.module) and reset(copy.module) and any(tried(copy, feed, row) for feed in feeds))


def _takes_windows(stepper: Stepper, feed: Feed, examples: Examples) -> bool:
    """Each window starts afresh, which a model can do only if its state is optional."""
    trial = tried(stepper, feed, examples.rows[0])
    if trial is None or trial.steps < 2 or not (trial.longest or examples.are_windows):
        return False
    if any(start is not None for start in stepper.fresh.values()):
        raise EdgempError(
            f"The model takes the state {list(stepper.state)}, but inputs holds windows. Give rows (n, features)"
            " to step it, or name the state with state= to carry it from each window to the next."
        )
    return True


def _stepped(stepper: Stepper, feed: Feed, examples: Examples) -> tuple[Feed, Stepper] | None:
    row = np.resize(examples.rows[0], feed.width)
    whole, advice = with_kept_state(stepper, feed, row)
    if not whole.state or not _reads_state(whole, feed, row):
        return None
    if (likeliest := likeliest_feed(stepper, examples)) != feed:
        feed, (whole, advice) = likeliest, with_kept_state(stepper, likeliest, row)
    for each in advice:
        warnings.warn(each, stacklevel=2)
    if not examples.is_made_up:
        examples.check_fit(feed)
        if stepper.signature:
            examples.check_keys([name for name in stepper.signature.names if name not in stepper.state])
    if (axis := _time_axis(whole, feed, row)) is not None:
        with on_a_copy(whole) as copy:
            runs.check_direction(copy.recorded(feed, row)[0].builder.wiring)
        with on_a_copy(whole) as copy:
            rows = runs.rows_near(row)
            runs.check_whole_run(list(copy.steps(feed, rows)), copy.on_run(feed, axis, rows))
    return feed, with_layers_initial_values(whole, feed, row)


def _reads_state(stepper: Stepper, feed: Feed, row: Float64) -> bool:
    """Many models only write to their attributes, to keep their last result."""
    with suppress(EdgempError), on_a_copy(stepper) as copy:
        recorder, outputs = copy.recorded(feed, row)
        return bool(stepper.returned) or network_of(recorder.builder.wiring, outputs, feed).has_state
    return True


def _taking_runs(plain: Stepper, feeds: list[Feed], examples: Examples) -> tuple[Feed, Caller] | None:
    feeds = sorted(feeds, key=lambda feed: -len(feed.shapes[0]))
    channels_first = [Feed(tuple((1, shape[-1], 1) for shape in feed.shapes), None) for feed in feeds[:1]]
    for feed in [] if plain.signature and feeds[0].width != examples.rows.shape[1] else feeds + channels_first:
        row = np.resize(examples.rows[0], feed.width)
        if (axis := _time_axis(plain, feed, row)) is not None:
            break
    else:
        return None
    if examples.is_made_up:
        raise runs.needs_inputs()
    runner = RunCaller(**vars(plain), time_axis=axis)
    if not tried(runner, feed, row):
        raise refusal("the model", f"it takes a run but not a single step. {runs.NOT_STEPPED}")
    recorder, outputs = runner.recorded(feed, row)
    on_run = partial(runner.on_run, feed, axis)
    names = runs.stepped_outputs(on_run, row, recorder.builder.wiring, outputs, were_chosen=plain.output is not None)
    return feed, replace(runner, output=names)


def _time_axis(stepper: Stepper, feed: Feed, row: Float64) -> int | None:
    """Find an axis along which several rows become the time steps of the recurrent layers."""
    for axis in (axis for axis in (1, 0, 2) if all(shape[axis : axis + 1] == (1,) for shape in feed.shapes)):
        short, long = Trial(), Trial()
        with suppress(Exception), on_a_copy(stepper) as copy:  # The user's code may raise anything.
            copy.on_run(feed, axis, runs.rows_near(row), short)
            copy.on_run(feed, axis, runs.rows_near(row, 2 * runs.PROBE_STEPS), long)
        _check_unpacked(short)
        if (runs.PROBE_STEPS, 2 * runs.PROBE_STEPS) in ((short.steps, long.steps), (short.longest, long.longest)):
            if long.channel_draws != 2 * short.channel_draws:
                raise runs.held_masks()
            return axis
    return None


def _check_unpacked(trial: Trial) -> None:
    if trial.packs:
        raise refusal("the model", PACKED)
