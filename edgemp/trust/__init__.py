"""Judge a bundle's uncertainty against Monte Carlo and against real data."""

from edgemp.trust.auditing import audit
from edgemp.trust.results import AuditReport

__all__ = ["AuditReport", "audit"]
