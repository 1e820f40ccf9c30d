"""The predictor, and the calls that it takes."""

import threading
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.bundle import Bundle, require_bundle
from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.compiler.numba.kernels import Kernels
from edgemp.compiler.numba.teamwork import SharedBatch
from edgemp.errors import EdgempError
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES, Method
from edgemp.predictor.monitor import Monitor
from edgemp.predictor.sensor_noise import checked_noise
from edgemp.predictor.team import Team
from edgemp.reference.masks import warn_of_idle_dropout
from edgemp.status import UNUSABLE, Status
from edgemp.support.arrays import Float32, as_float32
from edgemp.tables.columns import by_name

Statuses = NDArray[np.int32]

_MAX_THREADS = 256
_WORTH_A_THREAD = 2_000_000  # multiply-adds that take about as long as waking one
_STRETCH = 200_000_000  # multiply-adds that keep a thread busy for some hundredths of a second
_COVARIANCE_FLOATS = 2**22  # held at a time, when only their diagonals are wanted


def compile(
    bundle: Bundle, method: str | None = None, *, samples: int = DEFAULT_SAMPLES, seed: int = 0, threads: int = 1
) -> "Predictor":
    """Compile a bundle for this CPU. The predictor comes back warm.

    `method` is "skew" (the default), "adjoint", "diagonal", "mc" or "plain". `samples` and `seed` are for "mc", and
    `threads` is how many share a batch.
    """
    require_bundle(bundle)
    if not isinstance(threads, Integral) or not 1 <= threads <= _MAX_THREADS:
        raise EdgempError(f"threads must be a whole number from 1 to {_MAX_THREADS}, not {threads!r}.")
    chosen = Method(DEFAULT_METHOD if method is None else method, samples, seed)
    warn_of_idle_dropout(bundle.network, chosen, stacklevel=2)
    return _warm(bundle, chosen, int(threads))


def _warm(bundle: Bundle, method: Method, threads: int) -> "Predictor":
    predictor, x = Predictor(bundle, method, threads), bundle.test_inputs[:1].copy()
    predictor.predict_into(x[0], *np.empty((2, bundle.outputs), np.float32))
    predictor._predict_rows(x, None, None)
    predictor._linearize_rows(x, None, None, with_jacobian=True)
    return predictor


