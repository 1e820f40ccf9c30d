"""Notice when measurements stop fitting the predictions."""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.compiler.language import ir
from edgemp.compiler.numba.jit import Native, jit
from edgemp.compiler.numba.kernels import packed
from edgemp.compiler.numba.printer import module_text
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.monitor import monitor
from edgemp.errors import EdgempError
from edgemp.methods import METHODS
from edgemp.support.arrays import Float32, as_float32

_MISFIT = -1


class Monitor:
    """Made by `predictor.monitor()`. It follows one stream of measurements, in their order."""

    def __init__(self, bundle: Bundle, method: str) -> None:
        self._bundle, self._method = bundle, method
        builder = PlanBuilder(host_instruction_set())
        if (entry := monitor(builder, bundle, method)) is None or bundle.calibration is None:
            raise EdgempError(
                "A monitor needs a calibrated variance. Calibrate the bundle, or again if an earlier edgemp did it."
                if METHODS[method].uncertain
                else f"A monitor needs a variance, and {method} gives none. Compile another method."
            )
        self._lengths = bundle.outputs, bundle.outputs, len(bundle.calibration.predicted)
        self._weights, positions = packed(ir.constants([entry]))
        self._kernel = _compiled(Native.of(module_text(entry, builder.instruction_set, positions)), *self._lengths[1:])
        self._excess = np.zeros(1, np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor, (self._bundle, self._method), {"_excess": self._excess.copy()}

    def update(self, mean: Any, variance: Any, measured: Any) -> int:
        """Take a prediction, and what then happened. Returns 0, MODEL_MISMATCH, or NOT_FINITE for a step left out.

        `measured` has a value for each output but the variance heads. Contiguous float32 vectors cost no allocation.
        """
        try:
            status: int = self._kernel(self._weights, self._excess, mean, variance, measured)
        except (TypeError, ValueError):
            status = _MISFIT
        if status == _MISFIT:
            vectors = map(_vector, ("mean", "variance", "measured"), (mean, variance, measured), self._lengths)
            status = self._kernel(self._weights, self._excess, *vectors)
        return status

    def reset(self) -> None:
        self._excess[0] = 0


def _vector(name: str, values: Any, length: int) -> Float32:
    vector = np.array(as_float32(values, name), ndmin=1)
    if vector.shape != (length,):
        raise EdgempError(f"{name} has shape {vector.shape}, but the monitor takes one step at a time: ({length},).")
    return vector


@cache
def _compiled(code: Native, outputs: int, measurements: int) -> Any:
    given = types.Array(types.float32, 1, "C", readonly=True)
    constants = {"UPDATE": code, "OUTPUTS": outputs, "MEASUREMENTS": measurements}
    return jit(_update, (given, types.float32[::1], given, given, given), constants)


# A template: `jit` gives each copy its own values for these names.
OUTPUTS = MEASUREMENTS = 0
UPDATE: Any = None


def _update(weights: Float32, excess: Float32, mean: Float32, variance: Float32, measured: Float32) -> Any:
    if len(mean) != OUTPUTS or len(variance) != OUTPUTS or len(measured) != MEASUREMENTS:
        return _MISFIT
    return UPDATE((weights, excess, excess, mean, variance, measured))  # the second stands for the workspace
