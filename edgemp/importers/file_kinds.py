"""Say what a file is when it is no model that edgemp reads, so that a sound file is never called damaged."""

import re
import zipfile
from pathlib import Path

from edgemp.errors import EdgempError

_TENSORFLOW = "a TensorFlow file. Convert it to ONNX with tf2onnx, then declare its dropout sites"
_ARRAYS = "a file of arrays, which holds no layers. Give a model; to use arrays as weights, save them as a state_dict"
_FORMATS = "ONNX, TorchScript, .pt2, Keras, a PyTorch checkpoint or safetensors"

_BY_SUFFIX = {
    **dict.fromkeys((".pb", ".tflite"), _TENSORFLOW),
    ".emp": "already a bundle. Give the model that it was made from",
    ".py": "a Python file. Name the function or class in it that builds the model, as in model.py:build",
    ".npz": _ARRAYS,
}
_BY_START = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself. Fetch that with `git lfs pull`",
    rb"\x93NUMPY": _ARRAYS,
    rb"....TFL3": _TENSORFLOW,
    rb"\x89HDF": "an HDF5 file. If Keras saved it, give it the suffix .h5",
    rb"\s*[{\[][\t\n\r -~]{8}": f"JSON, which edgemp does not read models from. Give the model as {_FORMATS}",
    rb"\x80[\x02-\x05].{,64}sklearn\.": "a scikit-learn pickle. Convert the model to ONNX with skl2onnx",
}
KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")
_ZIP = b"PK\x03\x04"


def starts_like_onnx(path: Path) -> bool:
    """An ONNX file opens with field 1, its format version."""
    return _start_of(path)[:1] == b"\x08" and path.suffix != ".pb" and not zipfile.is_zipfile(path)


def refuse_foreign(path: Path) -> None:
    """Refuse a file that is known to be of another kind."""
    start = _start_of(path)
    kinds = [kind for pattern, kind in _BY_START.items() if re.match(pattern, start, re.DOTALL)]
    if path.suffix.lower() in KERAS_SUFFIXES:
        return
    if path.suffix.lower() in _BY_SUFFIX and not starts_like_onnx(path):
        kinds.insert(0, _BY_SUFFIX[path.suffix.lower()])
    if kinds:
        raise EdgempError(f"{path} is {kinds[0]}.")


def unreadable(path: Path, cause: str) -> EdgempError:
    """Explain a file that its loader rejected, with the loader's own `cause` where that helps."""
    start = _start_of(path)
    if not start or (start.startswith(_ZIP) and not zipfile.is_zipfile(path)):
        return EdgempError(f"{path} is damaged: it is empty or cut short. Copy or save it again.")
    reason = f" ({cause})" if cause else ""
    return EdgempError(f"{path} cannot be read as {_FORMATS}{reason}. Save the model in one of these formats.")


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(128)
