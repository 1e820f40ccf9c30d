"""`guard`: learn which inputs are familiar, from rows without true values."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.guard import Guard
from edgemp.errors import EdgempError
from edgemp.fitting import limits
from edgemp.fitting.cross_validation import CrossValidation
from edgemp.fitting.distances import DistanceFitter, Shape
from edgemp.fitting.guard_trial import trial_record
from edgemp.fitting.misfits import require_finite
from edgemp.fitting.steps import Fitted, run_and_warn
from edgemp.fitting.watched import HiddenLayer, HiddenState, Outliers, watched_vectors
from edgemp.support.arrays import Float32
from edgemp.support.progress import Progress
from edgemp.trust.screening import RowNumbers, ScreenedLog, screen_for

_FEWEST_ROWS, _MOST_ROWS = 10, 50_000
_MOST_FLOATS = 2**24
_OUTLIERS, _FEWEST_OUTLIERS = 6_000, 1_000
_MOST_CLUSTERS = 8
_LEAST_INT8_VARIANCE = 1e-3  # This is a share of the largest hidden unit's.
_LOWEST_RANK, _HIGHEST_RANK = 8, 32
_COST_SHARE = 0.2  # Each distance may cost this fraction of the network's multiply-adds,
_LEAST_COST = 512  # or this many if that is more.


def guard(bundle: Bundle, inputs: Any, *, keep_all: bool = False) -> Bundle:
    """Return a new bundle whose status warns of inputs unlike `inputs`, with every method.

    Give rows (n, d) or a `Log` from all the conditions in which the model is trusted, in the order in which they
    were logged. Glitches, falls and most idle rows are set aside, unless `keep_all` is true. The guard then tries
    itself, and `guard.held_out` in the result has the rates.
    """
    guarded = run_and_warn(GuardStep(), bundle, screen_for(bundle, inputs, keep_all=keep_all))
    assert guarded.guard is not None
    for fault in guarded.guard.faults:
        warnings.warn(f"{fault} deploy will not ship this guard.", stacklevel=2)
    return guarded


@dataclass(frozen=True)
class GuardStep:
    name = "guard"
    reads_truth = False

    def fit(self, bundle: Bundle, log: ScreenedLog, progress: Progress) -> Fitted:
        if (count := log.kept.sum()) < _FEWEST_ROWS:
            raise EdgempError(f"guard needs at least {_FEWEST_ROWS} rows, and there are {count}. Give thousands.")
        progress("Compiling", 0)
        hidden = watched_vectors(bundle, log)

        progress("Looking for incidents", 0.2)
        rows, validation = _validated(bundle, log, hidden)
        if len(incidents := validation.incident_rows()):
            progress("Fitting without them", 0.5)
            log = log.with_set_aside(incidents, "incident", "the inputs stray far from all the others, as in a fall")
            rows, validation = _validated(bundle, log, hidden)

        progress("Trying the guard", 0.8)
        tables = validation.fitted_distances()
        of_inputs = None if log.channels.are_grouped else tables.pop(0)
        of_plain = tables[1] if len(tables) > 1 else None
        fitted = Guard(int(log.in_range.sum()), of_inputs, tables[0], of_plain, settling=hidden[0].settling)
        guarded = replace(bundle, guard=fitted, input_range=limits.range_of(log))
        rates = validation.false_alarms(), validation.false_alarms_at_ends()
        record = trial_record(guarded, log, rows, *rates)
        return Fitted(replace(guarded, guard=replace(fitted, held_out=record)), log)


def _validated(
    bundle: Bundle, log: ScreenedLog, hidden: list[HiddenLayer | HiddenState]
) -> tuple[RowNumbers, CrossValidation]:
    """Choose the rows to fit, and cross-validate a distance for the inputs and one for each kind of hidden vector."""
    widest = max(each.width for each in hidden)
    most = min(_MOST_ROWS, _MOST_FLOATS // max(widest, len(log.channels.members)))
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(log.kept))[:most])
    outliers = Outliers(log, rows, min(_OUTLIERS, most, max(_MOST_FLOATS // bundle.inputs, _FEWEST_OUTLIERS)))
    fitters = []
    if not log.channels.are_grouped:
        fitters.append(_input_fitter(bundle, log.inputs[rows], np.vstack(list(outliers.parts()))))
    for each in hidden:
        vectors = each.familiar(log, rows)
        require_finite(vectors, log, rows)
        fitters.append(_hidden_fitter(bundle, each, vectors, each.strange(outliers)))
    return rows, CrossValidation(log, rows, fitters, fitters[-1].familiar if bundle.network.has_state else None)


def _input_fitter(bundle: Bundle, familiar: Float32, outliers: Float32) -> DistanceFitter:
    width = familiar.shape[1]
    rank = min(width, _HIGHEST_RANK)
    clusters = int(np.clip(_budget(bundle) // (rank * width), 1, _MOST_CLUSTERS))
    shape = Shape(clusters, rank, bundle.network.precision)
    return DistanceFitter(familiar, outliers, familiar.var(0, dtype=np.float64), shape)


def _hidden_fitter(
    bundle: Bundle, hidden: HiddenLayer | HiddenState, familiar: Float32, outliers: Float32
) -> DistanceFitter:
    # A model that takes logarithms or roots may have no value for an outlier.
    outliers = np.where(np.isfinite(outliers), outliers, familiar[0])
    rank = min(int(np.clip(_budget(bundle) // hidden.width, _LOWEST_RANK, _HIGHEST_RANK)), hidden.width)
    variance = outliers.var(0, dtype=np.float64)
    # The median keeps a unit that is seldom active from counting for as much as the others.
    variance += np.median(variance)
    if bundle.network.precision == "int8":  # In fixed point, a unit far below the others holds only rounding errors.
        variance = np.maximum(variance, _LEAST_INT8_VARIANCE * variance.max())
    shape = Shape(1, rank, bundle.network.precision, hidden.layer, hidden.positions)
    return DistanceFitter(familiar, outliers, variance, shape)


def _budget(bundle: Bundle) -> int:
    """Each multiply-add of a distance needs a weight of its own, so a convolution's few weights limit it too."""
    network = bundle.network
    return max(int(_COST_SHARE * min(network.multiply_adds, network.parameter_count)), _LEAST_COST)
