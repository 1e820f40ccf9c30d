"""Some dropout keeps its mask from call to call, as for a whole rollout. Left alone, that would pass for weights."""

import inspect
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn

from edgemp.errors import EdgempError
from edgemp.importers.torch.internals import BUFFERS
from edgemp.importers.torch.recording.observer import Observer

_RESET = re.compile(r"_?(re)?(set|sample|draw|fresh|new|clear|update|generate|init)(_\w+)?")
_OF_DROPOUT = re.compile("drop|mask|resample", re.IGNORECASE)
_BATCH = re.compile("batch|particles|rows")


class Reset(NamedTuple):
    """This is a method that may draw or clear a mask."""

    path: str
    method: str
    batch_parameters: tuple[str, ...]

    def __call__(self, model: nn.Module, batch: int) -> None:
        getattr(model.get_submodule(self.path), self.method)(**dict.fromkeys(self.batch_parameters, batch))


def possible_resets(model: nn.Module) -> Iterator[Reset]:
    """Find them by name. A bare `reset` counts only where it cannot be meant for weights or a recurrent state."""
    for path, module in model.named_modules():
        is_dropout = _OF_DROPOUT.search(type(module).__name__) and next(module.parameters(), None) is None
        for name in filter(_RESET.fullmatch, dir(type(module))):
            method, is_named = getattr(type(module), name), is_dropout or _OF_DROPOUT.search(name)
            if is_named and inspect.isfunction(method) and not hasattr(nn.Module, name):
                parameters = list(inspect.signature(method).parameters.values())[1:]
                needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
                if all(map(_BATCH.search, needed)):
                    yield Reset(path, name, tuple(p.name for p in parameters if _BATCH.search(p.name)))


@contextmanager
def masks_forgotten(model: nn.Module, observer: Observer, spared: Container[object] | None) -> Iterator[None]:
    """Afterwards the model no longer has the masks that it drew. A state may look like one, so it is `spared`."""
    before = [
        (path, part, _state(part)) for path, part in model.named_modules() if not isinstance(part, jit.ScriptModule)
    ]
    try:
        yield
    finally:
        for path, module, state in before if observer.site_count else ():
            for name in (name for name, now in _state(module).items() if now is not state.get(name) and _is_mask(now)):
                if spared is None or (path, name) in spared:
                    continue
                if name in state:
                    setattr(module, name, state[name])
                else:
                    delattr(module, name)


def check_no_fixed_masks(model: nn.Module, site_names: list[str]) -> None:
    for path, module in model.named_modules():
        kind = getattr(module, "original_name", type(module).__name__)
        for name, value in _state(module).items():
            is_suspect = "drop" in f"{kind} {name}".lower() and not any(site.startswith(path) for site in site_names)
            if is_suspect and _is_mask(value) and value.any() and not value.all():
                raise EdgempError(
                    f"Layer {path!r} ({kind}) keeps a mask, {name}, and never draws another, so its dropout would be"
                    " lost. Give it a method reset_mask() that draws or clears the mask. If the mask is meant to stay,"
                    " as after pruning, multiply it into the weights."
                )


def _state(module: nn.Module) -> dict[str, Any]:
    return vars(module) | dict(vars(module)[BUFFERS].items())


def _is_mask(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1 and len(torch.unique(value[value != 0])) <= 1
