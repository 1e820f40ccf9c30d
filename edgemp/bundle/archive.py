"""The `.emp` container: a NumPy `.npz` that holds a JSON manifest and one flat float32 array."""

import hashlib
import io
import json
import math
import stat
import zipfile
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32
from edgemp.support.files import PathLike, checked_path

FORMAT = "edgemp"
FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 128 * 2**20

_MAX_DIRECTORY_BYTES = 2**17
_NPY_HEADER_BYTES = 128
_MAX_QUOTED_LENGTH = 300
MAX_MANIFEST_BYTES = 8 * 2**20

Document = dict[str, Any]
"""JSON values, with float32 arrays among them."""


def digest(document: Document) -> str:
    return _sha256(*_flattened(document))


def pack(document: Document) -> bytes:
    contents, values = _flattened(document)
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "sha256": _sha256(contents, values), "contents": contents}
    members: dict[str, np.ndarray] = {"manifest": np.frombuffer(_canonical(manifest), np.uint8), "values": values}
    if len(members["manifest"]) > MAX_MANIFEST_BYTES:
        raise EdgempError(f"The bundle's names take more than {MAX_MANIFEST_BYTES:,} bytes. Shorten them.")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, array in members.items():
            member = zipfile.ZipInfo(f"{name}.npy")  # dated 1980, so that the bytes repeat
            member.create_system = 3
            with archive.open(member, "w") as stream:
                np.save(stream, array, allow_pickle=False)
    return packed.getvalue()


def read(path: PathLike) -> Document:
    file = checked_path(path)
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # a pipe would block, and a device may never end
            raise EdgempError("is not a regular file. Give the path of an .emp file.")
        with _CappedFile(file) as stream, zipfile.ZipFile(stream) as archive:
            stream.longest_read = MAX_UNPACKED_BYTES
            return _unpacked(archive)
    except EdgempError as error:
        raise EdgempError(f"{path} {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise EdgempError(f"Cannot read the bundle {path}: {error.strerror}.") from error
    except Exception as error:  # zipfile, NumPy and json raise a dozen types between them on damaged bytes
        raise EdgempError(
            f"{path} is truncated, damaged or not an edgemp bundle ({quoted(error)})."
            " Copy it again, or make one from the model with `edgemp freeze`."
        ) from error


def quoted(fault: Exception) -> str:
    """A fault's text may repeat the file's, so it is cut short and kept clear of control characters."""
    return "".join(filter(str.isprintable, str(fault)[:_MAX_QUOTED_LENGTH]))


class _CappedFile(io.FileIO):
    """ZipFile reads a directory of any size in one piece, and then makes an object of each entry."""

    longest_read = _MAX_DIRECTORY_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > self.longest_read:
            raise ValueError("it lists too many members")
        return super().read(size)


def _unpacked(archive: zipfile.ZipFile) -> Document:
    foreign = EdgempError("is not an edgemp bundle. Make one from a model with `edgemp freeze`.")
    if "manifest.npy" not in archive.namelist():
        raise foreign
    manifest = json.loads(_member(archive, "manifest", "u1", MAX_MANIFEST_BYTES).tobytes())
    if manifest["format"] != FORMAT or type(manifest["version"]) is not int or manifest["version"] < 1:
        raise foreign
    if manifest["version"] > FORMAT_VERSION:
        raise EdgempError(
            f"has format version {manifest['version']}, and this edgemp reads version {FORMAT_VERSION}."
            " A newer edgemp wrote it: upgrade."
        )
    values = _member(archive, "values", "<f4", MAX_UNPACKED_BYTES)
    altered = EdgempError("was altered or damaged: its SHA-256 does not match. Copy it or freeze the model again.")
    if len(archive.namelist()) != 2 or _sha256(manifest["contents"], values) != manifest["sha256"]:
        raise altered
    return _restored(manifest["contents"], values)


def _member(archive: zipfile.ZipFile, name: str, dtype: str, limit: int) -> Any:
    """Read a vector without trusting the size in its header, which `np.load` would allocate."""
    member = archive.getinfo(f"{name}.npy")
    if member.file_size > limit + _NPY_HEADER_BYTES:
        raise EdgempError(f"is too large: its {name} unpack to {member.file_size:,} bytes; the limit is {limit:,}.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others unpack without a bound
        raise ValueError("unknown compression")
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, stored_type = np.lib.format.read_array_header_1_0(stream)
        vector = np.frombuffer(stream.read(limit), dtype)
    if (shape, stored_type) != (vector.shape, vector.dtype):
        raise ValueError(f"its {name} array has the wrong type or size")
    return vector


def _flattened(document: Document) -> tuple[Any, Float32]:
    """Move the arrays, in the order of the sorted keys, into one vector, and leave their shapes behind."""
    arrays = []

    def set_aside(array: Float32) -> Document:
        arrays.append(array.ravel())
        return {"array": array.shape}

    contents = json.loads(json.dumps(document, sort_keys=True, default=set_aside))
    return contents, np.concatenate(arrays).astype("<f4", copy=False)


def _restored(contents: Any, values: Float32) -> Document:
    position = 0

    def take_array(entry: Document) -> Document | Float32:
        nonlocal position
        if set(entry) != {"array"}:
            return entry
        if not (len(entry["array"]) <= 2 and all(type(size) is int and size >= 0 for size in entry["array"])):
            raise ValueError("an array has an impossible shape")
        start, position = position, position + math.prod(entry["array"])
        return values[start:position].reshape(entry["array"])

    document: Document = json.loads(_canonical(contents), object_hook=take_array)
    if position != len(values):
        raise ValueError("it holds values that belong to no array")
    return document


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def _sha256(contents: Any, values: Float32) -> str:
    checksum = hashlib.sha256(_canonical(contents))
    checksum.update(values.data)
    return checksum.hexdigest()
