"""Hand out places in the workspace and in the weights."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import ArrayLike

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.plan.steps import Place


class Storage:
    """Entry points share their constants. A name alone says which constant is meant, so values never shape a layout."""

    def __init__(self, instruction_set: InstructionSet) -> None:
        self.instruction_set = instruction_set
        self.owner = "overall"
        """New buffers are named after this layer."""
        self._constants: dict[tuple[str, Hashable], ir.Constant] = {}
        self._constant_names, self._buffer_names = ir.Names(), ir.Names()

    def buffer(self, role: str, width: int, rows: int = 1, element: str = "float32") -> Place:
        """Make room for padded rows in the workspace. `element` is the NumPy name of their numbers' type."""
        stride, name = self.instruction_set.padded(width), self._buffer_names.unique(f"{self.owner}_{role}")
        return Place(ir.Buffer(ir.WRITERS[element], name, rows * stride, role), width, stride, rows)

    def constant(
        self, name: str, values: ArrayLike, *, pad: bool = True, layout: Hashable = None, element: str | None = None
    ) -> Place:
        """Store a vector or rows among the weights. `layout` tells apart several arrangements of the same numbers.

        Float16 and int8 values stay small, and are widened as they are loaded. Others become `element`, or float32.
        """
        given = np.atleast_2d(values)
        given = given if given.dtype.name in ("float16", "int8") else given.astype(element or np.float32)
        array = self.padded(given) if pad else given
        if (name, layout) not in self._constants:
            role = name.removeprefix(f"{self.owner}_")
            self._constants[name, layout] = ir.Constant(
                ir.READERS[array.dtype.name], self._constant_names.unique(name), array.size, role, array.ravel()
            )
        constant = self._constants[name, layout]
        if not np.array_equal(constant.values, array.ravel()):
            raise ValueError(f"Two different constants are named {name}.")
        return Place(constant, given.shape[-1], array.shape[-1], array.size // array.shape[-1])

    def filled(self, name: str, value: float, width: int) -> Place:
        """Store a constant vector of one value, with zeros in its padding."""
        return self.constant(name, np.full(width, value), layout=(value, width))

    def padded(self, array: np.ndarray) -> np.ndarray:
        width = array.shape[-1]
        padded = np.zeros((*array.shape[:-1], self.instruction_set.padded(width)), array.dtype)
        padded[..., :width] = array
        return padded
