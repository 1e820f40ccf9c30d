"""Time calls one by one, so that the tail is not averaged away."""

import itertools
import re
import time
from dataclasses import dataclass

import numpy as np

from edgemp.errors import EdgempError
from edgemp.harness.comparison import input_scale
from edgemp.harness.device import CYCLES, INSTRUCTIONS, MAX_TIMED_CALLS, NANOSECONDS, Device, Memory
from edgemp.support.arrays import Float32, Float64, as_float32

MOST_CALLS = 10_000
SECONDS = 1.0
"""Timing stops at MOST_CALLS or after this long, once every row has had its turn."""

_BURST_SECONDS = 0.05
_DISTANCES = np.geomspace(2, 2000, 19)
"""The unusual rows lie this many standard deviations from the data."""
_SUFFIXES = {"ns": 1, "us": 1e3, "\N{MICRO SIGN}s": 1e3, "\N{GREEK SMALL LETTER MU}s": 1e3, "ms": 1e6, "s": 1e9}
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(\w*)\s*")


@dataclass(frozen=True)
class Timing:
    median: int
    p99: int
    max: int
    calls: int


@dataclass(frozen=True)
class Deadline:
    amount: float
    unit: str | None
    """None stands for whatever the target counts."""

    @classmethod
    def parse(cls, text: str) -> "Deadline":
        match = _QUANTITY.fullmatch(text)
        if match and 0 < (amount := float(match[1])) < np.inf:
            if match[2] in _SUFFIXES:
                return cls(amount * _SUFFIXES[match[2]], NANOSECONDS)
            if match[2] in ("", CYCLES, INSTRUCTIONS):
                return cls(amount, match[2] or None)
        raise EdgempError(f"Cannot read the deadline {text!r}. Write 250us, 1.5ms, or a number in the target's unit.")

    def check_unit(self, unit: str) -> None:
        if self.unit not in (None, unit):
            given = "a time" if self.unit == NANOSECONDS else f"in {self.unit}"
            raise EdgempError(f"The deadline is {given}, but this target counts {unit}. Give it as a number of {unit}.")


def time_device(device: Device, rows: Float32) -> Timing:
    """The median and the 99th percentile are of `rows`. The maximum also covers rows that take the slow branches."""
    exact = device.unit == INSTRUCTIONS
    usual = np.concatenate([device.time(x, 1) for x in rows]) if exact else _sample(device, rows)
    if not usual.any():
        raise EdgempError("The target's clock does not run, or is too coarse. Check its edgemp_port_clock.")
    unusual = [device.time(x, 1 if exact else 2)[-1] for x in unusual_rows(rows)]
    median, p99 = np.quantile(usual, [0.5, 0.99], method="higher")
    return Timing(round(median), round(p99), round(max(usual.max(), *unusual)), len(usual) + len(unusual))


def unusual_rows(rows: Float32) -> Float32:
    """Make rows that take the slow branches.

    Far from the data, variances are wide, guards fire and fewer units are 0. A NaN takes the fail-safe path.
    """
    offsets = _DISTANCES[:, None] * np.random.default_rng(0).normal(size=(len(_DISTANCES), rows.shape[1]))
    far = rows.mean(axis=0, dtype=np.float64) + input_scale(rows) * offsets
    return as_float32(np.vstack([far, np.append(rows[0, :-1], np.nan)]), "rows")


def worst_memory(device: Device, rows: Float32) -> Memory:
    return device.memory(np.vstack([rows, unusual_rows(rows)]))


def _sample(device: Device, rows: Float32) -> Float64:
    bursts: list[Float64] = []
    calls, start = 2, time.monotonic()
    for x in itertools.cycle(rows):
        burst_start = time.monotonic()
        # The first call of a burst pays for the harness's own traffic, which woke the process or emptied the caches.
        bursts.append(device.time(x, calls)[1:])
        if time.monotonic() - burst_start < _BURST_SECONDS:
            calls = min(2 * calls, MAX_TIMED_CALLS)
        enough = sum(map(len, bursts)) >= MOST_CALLS or time.monotonic() - start > SECONDS
        if enough and len(bursts) >= len(rows):
            break
    return np.concatenate(bursts)
