"""Time calls one by one, so that the tail is not averaged away."""

import itertools
import re
import time
from dataclasses import dataclass

import numpy as np

from edgemp.errors import EdgempError
from edgemp.harness.device import CYCLES, INSTRUCTIONS, MAX_TIMED_CALLS, NANOSECONDS, Device
from edgemp.support.arrays import Float32, Float64

MOST_ROWS = 32
MOST_CALLS = 10_000
SECONDS = 1.0
"""Timing stops at MOST_CALLS or after this long, once every row has had its turn."""

_BURST_SECONDS = 0.05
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
            raise EdgempError(
                f"The deadline is in {self.unit}, but this target counts {unit}. Give it as a number of {unit}."
            )


def time_device(device: Device, rows: Float32) -> Timing:
    rows = rows[:MOST_ROWS]
    if device.unit == INSTRUCTIONS:  # the same every time
        durations = np.concatenate([device.time(x, 1) for x in rows])
    else:
        durations = _sample(device, rows)
    if not durations.any():
        raise EdgempError("The target's clock does not run, or is too coarse. Check its edgemp_port_clock.")
    median, p99, longest = (round(value) for value in np.quantile(durations, [0.5, 0.99, 1], method="higher"))
    return Timing(median, p99, longest, len(durations))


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
