"""Write a bundle as C: the header alone, or with a harness or a project around it."""

import os
from pathlib import Path

from edgemp.bundle import Bundle
from edgemp.compiler.c.header import GENERIC
from edgemp.emit.headers import emit_target
from edgemp.emit.projects import emission
from edgemp.errors import EdgempError
from edgemp.methods import DEFAULT_SAMPLES
from edgemp.support.files import PathLike

__all__ = ["emit_c"]


def emit_c(
    bundle: Bundle,
    folder: PathLike,
    method: str | None = None,
    target: PathLike = GENERIC,
    *,
    name: str | None = None,
    samples: int = DEFAULT_SAMPLES,
    external_weights: bool = False,
    predict_only: bool = False,
) -> Path:
    """Write one self-contained C99 header into `folder`, and return its path.

    `method` defaults to the bundle's own.
    `target` picks the instructions: "generic" (the compiler's choice), "host", a name from `edgemp targets`, or a
    folder. `name` replaces the bundle's as the prefix, and `samples` is for "mc". With `external_weights` the weights
    go into NAME.weights beside the header. `predict_only` leaves out `linearize`, and the RAM that it needs.
    """
    if not isinstance(folder, str | os.PathLike):
        raise EdgempError(f"folder must be a path, not {folder!r}.")
    emitted = emission(
        bundle,
        method,
        emit_target(target),
        name=name,
        samples=samples,
        external_weights=external_weights,
        predict_only=predict_only,
    )
    return emitted.write(Path(folder))[0]
