"""The rows that a header's self-test predicts, and what the reference expects of them."""

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.compiler.c.weights import CArray
from edgemp.methods import Method
from edgemp.reference.guard import strange_rows
from edgemp.reference.monitor import trial_alarms

TEST_ROWS = 4


def selftest_tables(bundle: Bundle, method: Method) -> list[CArray]:
    rows = np.resize(bundle.test_inputs, (TEST_ROWS, bundle.inputs))  # a bundle with fewer repeats them
    if bundle.guard:
        rows[-1] = strange_rows(bundle.test_inputs)[-1]
    expected = reference.expected(bundle, rows, method)
    std, largest = np.sqrt(expected.variance), np.finfo(np.float32).max
    bounds = [
        expected.mean - expected.mean_tolerance,
        expected.mean + expected.mean_tolerance,
        np.maximum(std - expected.std_tolerance, 0) ** 2,
        (std + expected.std_tolerance) ** 2,
    ]
    limit = bundle.monitor_limit(method.name)
    return [
        CArray.of("test_inputs", rows),
        CArray.of("test_bounds", np.nan_to_num(np.stack(bounds, -1)).clip(-largest, largest).astype(np.float32)),
        CArray.of("test_statuses", np.stack([expected.status, expected.borderline], -1).astype(np.uint8)),
        *([CArray.of("test_alarms", np.array([trial_alarms(limit)], np.uint8))] if limit else []),
    ]
