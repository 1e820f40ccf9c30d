"""What every front end takes and gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers.wiring import OTHER_ROW, Units
from edgemp.support.arrays import Float64

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Examples:
    """Typical inputs, in the model's own units."""

    rows: Float64
    shapes: tuple[Shape, ...] | None = None
    """How a row divides into the model's arguments, if the user gave these apart."""
    keys: tuple[Any, ...] | None = None
    """The arguments' names, if the user gave a dict."""
    in_tensordict: bool = False

    def check_keys(self, stated: list[str]) -> None:
        if self.keys and list(self.keys) != stated:
            raise EdgempError(f"inputs must have the keys {stated}, in that order.")

    def check_fit(self, stated: "Feed") -> None:
        if self.rows.shape[1] != stated.width:
            raise wrong_width(self.rows.shape[1], stated.width)
        given, needed = ([math.prod(shape) for shape in shapes or ()] for shapes in (self.shapes, stated.shapes))
        if len(given) == len(needed) and given != needed:
            raise EdgempError(f"inputs has parts of {given} values, but the model takes {needed}. Check their order.")


@dataclass(frozen=True)
class Feed:
    """How one row becomes the model's arguments."""

    shapes: tuple[Shape, ...]
    """Without the batch axis."""
    batch: int | None
    """None for a model that takes no batch axis."""

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes))

    def arguments(self, row: NDArray[Any]) -> list[NDArray[Any]]:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = [part.reshape(shape) for part, shape in zip(np.split(row, ends[:-1]), self.shapes, strict=True)]
        return [part.copy() if self.batch is None else np.repeat(part[None], self.batch, 0) for part in parts]

    def units(self, input_units: Units) -> list[Units]:
        """The shadows of the arguments. Only the first row of a batch is followed."""
        arguments = self.arguments(input_units)
        if self.batch is not None:
            for units in arguments:
                units[1:] = OTHER_ROW
        return arguments

    def first_row(self, output: NDArray[Any]) -> NDArray[Any]:
        return self.without_batch(output).ravel()

    def without_batch(self, output: NDArray[Any]) -> NDArray[Any]:
        """`output` holds numbers or units. An ensemble may have as many members as the batch has rows, which agree."""

        def is_varied(axis: int) -> bool:
            if output.dtype.kind == "f":  # under a model's own masks no rows agree, and the first axis serves
                return not np.allclose(output, output.take([0], axis), atol=1e-6, rtol=1e-4, equal_nan=True)
            return bool((output.take(-1, axis) >= 0).any())

        axes = [axis for axis, size in enumerate(output.shape) if size == self.batch]
        return np.asarray(output.take(0, min(axes, key=is_varied) if axes[1:] else axes[0])) if axes else output


@dataclass(frozen=True)
class Capture:
    network: Network
    """With a `Site` for each dropout."""
    run: Callable[[Float64], Float64]
    """The source model itself on rows (n, d), with dropout off."""
    shapes: list[Shape]
    """Of the outputs that the network's is joined from, without the batch axis."""


class Source(Protocol):
    """An opened model."""

    @property
    def width(self) -> int | None:
        """The number of inputs, if the model leaves no doubt."""

    def capture(self, examples: Examples | None) -> Capture: ...


def wrong_width(given: int, needed: int) -> EdgempError:
    return EdgempError(f"inputs has rows of {given} values, but the model takes {needed}. Give rows of that width.")
