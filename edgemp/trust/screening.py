"""Decide which rows of a log the fits may learn from, and keep the reason for each row that they may not.

Real logs hold glitches, long rests and falls. docs/trust.md says what becomes of each.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from edgemp.bundle import Bundle, require_bundle
from edgemp.errors import EdgempError
from edgemp.graph.input_channels import InputChannels
from edgemp.logs import Log, as_log
from edgemp.support.arrays import Float32, Float64
from edgemp.trust.glitches import Mask, far_values, stale_rows
from edgemp.trust.holdout import held_out_rows
from edgemp.trust.moments import RowNumbers as RowNumbers
from edgemp.trust.outputs import Outputs, VarianceOutput

Reason = Literal["missing", "glitch", "stale", "idle", "incident"]

_MOST_MISSING = 0.5
_BUSY_PERCENTILE, _IDLE_CHANGE = 98, 0.2  # A row is idle if it changes by under a fifth of what busy rows do.
_LAG = 10  # Over this many rows, motion stands out from sensor noise, and a held command has changed.
_LEAST_IDLE_WEIGHT = 0.05
_FEWEST_AFTER_THINNING = 200
_MOST_LEFT = 0.9  # A log that thinning would hardly shorten has no rests, only small changes by chance.
_NUMBERS_AT_ONCE = 2**22
_PLACES_NAMED, _SENTENCES = 3, 12


@dataclass(frozen=True, eq=False)
class SetAside:
    """No fit learns from these rows, for one reason."""

    rows: RowNumbers
    reason: Reason
    text: str
    """This sentence says why, and names the first few rows by file and row."""
    of_truth: bool = False

    @classmethod
    def of(cls, log: Log, rows: RowNumbers, reason: Reason, why: str, *, of_truth: bool = False) -> "SetAside":
        stretches = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        places = [
            log.origin(stretch[0]) + (f" and the next {len(stretch) - 1:,}" if len(stretch) > 1 else "")
            for stretch in stretches[:_PLACES_NAMED]
        ]
        if len(stretches) > _PLACES_NAMED:
            places.append("and more")
        count = f"{len(rows):,} rows" if len(rows) > 1 else "1 row"
        return cls(rows, reason, f"Set aside {count} where {why}: {'; '.join(places)}.", of_truth)


@dataclass(frozen=True, eq=False)
class RepeatedValue:
    """This value lies far from all the others of its column, but in too many rows to be set aside as a glitch."""

    channel: int
    rows: RowNumbers
    text: str
    """This clause names the column and the value."""
    of_truth: bool


@dataclass(frozen=True, eq=False)
class ScreenedLog:
    """It holds all the rows of a log, with what the screening found. Each mask has an entry for every row."""

    source: Log
    channels: InputChannels
    """The inputs are screened, and given their range, channel by channel."""
    truth: Float32 | None = None
    set_aside: tuple[SetAside, ...] = ()
    repeated: tuple[RepeatedValue, ...] = ()
    keep_all: bool = False
    """If this is true, the user vouches for every finite row, so no step may set one aside."""

    @property
    def inputs(self) -> Float32:
        return self.source.rows

    @cached_property
    def usable(self) -> Mask:
        """Mark the rows whose values are sound. Idle rows and incidents are among them."""
        return self.without("missing", "glitch", "stale")

    @cached_property
    def kept(self) -> Mask:
        return self.without("missing", "glitch", "stale", "idle", "incident")

    @property
    def in_range(self) -> Mask:
        """Mark the rows that set the inputs' range. The idle ones are among them, since a rest is nothing strange."""
        return self.without("missing", "glitch", "incident")

    @cached_property
    def held_out(self) -> Mask:
        """Mark the kept rows on which `quantize`, `refine` and `calibrate` are judged. None is fitted to these."""
        return self.kept & held_out_rows([len(run) for run in self.source.runs])

    @property
    def fitted(self) -> Mask:
        return self.kept & ~self.held_out

    @cached_property
    def stepped(self) -> RowNumbers:
        """List the rows that a state steps through. It passes over a bad row, as it does over a NaN in use."""
        return np.flatnonzero(self.without_truth().usable)

    def ages(self, rows: RowNumbers, restart_every: int | None = None) -> RowNumbers:
        """Count the steps before each of these rows, since its run began or since the state was last restarted."""
        steps = np.searchsorted(self.stepped, rows)
        ages = steps - np.searchsorted(self.stepped, self.source.starts)[self.source.run_of_row[rows]]
        return ages if restart_every is None else np.minimum(ages, steps % restart_every)

    def by_run(self, rows: RowNumbers) -> list[RowNumbers]:
        """Split rising row numbers where one run ends and the next begins."""
        return [part for part in np.split(rows, np.searchsorted(rows, self.source.starts[1:])) if len(part)]

    def channel_label(self, channel: int) -> str:
        return _label(self.source, self.channels.members[channel], of_truth=False)

    def without(self, *reasons: Reason) -> Mask:
        mask = np.ones(len(self.inputs), bool)
        for each in self.set_aside:
            if each.reason in reasons:
                mask[each.rows] = False
        return mask

    def without_truth(self) -> "ScreenedLog":
        """Return the log as if it had been screened alone, so that a truth changes no step that does not read it."""
        set_aside = tuple(each for each in self.set_aside if not each.of_truth)
        repeated = tuple(each for each in self.repeated if not each.of_truth)
        return replace(self, truth=None, set_aside=set_aside, repeated=repeated)

    def with_set_aside(self, rows: RowNumbers, reason: Reason, why: str) -> "ScreenedLog":
        if not len(rows):
            return self
        return replace(self, set_aside=(*self.set_aside, SetAside.of(self.source, rows, reason, why)))

    def sentences(self) -> list[str]:
        """Tell the user what was set aside. A long list is cut short."""
        lines = [each.text for each in self.set_aside[:_SENTENCES]]
        if rest := self.set_aside[_SENTENCES:]:
            count = len(np.unique(np.concatenate([each.rows for each in rest])))
            lines.append(f"Set aside {count:,} more rows for such reasons.")
        if any(each.reason != "missing" for each in self.set_aside):
            lines.append("To keep every row, give --keep-all, or keep_all=True in Python.")
        return lines


