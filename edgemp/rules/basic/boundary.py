"""Take the caller's inputs, and hand over results with their status."""

import math

from edgemp.rules.language import Const, In, Out, is_finite
from edgemp.status import Status


def read_inputs(status: int, width: int, stride: int, x: In, mean: Out) -> int:
    for i in range(width):
        mean[i] = x[i]
        if not is_finite(x[i]):
            status |= Status.NOT_FINITE
    for i in range(width, stride):
        mean[i] = 0.0
    return status


def read_noise(status: int, width: int, noise: In, step: int, variance: Out) -> int:
    """Read the sensors' variances, from a vector or from a matrix's diagonal."""
    for i in range(width):
        variance[i] = noise[i * step]
        if not is_finite(variance[i]) or variance[i] < 0.0:
            status |= Status.NOT_FINITE
    return status


def any_noise(width: int, variance: In) -> bool:
    found = False
    for i in range(width):
        if variance[i] > 0.0:
            found = True
    return found


def require_noise(status: int, width: int, variance: In | None) -> int:
    if variance is None:
        status |= Status.NO_UNCERTAINTY
    else:
        status |= 0 if any_noise(width, variance) else Status.NO_UNCERTAINTY
    return status


def refuse(status: int) -> int:
    return status | Status.NOT_FINITE


def check_finite(status: int, count: int, values: In) -> int:
    for i in range(count):
        if not is_finite(values[i]):
            status |= Status.NOT_FINITE
    return status


def check_domain(status: int, rows: int, width: int, stride: int, outside: In) -> int:
    """Flags, unlike NaNs, survive -ffast-math and the layers that follow."""
    for row in range(rows):
        for i in range(width):
            if outside[row * stride + i] > 0.0:
                status |= Status.NOT_FINITE
    return status


def deliver(status: int, outputs: int, full: Const[bool], mean_in: In, spread_in: In, mean: Out, spread: Out) -> int:
    """Write the results. Those that cannot be used get infinite variances, so that a limit test fails safe."""
    size = outputs * outputs if full else outputs
    step = outputs + 1 if full else 1
    for i in range(size):
        spread[i] = spread_in[i]
        if not is_finite(spread_in[i]):
            status |= Status.NOT_FINITE
    for i in range(outputs):
        mean[i] = mean_in[i]
        if not is_finite(mean_in[i]) or spread_in[i * step] < 0.0:
            status |= Status.NOT_FINITE
    if status & (Status.NOT_FINITE | Status.NO_UNCERTAINTY) != 0:
        infinity = math.inf  # C reads it through a volatile, so no compiler would take it out of the loop.
        for i in range(size):
            spread[i] = infinity if i % step == 0 else 0.0
    if status & Status.NOT_FINITE != 0:
        status = Status.NOT_FINITE
        unknown = math.nan
        for i in range(outputs):
            mean[i] = unknown
    return status


def no_variance(outputs: int, step: int, spread: Out) -> None:
    """A method that knows no variance gives infinity, so that a limit test fails safe."""
    infinity = math.inf
    for i in range(outputs):
        spread[i * step] = infinity


def deliver_jacobian(status: int, outputs: int, width: int, stride: int, slopes: In, jacobian: Out) -> None:
    for row in range(outputs):
        for i in range(width):
            jacobian[row * width + i] = math.nan if status == Status.NOT_FINITE else slopes[row * stride + i]
