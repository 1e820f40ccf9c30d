"""A header's constants: as C arrays, or as one checked block that firmware is given at run time."""

import math
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

_C_TYPES = {"float32": "float", "float16": "uint16_t"}
_HEADING = struct.Struct("<IQ")
"""A block begins with the CRC-32 of all that follows it, and then the hash of its layout."""


@dataclass(frozen=True)
class CArray:
    """This is a named array. Equal tables are stored once."""

    name: str
    type: str
    """This is the elements' type in C, which holds a float16 as its bits."""
    content: bytes = field(repr=False)
    """The elements are in little-endian byte order."""

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> "CArray":
        kind = _C_TYPES.get(values.dtype.name, f"{values.dtype.name}_t")
        return cls(name, kind, values.astype(values.dtype.newbyteorder("<")).tobytes())

    @property
    def values(self) -> np.ndarray:
        element = np.dtype("float32" if self.type == "float" else self.type.removesuffix("_t"))
        return np.frombuffer(self.content, element.newbyteorder("<"))

    @property
    def crc(self) -> int:
        return zlib.crc32(self.content)

    @cached_property
    def initialiser(self) -> str:
        """A float has the shortest spelling that gives the same bits."""
        suffix, per_line = ("f,", 7) if self.type == "float" else (",", 14)
        literals = [text + suffix for text in map(str, self.values)]
        return "\n".join("    " + " ".join(literals[at : at + per_line]) for at in range(0, len(literals), per_line))


class Block:
    """This is the contents of a .weights file. Where each table starts follows from the sizes alone."""

    def __init__(self, tables: Iterable[CArray], alignment: int) -> None:
        self.starts: dict[CArray, int] = {}
        self.size = _HEADING.size
        for table in tables:
            self.starts[table] = math.ceil(self.size / alignment) * alignment
            self.size = self.starts[table] + math.ceil(len(table.content) / 4) * 4

    def packed(self, layout: int) -> bytes:
        block = bytearray(self.size)
        for table, start in self.starts.items():
            block[start : start + len(table.content)] = table.content
        _HEADING.pack_into(block, 0, 0, layout)
        _HEADING.pack_into(block, 0, zlib.crc32(block[4:]), layout)
        return bytes(block)