def screen_for(
    bundle: Bundle, inputs: Any, truth: Any = None, keep_all: bool = False, variance_output: VarianceOutput = None
) -> ScreenedLog:
    """Screen a user's rows, with their columns in the bundle's order."""
    require_bundle(bundle)
    log = as_log(inputs, bundle.input_names, bundle.inputs, "inputs")
    if truth is not None:
        log, truth = Outputs.with_heads(bundle, variance_output).paired(log, truth)
    return screen(log, truth, keep_all, InputChannels.of(bundle.network))


def screen(
    inputs: Log, truth: Log | None = None, keep_all: bool = False, channels: InputChannels | None = None
) -> ScreenedLog:
    """Set aside missing values and glitches, and thin idle rows. `truth` has a row for each row of `inputs`."""
    channels = channels or InputChannels.singly(inputs.rows.shape[1])
    channels.check_axes(inputs.row_shape)
    log = _with_findings(ScreenedLog(inputs, channels, keep_all=keep_all), inputs, of_truth=False)
    if not keep_all:
        log = log.with_set_aside(_idle_rows(log), "idle", "the inputs hardly change, and a few rows stand for many")
    if truth is not None:
        log = _with_findings(replace(log, truth=truth.rows), truth, of_truth=True)
    usable = log.usable
    if usable.sum() >= _FEWEST_AFTER_THINNING and log.without_truth().usable.mean() >= 1 - _MOST_MISSING:
        # A slow truth leaves most rows without a value, but no long stretch.
        usable = np.array([stretch.any() for stretch in np.array_split(usable, _FEWEST_AFTER_THINNING // 2)])
    if usable.mean() < 1 - _MOST_MISSING:
        worst = max((each for each in log.set_aside if each.reason != "idle"), key=lambda each: len(each.rows))
        raise EdgempError(f"Over half of the rows cannot be used, so repair the log. {worst.text}")
    return log


def _label(table: Log, columns: slice, of_truth: bool) -> str:
    label = ("the truth's " if of_truth else "input ") + table.column_label(columns.start)
    return label if columns.stop == columns.start + 1 else f"the channel that starts at {label}"


def _with_findings(log: ScreenedLog, table: Log, *, of_truth: bool) -> ScreenedLog:
    set_aside, repeated = list(log.set_aside), list(log.repeated)
    channels = InputChannels.singly(table.rows.shape[1]) if of_truth else log.channels
    extremes = channels.extremes(table.rows)
    for channel, columns in enumerate(channels.members):
        label, values = _label(table, columns, of_truth), extremes[..., channel]
        glitches, common = (mask.reshape(values.shape) for mask in far_values(values.ravel()))
        if log.keep_all:
            glitches, common = np.zeros_like(glitches), common | glitches
        if (missing := ~np.isfinite(values)).any():
            why = f"{label} is {values[missing][0]} in float32"
            set_aside.append(SetAside.of(table, np.flatnonzero(missing.any(0)), "missing", why, of_truth=of_truth))
        if of_truth and not log.keep_all and (stale := stale_rows(values[0])).any():
            fresh = replace(log, set_aside=tuple(set_aside)).kept & ~stale
            if fresh.sum() >= _FEWEST_AFTER_THINNING:
                why = f"{label} only repeats its last sample"
                set_aside.append(SetAside.of(table, np.flatnonzero(stale), "stale", why, of_truth=True))
        if glitches.any():
            why = f"{label} lies far from all its other values, as {values[glitches][0]:g} does"
            set_aside.append(SetAside.of(table, np.flatnonzero(glitches.any(0)), "glitch", why, of_truth=of_truth))
        if len(rows := np.flatnonzero(common.any(0))):
            text = (
                f"{label} lies far from all its other values in {len(rows) / len(table.rows):.2%} of the rows,"
                f" as {values.T[common.T][0]:g} does in {table.origin(rows[0])}"
            )
            repeated.append(RepeatedValue(channel, rows, text, of_truth))
    return replace(log, set_aside=tuple(set_aside), repeated=tuple(repeated))


def _idle_rows(log: ScreenedLog) -> RowNumbers:
    """Return all but a sample of the rows that hardly differ from those before, since they would outweigh the work."""
    usable = np.flatnonzero(log.usable)
    if len(usable) <= _FEWEST_AFTER_THINNING:
        return usable[:0]
    changes = _changes(log, usable)
    # A run's first row has none before it, so it counts as busy.
    is_first = np.diff(log.source.run_of_row[usable], prepend=-1) > 0
    moving = changes[changes > 0]
    if not (count := len(moving) // (3 * _LAG)):
        return usable[:0]
    # The median of a stretch ignores a lone jump, such as one from a condition to the next.
    stretches = np.median(moving[: count * 3 * _LAG].reshape(count, -1), axis=1)
    enough = _IDLE_CHANGE * np.percentile(stretches, _BUSY_PERCENTILE)
    weights = np.where(is_first, 1, np.clip(changes / enough, _LEAST_IDLE_WEIGHT, 1))
    is_kept = np.diff(np.floor(np.cumsum(weights)), prepend=0) > 0
    return usable[~is_kept] if _FEWEST_AFTER_THINNING <= is_kept.sum() <= _MOST_LEFT * len(usable) else usable[:0]


def _changes(log: ScreenedLog, rows: RowNumbers) -> Float64:
    """Measure how far each row is from the last one or from an earlier one, with each column divided by its range."""
    squares = np.zeros((2, len(rows)))
    columns = max(_NUMBERS_AT_ONCE // len(rows), 1)
    for start in range(0, log.inputs.shape[1], columns):
        values = log.inputs[rows, start : start + columns].astype(np.float64)
        spans = np.ptp(values, axis=0)
        values /= np.where(spans > 0, spans, 1)
        for total, lag in zip(squares, (1, _LAG), strict=True):
            total[lag:] += np.square(values[lag:] - values[:-lag]).sum(1)
    return np.asarray(np.sqrt(squares.max(0)))
