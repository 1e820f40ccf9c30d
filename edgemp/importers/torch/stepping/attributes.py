"""What a module keeps between calls, in its buffers and attributes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn

from edgemp.importers.torch.internals import (
    BUFFERS,
    PARAMETERS,
    REGISTRIES,
    STANDARD_ATTRIBUTES,
    method_names,
    script_attributes,
    tree_flatten,
    tree_leaves,
    tree_map_only,
)
from edgemp.importers.torch.loading.borrowing import holders

ABSENT = object()
"""This stands for an attribute that a later call creates."""
_RESET = re.compile(r"_?reset(_(memory|history|buffers?|hidden|(hidden_)?states?))?")


class Attribute(NamedTuple):
    path: str
    """It leads to the module or the plain object that has the attribute."""
    name: str

    def __str__(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    def get(self, model: nn.Module) -> Any:
        return getattr(holders(model).get(self.path), self.name, None)

    def set(self, model: nn.Module, value: Any) -> None:
        module = holders(model)[self.path]
        if isinstance(module, jit.ScriptModule):
            setattr(module, self.name, value)
            return
        # A registry takes any tensor, where `setattr` insists on a parameter.
        own = vars(module)
        home = next((own[group] for group in REGISTRIES if self.name in own.get(group, ())), own)
        home[self.name] = value
        if value is ABSENT:
            del home[self.name]


def attributes(model: nn.Module) -> dict[Attribute, Any]:
    values: dict[Attribute, Any] = {}
    for path, part in holders(model).items():
        own = script_attributes(part) if isinstance(part, jit.ScriptModule) else vars(part)
        own = own | own.get(PARAMETERS, {}) | own.get(BUFFERS, {})
        values |= {Attribute(path, name): own[name] for name in own if name not in STANDARD_ATTRIBUTES}
    return values


def snapshot(model: nn.Module) -> dict[Attribute, Any]:
    """Copy every attribute of every part, as far as it is made of tensors and plain containers."""
    return {key: copied(value) for key, value in attributes(model).items()}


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
    """List the tensors that can be a state, which are those of real numbers or of flags."""
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.numel()]
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.dtype == torch.bool]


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
