"""What an audit returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from edgemp.support.arrays import Float32
from edgemp.trust.agreement import MethodScore, Recommendation, Tolerance
from edgemp.trust.coverage import Accuracy, Residuals
from edgemp.trust.findings import Finding
from edgemp.trust.moments import Predictions
from edgemp.trust.outputs import Outputs


@dataclass(frozen=True)
class AuditReport:
    """`methods` is empty if there is no noise to sample, or if Monte Carlo found no spread."""

    passed: bool
    """The default method gives a variance, and is within tolerance of Monte Carlo."""
    rows: int
    findings: list[Finding]
    sampled_rows: int = 0
    """How many of the rows Monte Carlo ran on, with `masks` masks each."""
    masks: int = 0
    methods: Mapping[str, MethodScore] = field(default_factory=dict)
    tolerance: Tolerance | None = None
    recommended: Recommendation | None = None
    nominal_coverage: float | None = None
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)
    """By output, for the default method with any calibration. Empty without true values."""
    apart_share: float = 0
    """Of the sampled entries, those where MC's std is about 0. They count only in each method's `apart_error`."""

    def to_dict(self) -> dict[str, Any]:
        """What `edgemp audit --json` prints."""
        return asdict(self) | {"findings": [asdict(found) | {"message": found.message} for found in self.findings]}


@dataclass(frozen=True, eq=False)
class Evidence:
    """The arrays behind a report, for its figures."""

    outputs: Outputs
    raw: Predictions | None = None
    """The model's own moments, without any calibration: what the findings are drawn from."""
    monte_carlo: Predictions | None = None
    methods: Mapping[str, Predictions] = field(default_factory=dict)
    """On the rows of `monte_carlo`."""
    residuals: Residuals | None = None
    monitor_limit: float | None = None
    inputs: Float32 | None = None
    """Every row, in order."""
