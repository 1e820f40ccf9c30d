"""A bundle's Numba functions: the planned entry points, behind checks that keep them inside their arrays."""

import zlib
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numba import types

from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import CACHE_LINE, InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.numba.jit import Native, jit
from edgemp.compiler.numba.printer import module_text
from edgemp.compiler.numba.teamwork import SHARED_BATCH, SharedBatch, arrive, claim, leave
from edgemp.compiler.plan import memory
from edgemp.compiler.plan.entries import Planner
from edgemp.errors import EdgempError
from edgemp.methods import Method
from edgemp.support.arrays import Float32

_CLAIMED_MULTIPLY_ADDS = 100_000  # enough work that threads seldom contend for the counter


class Kernels:
    def __init__(self, bundle: Bundle, method: Method, instruction_set: InstructionSet) -> None:
        planner = Planner(bundle, method, instruction_set)
        entries = [planner.predict(), planner.linearize(takes_variance=True), *filter(None, [planner.predict_block()])]
        self.weights, positions = packed(ir.constants(entries))
        code = [Native.of(module_text(entry, instruction_set, positions)) for entry in entries]
        predict, self._linearize, *block = code
        # The first weight is a stamp, so that a function never runs on weights that were packed for another.
        self.weights[0] = stamp = zlib.crc32(repr(code).encode()) % 2**24
        self._sizes = {"D": bundle.inputs, "K": bundle.outputs, "STAMP": stamp, "WEIGHTS": len(self.weights)}
        rows = instruction_set.batch_rows if block else 1
        blocks = 1 + _CLAIMED_MULTIPLY_ADDS // (rows * bundle.network.multiply_adds + 1000)
        self._sizes |= {"WORKSPACE": memory.workspace_size(entries), "ROWS": rows, "CLAIM": rows * blocks}

        self.predict = self._jit(_predict, (_in(1), _out(1), _out(1)), PREDICT=predict)
        loaded = Native(predict.symbol)
        parameters = SHARED_BATCH, _in(2), _out(2), _out(2), _STATUSES
        self.predict_rows = self._jit(_predict_rows, parameters, PREDICT=loaded, BLOCK=block[0] if block else loaded)

    @cached_property
    def linearize_rows(self) -> Any:
        inputs = SHARED_BATCH, _in(2), types.Optional(_in(2)), types.Optional(_in(3))
        results = _out(2), _out(3), types.Optional(_out(3)), _STATUSES
        return self._jit(_linearize_rows, inputs + results, LINEARIZE=self._linearize)

    @cached_property
    def linearize(self) -> Any:
        parameters = _in(1), types.Optional(_in(2)), _out(1), _out(2), types.Optional(_out(2))
        return self._jit(_linearize, parameters, LINEARIZE=self._linearize)

    def new_workspace(self) -> Float32:
        return aligned_zeros(self._sizes["WORKSPACE"])

    def _jit(self, template: Any, parameters: tuple[Any, ...], **code: Native) -> Any:
        batched = template in (_predict_rows, _linearize_rows)
        return jit(template, (_in(1), _out(1), *parameters), {**self._sizes, **code}, nogil=batched)


def packed(constants: list[ir.Constant]) -> tuple[Float32, dict[ir.Constant, int]]:
    """One array with each constant at the start of a cache line, and the first line left free."""
    lines = (-(-constant.values.nbytes // (4 * CACHE_LINE)) * CACHE_LINE for constant in constants)
    *starts, size = accumulate(lines, initial=CACHE_LINE)
    weights, positions = aligned_zeros(size), dict(zip(constants, starts, strict=True))
    for constant, start in positions.items():
        weights[start:].view(constant.values.dtype)[: constant.values.size] = constant.values
    return weights, positions


def aligned_zeros(size: int) -> Float32:
    spare = np.zeros(size + CACHE_LINE, np.float32)
    start = -spare.ctypes.data // 4 % CACHE_LINE
    return spare[start : start + size]


def _in(dimensions: int) -> Any:
    return types.Array(types.float32, dimensions, "C", readonly=True)


def _out(dimensions: int) -> Any:
    return types.Array(types.float32, dimensions, "C")


_STATUSES = types.Array(types.int32, 1, "C")

# The functions below are templates. `jit` gives each copy its own values for these names.
D = K = WEIGHTS = WORKSPACE = STAMP = ROWS = CLAIM = 0
PREDICT: Any = None
BLOCK: Any = None
LINEARIZE: Any = None


def _predict(weights: Float32, workspace: Float32, x: Float32, mean: Float32, variance: Float32) -> Any:
    if len(weights) != WEIGHTS or weights[0] != STAMP or len(workspace) < WORKSPACE:
        raise EdgempError("A kernel needs the `weights` and a `new_workspace()` of the predictor that it came from.")
    if len(x) != D or len(mean) != K or len(variance) != K:
        raise EdgempError("x needs one value for each input, and mean and variance one for each output.")
    return PREDICT((weights, workspace, x, mean, variance))


def _linearize(
    weights: Float32, workspace: Float32, x: Float32, noise: Any, mean: Float32, covariance: Float32, jacobian: Any
) -> Any:
    if len(weights) != WEIGHTS or weights[0] != STAMP or len(workspace) < WORKSPACE:
        raise EdgempError("A kernel needs the `weights` and a `new_workspace()` of the predictor that it came from.")
    if len(x) != D or len(mean) != K or covariance.shape != (K, K):
        raise EdgempError("For d inputs and k outputs, x needs the shape (d,), mean (k,) and covariance (k, k).")
    if (noise is not None and noise.shape != (D, D)) or (jacobian is not None and jacobian.shape != (K, D)):
        raise EdgempError("For d inputs and k outputs, input_covariance needs the shape (d, d) and jacobian (k, d).")
    return LINEARIZE((weights, workspace, x, None, noise, mean, covariance, jacobian))


# Threads that share a batch each make the same call, and claim rows until none are left.


def _predict_rows(
    weights: Float32,
    workspace: Float32,
    batch: SharedBatch,
    x: Float32,
    mean: Float32,
    variance: Float32,
    statuses: Any,
) -> Any:
    """`statuses` comes as zeros. A block with any other status is done again, row by row."""
    arrive(batch)
    while True:
        first = claim(batch, CLAIM)
        if first >= len(x):
            return leave(batch)
        for start in range(first, min(first + CLAIM, len(x)), ROWS):
            stop = min(start + ROWS, len(x))
            if stop - start < ROWS or BLOCK((weights, workspace, x[start], mean[start], variance[start])):
                for i in range(start, stop):
                    statuses[i] = PREDICT((weights, workspace, x[i], mean[i], variance[i]))


def _linearize_rows(
    weights: Float32,
    workspace: Float32,
    batch: SharedBatch,
    x: Float32,
    input_variance: Any,
    input_covariance: Any,
    mean: Float32,
    covariance: Float32,
    jacobian: Any,
    statuses: Any,
) -> Any:
    arrive(batch)
    while True:
        i = claim(batch, 1)
        if i >= len(x):
            return leave(batch)
        variance = None if input_variance is None else input_variance[i]
        noise = None if input_covariance is None else input_covariance[min(i, len(input_covariance) - 1)]
        slopes = None if jacobian is None else jacobian[i]
        statuses[i] = LINEARIZE((weights, workspace, x[i], variance, noise, mean[i], covariance[i], slopes))
