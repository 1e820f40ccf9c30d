"""What a module keeps between calls, in its buffers and attributes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn

from edgemp.importers.torch.internals import (
    REGISTRIES,
    STANDARD_ATTRIBUTES,
    method_names,
    script_attributes,
    tree_flatten,
    tree_leaves,
    tree_map_only,
)

_RESET = re.compile(r"_?reset(_(memory|history|buffers?|hidden|(hidden_)?states?))?")


class Attribute(NamedTuple):
    path: str
    """It leads to the module that has the attribute."""
    name: str

    def __str__(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    def get(self, model: nn.Module) -> Any:
        return getattr(self._module(model), self.name, None)

    def set(self, model: nn.Module, value: Any) -> None:
        module = self._module(model)
        if isinstance(module, jit.ScriptModule):
            setattr(module, self.name, value)
            return
        # A registry takes any tensor, where `setattr` insists on a parameter.
        registries = [vars(module)[group] for group in REGISTRIES if self.name in vars(module)[group]]
        (registries[0] if registries else vars(module))[self.name] = value

    def _module(self, model: nn.Module) -> nn.Module:
        module: nn.Module = dict(model.named_modules())[self.path]
        return module


def snapshot(model: nn.Module) -> dict[Attribute, Any]:
    """Copy every attribute of every part, as far as it is made of tensors and plain containers."""
    values: dict[Attribute, Any] = {}
    for path, module in model.named_modules():
        if isinstance(module, jit.ScriptModule):
            own = script_attributes(module)
        else:
            own = (
                vars(module) | dict(module.named_buffers(recurse=False)) | dict(module.named_parameters(recurse=False))
            )
        values |= {Attribute(path, name): copied(own[name]) for name in own if name not in STANDARD_ATTRIBUTES}
    return values


def copied(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


def changed(before: Mapping[Attribute, Any], after: Mapping[Attribute, Any]) -> list[Attribute]:
    def is_same(old: Any, new: Any) -> bool:
        if isinstance(old, Tensor) and not old.is_meta:
            return bool(torch.equal(old.nan_to_num(), new.to(old.dtype).nan_to_num()))
        return not isinstance(old, int | float) or old == new or old != old

    return [
        key
        for key, new in after.items()
        if not is_alike(before.get(key), new) or not all(map(is_same, tree_leaves(before.get(key)), tree_leaves(new)))
    ]


def is_alike(first: Any, second: Any) -> bool:
    """Tell whether two values have the same nesting, and tensors of the same sizes in the same places."""

    def form(tree: Any) -> tuple[int, list[int | None]]:
        leaves, nesting = tree_flatten(tree)
        return nesting.num_nodes, [leaf.numel() if isinstance(leaf, Tensor) else None for leaf in leaves]

    return form(first) == form(second)


def real_tensors(tree: Any) -> list[Tensor]:
    return [
        leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel()
    ]


def reset(model: nn.Module) -> str | None:
    """Call the model's method that resets its state, if it has one that needs no arguments, and return its name."""
    for name in filter(_RESET.fullmatch, method_names(model)):
        try:
            with torch.inference_mode():
                getattr(model, name)()
        except Exception:  # It may need arguments, and the user's code may raise anything.
            continue
        return name
    return None
