"""Read a single NumPy array, whose columns have no names."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from edgemp.errors import EdgempError
from edgemp.logs.columns import Request
from edgemp.logs.table import Array, Block, rows_per_block
from edgemp.support.arrays import as_real


def npy_blocks(path: Path, request: Request, progress: Callable[[float], None]) -> Iterator[Block]:
    if request.patterns or (request.run_column and request.needs_run_column):
        raise EdgempError("the columns of a .npy file have no names, so none can be chosen by name.")
    count, *shape = _mapped(path, request).shape
    row_shape = tuple(shape) if len(shape) > 1 else None
    step = rows_per_block(int(np.prod(shape)))
    for start in range(0, count, step):
        # Each block has its own mapping, because the pages of a single one would pile up in memory.
        rows = as_real(np.array(_mapped(path, request)[start : start + step]), "the array")
        yield Block(rows.reshape(len(rows), -1), start + 1 + np.arange(len(rows)), count, row_shape=row_shape)
        progress((start + len(rows)) / count)


def _mapped(path: Path, request: Request) -> Array:
    try:
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser raises several types on damaged bytes.
        raise EdgempError(
            f"it is cut short, or is not one NumPy array of numbers ({error}). Write it with numpy.save."
        ) from error
    rows, width = array, request.width
    if array.ndim == 1:
        rows = array[None] if width != 1 and request.vector_is_row else array[:, None]
    if rows.ndim < 2 or not rows.size or width not in (None, rows[0].size):
        needed = f"one or more rows of {width or 'some'} values are needed."
        if array.ndim == 3 and array.shape[-1] == width:
            needed += " If it holds runs, give each as a file of its own, or give edgemp.Log(list(array)) in Python."
        raise EdgempError(f"its shape is {array.shape}, but {needed}")
    return rows
