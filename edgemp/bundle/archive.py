"""The `.emp` container: a NumPy `.npz` that holds a JSON manifest and a flat array for each type of number."""

import hashlib
import io
import json
import math
import stat
import zipfile
from typing import Any, NamedTuple

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.files import PathLike, checked_path
from edgemp.support.text import printable

FORMAT = "edgemp"
MAX_UNPACKED_BYTES = 128 * 2**20

_MAX_DIRECTORY_BYTES = 2**17
_NPY_HEADER_BYTES = 128
_MAX_QUOTED_LENGTH = 300
MAX_MANIFEST_BYTES = 8 * 2**20

_VECTORS = {"float32": ("values", "<f4", 1), "float16": ("float16", "<f2", 2), "int8": ("int8", "i1", 2)}
"""Each type of number has a member of the archive, a type on disk, and the format version that brought it."""
_USUAL_TYPE = "float32"

_Vectors = dict[str, np.ndarray]


class Document(NamedTuple):
    version: int
    contents: dict[str, Any]
    """These are JSON values, with arrays among them."""


def digest(document: Document) -> str:
    return _sha256(*_flattened(document.contents))


def pack(document: Document) -> bytes:
    contents, vectors = _flattened(document.contents)
    sha256 = _sha256(contents, vectors)
    manifest = {"format": FORMAT, "version": document.version, "sha256": sha256, "contents": contents}
    members: _Vectors = {"manifest": np.frombuffer(_canonical(manifest), np.uint8)}
    members |= {_VECTORS[kind][0]: vector for kind, vector in vectors.items()}
    if len(members["manifest"]) > MAX_MANIFEST_BYTES:
        raise EdgempError(f"The bundle's names take more than {MAX_MANIFEST_BYTES:,} bytes. Shorten them.")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, array in members.items():
            member = zipfile.ZipInfo(f"{name}.npy")  # It is dated 1980, so that the bytes repeat.
            member.create_system = 3
            with archive.open(member, "w") as stream:
                np.save(stream, array, allow_pickle=False)
    return packed.getvalue()


def read(path: PathLike, newest_version: int) -> Document:
    file = checked_path(path)
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # A pipe would block, and a device may never end.
            raise EdgempError("is not a regular file. Give the path of an .emp file.")
        with _CappedFile(file) as stream, zipfile.ZipFile(stream) as archive:
            stream.longest_read = MAX_UNPACKED_BYTES
            return _unpacked(archive, newest_version)
    except EdgempError as error:
        raise EdgempError(f"{path} {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise EdgempError(f"Cannot read the bundle {path}: {error.strerror}.") from error
    except Exception as error:  # On damaged bytes, zipfile, NumPy and json raise a dozen types between them.
        raise EdgempError(
            f"{path} is truncated, damaged or not an edgemp bundle ({quoted(error)})."
            " Copy it again, or make one from the model with `edgemp freeze`."
        ) from error


def quoted(fault: Exception) -> str:
    """A fault's text may repeat the file's, so it is cut short and kept clear of control characters."""
    return printable(str(fault)[:_MAX_QUOTED_LENGTH])


class _CappedFile(io.FileIO):
    """ZipFile reads a directory of any size in one piece, and then makes an object of each entry."""

    longest_read = _MAX_DIRECTORY_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > self.longest_read:
            raise ValueError("it lists too many members")
        return super().read(size)


def _unpacked(archive: zipfile.ZipFile, newest_version: int) -> Document:
    foreign = EdgempError("is not an edgemp bundle. Make one from a model with `edgemp freeze`.")
    if "manifest.npy" not in archive.namelist():
        raise foreign
    manifest = json.loads(_member(archive, "manifest", "u1", MAX_MANIFEST_BYTES).tobytes())
    if manifest["format"] != FORMAT or type(manifest["version"]) is not int or manifest["version"] < 1:
        raise foreign
    if manifest["version"] > newest_version:
        raise EdgempError(
            f"has format version {manifest['version']}, and this edgemp reads up to {newest_version}."
            " A newer edgemp wrote it: upgrade."
        )
    vectors: _Vectors = {}
    for kind, (name, stored_type, since) in _VECTORS.items():
        if kind == _USUAL_TYPE or (since <= manifest["version"] and f"{name}.npy" in archive.namelist()):
            room = MAX_UNPACKED_BYTES - sum(vector.nbytes for vector in vectors.values())
            vectors[kind] = _member(archive, name, stored_type, room)
    altered = EdgempError("was altered or damaged: its SHA-256 does not match. Copy it or freeze the model again.")
    if len(archive.namelist()) != 1 + len(vectors) or _sha256(manifest["contents"], vectors) != manifest["sha256"]:
        raise altered
    return Document(manifest["version"], _restored(manifest["contents"], vectors))


def _member(archive: zipfile.ZipFile, name: str, dtype: str, limit: int) -> Any:
    """Read a vector without trusting the size in its header, which `np.load` would allocate."""
    member = archive.getinfo(f"{name}.npy")
    if member.file_size > limit + _NPY_HEADER_BYTES:
        raise EdgempError(f"is too large: its {name} unpack to {member.file_size:,} bytes; the limit is {limit:,}.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # The others unpack without a bound.
        raise ValueError("unknown compression")
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, stored_type = np.lib.format.read_array_header_1_0(stream)
        vector = np.frombuffer(stream.read(limit), dtype)
    if (shape, stored_type) != (vector.shape, vector.dtype):
        raise ValueError(f"its {name} array has the wrong type or size")
    return vector


def _flattened(contents: dict[str, Any]) -> tuple[Any, _Vectors]:
    """Move the arrays, in the order of the sorted keys, into a vector for each type, and leave their shapes behind."""
    arrays: dict[str, list[np.ndarray]] = {kind: [] for kind in _VECTORS}

    def set_aside(array: np.ndarray) -> dict[str, Any]:
        arrays[array.dtype.name].append(array.ravel())
        return {"array": array.shape} | ({} if array.dtype.name == _USUAL_TYPE else {"type": array.dtype.name})

    marked = json.loads(json.dumps(contents, sort_keys=True, default=set_aside))
    return marked, {kind: np.concatenate(parts, dtype=_VECTORS[kind][1]) for kind, parts in arrays.items() if parts}


def _restored(marked: Any, vectors: _Vectors) -> dict[str, Any]:
    rest = dict(vectors)

    def take_array(entry: dict[str, Any]) -> Any:
        if set(entry) - {"type"} != {"array"}:
            return entry
        if not (len(entry["array"]) <= 3 and all(type(size) is int and size >= 0 for size in entry["array"])):
            raise ValueError("an array has an impossible shape")
        kind = entry.get("type", _USUAL_TYPE)
        array, rest[kind] = np.split(rest[kind], [math.prod(entry["array"])])
        return array.reshape(entry["array"])

    contents: dict[str, Any] = json.loads(_canonical(marked), object_hook=take_array)
    if any(map(len, rest.values())):
        raise ValueError("it holds values that belong to no array")
    return contents


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def _sha256(contents: Any, vectors: _Vectors) -> str:
    checksum = hashlib.sha256(_canonical(contents))
    for vector in vectors.values():
        checksum.update(vector.data)
    return checksum.hexdigest()
