import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.harness import timing
from edgemp.harness.timing import Deadline, time_device

ROWS = np.arange(4, dtype=np.float32)[:, None]


class Scripted:
    """A device whose calls take 100 + x on `ROWS`, but 9,999 when cold, and 5,000 once in fifty."""

    unit = "ns"

    def __init__(self):
        self.stalls = itertools.cycle([False] * 49 + [True])

    def time(self, x, calls):
        usual = 100 + x[0] if x[0] in ROWS else 100
        return np.array([9_999.0, *(5_000 if next(self.stalls) else usual for _ in range(calls - 1))])


def test_the_tail_is_kept_and_the_harness_own_cold_call_is_not(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", np.inf)
    found = time_device(Scripted(), ROWS)
    assert found.median in (101, 102)
    assert (found.p99, found.max) == (5_000, 5_000)
    assert found.calls >= timing.MOST_CALLS


def test_every_row_has_a_turn_however_slow_the_device(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0)
    device = Scripted()
    device.stalls = itertools.repeat(False)
    assert time_device(device, ROWS).max == 103


@pytest.mark.parametrize("unit", ["ns", "instructions"])
@pytest.mark.parametrize("is_slow", [lambda x: 10 < abs(x) < 100, np.isnan], ids=["far out", "NaN"])
def test_slow_branches_count_in_the_maximum_alone(monkeypatch, unit, is_slow):
    monkeypatch.setattr(timing, "SECONDS", 0)
    device = SimpleNamespace(unit=unit, time=lambda x, calls: np.full(calls, 700.0 if is_slow(x[0]) else 100.0))
    found = time_device(device, ROWS)
    assert (found.median, found.p99, found.max) == (100, 100, 700)


def test_a_clock_that_stands_still_is_an_error():
    device = Scripted()
    device.time = lambda x, calls: np.zeros(calls)
    with pytest.raises(EdgempError, match="clock does not run"):
        time_device(device, ROWS)


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("250us", 250e3, "ns"),
        ("250 µs", 250e3, "ns"),
        ("1.5ms", 1.5e6, "ns"),
        ("2e4", 2e4, None),
        ("300 cycles", 300, "cycles"),
    ],
)
def test_deadlines_are_read(text, amount, unit):
    assert Deadline.parse(text) == Deadline(amount, unit)


@pytest.mark.parametrize("text", ["", "0", "-1ms", "nan", "inf", "1e999", "1,000", "3 weeks"])
def test_other_deadlines_are_refused(text):
    with pytest.raises(EdgempError, match="deadline"):
        Deadline.parse(text)
