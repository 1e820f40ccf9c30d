"""Borrow a user's model, and give it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from edgemp.importers.torch_recorder import HALF_TYPES


@contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """The model on copies of its tensors, on the CPU and in at least float32. Modes and random state are restored."""
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)  # validation branches on the values
    try:
        with torch.random.fork_rng(devices=[]):
            if isinstance(model, torch.jit.ScriptModule):
                yield deepcopy(model)._apply(_working_copy)  # type: ignore[no-untyped-call]
            else:
                with _on_copies(model):
                    yield model
    finally:
        Distribution.set_default_validate_args(validates)


@contextmanager
def _on_copies(model: nn.Module) -> Iterator[None]:
    """Swap the tensors, because `deepcopy` fails on old-style weight_norm and on much that models refer to."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    copies: dict[int, Tensor] = {}

    def copy_of(value: object) -> object:
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return value
        if id(value) not in copies:  # tied weights stay tied
            copy = _working_copy(value)
            copies[id(value)] = nn.Parameter(copy, requires_grad=False) if isinstance(value, nn.Parameter) else copy
        return copies[id(value)]

    try:
        for module, attributes in saved:
            vars(module).update({name: copy_of(value) for name, value in attributes.items()})
            if not isinstance(module, torch.jit.ScriptModule):
                for group in ("_parameters", "_buffers"):
                    vars(module)[group] = {name: copy_of(value) for name, value in attributes[group].items()}
        modes = [(module, module.training) for module, _ in saved if hasattr(module, "training")]
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
        for module, training in modes:  # a scripted part keeps its mode elsewhere
            module.training = training


def _working_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.dtype in HALF_TYPES else tensor.dtype, copy=True)
