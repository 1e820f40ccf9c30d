"""Every private part of PyTorch that edgemp relies on. Any release may move them, so they are tried on import."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch.distributions import Distribution

from edgemp.errors import EdgempError
from edgemp.importers.refusals import summary

Arguments = dict[str, Any]

PARAMETERS, BUFFERS = "_parameters", "_buffers"
REGISTRIES = (PARAMETERS, BUFFERS, "_modules")
"""A module keeps its parts in these dicts."""
STANDARD_ATTRIBUTES = frozenset(vars(nn.Module()))


def name_of(operation: Any) -> str:
    """The name is the same for `relu` and the in-place `relu_`."""
    return re.sub(r"(?<!_)_$", "", operation.overloadpacket.__name__)


def is_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def by_name(operation: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Return every argument of the schema, in order, with the defaults filled in."""
    return {
        parameter.name: args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(operation._schema.arguments)
    }


def call(operation: Any, arguments: Arguments, function: Any = None) -> Any:
    parameters = operation._schema.arguments
    positional = [arguments[parameter.name] for parameter in parameters if not parameter.kwarg_only]
    keywords = {parameter.name: arguments[parameter.name] for parameter in parameters if parameter.kwarg_only}
    return (function or operation)(*positional, **keywords)


def storage_of(tensor: Tensor) -> int:
    """The result is the same for a tensor and all of its views."""
    return int(tensor.untyped_storage()._cdata)


def example_size(size: int | SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


def uncompiled(model: Any) -> Any:
    """Return what `torch.compile` wrapped."""
    return getattr(model, "_orig_mod", model)


def script_attributes(module: Any) -> dict[str, Any]:
    """Return what a TorchScript module holds, apart from other modules."""
    kind: Any = ConcreteModuleType.from_jit_type(module._c._type())
    return {name: module._c.getattr(name) for name in kind.get_attributes()}


def method_names(module: Any) -> list[str]:
    """`dir` misses the methods of TorchScript that was read from a file."""
    return module._c._method_names() if isinstance(module, torch.jit.ScriptModule) else dir(module)


def copy_with(module: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    with torch.no_grad():
        copy: nn.Module = deepcopy(module)._apply(change)  # type: ignore[no-untyped-call]
    return copy


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Validation branches on the values."""
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


try:
    from torch._C import ConcreteModuleType
    from torch.jit import optimized_execution as optimized_execution  # type: ignore[attr-defined]
    from torch.nn.modules.loss import _Loss
    from torch.utils._mode_utils import no_dispatch as no_dispatch
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import MappingKey as MappingKey
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_leaves_with_path as tree_leaves_with_path
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils._pytree import tree_unflatten as tree_unflatten

    Loss = _Loss
    _relu = torch.ops.aten.relu.default
    storage_of(call(_relu, by_name(_relu, (torch.zeros(1),), {})))
    with unvalidated_distributions():
        name_of(_relu), is_in_place(_relu), [getattr(copy_with(nn.ReLU(), torch.clone), name) for name in REGISTRIES]
except (ImportError, AttributeError) as error:
    raise EdgempError(
        f"PyTorch {torch.__version__} lacks a part that edgemp needs to read its models ({summary(error)})."
        " Install PyTorch 2.6 to 2.13, or export the model to ONNX."
    ) from error
