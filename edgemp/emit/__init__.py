"""Write a bundle as C: the header alone, or with a harness or a project around it."""

import os
from pathlib import Path

from edgemp.bundle import Bundle
from edgemp.emit.headers import GENERIC, emit_target, header_for
from edgemp.errors import EdgempError
from edgemp.methods import Method
from edgemp.support.files import PathLike, write_atomically

__all__ = ["emit_c"]


def emit_c(bundle: Bundle, folder: PathLike, method: str | None = None, target: PathLike = GENERIC) -> Path:
    """Write one self-contained C99 header into `folder`, and return its path.

    `target` picks the vector instructions: "generic" (none), "host", a name from `edgemp targets`, or a folder.
    """
    if not isinstance(folder, str | os.PathLike):
        raise EdgempError(f"folder must be a path, not {folder!r}.")
    header = header_for(bundle, Method() if method is None else Method(method), emit_target(target))
    return write_atomically(Path(folder) / f"{header.prefix}.h", header.text)
