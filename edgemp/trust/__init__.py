"""Judge a bundle's uncertainty against Monte Carlo and against real data, and calibrate it."""

from edgemp.trust.auditing import audit
from edgemp.trust.calibrating import calibrate
from edgemp.trust.results import AuditReport

__all__ = ["AuditReport", "audit", "calibrate"]