class Predictor:
    """Made by `compile`. It can be pickled, and called from several threads at once."""

    def __init__(self, bundle: Bundle, method: Method, threads: int = 1) -> None:
        """Not warm: covariances are compiled on first use, which spares tools that never ask for one."""
        self._bundle, self._method, self._threads = bundle, method, threads
        self._inputs, self._outputs, self._input_names = bundle.inputs, bundle.outputs, bundle.input_names
        passes = method.samples if method.traits.sampled else 2
        cost = passes * bundle.network.multiply_adds + 100
        self._rows_per_thread = 1 + _WORTH_A_THREAD // cost
        block = host_instruction_set().batch_rows  # a stretch is whole blocks, so that no last digit depends on it
        self._rows_per_stretch = threads * block * (1 + _STRETCH // (block * cost))
        self._kernels = Kernels(bundle, method, host_instruction_set())
        self.weights = self._kernels.weights
        """The first argument of `kernel` and `linearize_kernel`."""
        self.kernel = self._kernels.predict
        """kernel(weights, workspace, x, mean, variance) -> status, for use inside @njit functions."""
        # Threads can share this workspace, because `kernel` holds the GIL while it runs.
        self._workspace = self.new_workspace()
        self._team, self._per_thread = Team(threads), threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return _warm, (self._bundle, self._method, self._threads)

    def __repr__(self) -> str:
        return f"<Predictor {self._bundle.name!r}: {self._method.name}>"

    @property
    def linearize_kernel(self) -> Any:
        """linearize_kernel(weights, workspace, x, input_covariance, mean, covariance, jacobian) -> status

        `input_covariance` and `jacobian` may be None. It is compiled when this attribute is first read.
        """
        return self._kernels.linearize

    def new_workspace(self) -> Float32:
        """Scratch memory for the kernels. Calls that run at the same time need one each."""
        return self._kernels.new_workspace()

    def monitor(self) -> Monitor:
        """A fresh monitor, which compares this predictor's results with what was then measured."""
        return Monitor(self._bundle, self._method.name)

    def predict_into(self, x: Float32, mean: Float32, variance: Float32) -> int:
        """The control-loop call: contiguous float32 vectors, and no allocation. Check the status that it returns."""
        try:
            return self.kernel(self.weights, self._workspace, x, mean, variance)  # type: ignore[no-any-return]
        except (TypeError, ValueError, EdgempError):
            raise self._misfit(x, mean, variance) from None

    def __call__(self, x: Any, *, input_variance: Any = None, input_covariance: Any = None) -> tuple[Float32, Float32]:
        """The mean and the variance of each output, for one row (d,) or for many (n, d)."""
        rows, single = self._rows(x)
        mean, variance, statuses = self.unchecked(rows, input_variance, input_covariance)
        _require_usable(rows, statuses)
        return (mean[0], variance[0]) if single else (mean, variance)

    def covariance(
        self, x: Any, *, input_variance: Any = None, input_covariance: Any = None
    ) -> tuple[Float32, Float32]:
        """The mean and the outputs' covariance, (k, k) or (n, k, k)."""
        mean, covariance = self._linearize(x, input_variance, input_covariance, with_jacobian=False)
        return mean, covariance

    def linearize(
        self, x: Any, *, input_variance: Any = None, input_covariance: Any = None
    ) -> tuple[Float32, Float32, Float32]:
        """The mean, the covariance and the expected Jacobian, (k, d) or (n, k, d)."""
        mean, covariance, jacobian = self._linearize(x, input_variance, input_covariance, with_jacobian=True)
        return mean, covariance, jacobian

    def status(self, x: Any, *, input_variance: Any = None, input_covariance: Any = None) -> Status | Statuses:
        """The status of one row, or an array with that of each row. Bad values are reported, not raised."""
        rows, single = self._rows(x)
        statuses = self.unchecked(rows, input_variance, input_covariance)[2]
        return Status(int(statuses[0])) if single else statuses

    def unchecked(self, rows: Float32, input_variance: Any, input_covariance: Any) -> tuple[Float32, Float32, Statuses]:
        """Internal: the means, variances and statuses of rows (n, d), whether they are usable or not."""
        return self._predict_rows(rows, *checked_noise(rows, input_variance, input_covariance))

    def _rows(self, x: Any) -> tuple[Float32, bool]:
        array, d = as_float32(by_name(x, self._input_names, "x"), "x"), self._inputs
        if array.ndim not in (1, 2) or array.shape[-1] != d:
            raise EdgempError(
                f"x has shape {array.shape}, but the model takes ({d},) for one row or (n, {d}) for many."
            )
        return array.reshape(-1, d), array.ndim == 1

    def _linearize(self, x: Any, input_variance: Any, input_covariance: Any, *, with_jacobian: bool) -> list[Float32]:
        rows, single = self._rows(x)
        noise = checked_noise(rows, input_variance, input_covariance)
        results, statuses = self._linearize_rows(rows, *noise, with_jacobian=with_jacobian)
        _require_usable(rows, statuses)
        return [result[0] for result in results] if single else results

    def _predict_rows(
        self, x: Float32, input_variance: Float32 | None, input_covariance: Float32 | None
    ) -> tuple[Float32, Float32, Statuses]:
        shape = len(x), self._outputs
        mean, variance, statuses = np.empty(shape, np.float32), np.empty(shape, np.float32), np.zeros(len(x), np.int32)
        if input_variance is None and input_covariance is None:
            self._share(self._kernels.predict_rows, (x, mean, variance, statuses), self._rows_per_stretch)
            return mean, variance, statuses
        step = max(1, _COVARIANCE_FLOATS // self._outputs**2)
        for start in range(0, len(x), step):
            given, part = _cut((x, input_variance, input_covariance), start, step), slice(start, start + step)
            (mean[part], covariance), statuses[part] = self._linearize_rows(*given, with_jacobian=False)
            variance[part] = np.diagonal(covariance, axis1=1, axis2=2)
        return mean, variance, statuses

    def _linearize_rows(
        self, x: Float32, input_variance: Float32 | None, input_covariance: Float32 | None, *, with_jacobian: bool
    ) -> tuple[list[Float32], Statuses]:
        (n, d), k = x.shape, self._outputs
        mean, covariance = np.empty((n, k), np.float32), np.empty((n, k, k), np.float32)
        jacobian, statuses = np.empty((n, k, d), np.float32) if with_jacobian else None, np.zeros(n, np.int32)
        arrays = x, input_variance, input_covariance, mean, covariance, jacobian, statuses
        self._share(self._kernels.linearize_rows, arrays, self._rows_per_stretch // k + self._threads)
        return [mean, covariance] if jacobian is None else [mean, covariance, jacobian], statuses

    def _share(self, kernel: Callable[..., bool], arrays: Sequence[Any], stretch: int) -> None:
        """Python sees Ctrl-C only between calls of a kernel, so each call gets `stretch` rows at most."""
        count = len(arrays[0])
        if count > stretch:
            for start in range(0, count, stretch):
                self._share(kernel, _cut(arrays, start, stretch), stretch)
            return

        def work(batch: SharedBatch) -> bool:
            if not hasattr(self._per_thread, "workspace"):
                self._per_thread.workspace = self.new_workspace()
            return kernel(self.weights, self._per_thread.workspace, batch, *arrays)

        self._team.share(work, worth=count // self._rows_per_thread)

    def _misfit(self, x: object, mean: object, variance: object) -> EdgempError:
        wanted = {"x": (x, self._inputs), "mean": (mean, self._outputs), "variance": (variance, self._outputs)}
        for name, (array, length) in wanted.items():
            if not isinstance(array, np.ndarray):
                found = f"a {type(array).__name__}"
            elif array.dtype != np.float32 or array.shape != (length,):
                found = f"{array.dtype} of shape {array.shape}"
            elif not array.flags.c_contiguous or not array.flags.aligned:
                found = "not contiguous and aligned"
            elif name != "x" and not array.flags.writeable:
                found = "read-only"
            else:
                continue
            return EdgempError(f"{name} is {found}. predict_into needs one like np.zeros({length}, np.float32).")
        return EdgempError("predict_into needs plain NumPy arrays, and the predictor's own weights.")


def _cut(arrays: Sequence[Any], start: int, count: int) -> list[Any]:
    """Some rows of each array. One of a single row, such as a covariance for all, stays whole."""
    return [array if array is None or len(array) == 1 else array[start : start + count] for array in arrays]


def _require_usable(x: Float32, statuses: Statuses) -> None:
    if not np.count_nonzero(statuses) or not (statuses & UNUSABLE).any():
        return
    row = np.flatnonzero(statuses & UNUSABLE)[0]
    if statuses[row] & Status.NO_UNCERTAINTY:
        raise EdgempError(
            f"The prediction for row {row} has no uncertainty: the model has no dropout, and there is no sensor noise."
            ' Give input_variance or input_covariance, declare dropout when you freeze, or use method="plain".'
        )
    if np.isfinite(x[row]).all():
        raise EdgempError(
            f"The prediction for row {row} overflowed float32, or left a function's domain."
            " Check that row's values and units."
        )
    column = np.argmin(np.isfinite(x[row]))
    raise EdgempError(f"The input in row {row}, column {column} is not finite in float32: {x[row, column]}. Repair it.")
