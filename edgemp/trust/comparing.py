"""Compare a new bundle with an old one on the same log, each with the method that it would run."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.graph.input_channels import InputChannels
from edgemp.logs import as_log
from edgemp.logs.columns import Header, listed
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.predictor.batches import Statuses
from edgemp.status import Status
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.classes import class_labels
from edgemp.trust.moments import Predictions, RowNumbers, resolution, tamed
from edgemp.trust.outputs import Outputs
from edgemp.trust.scores import Score, label_scores, value_scores
from edgemp.trust.screening import ScreenedLog, screen

_FEWEST_ROWS_TO_JUDGE = 20


@dataclass(frozen=True)
class OutputChange:
    """This says how far one output moved. A figure is None where it is undefined."""

    mean_change: float | None = None
    """This is the root mean square of the change in the mean, in the output's units."""
    largest_mean_change: float | None = None
    relative_mean_change: float | None = None
    """This is `mean_change` divided by the std of the old mean over the log."""
    std_ratio: list[float] | None = None
    """These are the 5th, 50th and 95th percentiles of the new std divided by the old."""


@dataclass(frozen=True)
class StatusChange:
    """These count the rows on which each bundle sets a status."""

    old: int
    new: int
    both: int


@dataclass(frozen=True)
class Comparison:
    rows: int
    outputs: dict[str, OutputChange]
    statuses: dict[str, StatusChange]
    differences: list[str]
    """These sentences say what the calling program would notice, such as inputs in another order."""
    set_aside: list[str]
    scores: list[Score] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """These sentences say where the new bundle is clearly worse. Without a truth there are none."""

    @property
    def passed(self) -> bool:
        return not self.faults

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed} | asdict(self)


def screened_for_both(old: Bundle, new: Bundle, inputs: Any, truth: Any = None, keep_all: bool = False) -> ScreenedLog:
    """Screen every column that either bundle reads, since a retrained model may have gained or lost an input."""
    outputs, names = _common_outputs(old, new), old.input_names or new.input_names
    if old.input_names and new.input_names:
        known = Header(old.input_names)
        if not any(map(known.named, new.input_names)):
            raise EdgempError(
                f"The bundles share no input's name: the old one starts with {old.input_names[0]!r}, and the new one"
                f" with {new.input_names[0]!r}. To compare them, freeze both with the same --input-names."
            )
        names = (*old.input_names, *(name for name in new.input_names if not known.named(name)))
    elif old.inputs != new.inputs:
        raise EdgempError(
            f"The old bundle has {old.inputs} inputs and the new one has {new.inputs}."
            " To compare them, freeze both with --input-names."
        )
    try:
        log = as_log(inputs, names, len(names) if names else old.inputs, "inputs")
    except EdgempError as refusal:
        if not (gained := (names or ())[old.inputs :]):
            raise
        hint = f"Only the new bundle takes {listed(gained)}. If it was renamed, freeze both with one name."
        raise EdgempError(f"{refusal} {hint}") from None
    if truth is not None:
        log, truth = outputs.paired(log, truth)
    channels = InputChannels.of(old.network) if log.rows.shape[1] == old.inputs else None
    return screen(log, truth, keep_all, channels)


def compare(old: Bundle, new: Bundle, screened: ScreenedLog, progress: Progress = no_progress) -> Comparison:
    """Inputs and outputs are matched by name where both bundles have names, and otherwise by position."""
    outputs = _common_outputs(old, new)
    # Nothing is fitted here, and a model may have become worse at rest, so idle rows count in full.
    screened = replace(screened, set_aside=tuple(each for each in screened.set_aside if each.reason != "idle"))
    progress("Running the old bundle", 0)
    before, old_statuses = _run(old, screened, outputs)
    progress("Running the new bundle", 0.5)
    after, new_statuses = _run(new, screened, outputs)

    old_is_finite, new_is_finite = old_statuses & Status.NOT_FINITE == 0, new_statuses & Status.NOT_FINITE == 0
    compared = screened.usable & old_is_finite & new_is_finite
    before, after = before.take(compared), after.take(compared)
    comparison = Comparison(
        rows=int(compared.sum()),
        outputs={label: _output_change(before, after, column) for column, label in enumerate(outputs.labels)},
        statuses=dict(_status_changes(old_statuses[screened.usable], new_statuses[screened.usable])),
        differences=list(_differences(old, new)),
        set_aside=screened.sentences(),
    )
    if screened.truth is None:
        return comparison
    if len(lost := np.flatnonzero(screened.usable & old_is_finite & ~new_is_finite)):
        place = screened.source.origin(lost[0])
        return replace(comparison, faults=[f"It has no finite result for {len(lost):,} rows, from {place} on."])
    scores = _scores(old, new, before, after, screened, np.flatnonzero(compared))
    faults = [score.sentence for score in scores if score.is_clearly_worse]
    if np.isfinite(before.variance).all() and not np.isfinite(after.variance).all():
        faults.append("It gives no variance, and the old one does.")
    return replace(comparison, scores=scores, faults=faults)


