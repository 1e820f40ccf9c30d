"""A module does not state the shapes of a state that it takes as arguments. Guess them from its weights."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor, nn

from edgemp.importers.torch.calling.calls import Caller

# A layer's own state is (layers, batch, size). Models also pass it without one of those axes, or with the batch first.
_VIEWS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda state: state,
    lambda state: state[:, 0],
    lambda state: state.transpose(0, 1),
    lambda state: state.flatten(),
)
_JOINS: tuple[Callable[..., Tensor], ...] = (torch.cat, torch.stack, partial(torch.cat, dim=-1))


def optional_arguments(caller: Caller) -> list[str]:
    """Name the arguments whose default is None."""
    if hasattr(caller.function, "schema"):
        arguments = caller.function.schema.arguments
        return [each.name for each in arguments if each.has_default_value() and each.default_value is None]
    return [name for name, each in inspect.signature(caller.function).parameters.items() if each.default is None]


def takes_keywords(caller: Caller) -> bool:
    parameters = () if hasattr(caller.function, "schema") else inspect.signature(caller.function).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def possible_states(required: list[str], optional: list[str], named: Collection[str]) -> Iterator[list[str]]:
    """List the sets of arguments that may be the state. They follow a signal, and the required ones are neighbours."""
    order = [*required, *optional]
    required, optional = ([name for name in names if name not in named] for names in (required, optional))
    spans = sorted(combinations(range(1, len(required) + 1), 2), reverse=True, key=lambda span: span[::-1])
    for neighbours in ([], *(required[start:stop] for start, stop in spans)):
        for extra in dict.fromkeys([tuple(optional), *((name,) for name in optional), ()]):
            if names := [*named, *neighbours, *extra]:
                yield sorted(names, key=order.index)


def guesses(module: nn.Module, count: int, width: int | None) -> Iterator[list[Any]]:
    """Give zeros for `count` arguments, likeliest first. With a row's `width`, also guess at cells written by hand."""
    layers = layer_states(module)
    for group, view in product([layers, *([layer] for layer in layers if layers[1:])], _VIEWS):
        for states in _arrangements([[view(state) for state in layer] for layer in group]):
            if len(states) == count:
                yield states
            if count == 1 and states:
                yield [tuple(states)]
    if width:
        tensors = [*module.parameters(), *module.buffers()]
        sizes = {size - less for tensor in tensors for size in tensor.shape for less in (0, width)} | {width}
        shapes: list[tuple[int, ...]] = [(1, size) for size in sorted(sizes) if size > 0]
        shapes += [(1, size // width + more, width) for _, size in shapes if size % width == 0 for more in (0, 1)]
        dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
        zeros = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        yield from map(list, product(zeros, repeat=count))
        yield from ([pair] for pair in product(zeros, repeat=2) if count == 1)


def layer_states(module: nn.Module) -> list[list[Tensor]]:
    """Give each recurrent layer's h, and an LSTM's c, as zeros. TorchScript keeps only the names of their weights."""
    states = []
    for part in module.modules():
        own = dict(part.named_parameters(recurse=False))
        if weights := [own[name] for name in own if re.fullmatch(r"weight_hh(_l\d+(_reverse)?)?", name)]:
            rows, size = weights[0].shape
            is_lstm = rows == 4 * size or "weight_hr_l0" in own
            states.append([weights[0].new_zeros(len(weights), 1, each) for each in (size, rows // 4)[: 1 + is_lstm]])
    return states


def _arrangements(layers: list[list[Tensor]]) -> Iterator[list[Any]]:
    """Give the layers' states apart, layer by layer, with each h and each c together, and all in one tensor."""
    every = [state for layer in layers for state in layer]
    yield every
    yield [tuple(layer) if layer[1:] else layer[0] for layer in layers]
    for join in _JOINS if every else ():
        with suppress(RuntimeError, ValueError):  # Their shapes may not allow it.
            yield [join(kind) for kind in zip(*layers, strict=True)]
        with suppress(RuntimeError):
            yield [join(every)]
