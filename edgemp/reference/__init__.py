"""The desktop truth: float64 NumPy, written apart from the rules so that it can catch their mistakes."""

from edgemp.reference.sampling import plain

__all__ = ["plain"]
