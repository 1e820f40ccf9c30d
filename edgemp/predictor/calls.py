"""The predictor, and the calls that it takes."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from edgemp.bundle import Bundle, require_bundle
from edgemp.compiler.instruction_sets import InstructionSet, host_instruction_set
from edgemp.compiler.numba.kernels import Kernels
from edgemp.compiler.signatures import Role
from edgemp.errors import EdgempError
from edgemp.logs import Log, as_log
from edgemp.logs.columns import by_name
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES, Method
from edgemp.predictor.batches import Batches, Statuses
from edgemp.predictor.monitor import Monitor
from edgemp.predictor.rollout import Rollout
from edgemp.predictor.sensor_noise import checked_noise
from edgemp.reference.masks import warn_of_idle_dropout
from edgemp.status import UNUSABLE, Status
from edgemp.support.arrays import Float32, as_float32

_MAX_THREADS = 256
_USE_STEPS = (
    "This model keeps a state from one row to the next. Call step_into(x, mean, variance, state) or step_kernel with a"
    " state from new_state(), or give predictor(run) all the rows of a run at once."
)


def compile(
    bundle: Bundle, method: str | None = None, *, samples: int = DEFAULT_SAMPLES, seed: int = 0, threads: int = 1
) -> "Predictor":
    """Compile a bundle for this CPU. The predictor comes back warm.

    `method` is "skew", "adjoint", "diagonal", "mc" or "plain", and defaults to the bundle's own. `samples` and `seed`
    are for "mc", and `threads` is how many share a batch.
    """
    require_bundle(bundle)
    if not isinstance(threads, Integral) or not 1 <= threads <= _MAX_THREADS:
        raise EdgempError(f"threads must be a whole number from 1 to {_MAX_THREADS}, not {threads!r}.")
    chosen = Method(bundle.method if method is None else method, samples, seed)
    warn_of_idle_dropout(bundle.network, chosen, stacklevel=2)
    return _warm(bundle, chosen, int(threads))


def _warm(bundle: Bundle, method: Method, threads: int) -> "Predictor":
    predictor = Predictor(bundle, method, threads)
    predictor._warm_up()
    return predictor


class Predictor:
    """`compile` makes one. It can be pickled, and called from several threads at once."""

    def __init__(
        self, bundle: Bundle, method: Method, threads: int = 1, trial_on: InstructionSet | None = None
    ) -> None:
        """This predictor is not warm: it compiles each call on first use, which spares the fits `linearize`.

        A trial has the arithmetic of the given instruction set. It takes rows one by one, and so compiles sooner.
        """
        self._bundle, self._method, self._threads = bundle, method, threads
        self._inputs, self._input_names = bundle.inputs, bundle.input_names
        self._has_state = bundle.network.has_state
        instruction_set = trial_on or host_instruction_set()
        self._kernels = Kernels(bundle, method, instruction_set, blocks=trial_on is None)
        passes = method.samples if method.traits.sampled else 2
        multiply_adds = passes * bundle.network.multiply_adds + 100
        self._batches = Batches(self._kernels, threads, multiply_adds, instruction_set.batch_rows)
        # Threads can share this workspace, because a single call holds the GIL while it runs.
        self._call, program = self._kernels.variance_call, self._kernels.program
        self._weights, self._workspace = program.weights, program.new_workspace()

    def _warm_up(self) -> None:
        """Compile whatever a later call could need, and run it once."""
        self._weights = self.weights
        x = self._bundle.test_inputs[:1].copy()
        mean, variance = np.empty((2, self._bundle.outputs), np.float32)
        self.unchecked(x, None, None)
        if self._has_state:
            self.step_into(x[0], mean, variance, self.new_state())
            self._batches.step(x, self.new_state(), (), with_covariance=True)
        else:
            self.predict_into(x[0], mean, variance)
            self._batches.linearize(x, None, None, with_jacobian=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _warm, (self._bundle, self._method, self._threads)

    def __repr__(self) -> str:
        return f"<Predictor {self._bundle.name!r}: {self._method.name}>"

    @cached_property
    def weights(self) -> Float32:
        """Return the array that every kernel takes as its first argument."""
        return self._kernels.complete().weights

    @cached_property
    def kernel(self) -> Any:
        """kernel(weights, workspace, x, mean, variance) -> status, for use inside @njit functions."""
        self._require_no_state("kernel")
        return self._call

    @cached_property
    def step_kernel(self) -> Any:
        """step_kernel(weights, workspace, x, mean, variance, state) -> status, for use inside @njit functions."""
        self._require_state("step_kernel")
        return self._call

    @cached_property
    def linearize_kernel(self) -> Any:
        """linearize_kernel(weights, workspace, x, input_covariance, mean, covariance, jacobian) -> status

        `input_covariance` and `jacobian` may be None. It is compiled when this attribute is first read.
        """
        self._require_no_state("linearize_kernel")
        return self._kernels.covariance_call

    def new_workspace(self) -> Float32:
        """Return scratch memory for the kernels. Calls that run at the same time need one each."""
        return self._kernels.complete().new_workspace()

    def new_state(self) -> Float32:
        """Return a fresh state for `step_into`, which is all zeros. Each run that is under way needs one."""
        self._require_state("new_state")
        return np.zeros(self._kernels.sizes["state"], np.float32)

    def monitor(self) -> Monitor:
        """Return a fresh monitor, which compares this predictor's results with what was then measured."""
        return Monitor(self._bundle, self._method.name)

    def predict_into(self, x: Float32, mean: Float32, variance: Float32) -> int:
        """This is the call for a control loop. It takes float32 vectors, allocates nothing and returns the status."""
        try:
            return self._call(self._weights, self._workspace, x, mean, variance)  # type: ignore[no-any-return]
        except (TypeError, ValueError, EdgempError):
            self._require_no_state("predict_into")
            raise self._wrong_array("predict_into", x, mean, variance) from None

    def step_into(self, x: Float32, mean: Float32, variance: Float32, state: Float32) -> int:
        """This is `predict_into` for a model with a state, which it advances unless the step is NOT_FINITE."""
        try:
            return self._call(self._weights, self._workspace, x, mean, variance, state)  # type: ignore[no-any-return]
        except (TypeError, ValueError, EdgempError):
            self._require_state("step_into")
            raise self._wrong_array("step_into", x, mean, variance, state) from None

    def __call__(self, x: Any, *, input_variance: Any = None, input_covariance: Any = None) -> tuple[Float32, Float32]:
        """Return the mean and the variance of each output, for one row (d,) or for many (n, d).

        A model with a state takes the rows as one run, from a fresh state. Each run of a `Log` starts afresh.
        """
        rows, single, starts = self._rows(x)
        mean, variance, statuses = self.unchecked(rows, input_variance, input_covariance, starts)
        _require_usable(rows, statuses)
        return (mean[0], variance[0]) if single else (mean, variance)

    def covariance(
        self, x: Any, *, input_variance: Any = None, input_covariance: Any = None
    ) -> tuple[Float32, Float32]:
        """Return the mean and the outputs' covariance, (k, k) or (n, k, k)."""
        if self._has_state:
            self._check_takes_noise(input_variance, input_covariance)
            rows, _, starts = self._rows(x)
            mean, covariance, statuses = self._batches.step(rows, self.new_state(), starts, with_covariance=True)
            _require_usable(rows, statuses)
        else:
            mean, covariance = self._linearize(x, input_variance, input_covariance, with_jacobian=False)
        return mean, covariance

    def linearize(
        self, x: Any, *, input_variance: Any = None, input_covariance: Any = None
    ) -> tuple[Float32, Float32, Float32]:
        """Return the mean, the covariance and the expected Jacobian, (k, d) or (n, k, d)."""
        self._require_no_state("linearize")
        mean, covariance, jacobian = self._linearize(x, input_variance, input_covariance, with_jacobian=True)
        return mean, covariance, jacobian

    def status(self, x: Any, *, input_variance: Any = None, input_covariance: Any = None) -> Status | Statuses:
        """Return the status of one row, or an array of the rows' statuses. Bad values are reported, not raised."""
        rows, single, starts = self._rows(x)
        statuses = self.unchecked(rows, input_variance, input_covariance, starts)[2]
        return Status(int(statuses[0])) if single else statuses

    def rollout(
        self, start: Any, controls: Any, delta: bool = False, start_covariance: Any = None
    ) -> tuple[Float32, Float32, Statuses]:
        """Feed the k outputs back as the first k inputs, and return the mean, covariance and status after each step.

        `start` is (k,) and `controls`, the other inputs, (steps, d - k). Either may have a first axis of n, which the
        results then have too. With `delta`, the model gives the change in those k values. A step's status includes
        those of the steps before it. The first call compiles the loop.
        """
        return self._rollout(start, controls, delta, start_covariance)

    @cached_property
    def _rollout(self) -> Rollout:
        self._require_no_state("rollout")
        return Rollout(self._bundle, self._method, self._kernels, self._batches)

    def unchecked(
        self,
        rows: Float32,
        input_variance: Any,
        input_covariance: Any,
        starts: Sequence[int] = (),
        state: Float32 | None = None,
    ) -> tuple[Float32, Float32, Statuses]:
        """For edgemp's own use: return the means, variances and statuses of rows (n, d), usable or not.

        A model with a state goes on from `state` if one is given, and starts afresh at the rows in `starts`.
        """
        self._check_takes_noise(input_variance, input_covariance)
        if not self._has_state:
            return self._batches.predict(rows, *checked_noise(rows, input_variance, input_covariance))
        return self._batches.step(rows, self.new_state() if state is None else state, starts, with_covariance=False)

    def _check_takes_noise(self, input_variance: Any, input_covariance: Any) -> None:
        if input_variance is None and input_covariance is None:
            return
        if self._has_state:
            raise EdgempError("A model with a state takes no sensor noise with a call. Give input_variance to freeze.")
        if self._bundle.refuses_call_noise(self._method.name):
            raise EdgempError(
                f"In a loop over a window, {self._method.name} gives far too low a std for noise that comes with a"
                f" call. Use {DEFAULT_METHOD}, or give input_variance to freeze and then refine the bundle."
            )

    def _require_state(self, call: str) -> None:
        if not self._has_state:
            raise EdgempError(f"{call} is for a model with a state, and this one has none. Use predict_into.") from None

    def _require_no_state(self, call: str) -> None:
        if self._has_state:
            raise EdgempError(f"{call} cannot be used. {_USE_STEPS}") from None

    def _rows(self, x: Any) -> tuple[Float32, bool, Sequence[int]]:
        """Return the rows, whether `x` was a single one, and the rows at which a log's runs start."""
        d = self._inputs
        if isinstance(x, Log):
            log = as_log(x, self._input_names, d, "x")
            array, starts = log.rows, list(log.starts)
        else:
            array, starts = as_float32(by_name(x, self._input_names, "x"), "x"), []
        if self._has_state and array.size == d * max(len(starts), 1):
            raise EdgempError(f"A lone row would start afresh at every call. {_USE_STEPS}")
        if array.ndim not in (1, 2) or array.shape[-1] != d:
            shapes = f"(steps, {d}) for a run" if self._has_state else f"({d},) for one row or (n, {d}) for many"
            raise EdgempError(f"x has shape {array.shape}, but the model takes {shapes}.")
        return array.reshape(-1, d), array.ndim == 1, starts

    def _linearize(self, x: Any, input_variance: Any, input_covariance: Any, *, with_jacobian: bool) -> list[Float32]:
        self._check_takes_noise(input_variance, input_covariance)
        rows, single, _ = self._rows(x)
        noise = checked_noise(rows, input_variance, input_covariance)
        results, statuses = self._batches.linearize(rows, *noise, with_jacobian=with_jacobian)
        _require_usable(rows, statuses)
        return [result[0] for result in results] if single else results

    def _wrong_array(self, call: str, *arrays: object) -> EdgempError:
        """Find out why the kernel refused the `arrays` that were given to `call`."""
        for argument, array in zip(self._kernels.variance_signature.arguments, arrays, strict=True):
            shape = argument.shape(self._kernels.sizes)
            if not isinstance(array, np.ndarray):
                found = f"a {type(array).__name__}"
            elif array.dtype != np.float32 or array.shape != shape:
                found = f"{array.dtype} of shape {array.shape}"
            elif not array.flags.c_contiguous or not array.flags.aligned:
                found = "not contiguous and aligned"
            elif argument.role != Role.INPUT and not array.flags.writeable:
                found = "read-only"
            else:
                continue
            example = "new_state()" if argument.role == Role.STATE else f"np.zeros({shape[0]}, np.float32)"
            return EdgempError(f"{argument.name} is {found}. {call} needs one like {example}.")
        return EdgempError(f"{call} needs plain NumPy arrays.")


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
