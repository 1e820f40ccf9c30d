"""A precision with a method, how far it is from the float32 model, and which of them to keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.deployment.budget import Cost
from edgemp.methods import Method
from edgemp.support.progress import Progress
from edgemp.trust.agreement import MEDIAN_TOLERANCE, P95_TOLERANCE
from edgemp.trust.auditing import Auditor
from edgemp.trust.moments import resolution

_STD_TIE = 0.002  # of the median error: about what another Monte Carlo run would change
_MEAN_TIE = 0.05  # in stds
_ROWS = 2_048


@dataclass(frozen=True)
class Errors:
    median: float = 0
    p95: float = 0
    mean: float | None = None
    """In Monte Carlo's stds. None for a model without noise, whose other errors are those of its outputs."""
    within_tolerance: bool = True

    def ties(self, best: "Errors") -> bool:
        if self.mean is None or best.mean is None:
            return self.median <= best.median
        return self.median <= best.median + _STD_TIE and self.mean <= best.mean + _MEAN_TIE


Judge = Callable[[Bundle, str], Errors]


@dataclass(frozen=True, eq=False)
class Candidate:
    bundle: Bundle
    method: str
    errors: Errors
    cost: Cost
    is_final: bool = True
    """Otherwise it was over the budget before the later steps, which only add to its cost, so they were not run."""

    def __str__(self) -> str:
        return label(self.bundle, self.method)

    @property
    def precision(self) -> str:
        return self.bundle.network.precision

    @property
    def fits(self) -> bool:
        return not self.cost.excess


def label(bundle: Bundle, method: str) -> str:
    return f"{method} in {bundle.network.precision}"


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """The most accurate that fits, and the quicker where they tie. If none fits, the one that comes nearest."""
    fitting = [each for each in candidates if each.fits]
    if not fitting:
        return min(candidates, key=lambda each: max(each.cost.excess.values()))
    usable = [each for each in fitting if each.errors.within_tolerance] or fitting
    best = min(usable, key=lambda each: each.errors.median).errors
    return min((each for each in usable if each.errors.ties(best)), key=lambda each: each.cost.time)


def judge_for(auditor: Auditor, progress: Progress) -> Judge:
    """Measures a method of a bundle against the auditor's own, so that rounding counts."""
    yardstick = auditor.yardstick(progress) if auditor.has_uncertainty else None
    rows = auditor.rows.sample(_ROWS, auditor.seed).inputs
    right = reference.plain(auditor.bundle.network, rows)

    def against_monte_carlo(bundle: Bundle, method: str) -> Errors:
        assert yardstick is not None
        _, score = yardstick.score(bundle, Method(method))
        return Errors(score.median_error, score.p95_error, score.mean_error, score.within_tolerance)

    def against_outputs(bundle: Bundle, _: str) -> Errors:
        moved = np.abs(reference.plain(bundle.network, rows) - right) / np.maximum(right.std(0), resolution(right))
        median, p95 = np.percentile(moved, [50, 95]).tolist()
        # Noise that never reaches the outputs leaves a variance of zero, which must not be shipped.
        return Errors(median, p95, None, median <= MEDIAN_TOLERANCE and p95 <= P95_TOLERANCE and not yardstick)

    return against_monte_carlo if yardstick and yardstick.truth.judged.any() else against_outputs
