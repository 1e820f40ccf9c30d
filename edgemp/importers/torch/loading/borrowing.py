"""Borrow a user's model, and give it back as it was."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import ismodule, isroutine
from typing import Any

import torch
from torch import Tensor, nn

from edgemp.importers.torch.internals import REGISTRIES, copy_with, tree_map_only, unvalidated_distributions
from edgemp.importers.torch.recording.observer import HALF_TYPES


@contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model on copies of its tensors, on the CPU and in at least float32. Restore modes and random state."""
    with unvalidated_distributions(), torch.random.fork_rng(devices=[]):
        if isinstance(model, torch.jit.ScriptModule):
            yield copy_with(model, _working_copy)
        else:
            with _on_copies(model):
                yield model


def holders(model: nn.Module) -> dict[str, Any]:
    """List the modules by their paths, and the plain objects that they may keep tensors in, such as a history."""
    found: dict[str, Any] = dict(model.named_modules())
    for path, module in list(found.items()):
        for name, value in () if isinstance(module, torch.jit.ScriptModule) else vars(module).items():
            if _may_keep_tensors(value):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


def _may_keep_tensors(value: object) -> bool:
    own = getattr(value, "__dict__", None)
    if type(own) is not dict or isinstance(value, nn.Module | Tensor | Mapping) or isroutine(value) or ismodule(value):
        return False
    return any(isinstance(each, Tensor | list | tuple | deque | dict | None) for each in own.values())


@contextmanager
def _on_copies(model: nn.Module) -> Iterator[None]:
    """Swap the tensors, because `deepcopy` fails on old-style weight_norm and on much that models refer to."""
    modules = [module for module in holders(model).values() if not isinstance(module, torch.jit.ScriptModule)]
    saved = [(module, dict(vars(module))) for module in modules]
    copies: dict[int, object] = {}  # They are kept by identity, so that tied weights stay tied.

    def copy_of(value: object) -> Any:
        base = value._base if type(value) is Tensor else None
        if isinstance(value, Tensor) and base is not None and base.is_contiguous() and base.dtype == value.dtype:
            return copy_of(base).as_strided(value.shape, value.stride(), value.storage_offset())  # A view stays one.
        return copies.setdefault(id(value), _copy_of(value))

    try:
        for module, attributes in saved:
            vars(module).update({name: copy_of(value) for name, value in attributes.items()})
            for group in REGISTRIES if isinstance(module, nn.Module) else ():
                vars(module)[group] = {name: copy_of(value) for name, value in attributes[group].items()}
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


def _copy_of(value: object) -> object:
    if isinstance(value, torch.jit.ScriptModule):
        return copy_with(value, _working_copy)
    if type(value) in (list, tuple, deque, dict):  # It may hold a state, which a call changes in place.
        return tree_map_only(Tensor, _copy_of, value)
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return value
    copy = _working_copy(value)
    return nn.Parameter(copy, requires_grad=False) if isinstance(value, nn.Parameter) else copy


def _working_copy(tensor: Tensor) -> Tensor:
    if tensor.is_meta:  # It is a template that is only ever called with other weights, as under vmap.
        return tensor
    dtype = torch.float32 if tensor.dtype in HALF_TYPES else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).to_dense()
