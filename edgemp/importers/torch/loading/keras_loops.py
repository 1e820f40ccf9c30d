"""Run a recurrent Keras layer as one operation. Keras's own loop would leave a copy of the cell for each time step."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_KINDS = {"LSTMCell": "lstm", "GRUCell": "gru", "SimpleRNNCell": "rnn"}
_FUNCTIONS = {"sigmoid", "tanh", "relu", "linear", "hard_sigmoid"}
_CELLS: WeakValueDictionary[int, Any] = WeakValueDictionary()

_library = torch.library.Library("edgemp", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "keras_loop(Tensor input, Tensor[] hx, Tensor[] params, bool batch_first, str kind, str gate_function,"
    " str value_function, bool reset_after, int cell) -> Tensor[]"
)


def is_a_plain_loop(layer: Any) -> bool:
    cell = getattr(layer, "cell", None)
    if type(cell).__name__ not in _KINDS or not hasattr(layer, "inner_loop"):
        return False
    is_keras_code = all(each.__module__.startswith("keras.") for each in (type(layer), type(cell), *_functions(cell)))
    return is_keras_code and {each.__name__ for each in _functions(cell)} <= _FUNCTIONS


def looped(cell: Any, sequences: Tensor, starts: list[Tensor]) -> list[Tensor]:
    """Return every step's result, and then the last states."""
    kind, reset_after = _KINDS[type(cell).__name__], getattr(cell, "reset_after", False)
    biases = torch.zeros(2, cell.kernel.shape[1])
    if cell.use_bias:
        biases[... if reset_after else 0] = cell.bias.value
    gates = torch.arange(biases.shape[1]).view(-1, cell.units)
    order = (gates[[1, 0, 2]] if kind == "gru" else gates).ravel()  # Keras puts a GRU's update gate first.
    weights = [each[order] for each in (cell.kernel.value.T, cell.recurrent_kernel.value.T, *biases)]
    _CELLS[id(cell)] = cell
    names = [each.__name__ for each in _functions(cell)]
    results: list[Tensor] = torch.ops.edgemp.keras_loop(
        sequences, starts, weights, True, kind, *names, reset_after, id(cell)
    )
    return results


def _functions(cell: Any) -> list[Any]:
    return [getattr(cell, "recurrent_activation", cell.activation), cell.activation]


def _by_keras(sequences: Tensor, states: list[Tensor], *settings: Any) -> list[Tensor]:
    """The values come from Keras's own cell, so that the import is checked against it."""
    cell, results = _CELLS[settings[-1]], []
    for step in sequences.unbind(1):
        result, states = type(cell).call(cell, step, states)
        results.append(result)
    return [torch.stack(results, 1), *(state.clone() for state in states)]


_library.impl("keras_loop", _by_keras, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
