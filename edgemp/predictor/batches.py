"""Run many rows through a bundle's kernels, on several threads."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.compiler.numba.kernels import Kernels
from edgemp.compiler.numba.shared_batch import SharedBatch
from edgemp.predictor.thread_pool import ThreadPool
from edgemp.support.arrays import Float32

Statuses = NDArray[np.int32]

_WORTH_A_THREAD = 2_000_000
"""This many multiply-adds take about as long as waking a thread."""
_CHUNK = 200_000_000
"""Python sees Ctrl-C only between calls of a kernel, so a call gives each thread about this many multiply-adds."""
_COVARIANCE_FLOATS = 2**22
"""When only their diagonals are wanted, covariances are held this many floats at a time."""


class Batches:
    def __init__(self, kernels: Kernels, threads: int, multiply_adds: int, block_rows: int) -> None:
        """One row takes about `multiply_adds`, and the kernels take `block_rows` rows together."""
        self._kernels, self._threads, self._outputs = kernels, threads, kernels.sizes["outputs"]
        self._rows_per_thread = 1 + _WORTH_A_THREAD // multiply_adds
        # A chunk is made of whole blocks, so that no result's last digit depends on where a batch was cut.
        self._chunk_rows = threads * block_rows * (1 + _CHUNK // (block_rows * multiply_adds))
        self._pool, self._per_thread = ThreadPool(threads), threading.local()

    def predict(
        self, x: Float32, input_variance: Float32 | None, input_covariance: Float32 | None
    ) -> tuple[Float32, Float32, Statuses]:
        shape = len(x), self._outputs
        mean, variance, statuses = np.empty(shape, np.float32), np.empty(shape, np.float32), np.zeros(len(x), np.int32)
        if input_variance is None and input_covariance is None:
            self._share(self._kernels.variance_rows, (x, mean, variance, statuses), self._chunk_rows)
            return mean, variance, statuses
        count = max(1, _COVARIANCE_FLOATS // self._outputs**2)
        for start in range(0, len(x), count):
            part = slice(start, start + count)
            given = _cut((x, input_variance, input_covariance), part)
            (mean[part], covariance), statuses[part] = self.linearize(*given, with_jacobian=False)
            variance[part] = np.diagonal(covariance, axis1=1, axis2=2)
        return mean, variance, statuses

    def linearize(
        self, x: Float32, input_variance: Float32 | None, input_covariance: Float32 | None, *, with_jacobian: bool
    ) -> tuple[list[Float32], Statuses]:
        (n, d), k = x.shape, self._outputs
        mean, covariance = np.empty((n, k), np.float32), np.empty((n, k, k), np.float32)
        jacobian = np.empty((n, k, d), np.float32) if with_jacobian else None
        statuses = np.zeros(n, np.int32)
        arrays = x, input_variance, input_covariance, mean, covariance, jacobian, statuses
        self.share_linearizing(self._kernels.covariance_rows, arrays)
        return [mean, covariance] if jacobian is None else [mean, covariance, jacobian], statuses

    def step(
        self, x: Float32, state: Float32, starts: Sequence[int], *, with_covariance: bool
    ) -> tuple[Float32, Float32, Statuses]:
        """Take the rows in order on this thread. The state is made fresh before each row that is in `starts`."""
        n, k = len(x), self._outputs
        kernel = self._kernels.covariance_rows if with_covariance else self._kernels.variance_rows
        mean, spread = np.empty((n, k), np.float32), np.empty((n, k, k) if with_covariance else (n, k), np.float32)
        statuses, fresh = np.zeros(n, np.int32), set(starts)
        cuts = sorted({*fresh, *range(0, n, self._chunk_rows // self._threads // k + 1), n})
        for start, stop in pairwise(cuts):
            if start in fresh:
                state.fill(0)
            rows = slice(start, stop)
            work = partial(self._call, kernel, (x[rows], mean[rows], spread[rows], state, statuses[rows]))
            self._pool.share(work, most_threads=1)
        return mean, spread, statuses

    def share_linearizing(self, kernel: Callable[..., bool], arrays: Sequence[Any], calls: int = 1) -> None:
        """Share a kernel that makes `calls` calls of `linearize` for each row."""
        self._share(kernel, arrays, self._chunk_rows // (calls * self._outputs) + self._threads, calls)

    def _share(self, kernel: Callable[..., bool], arrays: Sequence[Any], chunk_rows: int, calls: int = 1) -> None:
        rows = len(arrays[0])
        if rows > chunk_rows:
            for start in range(0, rows, chunk_rows):
                self._share(kernel, _cut(arrays, slice(start, start + chunk_rows)), chunk_rows, calls)
            return
        self._pool.share(partial(self._call, kernel, arrays), most_threads=rows * calls // self._rows_per_thread)

    def _call(self, kernel: Callable[..., bool], arrays: Sequence[Any], batch: SharedBatch) -> bool:
        """Each thread keeps its own workspace, and replaces it when a new entry point needs more."""
        program = self._kernels.program
        workspace: Float32 | None = getattr(self._per_thread, "workspace", None)
        if workspace is None or len(workspace) < program.workspace_size:
            workspace = self._per_thread.workspace = program.new_workspace()
        return kernel(program.weights, workspace, batch, *arrays)


def _cut(arrays: Sequence[Any], rows: slice) -> list[Any]:
    """An array of a single row, such as one covariance for all rows, stays whole."""
    return [array if array is None or len(array) == 1 else array[rows] for array in arrays]
