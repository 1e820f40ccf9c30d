"""Read NPZ archives with NumPy."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from numpy.lib import format as npy

from edgemp.logs.formats.base import FieldFile
from edgemp.logs.formats.datasets import dataset_file
from edgemp.logs.table import Array, check_size


@contextmanager
def open_file(path: Path, _is_needed: Callable[[str], bool], progress: Callable[[float], None]) -> Iterator[FieldFile]:
    with zipfile.ZipFile(path) as archive:
        members = {name[:-4]: _Member(archive, name) for name in archive.namelist() if name.endswith(".npy")}
        file = dataset_file(members, progress)
        # Objects are stored as pickles, and reading one would run its code.
        pickled = {name for name, member in members.items() if member.dtype.hasobject}
        fault = "holds Python objects, which are not read. Save it as an array of numbers"
        yield file._replace(
            fields=[each._replace(fault=fault) if each.name in pickled else each for each in file.fields]
        )


class _Member:
    """This stands for an array in the archive, which is unpacked only when its rows are asked for."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name
        with archive.open(name) as stream:
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            self.shape, _, self.dtype = read_header(stream)

    def __getitem__(self, rows: slice) -> Array:
        return self._array[rows]

    @cached_property
    def _array(self) -> Array:
        check_size(self.shape[0], math.prod(self.shape[1:]))
        with self._archive.open(self._name) as stream:
            return npy.read_array(stream, allow_pickle=False)
