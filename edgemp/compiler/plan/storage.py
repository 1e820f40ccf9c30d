"""Hand out places in the workspace and in the weights."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import ArrayLike

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Type
from edgemp.compiler.plan.steps import Place


class Storage:
    """Entry points share their constants. A name alone says which constant is meant, so values never shape a layout."""

    def __init__(self, instruction_set: InstructionSet) -> None:
        self.instruction_set = instruction_set
        self.owner = "overall"
        """The layer that new buffers are named after."""
        self._constants: dict[tuple[str, Hashable], ir.Constant] = {}
        self._constant_names, self._buffer_names = ir.Names(), ir.Names()

    def buffer(self, role: str, width: int, rows: int = 1) -> Place:
        """Padded rows in the workspace."""
        stride, name = self.instruction_set.padded(width), self._buffer_names.unique(f"{self.owner}_{role}")
        return Place(ir.Buffer(Type.OUT, name, rows * stride, role), width, stride, rows)

    def constant(self, name: str, values: ArrayLike, *, pad: bool = True, layout: Hashable = None) -> Place:
        """A vector or rows among the weights. `layout` tells apart several arrangements of the same numbers.

        Float16 and int8 values stay small. Maps, sums and products widen them as they load them.
        """
        given = np.atleast_2d(values)
        given = given if given.dtype.name in ir.TABLES else given.astype(np.float32)
        array = self.padded(given) if pad else given
        if (name, layout) not in self._constants:
            role = name.removeprefix(f"{self.owner}_")
            self._constants[name, layout] = ir.Constant(
                ir.TABLES[array.dtype.name], self._constant_names.unique(name), array.size, role, array.ravel()
            )
        constant = self._constants[name, layout]
        if not np.array_equal(constant.values, array.ravel()):
            raise ValueError(f"Two different constants are named {name}.")
        return Place(constant, given.shape[-1], array.shape[-1], array.size // array.shape[-1])

    def filled(self, name: str, value: float, width: int) -> Place:
        """A constant vector of one value, with zeros in its padding."""
        return self.constant(name, np.full(width, value), layout=(value, width))

    def padded(self, array: np.ndarray) -> np.ndarray:
        width = array.shape[-1]
        padded = np.zeros((*array.shape[:-1], self.instruction_set.padded(width)), array.dtype)
        padded[..., :width] = array
        return padded
