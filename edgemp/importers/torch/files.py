"""Load PyTorch models and weights: factories, TorchScript, exported programs, checkpoints and safetensors."""

import importlib
import os
import pickle
import re
import runpy
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from edgemp.errors import EdgempError
from edgemp.importers.refusals import summary
from edgemp.support.files import PathLike

_MAX_NESTING = 4


def load_model(given: Any, trust_pickle: bool) -> nn.Module | ExportedProgram:
    """`given` is a model, a file's `Path`, or a factory's name as a `str`."""
    if isinstance(given, nn.Module | ExportedProgram):
        return getattr(given, "_orig_mod", given)  # what torch.compile wrapped
    if isinstance(given, str):
        return _built(given)
    if isinstance(given, Path):
        return _model_in(_read(given, trust_pickle), str(given))
    if isinstance(given, Mapping):
        return _model_in(given, "The dict")
    raise EdgempError(f"model must be an nn.Module or a file's path, not {type(given).__name__}.")


def load_weights(model: nn.Module, path: PathLike, trust_pickle: bool) -> None:
    """Load the one group of tensors in the file that has exactly the model's names."""
    if not isinstance(path, str | os.PathLike):
        raise EdgempError(f"weights must be a file's path, not {type(path).__name__}.")
    needed = set(model.state_dict())
    groups = dict(_state_dicts(_read(Path(path), trust_pickle)))
    matches = {
        f"{place}{prefix}".rstrip("."): state
        for place, group in groups.items()
        for prefix, state in _under_prefixes(group, needed)
    }
    if not matches:
        found = max(groups.values(), key=lambda group: len(needed.intersection(group)), default={})
        raise EdgempError(
            f"The weights in {path} do not fit the model. It lacks {_some(needed.difference(found))}, and has"
            f" besides {_some(set(found) - needed)}. Build the model with the layers' names that it was trained with."
        )
    first, *others = matches.values()
    if not all(torch.equal(first[key], other[key]) for other in others for key in first):
        raise EdgempError(f"{path} holds several sets of weights that fit: {list(matches)}. Save the one to use alone.")
    try:
        model.load_state_dict(first)
    except RuntimeError as error:
        problem = " ".join(str(error).splitlines()[:2]).expandtabs(1)  # a heading, then a line for each tensor
        raise EdgempError(f"The weights in {path} do not fit the model. Check its sizes. {problem}") from error


def _built(factory: str) -> nn.Module:
    home, _, attribute = factory.rpartition(":")
    is_file = home.endswith(".py")
    folder = str(Path(home).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)  # as `python file.py` and `python -m module` do
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # so that the bundle repeats, whatever the factory leaves random
            scope = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
            first, *rest = attribute.split(".")
            if first not in scope:
                raise AttributeError(f"{home} has no {first!r}")
            found = reduce(getattr, rest, scope[first])
            model = found if isinstance(found, nn.Module) else found()
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise EdgempError(
            f"Cannot build the model {factory} ({summary(error)}). Name a callable that needs no arguments."
        ) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(model, nn.Module):
        raise EdgempError(f"{factory} returned {type(model).__name__}. It must return an nn.Module.")
    return model


def _read(path: Path, trust_pickle: bool) -> Any:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch's deprecations are nothing that the user can act on
            members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
            file.seek(0)
            if path.suffix == ".safetensors":
                from safetensors.torch import load_file

                return load_file(path)
            if any(member.endswith("/constants.pkl") for member in members):
                return torch.jit.load(file, map_location="cpu")  # type: ignore[no-untyped-call]
            if any(member.endswith(("archive_format", "serialized_exported_program.json")) for member in members):
                return torch.export.load(file)
            with _standard_layers_allowed():
                return torch.load(file, map_location="cpu", weights_only=not trust_pickle)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise EdgempError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # each loader has its own errors, and a trusted pickle may raise anything
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> EdgempError:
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
    cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({summary(error)})"
    return EdgempError(
        f"{path} is damaged, or is not an ONNX, .pt2, TorchScript, checkpoint or safetensors file{cause}."
        " Copy or save it again."
    )


@contextmanager
def _standard_layers_allowed() -> Iterator[None]:
    layers = [kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module)]
    # On leaving, PyTorch forgets these even if the user had allowed them before.
    new = set(layers).difference(torch.serialization.get_safe_globals())
    with torch.serialization.safe_globals(list(new)):
        yield


def _nested(contents: Any, place: str = "", depth: int = _MAX_NESTING) -> Iterator[tuple[str, Any]]:
    """`contents`, and everything in its dicts and lists, each after its path."""
    yield place, contents
    if depth and isinstance(contents, Mapping | list | tuple):
        for key, part in contents.items() if isinstance(contents, Mapping) else enumerate(contents):
            yield from _nested(part, f"{place}{key}.", depth - 1)


def _model_in(contents: Any, what: str) -> nn.Module | ExportedProgram:
    models = {place[:-1]: part for place, part in _nested(contents) if isinstance(part, nn.Module | ExportedProgram)}
    models = {place: model for place, model in models.items() if not isinstance(model, nn.modules.loss._Loss)}
    if len(models) > 1:
        raise EdgempError(f"{what} holds several models: {list(models)}. Save the one to use alone.")
    if not models:
        raise EdgempError(
            f"{what} holds no model. A state_dict has weights alone, and neither activations nor dropout rates."
            " Load it into the model, or give the code that builds that: edgemp freeze model.py:build --weights FILE."
        )
    if arrays := [place[:-1] for place, part in _nested(contents) if isinstance(part, np.ndarray)]:
        warnings.warn(
            f"{what} also holds {_some(set(arrays))}, which are not applied by themselves."
            " If they are scalers, give them as input_scaler and output_scaler.",
            stacklevel=2,
        )
    return next(iter(models.values()))


def _state_dicts(contents: Any) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for place, part in _nested(contents):
        if isinstance(part, nn.Module):
            yield place, part.state_dict()
        elif isinstance(part, Mapping):
            yield place, {str(key): value for key, value in part.items() if isinstance(value, Tensor)}


def _under_prefixes(group: dict[str, Tensor], needed: set[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """DataParallel, torch.compile and Lightning each put a prefix on every name."""
    anchor = min(needed, default="")
    for key in group:
        prefix = key.removesuffix(anchor)
        if key.endswith(anchor) and prefix[-1:] in ("", "."):
            state = {name.removeprefix(prefix): value for name, value in group.items() if name.startswith(prefix)}
            if set(state) == needed:
                yield prefix, state


def _some(names: set[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:6])) or "nothing"
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown
