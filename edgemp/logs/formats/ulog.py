"""Read PX4's ULog files with pyulog."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from pyulog import ULog

from edgemp.errors import EdgempError
from edgemp.logs.formats.base import Field, FieldFile, Part

_MESSAGE_HEADER_BYTES = 3
_READS_PER_REPORT = 2**16


@contextmanager
def open_file(path: Path, is_needed: Callable[[str], bool], progress: Callable[[float], None]) -> Iterator[FieldFile]:
    with redirect_stdout(io.StringIO()), _WatchedFile(path, progress) as stream:  # pyulog prints its complaints.
        topics = sorted(ULog(str(path), parse_header_only=True).message_formats)
        needed = list(filter(is_needed, topics))
        log = ULog(stream, needed, parse_header_only=not needed)
    if log.file_corruption:
        raise EdgempError("it is damaged: some messages are garbled, so the values of others cannot be trusted.")
    if stream.is_cut_short:
        # A flight controller loses its power with the log open, so this is how many sound logs end.
        warnings.warn(
            f"{path} is cut short. Its last message is left out, and all the whole ones are read.", stacklevel=1
        )

    datasets: dict[str, Any] = {}
    for dataset in log.data_list:
        datasets[f"{dataset.name}[{dataset.multi_id}]" if dataset.name in datasets else dataset.name] = dataset
    fields, keys = [], {}
    for topic, dataset in datasets.items():
        for name, members in _vectors(dataset).items():
            shape = () if members[0].field_name == name else (len(members),)
            rows = len(dataset.data["timestamp"])
            fields.append(Field.of(f"{topic}.{name}", rows, shape, members[0].type_str != "char", topic))
            keys[fields[-1].name] = [member.field_name for member in members]

    def parts(wanted: Sequence[Field]) -> Iterator[Part]:
        for topic in dict.fromkeys(field.topic for field in wanted):
            data, names = datasets[topic].data, [field.name for field in wanted if field.topic == topic]
            arrays = {name: np.column_stack([data[key] for key in keys[name]]) for name in names}
            yield Part(arrays, topic, 1000 * data["timestamp"].astype(np.int64))

    def durations() -> dict[str, float]:
        return {topic: float(np.ptp(dataset.data["timestamp"])) / 1e6 for topic, dataset in datasets.items()}

    yield FieldFile(fields, parts, topics, durations)


def _vectors(dataset: Any) -> dict[str, list[Any]]:
    """pyulog lists each element of an array by itself, and this gathers them under the array's name."""
    vectors: dict[str, list[Any]] = {}
    for member in dataset.field_data:
        if "_padding" not in member.field_name:
            vectors.setdefault(re.sub(r"\[\d+\]$", "", member.field_name), []).append(member)
    return vectors


class _WatchedFile(io.BufferedReader):
    """pyulog tells neither how far it has come, nor that the file ends inside a message."""

    def __init__(self, path: Path, progress: Callable[[float], None]) -> None:
        super().__init__(io.FileIO(path))
        self.is_cut_short = False
        self._size, self._progress, self._reads = path.stat().st_size, progress, 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size and len(data) < size and (data or size != _MESSAGE_HEADER_BYTES):
            self.is_cut_short = True
        self._reads += 1
        if self._reads % _READS_PER_REPORT == 0:
            self._progress(self.tell() / self._size)
        return data
