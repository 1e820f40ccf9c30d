"""Identify the files from which a report was made."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_CHUNK_BYTES = 2**20


def file_hashes(paths: Iterable[Path]) -> dict[str, str]:
    """Return the SHA-256 of each file. A folder, such as a ROS 2 bag, stands for the files in it."""
    files = (each for path in paths for each in (sorted(path.iterdir()) if path.is_dir() else [path]))
    return {str(file): _sha256(file) for file in files if file.is_file()}


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
