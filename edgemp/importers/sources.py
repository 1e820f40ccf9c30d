"""Tell what kind of model was given, and open it with the right front end."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgemp.errors import EdgempError
from edgemp.importers.capture import AS_BUILT, Source, Weights
from edgemp.importers.file_kinds import refuse_foreign, starts_like_onnx
from edgemp.importers.paths import is_factory, split_part


@contextmanager
def open_model(
    model: Any, output: str | Sequence[str] | None, pairs: Mapping[str, str], weights: Weights, trust_pickle: bool
) -> Iterator[Source]:
    if isinstance(model, str | os.PathLike):
        if is_factory(model):
            model = os.fspath(model)
        else:
            model = Path(model)
            _check_file(split_part(model)[0])
    if _is_onnx(model):
        if weights not in (None, AS_BUILT):
            raise EdgempError("An ONNX model holds its own weights. Leave out weights.")
        from edgemp.importers.onnx.stepping import SteppingSource

        yield SteppingSource(model, output, pairs)
        return
    if sys.modules.get("torch") is None and find_spec("torch") is None:
        raise EdgempError("Only ONNX files are read without PyTorch. Install edgemp[torch], or give an .onnx file.")
    from edgemp.importers.torch.model import open_module

    with open_module(model, output, pairs, weights, trust_pickle) as source:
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
    refuse_foreign(path)


def _is_onnx(model: Any) -> bool:
    if isinstance(model, Path) and model.exists():
        return model.suffix.lower() == ".onnx" or (model.suffix != ".safetensors" and starts_like_onnx(model))
    return type(model).__name__ == "ModelProto"
