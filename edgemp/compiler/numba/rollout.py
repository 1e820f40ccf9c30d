"""The compiled loop that feeds a model's outputs back in, and carries their covariance from step to step.

With F the next state's Jacobian in the state, each step is P <- F P F.T + Q. Q is what the step itself adds.
"""

import math
from functools import cache
from typing import Any

from numba import types

from edgemp.compiler.numba import shared_batch
from edgemp.compiler.numba.jit import call_address, jit, jitable
from edgemp.compiler.numba.shared_batch import SharedBatch, arrive, claim, leave
from edgemp.compiler.numba.wrappers import floats
from edgemp.status import Status
from edgemp.support.arrays import Float32

_NOT_FINITE = int(Status.NOT_FINITE)


@cache
def rollout_kernel() -> Any:
    """Compile `_each_start`, which serves every model."""
    memory = floats(1, readonly=True), floats(1), shared_batch.NUMBA_TYPE
    given = floats(3, readonly=True), floats(2, readonly=True), floats(3, readonly=True)
    results = floats(3), floats(4), types.Array(types.int32, 2, "C")
    model = types.intp, types.boolean, floats(1, readonly=True), types.Optional(floats(2, readonly=True))
    scratch = floats(1), floats(2), floats(2), floats(3)
    return jit(_each_start, (*memory, *given, *results, types.float32, *model, *scratch), {}, nogil=True)


def _each_start(
    weights: Float32,
    workspace: Float32,
    batch: SharedBatch,
    controls: Float32,
    starts: Float32,
    start_covariances: Float32,
    means: Float32,
    covariances: Float32,
    statuses: Any,
    skip: float,
    linearize: int,
    spreads_inputs: bool,
    sensor_variance: Float32,
    long_run_covariance: Any,
    x: Float32,
    input_covariance: Float32,
    jacobian: Float32,
    products: Float32,
) -> Any:
    """`skip` is 1 if the model gives the state's change, and otherwise 0. `linearize` is that entry point's address.

    With `spreads_inputs`, P is given to `linearize` as its input covariance, so that the mean and F are averages over
    the state's spread. Otherwise they are taken at the state's mean, as in an extended Kalman filter. The last four
    arrays are scratch, and come as zeros.
    """
    k, d = jacobian.shape
    arrive(batch)
    for i in range(k, d):
        input_covariance[i, i] = sensor_variance[i]
    while True:
        row = claim(batch, 1)
        if row >= len(means):
            return leave(batch)
        mean = starts[min(row, len(starts) - 1)]
        covariance = start_covariances[min(row, len(start_covariances) - 1)]
        status, has_variance = 0, True
        for step in range(means.shape[1]):
            for i in range(d):
                x[i] = mean[i] if i < k else controls[row, step, i - k]
            new_mean, new_covariance = means[row, step], covariances[row, step]
            _fill_input_covariance(input_covariance, covariance, sensor_variance)
            noise = input_covariance if spreads_inputs and has_variance else None
            status |= call_address(linearize, (weights, workspace, x, None, noise, new_mean, new_covariance, jacobian))

            has_variance = has_variance and math.isfinite(new_covariance[0, 0])
            if has_variance:
                if long_run_covariance is not None and step > 0:
                    _let_errors_persist(new_covariance, long_run_covariance, x)
                if not _add_carried(new_covariance, covariance, jacobian, skip, spreads_inputs, products):
                    status, has_variance = _NOT_FINITE, False
            for i in range(k):
                new_mean[i] += skip * mean[i]
                if not math.isfinite(new_mean[i]):
                    status, has_variance = _NOT_FINITE, False
            if status & _NOT_FINITE:
                status = _NOT_FINITE
                for i in range(k):
                    new_mean[i] = math.nan
            if not has_variance:
                _make_infinite(new_covariance)
            statuses[row, step] = status
            mean, covariance = new_mean, new_covariance


@jitable  # type: ignore[untyped-decorator]
def _fill_input_covariance(input_covariance: Float32, covariance: Float32, sensor_variance: Float32) -> None:
    for i in range(len(covariance)):
        for j in range(len(covariance)):
            input_covariance[i, j] = covariance[i, j]
        input_covariance[i, i] += sensor_variance[i]


@jitable  # type: ignore[untyped-decorator]
def _let_errors_persist(added: Float32, long_run_covariance: Float32, std: Float32) -> None:
    """Replace Q with D L D, where D holds its standard deviations. `std` is scratch."""
    for i in range(len(added)):
        std[i] = math.sqrt(added[i, i])
    for i in range(len(added)):
        for j in range(len(added)):
            added[i, j] = std[i] * long_run_covariance[i, j] * std[j]


@jitable  # type: ignore[untyped-decorator]
def _add_carried(
    result: Float32, covariance: Float32, jacobian: Float32, skip: float, holds_jpj: bool, products: Float32
) -> bool:
    """Add F P F.T to `result`, where F = J + skip I, and return whether the sum is finite.

    If `linearize` was given P, then `result` already holds J P J.T. Each variance is kept from falling below that of
    F P F.T alone, which rounding or a fitted correction could otherwise cause.
    """
    k, jp, pj, jpj = len(result), products[0], products[1], products[2]
    _multiply(jacobian, covariance, jp)
    for i in range(k):
        for j in range(k):
            pj[i, j] = jp[j, i]
    _multiply(jacobian, pj, jpj)
    is_finite = True
    for i in range(k):
        for j in range(i + 1):
            added = result[i, j] - jpj[i, j] if holds_jpj else result[i, j]
            carried = jpj[i, j] + skip * (covariance[i, j] + jp[i, j] + jp[j, i])
            is_finite &= math.isfinite(added + carried)
            result[i, j] = result[j, i] = max(added, 0) + max(carried, 0) if i == j else added + carried
    return is_finite


@jitable  # type: ignore[untyped-decorator]
def _multiply(jacobian: Float32, matrix: Float32, product: Float32) -> None:
    """Only the Jacobian's first columns, which are those of the state, take part."""
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            product[i, j] = 0
        for inner in range(len(matrix)):
            slope = jacobian[i, inner]
            for j in range(len(matrix)):
                product[i, j] += slope * matrix[inner, j]


@jitable  # type: ignore[untyped-decorator]
def _make_infinite(covariance: Float32) -> None:
    for i in range(len(covariance)):
        for j in range(len(covariance)):
            covariance[i, j] = math.inf if i == j else 0
