"""What every front end takes and gives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Final, Protocol

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers.building.wiring import OTHER_ROW, Units
from edgemp.support.arrays import Float64
from edgemp.support.files import PathLike

Shape = tuple[int, ...]


class _AsBuilt(Enum):
    AS_BUILT = auto()


AS_BUILT: Final = _AsBuilt.AS_BUILT
"""In place of a file of weights, this accepts even random ones. It is for models that are only inspected."""
Weights = PathLike | _AsBuilt | None


@dataclass(frozen=True)
class Examples:
    """These are typical inputs, in the model's own units."""

    rows: Float64
    shapes: tuple[Shape, ...] | None = None
    """If the user gave the model's arguments apart, a row divides into these shapes."""
    keys: tuple[Any, ...] | None = None
    """These are the arguments' names, if the user gave a dict."""
    in_tensordict: bool = False
    names: tuple[str, ...] | None = None
    """These are the columns' names, if they have any."""
    run: slice = field(default_factory=lambda: slice(None))
    """These rows are the longest stretch of one run that has no gap."""
    is_made_up: bool = False

    @property
    def are_windows(self) -> bool:
        """Tell whether a row has several axes, as a window or an image has."""
        return any(len(shape) > 1 for shape in self.shapes or ())

    def check_keys(self, stated: list[str]) -> None:
        if self.keys and list(self.keys) != stated:
            raise EdgempError(f"inputs must have the keys {stated}, in that order.")

    def check_fit(self, stated: "Feed") -> None:
        if self.rows.shape[1] != stated.width:
            hint = " If an input is a state, name it with state= (--state)." if stated.shapes[1:] else ""
            if stated.shapes[0][1:] and stated.shapes[0][-1] == self.rows.shape[1]:
                hint += f" If its input of shape {stated.shapes[0]} holds a batch, export it for a batch of one."
            raise EdgempError(f"{wrong_width(self.rows.shape[1], stated.width)}{hint}")
        given, needed = ([math.prod(shape) for shape in shapes or ()] for shapes in (self.shapes, stated.shapes))
        if len(given) == len(needed) and given != needed:
            raise EdgempError(f"inputs has parts of {given} values, but the model takes {needed}. Check their order.")
        for shapes in zip(self.shapes or (), stated.shapes, strict=False):
            own, right = (tuple(size for size in shape if size > 1) for shape in shapes)
            if own != right and sorted(own) == sorted(right):
                raise EdgempError(f"inputs has rows of shape {own}, but the model takes {right}. Transpose them.")


@dataclass(frozen=True)
class Feed:
    """A feed says how one row becomes the model's arguments."""

    shapes: tuple[Shape, ...]
    """The shapes leave out the batch axis."""
    batch: int | None
    """This is None for a model that takes no batch axis."""

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes))

    def arguments(self, row: NDArray[Any]) -> list[NDArray[Any]]:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = [part.reshape(shape) for part, shape in zip(np.split(row, ends[:-1]), self.shapes, strict=True)]
        return [part.copy() if self.batch is None else np.repeat(part[None], self.batch, 0) for part in parts]

    def units(self, input_units: Units) -> list[Units]:
        """Return the arguments' shadows. Only the first row of a batch is followed."""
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
            if output.dtype.kind == "f":  # Under a model's own masks no rows agree, and the first axis serves.
                return not np.allclose(output, output.take([0], axis), atol=1e-6, rtol=1e-4, equal_nan=True)
            return bool((output.take(-1, axis) >= 0).any())

        axes = [axis for axis, size in enumerate(output.shape) if size == self.batch]
        return np.asarray(output.take(0, min(axes, key=is_varied) if axes[1:] else axes[0])) if axes else output


@dataclass(frozen=True)
class Capture:
    network: Network
    """It has a `Site` for each dropout."""
    run: Callable[[Float64], Float64]
    """It runs the source model itself on rows (n, d), with dropout off. For a model with a state they are one run."""
    shapes: list[Shape]
    """The network's output is joined from outputs of these shapes, without the batch axis."""
    missing_scalers: Mapping[str, str] = field(default_factory=dict)
    """For `input_scaler` and `output_scaler`, this gives any reason to think that the model is wrong without it."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Layers also go by these names, such as those of their ONNX nodes."""


class Source(Protocol):
    """A source is an opened model."""

    @property
    def width(self) -> int | None:
        """Return the number of inputs, if the model leaves no doubt."""

    @property
    def column_names(self) -> tuple[str, ...]:
        """Return the inputs' names, if the model has several and each is one number."""

    def capture(self, examples: Examples | None) -> Capture: ...


def wrong_width(given: int, needed: int) -> EdgempError:
    return EdgempError(f"inputs has rows of {given} values, but the model takes {needed}. Give rows of that width.")
