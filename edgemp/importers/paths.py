"""Names with a colon: a part of a file, as in `checkpoint.pt:actor`, or a factory, as in `model.py:build`."""

import os
from pathlib import Path

from edgemp.support.files import PathLike


def split_part(given: PathLike) -> tuple[Path, str | None]:
    """Return the file, and what follows its colon. A file that has the whole name is taken whole."""
    file, _, part = os.fspath(given).rpartition(":")
    return (Path(file), part) if not os.path.lexists(given) and Path(file).is_file() else (Path(given), None)


def is_factory(model: PathLike) -> bool:
    home, _, attribute = os.fspath(model).rpartition(":")
    is_file = split_part(model)[0].exists() and not home.endswith(".py")
    return bool(home) and all(map(str.isidentifier, attribute.split("."))) and not is_file
