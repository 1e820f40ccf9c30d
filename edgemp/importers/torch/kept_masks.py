"""Some dropout keeps its mask from call to call, as for a whole rollout. Left alone, that would pass for weights."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, jit, nn

from edgemp.importers.torch.internals import BUFFERS
from edgemp.importers.torch.observer import Observer

_RESET = re.compile("_?(re)?(set|sample|draw|fresh|new|clear|update)(_noise|_dropout|_(dropout_)?masks?)?")
_DROPOUT = re.compile("drop|mask", re.IGNORECASE)


def reset_masks(model: nn.Module) -> None:
    """A bare `reset` is called only where it cannot be meant for weights or for a recurrent state."""
    for module in model.modules():
        for name in _resets(type(module)):
            is_dropout = _DROPOUT.search(type(module).__name__) and next(module.parameters(), None) is None
            if is_dropout or name == "resample" or _DROPOUT.search(name):
                getattr(module, name)()


@contextmanager
def masks_forgotten(model: nn.Module, observer: Observer) -> Iterator[None]:
    """Afterwards the model no longer has the masks that it drew."""
    modules = [module for module in model.modules() if not isinstance(module, jit.ScriptModule)]
    before = [_state(module) for module in modules]
    try:
        yield
    finally:
        for module, state in zip(modules, before, strict=True) if observer.site_count else ():
            for name, value in _state(module).items():
                if value is not state.get(name) and _is_mask(value):
                    setattr(module, name, state[name]) if name in state else delattr(module, name)


def warn_of_fixed_masks(model: nn.Module, site_names: list[str]) -> None:
    for path, module in model.named_modules():
        if "drop" not in type(module).__name__.lower() or any(name.startswith(path) for name in site_names):
            continue
        if masks := [name for name, value in _state(module).items() if _is_mask(value) and value.any() > value.all()]:
            warnings.warn(
                f"Layer {path!r} ({type(module).__name__}) keeps a mask, {masks[0]}, and never draws another, so it is"
                " frozen as constants. If it is dropout, give it a method reset_mask() that draws or clears the mask.",
                stacklevel=4,
            )


def _resets(kind: type) -> list[str]:
    """The methods that are named like a reset, and need no arguments."""
    names = [name for name in dir(kind) if _RESET.fullmatch(name)]
    return [name for name in names if inspect.isfunction(method := getattr(kind, name)) and _needs_only_self(method)]


def _needs_only_self(method: Callable[..., object]) -> bool:
    _, *parameters = inspect.signature(method).parameters.values()
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _state(module: nn.Module) -> dict[str, Any]:
    return vars(module) | dict(vars(module)[BUFFERS].items())


def _is_mask(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and len(torch.unique(value[value != 0])) <= 1
