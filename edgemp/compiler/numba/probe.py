"""Run a plan over many rows on every core, and read any of its places. Fits learn from these."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.compiler.language import ir
from edgemp.compiler.numba.jit import jit
from edgemp.compiler.numba.program import Program
from edgemp.compiler.numba.wrappers import floats
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.compiler.plan.state.stepper import Stepper
from edgemp.compiler.plan.steps import Place
from edgemp.rules.basic import vectors
from edgemp.support.arrays import Float32

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_PARTS = 200


class Probe:
    def __init__(
        self,
        widths: Sequence[int],
        plan: Callable[..., Sequence[Place]],
        new_stepper: Callable[[PlanBuilder], Stepper] | None = None,
    ) -> None:
        """`plan` takes a builder and a vector of each of the `widths`, and returns the vectors to be read.

        For a network with a state, the first vector is its input, and `plan` also gets the keyword `stepper`.
        """
        builder = PlanBuilder(host_instruction_set())
        given = callers_array("given", ir.Type.IN, sum(widths))
        inputs = [builder.zeros("inputs", width) for width in widths]
        for place, start in zip(inputs, accumulate(widths, initial=0), strict=False):
            builder.call(vectors.copy, 1, place.width, given + start, 0, place, 0)
        if new_stepper:
            stepper = new_stepper(builder)
            state, places = stepper.begin(inputs[0]), plan(builder, *inputs, stepper=stepper)
            stepper.slots.commit()
        else:
            state, places = callers_array("state", ir.Type.OUT, 1), plan(builder, *inputs)
        self.has_state, self._state_size = new_stepper is not None, state.width
        *starts, self._width = accumulate((place.width for place in places), initial=0)
        found = callers_array("found", ir.Type.OUT, self._width)
        for place, start in zip(places, starts, strict=True):
            builder.call(vectors.copy, 1, place.width, place, 0, found + start, 0)
        self._program = Program(builder.instruction_set)
        entry = self._program.add(builder.entry_point("probe", [given, found, state]))
        arrays = floats(1), floats(1), floats(2), types.intp[::1], floats(2), floats(1)
        self._kernel = jit(_each_row, arrays, {"ENTRY": entry.code}, nogil=True)

    def __call__(
        self,
        *tables: Float32,
        starts: Iterable[int] = (),
        wanted: NDArray[np.integer[Any]] | None = None,
        progress: Callable[[float], None] = lambda _: None,
    ) -> Float32:
        """Take a table for each input, and return the plan's vectors side by side. A row that fails is NaN.

        A state is fresh at the first row, and at each row in `starts`. Only the `wanted` rows are returned.
        """
        given = np.ascontiguousarray(np.hstack(tables), np.float32)
        wanted = np.arange(len(given)) if wanted is None else wanted
        # The other rows' results all go to one spare row at the end.
        targets, found = np.full(len(given), len(wanted)), np.empty((len(wanted) + 1, self._width), np.float32)
        targets[wanted] = np.arange(len(wanted))
        cuts = starts if self.has_state else range(0, len(given), 1 + len(given) // _PARTS)
        parts = [slice(*ends) for ends in pairwise(sorted({0, *cuts, len(given)}))]

        def run(part: slice) -> int:
            state, workspace = np.zeros(self._state_size, np.float32), self._program.new_workspace()
            self._kernel(self._program.weights, workspace, given[part], targets[part], found, state)
            return int(part.start)

        pool = ThreadPoolExecutor(CORES)
        try:
            for start in pool.map(run, parts):
                progress(start / len(given))
        finally:
            pool.shutdown(cancel_futures=True)
        return found[:-1]


ENTRY: Any = None


def _each_row(
    weights: Float32, workspace: Float32, given: Float32, targets: NDArray[np.intp], found: Float32, state: Float32
) -> None:
    for row, target in enumerate(targets):
        if ENTRY((weights, workspace, given[row], found[target], state)):  # Outside its domain, a rule gives nonsense.
            found[target] = np.nan
