"""What `deploy` found."""

from dataclasses import dataclass

from edgemp import harness
from edgemp.bundle import Bundle
from edgemp.deployment.candidates import Candidate
from edgemp.deployment.faults import Fault, GuardTrial
from edgemp.deployment.request import Request
from edgemp.emit.headers import header_for
from edgemp.emit.targets import Target
from edgemp.methods import Method
from edgemp.trust.results import AuditReport, Evidence


@dataclass(frozen=True, eq=False)
class Deployment:
    source: Bundle
    request: Request
    processor: Target
    candidates: list[Candidate]
    skipped: dict[str, str]
    """For each candidate or step that was passed over, this gives the reason."""
    best: Candidate | None
    """This is the build that is kept, or else the one that came nearest. It is None if none could be built."""
    audit: AuditReport
    evidence: Evidence
    guard_trial: GuardTrial | None
    faults: list[Fault]
    verification: harness.Verification | None = None
    """Only a build that fits, agrees with the source model and has no faults is verified."""

    @property
    def passed(self) -> bool:
        return self.verification is not None and self.verification.passed

    def header(self, name: str) -> str:
        assert self.best is not None
        method, predict_only = Method(self.best.method), not self.request.linearize
        return header_for(self.best.bundle, method, self.processor, name, predict_only=predict_only).text
