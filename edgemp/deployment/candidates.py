"""A precision with a method, how far it is from the source model, and which of them to keep."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgemp.bundle import Bundle
from edgemp.deployment.budget import Cost
from edgemp.methods import Method
from edgemp.support.progress import Progress
from edgemp.trust.agreement import MethodScore
from edgemp.trust.auditing import Auditor
from edgemp.trust.rounding import RoundingError
from edgemp.trust.screening import ScreenedLog

_STD_TIE = 0.002  # Another Monte Carlo run would change the median error by about this much.
_MEAN_TIE = 0.05  # This is in Monte Carlo's stds.


@dataclass(frozen=True)
class Agreement:
    """This says how far a compiled build is from the source model, on held-out rows."""

    outputs: RoundingError
    moments: MethodScore | None
    """This is None for a model without noise, which has only outputs to compare."""

    @property
    def median(self) -> float:
        return self.moments.median_error if self.moments else self.outputs.median

    @property
    def p95(self) -> float:
        return self.moments.p95_error if self.moments else self.outputs.p95

    @property
    def within_tolerance(self) -> bool:
        return self.outputs.within_tolerance and (self.moments is None or self.moments.within_tolerance)

    def ties(self, best: "Agreement") -> bool:
        if self.moments is None or best.moments is None:
            return self.median <= best.median
        return self.median <= best.median + _STD_TIE and self.moments.mean_error <= best.moments.mean_error + _MEAN_TIE


@dataclass(frozen=True, eq=False)
class Candidate:
    bundle: Bundle
    """It records the candidate's method."""
    log: ScreenedLog
    """The log also marks the rows that this candidate's steps set aside."""
    agreement: Agreement
    cost: Cost
    is_final: bool = True
    """Otherwise it was over the budget before the later steps, which only add to its cost, so they were not run."""

    def __str__(self) -> str:
        return label(self.bundle)

    @property
    def method(self) -> str:
        return self.bundle.method

    @property
    def precision(self) -> str:
        return self.bundle.network.precision

    @property
    def fits(self) -> bool:
        return not self.cost.excess


def label(bundle: Bundle) -> str:
    return f"{bundle.method} in {bundle.network.precision}"


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """Choose the most accurate that fits, and the quicker where they tie. If none fits, choose the nearest."""
    fitting = [each for each in candidates if each.fits]
    if not fitting:
        return min(candidates, key=lambda each: max(each.cost.excess.values()))
    usable = [each for each in fitting if each.agreement.within_tolerance] or fitting
    best = min(usable, key=lambda each: each.agreement.median).agreement
    return min((each for each in usable if each.agreement.ties(best)), key=lambda each: each.cost.time)


def agreement_of(build: Bundle, source: Auditor, progress: Progress) -> Agreement:
    """Compare a build, with the method that it records, with the bundle that `source` audits."""
    moments = None
    if source.has_uncertainty and (baseline := source.baseline(progress)).monte_carlo.judged.any():
        _, moments = baseline.score(build, Method(build.method))
    return Agreement(source.rounding_error(build), moments)
