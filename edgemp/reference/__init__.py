"""The reference is float64 NumPy, written apart from the rules so that it can catch their mistakes."""

from edgemp.reference.expectation import Expected, expected
from edgemp.reference.sampling import plain
from edgemp.reference.tolerance import tolerances_for

__all__ = ["Expected", "expected", "plain", "tolerances_for"]
