"""Run a plan over many rows on every core, and read any of its places. Fits learn from these."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np
from numba import types

from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.compiler.language import ir
from edgemp.compiler.numba.jit import Native, jit
from edgemp.compiler.numba.kernels import aligned_zeros, packed
from edgemp.compiler.numba.printer import module_text
from edgemp.compiler.plan import memory
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.compiler.plan.steps import Place
from edgemp.rules import vectors
from edgemp.support.arrays import Float32

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_PARTS = 200


class Probe:
    def __init__(self, widths: Sequence[int], plan: Callable[..., Sequence[Place]]) -> None:
        """`plan` takes a builder and a vector of each of the `widths`, and returns the vectors to be read."""
        builder = PlanBuilder(host_instruction_set())
        given, inputs = callers_array("given", ir.Type.IN, sum(widths)), [builder.zeros("inputs", n) for n in widths]
        for place, start in zip(inputs, accumulate(widths, initial=0), strict=False):
            builder.call(vectors.copy, 1, place.width, given + start, 0, place, 0)
        places = plan(builder, *inputs)
        *starts, self._width = accumulate((place.width for place in places), initial=0)
        found = callers_array("found", ir.Type.OUT, self._width)
        for place, start in zip(places, starts, strict=True):
            builder.call(vectors.copy, 1, place.width, place, 0, found + start, 0)
        entry = builder.entry_point("probe", [given, found])
        self._weights, positions = packed(ir.constants([entry]))
        self._workspace_size = memory.workspace_size([entry])
        code = Native.of(module_text(entry, builder.instruction_set, positions))
        vector, table = types.float32[::1], types.float32[:, ::1]
        self._kernel = jit(_each_row, (vector, vector, table, table), {"ENTRY": code}, nogil=True)

    def __call__(self, *tables: Float32, progress: Callable[[float], None] = lambda _: None) -> Float32:
        """From a table for each input, one table of the plan's vectors side by side. A row may be non-finite."""
        given = np.ascontiguousarray(np.hstack(tables), np.float32)
        found, step = np.empty((len(given), self._width), np.float32), 1 + len(given) // _PARTS

        def run(start: int) -> int:
            part = slice(start, start + step)
            self._kernel(self._weights, aligned_zeros(self._workspace_size), given[part], found[part])
            return start

        pool = ThreadPoolExecutor(CORES)
        try:
            for start in pool.map(run, range(0, len(given), step)):
                progress(start / len(given))
        finally:
            pool.shutdown(cancel_futures=True)
        return found


ENTRY: Any = None


def _each_row(weights: Float32, workspace: Float32, given: Float32, found: Float32) -> None:
    for row in range(len(given)):
        if ENTRY((weights, workspace, given[row], found[row])):  # outside its domain, a rule gives finite nonsense
            found[row] = np.nan
