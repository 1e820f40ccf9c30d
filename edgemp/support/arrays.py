"""Array types, and the conversion of whatever users pass as numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError

Float32 = NDArray[np.float32]
Float64 = NDArray[np.float64]
Table = NDArray[Any]
"""A bundle stores its tables of numbers as float32, float16 or int8."""

FLOAT32_MAX = float(np.finfo(np.float32).max)
LARGEST_INT8 = 127
"""Quantised values lie from minus this to this, so that any of them can be negated."""


def as_real(values: Any, what: str) -> NDArray[Any]:
    """Convert an array, a list or a CPU tensor to an array, in the precision that it came with."""
    try:
        if hasattr(values, "detach"):  # A tensor may need gradients, or have a type that NumPy lacks.
            is_narrow = values.is_floating_point() and values.element_size() < 4
            values = (values.float() if is_narrow else values).detach().numpy()
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise EdgempError(f"{what} must be an array, a list or a CPU tensor of real numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise EdgempError(f"{what} must hold real numbers, not {array.dtype.name} values.")
    return array


def as_float32(values: Any, what: str) -> Float32:
    """Convert an array, a list or a CPU tensor to C-ordered float32. Values that are too large become infinite."""
    array = as_real(values, what)
    if array.dtype == np.float32:
        return np.asarray(array, order="C")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")


def as_rows(values: Any, width: int, what: str) -> Float32:
    """Return finite rows of shape (n, width), n >= 1. A vector is one row or, for a width of 1, one column."""
    array = as_float32(values, what)
    rows = array.reshape(-1, width) if array.ndim == 1 and width in (1, len(array)) else array
    if rows.ndim != 2 or rows.shape[1] != width or not len(rows):
        raise EdgempError(f"{what} has shape {array.shape}, but one or more rows of {width} values are needed.")
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise EdgempError(f"{what}[{row}, {column}] is {rows[row, column]} in float32. Remove or repair that row.")
    return rows


def as_variances(values: Any, what: str, shape: tuple[int, ...]) -> Float32:
    """Return variances of `shape`, from one number, one row or a whole array."""
    array = as_float32(values, what)
    if array.size == 1:
        array = array.reshape(())
    elif (*array.shape, 1) == shape:  # A single column may be given as a vector.
        array = array.reshape(shape)
    if array.shape not in ((), shape[-1:], shape):
        needed = " or ".join(map(str, dict.fromkeys([shape[-1:], shape])))
        raise EdgempError(f"{what} has shape {array.shape}, but one number or the shape {needed} is needed.")
    if not (usable := np.isfinite(array) & (array >= 0)).all():
        place = np.unravel_index(usable.argmin(), array.shape)
        where = "".join(f", {axis} {at}" for axis, at in zip(("row", "column")[2 - len(place) :], place, strict=True))
        raise EdgempError(
            f"{what}{where} is {array[place]}, but must be finite and not negative. Give standard deviations, squared."
        )
    return np.broadcast_to(array, shape).copy()


def values_and_scales(rows: Float64, precision: str) -> tuple[Table, Float32 | None]:
    """Quantise each row, and return the values with the scales that restore them. Float32 needs no scales."""
    if precision == "float32":
        return rows.astype(np.float32), None
    scales = np.abs(rows).max(-1, initial=1e-30) / LARGEST_INT8
    values = rows / scales[..., None]
    return (np.rint(values) if precision == "int8" else values).astype(precision), scales.astype(np.float32)


def frozen_table(values: Any, what: str, shape: tuple[int, ...] | None = None) -> Table:
    """Do what `frozen_array` does, but keep int8 and float16 values in their type."""
    array = frozen_array(values, what, shape)
    if not isinstance(values, np.ndarray) or values.dtype not in (np.float16, np.int8):
        return array
    table = values.copy()
    table.flags.writeable = False
    return table


def frozen_array(values: Any, what: str, shape: tuple[int, ...] | None = None) -> Float32:
    """Return a finite, read-only copy, for an immutable object to keep."""
    array = as_float32(values, what).copy()
    if shape is not None and array.shape != shape:
        raise EdgempError(f"{what} has shape {array.shape}, but {shape} is needed.")
    if not np.isfinite(array).all():
        raise EdgempError(f"{what} holds values that are not finite in float32. Find where they came from.")
    array.flags.writeable = False
    return array


def rms(values: Float64) -> Float64:
    """Return the root mean square of each column."""
    return np.asarray(np.sqrt(np.mean(values**2, axis=0)))
