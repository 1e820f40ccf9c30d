"""Write files whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgemp.errors import EdgempError

PathLike = str | os.PathLike[str]


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise EdgempError(f"A file's path is needed, not {path!r}.")
    return Path(path)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    target = Path(os.path.realpath(checked_path(path)))
    scratch = target.parent / f".edgemp-{secrets.token_hex(6)}{target.suffix}"
    try:
        if target.exists() and not target.is_file():
            raise EdgempError(f"Cannot write {path}: it exists and is not a regular file. Choose another path.")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise EdgempError(f"Cannot write {path}: {error.strerror}. Check the path and its permissions.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_atomically(path: PathLike, content: str | bytes) -> Path:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(path)
