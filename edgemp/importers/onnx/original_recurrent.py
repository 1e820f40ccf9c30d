"""RNN, GRU and LSTM as the specification states them. The `onnx` package's own ignore their activations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx.reference.op_run import OpRun

Array = NDArray[Any]
Function = Callable[[Array], Array]


class RNN(OpRun):
    usual: tuple[str, ...] = ("Tanh",)
    state_count = 1

    def _run(self, x: Array, w: Array, r: Array, *rest: Array | None, **settings: Any) -> tuple[Array, ...]:
        bias, _, *starts = (*rest, None, None, None, None)[: 2 + self.state_count]
        axes = (1, 0, 2) if settings.get("layout") else (0, 1, 2)
        x, (directions, rows, size) = x.transpose(axes), r.shape
        bias = np.zeros((directions, 2 * rows), x.dtype) if bias is None else bias
        states = np.zeros((self.state_count, directions, x.shape[1], size), x.dtype)
        for state, start in zip(states, starts, strict=True):
            state[...] = 0 if start is None else start.transpose(axes)
        # The evaluator fills in defaults that suit RNN alone, so the node itself is asked.
        stated = next((each.strings for each in self.onnx_node.attribute if each.name == "activations"), None)
        names = [name.decode() for name in stated] if stated else self.usual * directions
        functions = [_function(name, settings) for name in names]
        y = np.zeros((len(x), *states.shape[1:]), x.dtype)
        for at in range(directions):
            w_bias, r_bias = np.split(bias[at], 2)
            for t in range(len(x))[:: -1 if at or settings.get("direction") == "reverse" else 1]:
                own = functions[at * len(self.usual) :]
                states[:, at] = self._step(x[t] @ w[at].T + w_bias, r[at], r_bias, states[:, at], own, settings)
                y[t, at] = states[0, at]
        results = y.transpose(2, 0, 1, 3) if settings.get("layout") else y, *(each.transpose(axes) for each in states)
        return results[: len(self.onnx_node.output)]

    def _step(self, x: Array, r: Array, bias: Array, old: Array, f: list[Function], settings: Any) -> list[Array]:
        return [f[0](x + old[0] @ r.T + bias)]


class GRU(RNN):
    usual = "Sigmoid", "Tanh"

    def _step(self, x: Array, r: Array, bias: Array, old: Array, f: list[Function], settings: Any) -> list[Array]:
        (xz, xr, xh), (hz, hr, hh) = np.split(x, 3, -1), np.split(old[0] @ r.T + bias, 3, -1)
        update, reset = f[0](xz + hz), f[0](xr + hr)
        after_reset = np.split((reset * old[0]) @ r.T + bias, 3, -1)[2]
        candidate = f[1](xh + (reset * hh if settings.get("linear_before_reset") else after_reset))
        return [(1 - update) * candidate + update * old[0]]


class LSTM(RNN):
    usual = "Sigmoid", "Tanh", "Tanh"
    state_count = 2

    def _step(self, x: Array, r: Array, bias: Array, old: Array, f: list[Function], settings: Any) -> list[Array]:
        input_gate, output_gate, forget_gate, candidate = np.split(x + old[0] @ r.T + bias, 4, -1)
        c = f[0](forget_gate) * old[1] + f[0](input_gate) * f[1](candidate)
        return [f[0](output_gate) * f[2](c), c]


def _function(name: str, settings: dict[str, Any]) -> Function:
    """The importer refuses any other function, and then only the shapes of the results matter."""
    slope = (settings.get("activation_alpha") or [0.2])[0]
    functions: dict[str, Function] = {
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "tanh": np.tanh,
        "relu": lambda x: np.maximum(x, 0),
        "softsign": lambda x: x / (1 + np.abs(x)),
        "softplus": lambda x: np.logaddexp(x, 0),
        "hardsigmoid": lambda x: np.clip(slope * x + 0.5, 0, 1),
    }
    return functions.get(name.lower(), lambda x: x * np.nan)


RECURRENT: list[type[OpRun]] = [RNN, GRU, LSTM]
