"""Run the code that builds a model, and note which parameters it leaves at their random starting values."""

import importlib
import runpy
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from edgemp.errors import EdgempError
from edgemp.importers.refusals import summary
from edgemp.importers.torch.internals import TorchDispatchMode, name_of
from edgemp.importers.torch.recording.observer import tensors_in
from edgemp.importers.torch.recording.operations import SHAPE_ONLY

_OVERWRITING = ("copy", "fill", "zero")
_SEED = 20_011  # A factory that seeds itself is unlikely to choose this.


class RandomTensors(TorchDispatchMode):
    """It follows random draws into every tensor that is computed from them.

    Building the model twice would not do, because a training script that seeds itself gives the same draws each time.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random_bytes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._has_trained = self._has_seeded = False

    def note_training(self, *_: Any) -> None:
        self._has_trained = True

    def untrained(self, model: nn.Module, gets_weights: bool = False) -> list[str]:
        """Name the tensors that were left at their starting values, and that no file of weights will replace."""
        if self._has_trained or any(parameter.grad is not None for parameter in model.parameters()):
            return []
        names = [name for name, tensor in model.named_parameters() if self._is_random(tensor) or _is_blank(tensor)]
        # A random constant, such as a Fourier projection, is that of training only if it is seeded. Masks are not such.
        for path, module in () if self._has_seeded else model.named_modules():
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
                if isinstance(value, Tensor) and self._is_random(value) and len(torch.unique(value)) > 2:
                    names.append(f"{path}.{name}".lstrip("."))
        return sorted(set(names).difference(model.state_dict() if gets_weights else ()))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        name = name_of(operation)
        is_unset = name == "empty_like"  # `to_empty` and `skip_init` leave whatever was in memory.
        if operation.is_view or (name in SHAPE_ONLY and not is_unset):
            return result
        read = tensors_in(args[1:] if name in _OVERWRITING else args)
        if is_draw := torch.Tag.nondeterministic_seeded in operation.tags:
            self._has_seeded |= (kwargs or {}).get("generator") is not None or torch.initial_seed() != _SEED
        is_random = is_draw or is_unset or any(map(self._is_random, read))
        for tensor in filter(_has_storage, tensors_in(result)):
            storage = tensor.untyped_storage()
            left = self._random_bytes.get(storage, 0) + (tensor.nbytes if is_random else -tensor.nbytes)
            self._random_bytes[storage] = min(max(left, 0), storage.nbytes())  # A write may cover only a part.
        return result

    def _is_random(self, tensor: Tensor) -> bool:
        return _has_storage(tensor) and self._random_bytes.get(tensor.untyped_storage(), 0) > 0


def build(factory: str, is_model: Callable[[Any], bool]) -> tuple[Any, RandomTensors, list[Any]]:
    """Call `module:callable` or `file.py:callable`. The name may also stand for a model that is already built.

    The list that is returned holds the checkpoints that the factory read.
    """
    home, _, attribute = factory.rpartition(":")
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise EdgempError(f"Cannot build the model {factory}: there is no file {home}. Check the path.")
    folder = str(Path(home).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)  # `python file.py` and `python -m module` do the same.
    draws, checkpoints, load = RandomTensors(), [], torch.load

    def load_and_keep(*args: Any, **kwargs: Any) -> Any:
        checkpoints.append(load(*args, **kwargs))
        return checkpoints[-1]

    try:
        with (
            torch.random.fork_rng(devices=[]),
            register_optimizer_step_post_hook(draws.note_training),
            draws,
            patch.object(torch, "load", load_and_keep),
        ):
            torch.default_generator.manual_seed(_SEED)  # The bundle then repeats, whatever the factory leaves random.
            scope = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
            first, *rest = attribute.split(".")
            if first not in scope:
                raise AttributeError(f"{home} has no {first!r}")
            found = reduce(getattr, rest, scope[first])
            model = found if is_model(found) else found()
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        raise EdgempError(
            f"Cannot build the model {factory} ({summary(error)}). Name a callable that needs no arguments."
        ) from error
    finally:
        sys.path.remove(folder)
    if not is_model(model):
        raise EdgempError(f"{factory} returned {type(model).__name__}. It must return an nn.Module.")
    return model, draws, checkpoints


def _is_blank(tensor: Tensor) -> bool:
    """A head often starts as a matrix of zeros, and never ends as one."""
    return _has_storage(tensor) and not tensor.is_meta and tensor.squeeze().ndim > 1 and not tensor.any()


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
