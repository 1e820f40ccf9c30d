"""These formats' files describe their own fields. Each format is read by its own library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from edgemp.errors import EdgempError
from edgemp.logs.formats.base import Field, FieldFile

__all__ = ["Field", "FieldFile", "Format", "format_of", "opened"]


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    module: str
    """This module's `open_file` reads the format. It is imported on first use, as its library is optional."""
    has_topics: bool = False


_ROS2 = Format("a ROS 2 bag", (".mcap", ".db3"), "ros", has_topics=True)
FORMATS = (
    Format("a ROS 1 bag", (".bag",), "ros", has_topics=True),
    _ROS2,
    Format("a ULog", (".ulg", ".ulog"), "ulog", has_topics=True),
    Format("Parquet", (".parquet", ".pq"), "parquet"),
    Format("HDF5", (".h5", ".hdf5", ".hdf"), "hdf5"),
    Format("NPZ", (".npz",), "npz"),
)


def format_of(path: Path) -> Format | None:
    """Find the format that the file's suffix stands for. A ROS 2 bag may be a folder."""
    if path.is_dir():
        return _ROS2 if (path / "metadata.yaml").exists() else None
    return next((kind for kind in FORMATS if path.suffix.lower() in kind.suffixes), None)


@contextmanager
def opened(
    kind: Format, path: Path, is_needed: Callable[[str], bool], progress: Callable[[float], None]
) -> Iterator[FieldFile]:
    """Open the file, and list the fields of the topics that are needed. A library's errors become refusals."""
    path.stat()  # A missing file must not be called damaged.
    try:
        reader = import_module(f"{__name__}.{kind.module}")
    except ImportError as error:
        raise EdgempError(
            f"reading {kind.name} needs {(error.name or 'a library').split('.')[0]}, from the extra `logs`."
            " Install it with: pip install 'edgemp[logs]'"
        ) from error
    try:
        with reader.open_file(path, is_needed, progress) as file:
            yield file
    except (EdgempError, PermissionError):
        raise
    except Exception as error:  # Each library raises many types on damaged bytes.
        detail = " ".join(str(error).split())[:200] or "it ends early"
        raise EdgempError(
            f"it cannot be read as {kind.name}. It is cut short, damaged or of another format ({detail})."
        ) from error
