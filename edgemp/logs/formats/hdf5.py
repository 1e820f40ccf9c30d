"""Read HDF5 files with h5py."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from edgemp.logs.formats.base import FieldFile
from edgemp.logs.formats.datasets import dataset_file


@contextmanager
def open_file(path: Path, _is_needed: Callable[[str], bool], progress: Callable[[float], None]) -> Iterator[FieldFile]:
    with h5py.File(path, "r") as file:
        yield dataset_file(dict(_datasets(file, "", seen={file.id})), progress)


def _datasets(group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    keys = list(group)
    if keys == sorted(keys):
        # Most files keep no order of their own, and the alphabet would put joint_10 ahead of joint_2.
        keys.sort(key=lambda key: re.sub(r"\d+", lambda digits: digits[0].zfill(20), key))
    for key in keys:
        if isinstance(group.get(key, getlink=True), h5py.ExternalLink):
            continue
        item = group.get(key)
        if isinstance(item, h5py.Dataset):
            yield prefix + key, item
        elif isinstance(item, h5py.Group) and item.id not in seen:
            seen.add(item.id)
            yield from _datasets(item, f"{prefix}{key}/", seen)
