"""The Numba predictor as a device."""

from collections.abc import Callable
from functools import cached_property
from time import perf_counter_ns

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.emit.firmware import Coverage
from edgemp.emit.targets import Kind
from edgemp.harness.device import NANOSECONDS, Linearization, Memory, Prediction, Toolchain
from edgemp.methods import Method
from edgemp.reference import monitor as trial
from edgemp.status import Status
from edgemp.support.arrays import Float32, Float64

NUMBA = Kind.NUMBA.value


class Desktop:
    unit = NANOSECONDS
    coverage = Coverage.WITH_INPUT_COVARIANCE

    def __init__(self, bundle: Bundle, method: Method) -> None:
        # They are imported only here, so that checking a device does not wait for Numba to load.
        import numba

        from edgemp.predictor import Predictor

        self.toolchain = Toolchain(f"Numba {numba.__version__}", "", host_instruction_set().name)
        self._predictor = Predictor(bundle, method)  # It is not warm, so that only what is called gets compiled.
        self._bundle, self._method, self._outputs = bundle, method, bundle.outputs
        self._state = self._predictor.new_state() if bundle.network.has_state else None

    def reset(self) -> None:
        if self._state is not None:
            self._state.fill(0)

    def predict(self, x: Float32) -> Prediction:
        mean, variance = self._blank(2, self._outputs)
        call, arguments = self._control_call(x, mean, variance)
        return Prediction(int(call(*arguments)), mean, variance)

    def linearize(self, x: Float32, input_covariance: Float32 | None) -> Linearization:
        k, predictor = self._outputs, self._predictor
        results = self._blank(k), self._blank(k, k), self._blank(k, len(x))
        status = predictor.linearize_kernel(predictor.weights, predictor.new_workspace(), x, input_covariance, *results)
        return Linearization(int(status), *results)

    def selftest(self) -> bool | None:
        """Try the monitor, which is the one part of a header's self-test that no other check covers."""
        if (limit := self._bundle.monitor_limit(self._method.name)) is None or self._bundle.calibration is None:
            return None
        watch, alarms = self._predictor.monitor(), 0
        mean, variance = np.full(self._outputs, trial.TRIAL_MEAN), np.full(self._outputs, trial.TRIAL_VARIANCE)
        for step in range(trial.TRIAL_STEPS):
            measured = mean[self._bundle.calibration.predicted] + trial.TRIAL_DRIFT * step
            alarms += watch.update(mean, variance, measured) == Status.MODEL_MISMATCH
            if watch.update(mean, variance, np.nan * measured) != Status.NOT_FINITE:
                return False
        return alarms == trial.trial_alarms(limit)

    def time(self, x: Float32, calls: int) -> Float64:
        """The durations are as a control loop in Python meets them, with the cost of the call."""
        call, arguments = self._control_call(x, *self._blank(2, self._outputs))
        durations = np.empty(calls)
        for i in range(calls):
            start = perf_counter_ns()
            call(*arguments)
            durations[i] = perf_counter_ns() - start
        return np.maximum(durations - self._overhead, 0)

    def memory(self, rows: Float32) -> Memory:
        return Memory(self._predictor.new_workspace().nbytes, state=0 if self._state is None else self._state.nbytes)

    def _control_call(self, *arrays: Float32) -> tuple[Callable[..., int], tuple[Float32, ...]]:
        if self._state is None:
            return self._predictor.predict_into, arrays
        return self._predictor.step_into, (*arrays, self._state)

    @cached_property
    def _overhead(self) -> float:
        durations = np.empty(1_000)
        for call in range(len(durations)):
            start = perf_counter_ns()
            durations[call] = perf_counter_ns() - start
        return float(np.median(durations))

    @staticmethod
    def _blank(*shape: int) -> Float32:
        return np.full(shape, -1e30, np.float32)
