"""Notice when measurements stop fitting the predictions."""

from functools import cache
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.compiler.numba.program import Entry, Program
from edgemp.compiler.numba.wrappers import one_call
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.fitted.monitor import monitor
from edgemp.compiler.signatures import Argument, Role
from edgemp.errors import EdgempError
from edgemp.methods import METHODS
from edgemp.support.arrays import Float32, as_float32

_ARGUMENTS = (
    Argument("mean", ("outputs",)),
    Argument("variance", ("outputs",)),
    Argument("measured", ("measured",)),
    Argument("excess", ("excess",), Role.STATE),
)


class Monitor:
    """`predictor.monitor()` makes one. It follows one stream of measurements, in their order."""

    def __init__(self, bundle: Bundle, method: str) -> None:
        self._bundle, self._method = bundle, method
        builder = PlanBuilder(host_instruction_set())
        if (entry := monitor(builder, bundle, method)) is None or bundle.calibration is None:
            raise EdgempError(
                "A monitor needs a calibrated variance. Calibrate the bundle, or again if an earlier edgemp did it."
                if METHODS[method].uncertain
                else f"A monitor needs a variance, and {method} gives none. Compile another method."
            )
        self._sizes = {"outputs": bundle.outputs, "measured": len(bundle.calibration.predicted), "excess": 1}
        program = Program(builder.instruction_set)
        self._kernel = _compiled(program.add(entry), **self._sizes)
        self._weights, self._workspace = program.weights, program.new_workspace()
        self._excess = np.zeros(1, np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor, (self._bundle, self._method), {"_excess": self._excess.copy()}

    def update(self, mean: Any, variance: Any, measured: Any) -> int:
        """Take a prediction, and what then happened. Return 0, MODEL_MISMATCH, or NOT_FINITE for a step left out.

        `measured` has a value for each output but the variance heads. Contiguous float32 vectors cost no allocation.
        """
        try:
            status: int = self._kernel(self._weights, self._workspace, mean, variance, measured, self._excess)
        except (TypeError, ValueError, EdgempError):
            vectors = map(self._converted, _ARGUMENTS, (mean, variance, measured))
            status = self._kernel(self._weights, self._workspace, *vectors, self._excess)
        return status

    def reset(self) -> None:
        self._excess[0] = 0

    def _converted(self, argument: Argument, values: Any) -> Float32:
        name, shape = argument.name, argument.shape(self._sizes)
        vector = np.array(as_float32(values, name), ndmin=1)
        if vector.shape != shape:
            raise EdgempError(f"{name} has shape {vector.shape}, but the monitor takes one step at a time: {shape}.")
        return vector


@cache
def _compiled(entry: Entry, **sizes: int) -> Any:
    """A program may make a fresh monitor for every run, so they share their code."""
    return one_call(entry, _ARGUMENTS, sizes)
