"""Read named arrays whose first axis counts the rows, as HDF5 and NPZ files hold them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from edgemp.logs.formats.base import Field, FieldFile, Part, total_width
from edgemp.logs.table import rows_per_block


def dataset_file(datasets: Mapping[str, Any], progress: Callable[[float], None]) -> FieldFile:
    """Each dataset has a `shape` and a `dtype`, and gives rows when it is sliced. A record's members are fields."""
    fields, locations = [], {}
    for name, dataset in datasets.items():
        if not dataset.shape:
            continue  # A single value is a setting, not a column.
        for member in dataset.dtype.names or [None]:
            dtype = dataset.dtype[member] if member else dataset.dtype
            shape = (*dataset.shape[1:], *dtype.shape)
            fields.append(Field.of(f"{name}.{member}" if member else name, dataset.shape[0], shape, _is_real(dtype)))
            locations[fields[-1].name] = name, member

    def parts(wanted: Sequence[Field]) -> Iterator[Part]:
        rows, step = wanted[0].rows, rows_per_block(total_width(wanted))
        places = {field.name: locations[field.name] for field in wanted}
        for start in range(0, rows, step):
            slices = {name: datasets[name][start : start + step] for name in {name for name, _ in places.values()}}
            yield Part({key: slices[name][member or ...] for key, (name, member) in places.items()})
            progress(min(1, (start + step) / rows))

    return FieldFile(fields, parts)


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.base.kind in "fiub"
