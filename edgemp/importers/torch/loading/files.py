"""Load PyTorch files: TorchScript, exported programs, checkpoints and safetensors."""

import inspect
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from edgemp.errors import EdgempError
from edgemp.importers.file_kinds import KERAS_SUFFIXES, refuse_foreign, unreadable
from edgemp.importers.paths import split_part
from edgemp.importers.refusals import summary
from edgemp.importers.torch.internals import Loss, uncompiled
from edgemp.importers.torch.loading import factories
from edgemp.importers.torch.loading.keras import is_keras, load_keras
from edgemp.importers.torch.loading.signatures import is_agent

_MAX_NESTING = 4


@dataclass(frozen=True)
class Loaded:
    model: Any
    checkpoint: Any = None
    """This is everything in the file or the dict that the model came from."""
    prefix: str = ""
    """The model lies under this prefix in the checkpoint."""
    draws: factories.RandomTensors | None = None
    """These were drawn at random while a factory built the model."""


def load_model(given: Any, trust_pickle: bool) -> Loaded:
    """`given` is a model, a file's `Path`, or a factory's name as a `str`."""
    if _is_model(given):
        return Loaded(uncompiled(given))
    if isinstance(given, str):
        model, draws, checkpoints = factories.build(given, _is_model)
        return Loaded(uncompiled(model), checkpoints[0] if len(checkpoints) == 1 else checkpoints, draws=draws)
    if isinstance(given, Path):
        path, chosen = split_part(given)
        if path.suffix.lower() in KERAS_SUFFIXES:
            return Loaded(load_keras(path))
        return _model_in(read(path, trust_pickle), str(path), chosen)
    if isinstance(given, Mapping):
        return _model_in(given, "The dict", None)
    raise EdgempError(f"model must be an nn.Module, one of its methods or a file's path, not {type(given).__name__}.")


def _is_model(thing: Any) -> bool:
    if inspect.ismethod(thing):
        return isinstance(thing.__self__, nn.Module)
    return isinstance(thing, nn.Module | ExportedProgram) or is_agent(thing) or is_keras(thing)


def read(path: Path, trust_pickle: bool) -> Any:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch's deprecations are nothing that the user can act on.
            members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
            file.seek(0)
            if path.suffix == ".safetensors":
                from safetensors.torch import load_file

                return load_file(path)
            refuse_foreign(path)
            if "policy.pth" in members:
                raise EdgempError(
                    f"{path} is a stable-baselines3 agent, which only that package can load. Freeze what it loads,"
                    f" as in edgemp.freeze(PPO.load({str(path)!r}), rows), or name a factory that returns that."
                )
            if any(member.endswith("/constants.pkl") for member in members):
                return torch.jit.load(file, map_location="cpu")  # type: ignore[no-untyped-call]
            if any(member.endswith(("archive_format", "serialized_exported_program.json")) for member in members):
                return _exported_program(path)
            with _harmless_types_allowed():
                return torch.load(file, map_location="cpu", weights_only=not trust_pickle)
    except EdgempError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise EdgempError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # Each loader has its own errors, and a trusted pickle may raise anything.
        raise _explained(path, error) from error


def _exported_program(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # Each release has its own errors.
        with zipfile.ZipFile(path) as archive:
            graphs = b"".join(archive.read(member) for member in archive.namelist() if member.endswith(".json"))
        stated = re.search(rb'"torch_version": ?"([\w.]+)', graphs)
        writer, reader = stated[1].decode() if stated else "of another version", torch.__version__.partition("+")[0]
        if writer == reader:
            raise
        raise EdgempError(
            f"{path} was exported by PyTorch {writer}, and this PyTorch, {reader}, cannot read it ({summary(error)})."
            " Freeze it with the version that wrote it, or export it again with this one."
        ) from error


def _explained(path: Path, error: Exception) -> EdgempError:
    extra = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
    if isinstance(error, pickle.UnpicklingError) and extra:
        return EdgempError(
            f"{path} holds more than tensors and PyTorch's standard layers ({extra[1] or extra[2]}). Reading it runs"
            " code from the file: if you trust it, pass --trust-pickle (trust_pickle=True). Or save a state_dict."
        )
    if isinstance(error, AttributeError | ImportError):
        return EdgempError(
            f"{path} needs code that cannot be imported here ({summary(error)}). Put it on PYTHONPATH, or save a"
            " state_dict and give it as --weights with a factory."
        )
    return unreadable(path, "" if isinstance(error, pickle.UnpicklingError) else summary(error))


@contextmanager
def _harmless_types_allowed() -> Iterator[None]:
    layers = [kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module)]
    # A checkpoint's best loss or step count is often a NumPy scalar. NumPy 2 renamed the module that rebuilds those.
    rebuild = np.float64().__reduce__()[0]
    scalars = [(rebuild, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    number_types = [np.dtype, *(type(np.dtype(code)) for code in "?efd" + np.typecodes["AllInteger"])]
    # On leaving, PyTorch forgets these even if the user had allowed them before.
    new: set[Any] = {*layers, *scalars, *number_types}.difference(torch.serialization.get_safe_globals())
    with torch.serialization.safe_globals(list(new)):
        yield


def nested(contents: Any, place: str = "", depth: int = _MAX_NESTING) -> Iterator[tuple[str, Any]]:
    """Yield `contents`, and everything in its dicts and lists, each after its path."""
    yield place, contents
    if depth and isinstance(contents, Mapping | list | tuple):
        for key, part in contents.items() if isinstance(contents, Mapping) else enumerate(contents):
            yield from nested(part, f"{place}{key}.", depth - 1)


def _model_in(contents: Any, what: str, chosen: str | None) -> Loaded:
    models = {place[:-1]: part for place, part in nested(contents) if _is_model(part) and not isinstance(part, Loss)}
    if models and chosen is not None and chosen not in models:
        raise EdgempError(f"{what} holds no model under {chosen!r}. Choose among {list(models)}.")
    if len(models) > 1 and chosen is None:
        raise EdgempError(f"{what} holds several models: {list(models)}. Choose one, as in FILE:{min(models)}.")
    if not models:
        raise EdgempError(
            f"{what} holds no model. A state_dict has weights alone, and neither activations nor dropout rates."
            " Load it into the model, or give the code that builds that: edgemp freeze model.py:build --weights FILE."
        )
    prefix = min(models) if chosen is None else chosen
    return Loaded(models[prefix], contents, prefix)
