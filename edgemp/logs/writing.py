"""Write rows of numbers as they come, to CSV or `.npy`."""

import csv
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from edgemp.logs.table import rows_per_block
from edgemp.support.arrays import Float32
from edgemp.support.files import replacing


def write_table(path: Path | None, names: Sequence[str], blocks: Iterable[Float32]) -> None:
    """A file appears whole or not at all. Without a path, CSV goes to standard output."""
    if path is None:
        _write_csv(sys.stdout, names, blocks)
    elif path.suffix.lower() == ".npy":
        with replacing(path) as scratch, scratch.open("wb") as array_file:
            _write_npy(array_file, len(names), blocks)
    else:
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as text_file:
            _write_csv(text_file, names, blocks)


def _write_csv(file: TextIO, names: Sequence[str], blocks: Iterable[Float32]) -> None:
    line = ",".join(["%.9g"] * len(names)) + "\n"  # Nine digits give every float32 back exactly.
    step = rows_per_block(len(names))
    for index, block in enumerate(blocks):
        if index == 0:  # The header waits for the first block, so that a refused input prints nothing.
            csv.writer(file, lineterminator="\n").writerow(names)
        for start in range(0, len(block), step):
            rows = block[start : start + step]
            file.write(line * len(rows) % tuple(rows.ravel().tolist()))


def _write_npy(file: BinaryIO, width: int, blocks: Iterable[Float32]) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
    np.lib.format.write_array_header_1_0(file, header)
    size = sum(file.write(block.astype("<f4").tobytes()) for block in blocks)
    file.seek(0)  # NumPy pads the header so that the number of rows can grow in place.
    np.lib.format.write_array_header_1_0(file, header | {"shape": (size // (4 * width), width)})
