"""A bundle's Numba functions. Those that many callers never need are planned and compiled on first use."""

from functools import cached_property
from typing import Any

from edgemp.bundle import Bundle
from edgemp.compiler import signatures
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.numba import shared_batch, wrappers
from edgemp.compiler.numba.jit import jit
from edgemp.compiler.numba.program import Entry, Program
from edgemp.compiler.numba.shared_batch import SharedBatch, arrive, claim, leave
from edgemp.compiler.numba.wrappers import floats
from edgemp.compiler.plan.entries import Planner
from edgemp.methods import Method
from edgemp.support.arrays import Float32

_CLAIMED_MULTIPLY_ADDS = 100_000
"""A thread claims this much work at a time, so that threads seldom contend for the counter."""


class Kernels:
    """`variance_*` give each output's variance, and `covariance_*` their covariance matrix.

    The kernels named `*_call` take one row, and those named `*_rows` a batch; `wrappers` has their parameters.
    """

    def __init__(self, bundle: Bundle, method: Method, instruction_set: InstructionSet, *, blocks: bool = True) -> None:
        """`blocks` lets the rows of a batch share each load of a weight, which takes a second entry point."""
        self._planner = Planner(bundle, method, instruction_set)
        self.program = Program(instruction_set)
        self.variance_signature, self._covariance_signature = signatures.numba_signatures(bundle)
        self._variance_entry = self.program.add(self.variance_signature.plan(self._planner))
        self.sizes = {"inputs": bundle.inputs, "outputs": bundle.outputs}
        self.sizes["state"] = self._variance_entry.parameter_sizes.get("state", 0)
        self.variance_call = wrappers.one_call(self._variance_entry, self.variance_signature.arguments, self.sizes)

        block = self._planner.predict_block() if blocks and not bundle.network.has_state else None
        self._block_entry = self.program.add(block) if block else None
        self._block_rows = instruction_set.batch_rows
        self._blocks_per_claim = 1 + _CLAIMED_MULTIPLY_ADDS // (self._block_rows * bundle.network.multiply_adds + 1000)

    @cached_property
    def variance_rows(self) -> Any:
        """Its `statuses` must come as zeros."""
        if self._block_entry is None:
            return wrappers.each_row(self._variance_entry, self.variance_signature.arguments, is_loaded=True)
        constants = {
            "PREDICT": self._variance_entry.code.loaded,
            "PREDICT_BLOCK": self._block_entry.code,
            "BLOCK_ROWS": self._block_rows,
            "CLAIMED_ROWS": self._blocks_per_claim * self._block_rows,
        }
        memory = floats(1, readonly=True), floats(1), shared_batch.NUMBA_TYPE
        arrays = floats(2, readonly=True), floats(2), floats(2), wrappers.STATUSES
        return jit(_each_block, memory + arrays, constants, nogil=True)

    @cached_property
    def covariance_entry(self) -> Entry:
        """Reading this makes the program's weights and workspace grow to their full size."""
        return self.program.add(self._covariance_signature.plan(self._planner))

    @cached_property
    def covariance_rows(self) -> Any:
        return wrappers.each_row(self.covariance_entry, self._covariance_signature.arguments)

    @cached_property
    def covariance_call(self) -> Any:
        return wrappers.one_call(self.covariance_entry, signatures.LINEARIZE.arguments, self.sizes)

    def complete(self) -> Program:
        """Return the program with all of its entry points, so that its weights and workspace suit every kernel."""
        _ = self.covariance_entry
        return self.program


# The function below is a template. `jit` gives each copy its own values for these names.
BLOCK_ROWS = CLAIMED_ROWS = 0
PREDICT: Any = None
PREDICT_BLOCK: Any = None


def _each_block(
    weights: Float32,
    workspace: Float32,
    batch: SharedBatch,
    x: Float32,
    mean: Float32,
    variance: Float32,
    statuses: Any,
) -> Any:
    """A block's rows share each load of a weight, and one status. Unless that is 0, they go again one by one."""
    arrive(batch)
    while True:
        first = claim(batch, CLAIMED_ROWS)
        if first >= len(x):
            return leave(batch)
        for start in range(first, min(first + CLAIMED_ROWS, len(x)), BLOCK_ROWS):
            stop = min(start + BLOCK_ROWS, len(x))
            is_short = stop - start < BLOCK_ROWS
            if is_short or PREDICT_BLOCK((weights, workspace, x[start], mean[start], variance[start])):
                for i in range(start, stop):
                    statuses[i] = PREDICT((weights, workspace, x[i], mean[i], variance[i]))
