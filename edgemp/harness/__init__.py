"""Run a bundle on a target: check it against the reference, and time it."""

from edgemp.harness.benchmark import Benchmark, bench
from edgemp.harness.verification import Verification, verify

__all__ = ["Benchmark", "Verification", "bench", "verify"]
