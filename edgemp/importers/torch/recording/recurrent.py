"""PyTorch's recurrent layers and cells, in the builder's terms. A converter takes the schema's arguments."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from edgemp.importers.building.arithmetic import Arithmetic, constant, finite
from edgemp.importers.building.recurrence import Cell, recurrent_layer, with_a_site
from edgemp.importers.building.wiring import Value
from edgemp.importers.refusals import Unsupported

# Each operation has the kind of its cell, and the function that gives its values.
LAYERS = {"lstm": ("lstm", "tanh"), "gru": ("gru", "tanh"), "rnn_tanh": ("rnn", "tanh"), "rnn_relu": ("rnn", "relu")}
KERAS_LOOP = "keras_loop"
CELLS = {f"{name}_cell": name for name in LAYERS}
PACKED = "it takes a packed sequence. Give the layer a plain tensor, since all of a bundle's rows have one length."


def _stack(operation: str, b: Arithmetic, x: Value, hx: Any, weights: Any, *settings: Any) -> tuple[Value, ...]:
    if isinstance(weights, Value) or not isinstance(settings[0], bool):
        raise Unsupported(PACKED)
    has_biases, layers, rate, _, is_two_way, batch_first = settings
    initial, directions = hx if isinstance(hx, list) else [hx], 1 + is_two_way
    count = len(weights) // (layers * directions)
    name = _layer_name(b, operation)
    x = with_a_site(b, x.moved(np.swapaxes, 0, 1) if batch_first else x, name)
    ends = []
    for layer in range(layers):
        x = b.dropout(x, rate) if layer else x
        results = []
        for direction in range(directions):
            at = layer * directions + direction
            own = weights[at * count : (at + 1) * count]
            biases, projection = own[2:4] if has_biases else (None, None), own[-1] if count % 2 else None
            cell = _cell(operation, f"{name}.{layer}" if layers > 1 else name, own[0], own[1], *biases, projection)
            every_h, last = recurrent_layer(b, cell, x, [state[at] for state in initial], reverse=bool(direction))
            results.append(every_h)
            ends.append(last)
        x = Value.joined(results)
    stacked = map(Value.stacked, zip(*ends, strict=True))
    return x.moved(np.swapaxes, 0, 1) if batch_first else x, *stacked


def _step(operation: str, b: Arithmetic, x: Value, hx: Any, *weights: Any) -> tuple[Value, ...]:
    cell = _cell(operation, _layer_name(b, operation), *weights)
    return tuple(recurrent_layer(b, cell, with_a_site(b, x[None], cell.name), hx if isinstance(hx, list) else [hx])[1])


def _keras_loop(b: Arithmetic, x: Value, hx: list[Value], weights: list[Value], *settings: Any) -> tuple[Value, ...]:
    _, kind, gate_function, value_function, reset_after, _ = settings
    arrays = (finite(constant(each)) for each in weights)
    cell = Cell(_layer_name(b, kind), *arrays, kind, gate_function, value_function, 1 / 6, reset_after)  # type: ignore[arg-type,call-arg]
    every_h, last = recurrent_layer(b, cell, with_a_site(b, x.moved(np.swapaxes, 0, 1), cell.name), hx)
    return every_h.moved(np.swapaxes, 0, 1), *last


def _cell(operation: str, name: str, *parameters: Value | None) -> Cell:
    """The parameters are the two weights, the two biases and perhaps a projection."""
    arrays: list[Any] = [None if each is None else finite(constant(each)) for each in (*parameters, None)]
    input_weight, hidden_weight, *biases, projection = arrays[:5]
    input_bias, hidden_bias = (np.zeros(len(input_weight), np.float32) if bias is None else bias for bias in biases)
    kind, function = LAYERS[operation]
    return Cell(
        name, input_weight, hidden_weight, input_bias, hidden_bias, kind, value_function=function, projection=projection
    )


def _layer_name(b: Arithmetic, operation: str) -> str:
    """The builder was given the name of the layer's first weight, as in `memory.weight_ih_l0`."""
    return re.sub(r"\.?weight_\w+$", "", b.name) or operation


CONVERTERS: dict[str, Callable[..., tuple[Value, ...]]] = {
    KERAS_LOOP: _keras_loop,
    **{name: partial(_stack, name) for name in LAYERS},
    **{name: partial(_step, layer) for name, layer in CELLS.items()},
}
