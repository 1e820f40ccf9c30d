"""The rows that a header's self-test predicts, and what the reference expects of them."""

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.compiler.c.weights import CArray
from edgemp.methods import Method
from edgemp.reference.guard import strange_rows
from edgemp.reference.monitor import trial_alarms

_MOST_ROWS = 4
_FLOATS = 1024
"""A model with many inputs or outputs gets fewer rows, so that they take about this many floats of flash at most."""


def selftest_rows(bundle: Bundle) -> int:
    """A guarded bundle's last row is meant to set off the guard. With a state, the rows are one short run."""
    affordable = _FLOATS // (bundle.inputs + 4 * bundle.outputs)
    if bundle.network.has_state:
        return int(np.clip(affordable, 3, 2 * _MOST_ROWS))
    return int(np.clip(affordable, 2 if bundle.guard else 1, _MOST_ROWS))


def selftest_tables(bundle: Bundle, method: Method) -> list[CArray]:
    # A bundle with fewer rows repeats them.
    rows = np.resize(bundle.test_inputs, (selftest_rows(bundle), bundle.inputs))
    if bundle.guard:
        rows[-1] = strange_rows(bundle.test_inputs)[-1]
    expected = reference.expected(bundle, rows, method)
    std = np.sqrt(np.nan_to_num(expected.variance, posinf=0))  # An infinite variance needs no bounds.
    lowest_and_highest = [
        expected.mean - expected.mean_tolerance,
        expected.mean + expected.mean_tolerance,
        np.maximum(std - expected.std_tolerance, 0) ** 2,
        (std + expected.std_tolerance) ** 2,
    ]
    largest = np.finfo(np.float32).max
    bounds = np.nan_to_num(np.stack(lowest_and_highest, -1)).clip(-largest, largest).astype(np.float32)
    limit = bundle.monitor_limit(method.name)
    return [
        CArray.of("test_inputs", rows),
        CArray.of("test_bounds", bounds),
        CArray.of("test_statuses", np.stack([expected.status, expected.borderline], -1).astype(np.uint8)),
        *([CArray.of("test_alarms", np.array([trial_alarms(limit)], np.uint8))] if limit else []),
    ]
