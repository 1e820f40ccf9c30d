"""ONNX's RNN, GRU and LSTM, in the builder's terms."""

from functools import partial
from typing import Any

import numpy as np

from edgemp.importers.building.arithmetic import Arithmetic, constant, finite
from edgemp.importers.building.recurrence import Cell, recurrent_layer, with_a_site
from edgemp.importers.building.wiring import Value
from edgemp.importers.refusals import Unsupported
from edgemp.support.arrays import Float32

# ONNX stacks the gates as z, r, h and as i, o, f, c. These lists put them in PyTorch's order.
_GATES = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 2, 3, 1]}
_USUAL = {"rnn": ["tanh"], "gru": ["sigmoid", "tanh"], "lstm": ["sigmoid", "tanh", "tanh"]}
_FUNCTIONS = {name: name for name in ("sigmoid", "tanh", "relu", "softsign", "softplus")} | {
    "hardsigmoid": "hard_sigmoid"
}


def _layer(kind: str, b: Arithmetic, a: dict[str, Any], x: Value, *given: Value | None) -> tuple[Value, ...]:
    weight, hidden_weight, bias, lengths, h, c, peepholes = (*given, *[None] * 5)[:7]
    assert weight and hidden_weight
    directions, rows, size = hidden_weight.shape
    swap = partial(Value.moved, move=lambda array: np.swapaxes(array, 0, 1)) if a.get("layout") else lambda x: x
    x = with_a_site(b, swap(x), b.name)
    if a.get("clip") or a.get("input_forget") or (peepholes and constant(peepholes).any()):
        raise Unsupported("it has peepholes, a clip or coupled gates. Use a standard cell.")
    if lengths and (constant(lengths) != x.shape[0]).any():
        raise Unsupported("it stops short of the sequence's end. Export it without sequence lengths.")
    zeros = Value.of(np.zeros((directions, x.shape[1], size)))
    initial = [swap(state) if state else zeros for state in (h, c)[: 2 if kind == "lstm" else 1]]
    biases = constant(bias) if bias else np.zeros((directions, 2 * rows))

    results = []
    for at in range(directions):
        arrays = constant(weight)[at], constant(hidden_weight)[at], *np.split(biases[at], 2)
        cell = _cell(kind, b.name, a, at, [finite(_reordered(array, kind)) for array in arrays])
        reverse = at == 1 or a.get("direction") == b"reverse"
        every_h, last = recurrent_layer(b, cell, x, [state[at] for state in initial], reverse)
        results.append([every_h, *last])
    every_h, *last = (Value.stacked(parts) for parts in zip(*results, strict=True))
    return every_h.moved(np.transpose, (2, 1, 0, 3) if a.get("layout") else (1, 0, 2, 3)), *map(swap, last)


def _reordered(array: Any, kind: str) -> Any:
    gates = np.split(array, len(_GATES[kind]))
    return np.concatenate([gates[gate] for gate in _GATES[kind]])


def _cell(kind: str, name: str, a: dict[str, Any], direction: int, arrays: list[Float32]) -> Cell:
    count = len(_USUAL[kind])
    stated = [each.decode().lower() for each in a.get("activations", [])]
    functions = stated[direction * count :][:count] or _USUAL[kind]
    slopes, offsets = set(a.get("activation_alpha") or [0.2]), set(a.get("activation_beta") or [0.5])
    if not set(functions) <= set(_FUNCTIONS) or len(set(functions[1:])) > 1 or len(slopes) > 1 or offsets != {0.5}:
        raise Unsupported(f"its activations {functions} are not supported with these settings. Use sigmoid and tanh.")
    input_weight, hidden_weight, input_bias, hidden_bias = arrays
    return Cell(
        *(name, input_weight, hidden_weight, input_bias, hidden_bias, kind),
        gate_function=_FUNCTIONS[functions[0]],
        value_function=_FUNCTIONS[functions[-1]],
        hard_sigmoid_slope=slopes.pop(),
        linear_before_reset=bool(a.get("linear_before_reset")),
    )


CONVERTERS = {kind.upper(): partial(_layer, kind) for kind in _GATES}
