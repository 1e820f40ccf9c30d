"""Entry points that share one array of weights, and the memory that they run in."""

import math
import zlib
from dataclasses import dataclass, field

import numpy as np

from edgemp.compiler.instruction_sets import CACHE_LINE, InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.numba.jit import Native
from edgemp.compiler.numba.printer import module_text
from edgemp.compiler.plan.passes import memory
from edgemp.support.arrays import Float32


@dataclass(frozen=True)
class Entry:
    """This is an entry point's code, and what it needs of its caller. Sizes are in floats."""

    code: Native
    parameter_sizes: dict[str, int] = field(hash=False)
    """It takes these arrays, in order, after the weights and the workspace."""
    weights_size: int
    workspace_size: int
    stamp_index: int
    stamp: int
    """The weights hold this number at `stamp_index`, so that code never runs on weights laid out for other code."""


class Program:
    """Each entry point that is added appends its constants to the weights.

    The code of an earlier entry point thus does not depend on the later ones, which can be left until they are needed.
    """

    def __init__(self, instruction_set: InstructionSet) -> None:
        self.weights = aligned_zeros(CACHE_LINE)
        """The first cache line holds the stamps, and each constant starts a line of its own."""
        self.workspace_size = 0
        self._instruction_set = instruction_set
        self._positions: dict[ir.Constant, int] = {}
        self._entry_count = 0

    def new_workspace(self) -> Float32:
        return aligned_zeros(self.workspace_size)

    def add(self, function: ir.Function) -> Entry:
        self._append([constant for constant in ir.constants([function]) if constant not in self._positions])
        code = Native.of(module_text(function, self._instruction_set, self._positions))
        entry = Entry(
            code,
            {each.name: each.size for each in function.parameters if isinstance(each, ir.Parameter)},
            len(self.weights),
            memory.workspace_size([function]) if function.offsets else 0,
            stamp_index=self._entry_count,
            stamp=1 + zlib.crc32(code.symbol.encode()) % 2**23,  # A float32 holds it exactly.
        )
        self.weights[entry.stamp_index] = entry.stamp
        self.workspace_size = max(self.workspace_size, entry.workspace_size)
        self._entry_count += 1
        return entry

    def _append(self, constants: list[ir.Constant]) -> None:
        size = len(self.weights)
        for constant in constants:
            self._positions[constant] = size
            size += math.ceil(constant.values.nbytes / (4 * CACHE_LINE)) * CACHE_LINE
        weights = aligned_zeros(size)
        weights[: len(self.weights)] = self.weights
        for constant in constants:
            destination = weights[self._positions[constant] :].view(constant.values.dtype)
            destination[: constant.values.size] = constant.values
        self.weights = weights


def aligned_zeros(size: int) -> Float32:
    spare = np.zeros(size + CACHE_LINE, np.float32)
    start = -spare.ctypes.data // 4 % CACHE_LINE
    return spare[start : start + size]
