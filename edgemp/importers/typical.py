"""Read the typical rows that `freeze` is given, in any of their forms, with their columns' names."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.importers.capture import Examples, Source
from edgemp.logs import Log, as_log
from edgemp.logs.columns import Header, as_names, by_name, labels_of
from edgemp.support.arrays import as_real

Names = tuple[str, ...] | None


def examples_of(inputs: Any, names: Names, width: int | None) -> Examples:
    """`width` is the model's, if that is known. The columns are put in the order of `names`."""
    if isinstance(inputs, Log | str | os.PathLike):
        return _from_log(as_log(inputs, names, len(names) if names else width, "inputs"))
    inputs = by_name(inputs, names, "inputs")
    return _from_arrays(inputs, names or _names_of(inputs), width)


def examples_for(source: Source, inputs: Any, names: Names) -> Examples:
    """A model may name each column, as one that was exported from a data frame does. A table is matched to those."""
    if own := source.column_names:
        with suppress(EdgempError):  # The table has other names.
            if not names and (Log.read(inputs).names if isinstance(inputs, str | os.PathLike) else _names_of(inputs)):
                return examples_of(inputs, own, source.width)
    examples = examples_of(inputs, names, source.width)
    check_order(own, examples.names or (), "The model")
    return examples


def check_order(labels: Sequence[str], others: Sequence[str], what: str) -> None:
    """Refuse two lists of the same columns that have a name in different places."""
    header = Header(others)
    if any(header.named(label) and at not in header.named(label) for at, label in enumerate(labels)):
        raise EdgempError(
            f"{what} has its columns in the order {list(labels)}, but they are also given as {list(others)}."
            " Give both in the order that the model was trained with."
        )


def _names_of(inputs: Any) -> Names:
    return (
        inputs.names if isinstance(inputs, Log) else as_names(labels_of(inputs) if hasattr(inputs, "columns") else ())
    )


def _from_log(log: Log) -> Examples:
    """A real log has gaps, and its other rows are typical enough."""
    is_finite = np.isfinite(log.rows).all(1)
    rows = log.rows[is_finite] if is_finite.mean() > 0.5 else log.finite_rows("inputs")
    shapes = (log.row_shape,) if len(log.row_shape) > 1 else None
    stretches = (log.run_of_row + np.cumsum(~is_finite))[is_finite]
    longest = np.flatnonzero(stretches == np.bincount(stretches).argmax())
    return Examples(rows.astype(np.float64), shapes, names=log.names, run=slice(longest[0], longest[-1] + 1))


def _from_arrays(inputs: Any, names: Names, width: int | None) -> Examples:
    if in_tensordict := hasattr(inputs, "flatten_keys"):
        inputs = dict(inputs.items(include_nested=True, leaves_only=True))
    keys = tuple(inputs) if isinstance(inputs, Mapping) else None
    parts = list(inputs.values()) if keys else inputs
    is_several = bool(keys) or (isinstance(parts, tuple | list) and any(getattr(p, "ndim", 0) > 1 for p in parts))
    arrays = [as_real(part, "inputs") for part in (parts if is_several else [inputs])]
    if not is_several and arrays[0].ndim == 1:
        arrays = [arrays[0][:, None] if width == 1 else arrays[0][None]]
    if any(not array.ndim or not array.size or len(array) != len(arrays[0]) for array in arrays):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise EdgempError(f"inputs has shape {shapes}. Give one or more rows, and equally many for each input.")
    joined = np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
    rows = as_log(joined, None, None, "inputs").finite_rows("inputs")
    is_divided = is_several or arrays[0].ndim > 2
    divisions = tuple(array.shape[1:] for array in arrays) if is_divided else None
    return Examples(rows.astype(np.float64), divisions, keys, in_tensordict, names)
