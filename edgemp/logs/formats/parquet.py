"""Read Parquet files with pyarrow. A column of lists is a vector, and the members of a struct are fields."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet, types

from edgemp.errors import EdgempError
from edgemp.logs.formats.base import Field, FieldFile, Part, total_width
from edgemp.logs.table import Array, rows_per_block

_SAMPLE_ROWS = 16
_BUFFER_BYTES = 2**18  # Without a buffer, each column of a row group is read whole.


@contextmanager
def open_file(path: Path, _is_needed: Callable[[str], bool], progress: Callable[[float], None]) -> Iterator[FieldFile]:
    with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        rows = file.metadata.num_rows
        fields, column_of = [], {}
        for column in file.schema_arrow:
            for leaf in _flattened(pa.schema([column]).empty_table()).schema:
                column_of[leaf.name] = column.name
                fields.append(_described(file, column.name, leaf))

        def parts(wanted: Sequence[Field]) -> Iterator[Part]:
            columns = list(dict.fromkeys(column_of[field.name] for field in wanted))
            count = 0
            for batch in file.iter_batches(rows_per_block(total_width(wanted)), columns=columns):
                table = _flattened(pa.table(batch))
                yield Part({field.name: _values(table[field.name].combine_chunks(), field, count) for field in wanted})
                count += len(table)
                progress(count / rows)

        yield FieldFile(fields, parts)


def _flattened(table: Any) -> Any:
    while any(map(types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_real(kind: Any) -> bool:
    return any(test(kind) for test in (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal))


def _described(file: Any, column: str, leaf: Any) -> Field:
    rows, kind, depth = file.metadata.num_rows, leaf.type, 0
    while _is_list(kind) or types.is_dictionary(kind):
        kind, depth = kind.value_type, depth + _is_list(kind)
    if not _is_real(kind):
        is_label = not depth and not types.is_nested(kind) and "binary" not in str(kind)
        return Field.of(leaf.name, rows, (), False) if is_label else Field(leaf.name, rows, fault="holds no numbers")
    shape: tuple[int, ...] = ()
    if depth:
        # The schema does not say how long a list is, so the first one that is there says it.
        lists = (_flattened(pa.table(batch))[leaf.name] for batch in file.iter_batches(_SAMPLE_ROWS, columns=[column]))
        first: Any = next((each.drop_null()[0].as_py() for each in lists if each.null_count < len(each)), [])
        while isinstance(first, list):
            shape, first = (*shape, len(first)), first[0] if first else None
    return Field.of(leaf.name, rows, shape, True)._replace(is_list=depth > 0)


def _values(column: Any, field: Field, rows_before: int) -> Array:
    """Convert the column to an array, with NaN for whatever is null."""
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not field.shape:
        is_cast = not field.fault and (column.null_count or types.is_decimal(column.type))
        values: Array = (column.cast(pa.float64(), safe=False) if is_cast else column).to_numpy(zero_copy_only=False)
        return values
    present = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    elements = column.drop_null()
    for length in field.shape:
        lengths = elements.value_lengths().to_numpy(zero_copy_only=False)
        for wrong in np.flatnonzero(lengths != length)[:1]:
            row = rows_before + present[wrong * len(present) // len(lengths)] + 1
            raise EdgempError(
                f"column {field.name!r} has {lengths[wrong]} values in row {row}, and {length} in the rows above."
            )
        elements = elements.flatten()
    flat = _values(elements, field._replace(shape=()), rows_before)
    values = np.full((len(column), *field.shape), np.nan, np.result_type(flat, np.float32))
    values[present] = flat.reshape(len(present), *field.shape)
    return values
