"""What an audit returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from edgemp.methods import DEFAULT_METHOD
from edgemp.trust.accuracy import OVERCONFIDENT, POOR_COVERAGE, TRUTH_IS_LATE, WORSE_THAN_A_CONSTANT
from edgemp.trust.agreement import MethodScore, Recommendation, Tolerance
from edgemp.trust.classes import ClassScores
from edgemp.trust.coverage import Accuracy, Residuals
from edgemp.trust.findings import DIFFERS_FROM_SOURCE, Finding
from edgemp.trust.moments import Predictions
from edgemp.trust.outputs import Outputs
from edgemp.trust.rounding import RoundingError
from edgemp.trust.screening import ScreenedLog


@dataclass(frozen=True)
class AuditReport:
    """`methods` is empty if there is no noise to sample, or if Monte Carlo found no spread."""

    rows: int
    """This counts the rows that were judged, and so none that were set aside."""
    method: str = DEFAULT_METHOD
    """The verdict and the figures against the truth are for this method."""
    has_sound_variance: bool = False
    """The method gives a variance, and is within tolerance of Monte Carlo where there is noise to sample."""
    findings: list[Finding] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    """These sentences say which rows were not judged, and why."""
    sampled_rows: int = 0
    """Monte Carlo ran on this many of the rows, with `masks` masks each."""
    masks: int = 0
    methods: Mapping[str, MethodScore] = field(default_factory=dict)
    tolerance: Tolerance | None = None
    recommended: Recommendation | None = None
    apart_share: float = 0
    """In this fraction of the sampled entries MC's std is about 0. They count only in each method's `apart_error`."""
    rounding: RoundingError | None = None
    """For a quantised bundle, this says how far its compiled outputs are from the source model's."""
    flagged: float | None = None
    """For a guarded or calibrated bundle, this is the fraction of the kept rows whose status is not 0."""
    is_calibrated: bool = False
    """The figures against the truth are those of a calibration, which has promised them."""
    nominal_coverage: float | None = None
    """This is None without true values, and for a method that gives no variance and so no intervals."""
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)
    """This holds each output's figures against its true values, with any calibration."""
    constant_rmse: Mapping[str, float] = field(default_factory=dict)
    """Always answering with the truth's mean would give each output this RMSE."""
    classes: ClassScores | None = None
    """This takes the place of `accuracy` where the truth is class labels."""

    @property
    def failures(self) -> list[str]:
        """List the kinds of finding that fail the audit. Only a calibration can be held to its coverage."""
        fatal = [TRUTH_IS_LATE, WORSE_THAN_A_CONSTANT, DIFFERS_FROM_SOURCE]
        fatal += [POOR_COVERAGE, OVERCONFIDENT] if self.is_calibrated else []
        return [each.kind for each in self.findings if each.kind in fatal]

    @property
    def passed(self) -> bool:
        return self.has_sound_variance and not self.failures

    def to_dict(self) -> dict[str, Any]:
        """Return what `edgemp audit --json` prints."""
        findings = [asdict(found) | {"message": found.message} for found in self.findings]
        return {"passed": self.passed} | asdict(self) | {"findings": findings}


@dataclass(frozen=True, eq=False)
class Evidence:
    """These are the arrays from which a report's charts are drawn."""

    outputs: Outputs
    log: ScreenedLog
    raw: Predictions | None = None
    """These are the moments of a bundle that has no calibrated variance. The findings are drawn from them."""
    monte_carlo: Predictions | None = None
    methods: Mapping[str, Predictions] = field(default_factory=dict)
    """These are on the rows of `monte_carlo`."""
    residuals: Residuals | None = None
    """These are on the rows that were judged."""
    log_residuals: Residuals | None = None
    """These are on all the log's usable rows, as the monitor would meet them."""
