"""The rows that a header's self-test predicts, and what the reference expects of them."""

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.compiler.c.weights import Table
from edgemp.methods import Method
from edgemp.status import Status

TEST_ROWS = 4


def selftest_tables(bundle: Bundle, method: Method) -> list[Table]:
    rows = np.resize(bundle.test_inputs, (TEST_ROWS, bundle.inputs))  # a bundle with fewer repeats them
    expected = reference.expected(bundle, rows, method)
    std, largest = np.sqrt(expected.variance), np.finfo(np.float32).max
    bounds = [
        expected.mean - expected.mean_tolerance,
        expected.mean + expected.mean_tolerance,
        np.maximum(std - expected.std_tolerance, 0) ** 2,
        (std + expected.std_tolerance) ** 2,
    ]
    return [
        Table.of("test_inputs", rows),
        Table.of("test_bounds", np.nan_to_num(np.stack(bounds, -1)).clip(-largest, largest).astype(np.float32)),
        Table.of("test_statuses", (expected.status & (Status.NOT_FINITE | Status.NO_UNCERTAINTY)).astype(np.uint8)),
    ]