def _common_outputs(old: Bundle, new: Bundle) -> Outputs:
    """Describe the outputs as the bundle does that knows more about them: their names, and any variance heads."""
    if old.outputs != new.outputs:
        raise EdgempError(
            f"The old bundle has {old.outputs} outputs and the new one has {new.outputs}. They must match."
        )
    if old.output_names and new.output_names and not all(map(Header(new.output_names).named, old.output_names)):
        raise EdgempError(
            f"The old bundle's outputs are {listed(old.output_names)}, and the new one's are"
            f" {listed(new.output_names)}. If they are the same, freeze both with the same --output-names."
        )
    return max(Outputs.of(old), Outputs.of(new), key=lambda each: (bool(each.names), bool(each.variance_heads)))


def _run(bundle: Bundle, log: ScreenedLog, outputs: Outputs) -> tuple[Predictions, Statuses]:
    """Predict each run from a fresh state. A bad row becomes NaN, so that it cannot spoil a state."""
    rows = np.where(log.without_truth().usable[:, None], log.inputs, np.float32("nan"))
    if bundle.input_names and log.source.names:
        rows = np.ascontiguousarray(rows[:, Header(log.source.names).positions(bundle.input_names)])
    predictor = Predictor(bundle, Method(bundle.method))
    mean, variance, statuses = predictor.unchecked(rows, None, None, list(log.source.starts))
    columns = outputs.predicted
    if bundle.output_names and outputs.names:
        columns = Header(bundle.output_names).positions(outputs.names)
    return Predictions(mean.astype(np.float64), variance.astype(np.float64)).columns(columns), statuses


def _output_change(before: Predictions, after: Predictions, column: int) -> OutputChange:
    if not len(before.mean):
        return OutputChange()
    old_mean, old_std, new_std = before.mean[:, [column]], before.std[:, column], after.std[:, column]
    change = after.mean[:, [column]] - old_mean
    rms, spread = float(np.sqrt(np.mean(change**2))), float(tamed(old_mean).std())
    has_ratio = np.isfinite(old_std) & np.isfinite(new_std) & (old_std > 0)
    ratios = new_std[has_ratio] / old_std[has_ratio]
    return OutputChange(
        mean_change=rms,
        largest_mean_change=float(np.abs(change).max()),
        relative_mean_change=rms / spread if spread > resolution(old_mean).item() else None,
        std_ratio=np.percentile(ratios, [5, 50, 95]).tolist() if len(ratios) else None,
    )


def _status_changes(old: Statuses, new: Statuses) -> Iterator[tuple[str, StatusChange]]:
    for name, bits in {"any": sum(Status), **Status.__members__}.items():
        in_old, in_new = old & bits != 0, new & bits != 0
        if name == "any" or in_old.any() or in_new.any():
            yield name, StatusChange(int(in_old.sum()), int(in_new.sum()), int((in_old & in_new).sum()))


def _differences(old: Bundle, new: Bundle) -> Iterator[str]:
    for what, was, now in (
        ("inputs", old.input_names, new.input_names),
        ("outputs", old.output_names, new.output_names),
    ):
        if was and now and was != now:
            yield f"The {what} were {listed(was)}, and are now {listed(now)}. The calling program must follow."
    for what, before, after in (
        ("method", old.method, new.method),
        ("precision", old.network.precision, new.network.precision),
    ):
        if before != after:
            yield f"The {what} was {before}, and is now {after}."
    for what, had, has in (
        ("state", old.network.has_state, new.network.has_state),
        ("guard", bool(old.guard), bool(new.guard)),
        ("calibration", bool(old.calibration), bool(new.calibration)),
    ):
        if had != has:
            yield f"Only the {'new' if has else 'old'} bundle has a {what}."


def _scores(
    old: Bundle, new: Bundle, before: Predictions, after: Predictions, log: ScreenedLog, rows: RowNumbers
) -> list[Score]:
    assert log.truth is not None
    outputs, truth = _common_outputs(old, new), log.truth[rows].astype(np.float64)
    if len(truth) < _FEWEST_ROWS_TO_JUDGE:
        raise EdgempError(f"Only {len(truth)} rows can be compared, and a verdict needs {_FEWEST_ROWS_TO_JUDGE}.")
    if not outputs.takes_labels(truth):
        return list(value_scores(outputs.labels, before, after, truth))
    is_reordered = old.output_names and new.output_names and old.output_names != new.output_names
    if is_reordered or not (Outputs.of(old).is_classifier and Outputs.of(new).is_classifier):
        raise EdgempError("Class labels need both bundles to end in a softmax over the same classes, in one order.")
    probabilities = Outputs.of(old).probabilities(before.mean), Outputs.of(new).probabilities(after.mean)
    return label_scores(*probabilities, class_labels(log, rows, old.outputs))
