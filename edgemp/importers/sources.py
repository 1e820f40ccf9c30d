"""Tell what kind of model was given, and open it with the right front end."""

import os
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgemp.errors import EdgempError
from edgemp.importers.capture import Source
from edgemp.importers.paths import is_factory, split_part
from edgemp.support.files import PathLike

_FOREIGN = {
    (".h5", ".hdf5", ".keras"): "a Keras file. Convert it to ONNX with tf2onnx, then declare its dropout sites",
    (".pb", ".tflite"): "a TensorFlow file. Convert it to ONNX with tf2onnx, then declare its dropout sites",
    (".emp",): "already a bundle. Give the model that it was made from",
    (".py",): "a Python file. Name the function or class in it that builds the model, as in model.py:build",
}


@contextmanager
def open_model(
    model: Any, output: str | Sequence[str] | None, weights: PathLike | None, trust_pickle: bool
) -> Iterator[Source]:
    if isinstance(model, str | os.PathLike):
        if is_factory(model):
            model = os.fspath(model)
        else:
            model = Path(model)
            _check_file(split_part(model)[0])
    if _is_onnx(model):
        if weights is not None:
            raise EdgempError("An ONNX model holds its own weights. Leave out weights.")
        from edgemp.importers.onnx.model import OnnxSource

        yield OnnxSource(model, output)
        return
    if sys.modules.get("torch") is None and find_spec("torch") is None:
        raise EdgempError("Only ONNX files are read without PyTorch. Install edgemp[torch], or give an .onnx file.")
    from edgemp.importers.torch.model import open_module

    with open_module(model, output, weights, trust_pickle) as source:
        yield source


def default_name(model: Any) -> str:
    return split_part(model)[0].stem if isinstance(model, str | os.PathLike) and not is_factory(model) else "model"


def _check_file(path: Path) -> None:
    try:
        path.open("rb").close()
    except IsADirectoryError:
        raise EdgempError(f"{path} is a folder. Give one model file; convert TensorFlow models to ONNX.") from None
    except OSError as error:
        raise EdgempError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error
    for suffixes, problem in _FOREIGN.items():
        if path.suffix.lower() in suffixes and not _starts_like_onnx(path):
            raise EdgempError(f"{path} is {problem}.")


def _is_onnx(model: Any) -> bool:
    if isinstance(model, Path) and model.exists():
        return model.suffix.lower() == ".onnx" or (model.suffix != ".safetensors" and _starts_like_onnx(model))
    return type(model).__name__ == "ModelProto"


def _starts_like_onnx(path: Path) -> bool:
    """An ONNX file opens with field 1, its format version."""
    with path.open("rb") as file:
        return file.read(1) == b"\x08" and path.suffix != ".pb" and not zipfile.is_zipfile(path)
