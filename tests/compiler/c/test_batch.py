import numpy as np
import pytest

from edgemp import Status, reference
from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.methods import Method
from tests.networks import calibrated, mlp

BUNDLE = calibrated(mlp((3, 12, 9, 3)))


@pytest.mark.parametrize(
    ("method", "instruction_set", "flags"),
    [
        ("diagonal", "scalar", []),
        ("diagonal", host_instruction_set().name, []),
        ("diagonal", "scalar", ["-DNET_PREDICT_ONLY"]),
        ("skew", "scalar", []),
    ],
)
def test_each_row_gets_its_own_result_and_status(build_header, method, instruction_set, flags):
    batch = build_header(BUNDLE, Method(method), instruction_set, flags).library.batch
    x = np.random.default_rng(0).uniform(-2, 2, (39, 3)).astype(np.float32)
    x[13, 0], x[17, 1] = np.nan, 5
    expected = reference.expected(BUNDLE, x, Method(method))
    mean, variance, statuses = x.copy(), np.zeros_like(x), np.full(len(x), -1, np.intc)

    assert batch(0, None, None, None, None) == 0
    every_status = batch(
        len(x), mean.ctypes, mean.ctypes, variance.ctypes, statuses.ctypes
    )  # in place, as in a rollout
    assert every_status == Status.NOT_FINITE | Status.INPUT_OUT_OF_RANGE
    assert np.array_equal(statuses, expected.status)
    np.testing.assert_allclose(mean, expected.mean, atol=1e-3)
    np.testing.assert_allclose(variance, expected.variance, rtol=0.01)
