"""Rows of numbers from the files that people have: `.npy`, and text tables however they were saved."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32, as_float32
from edgemp.support.files import PathLike
from edgemp.tables.numbers import BLOCK_VALUES
from edgemp.tables.pairing import Pairing
from edgemp.tables.text import text_blocks
from edgemp.tables.writing import write_table

__all__ = ["Pairing", "read_table", "row_shape", "stream_table", "write_table"]

Names = Sequence[str] | None
_ARRAYS = (".npy", ".npz")


def read_table(path: PathLike, width: int | None, names: Names = None, pairing: Pairing | None = None) -> Float32:
    """Finite rows of shape (n, width), n >= 1. A header is matched against `names`. A width of None takes any."""
    return np.concatenate([rows for rows, _ in stream_table(path, width, names, pairing)])


def stream_table(
    path: PathLike, width: int | None, names: Names = None, pairing: Pairing | None = None, keep_going: bool = False
) -> Iterator[tuple[Float32, float]]:
    """The same in blocks, each with the share of the file that has been read. `keep_going` makes bad values NaN."""
    try:
        if Path(path).suffix.lower() in _ARRAYS:
            yield from _array_blocks(Path(path), width, keep_going)
        else:
            yield from text_blocks(Path(path), width, names or (), pairing or Pairing(), keep_going)
    except OSError as error:
        raise EdgempError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except EdgempError as error:
        raise EdgempError(f"{path}: {error}") from None


def row_shape(path: PathLike) -> tuple[int, ...]:
    """The shape that each row of a readable table had before it was flattened, for `reshape`."""
    shape: tuple[int, ...] = np.load(path, mmap_mode="r").shape if Path(path).suffix.lower() in _ARRAYS else ()
    return shape[1:] if len(shape) > 2 else (-1,)


def _array_blocks(path: Path, width: int | None, keep_going: bool) -> Iterator[tuple[Float32, float]]:
    count, size = _mapped(path, width).shape[0], _mapped(path, width)[0].size
    for start in range(0, count, step := max(1, BLOCK_VALUES // size)):
        # Each block has its own mapping, because the pages of a single one would pile up in memory.
        rows = as_float32(np.array(_mapped(path, width)[start : start + step]).reshape(-1, size), "the array")
        if not keep_going and not np.isfinite(rows).all():
            row, column = np.argwhere(~np.isfinite(rows))[0]
            raise EdgempError(f"row {start + row + 1}, column {column + 1} is {rows[row, column]}. Repair that row.")
        yield rows, (start + len(rows)) / count


def _mapped(path: Path, width: int | None) -> np.ndarray:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser raises several types on damaged bytes
        raise EdgempError(f"it is not one NumPy array of numbers ({error}). Write it with numpy.save.") from error
    rows = array if array.ndim != 1 else array[:, None] if width == 1 else array[None]
    if rows.ndim < 2 or not rows.size or width not in (None, rows[0].size):
        raise EdgempError(f"its shape is {array.shape}, but one or more rows of {width or 'some'} values are needed.")
    return rows
