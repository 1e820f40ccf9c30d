"""Find the files that ship beside the Python code."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).parents[1]


def asset_folder(name: Literal["codegen", "runtime", "targets"]) -> Path:
    """The folder lies inside the package in an installed wheel, and at the root of a checkout."""
    shipped = _PACKAGE / "_assets" / name
    return shipped if shipped.is_dir() else _PACKAGE.parent / name
