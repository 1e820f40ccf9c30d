"""Present a Keras 3 model as a PyTorch module. On Keras's PyTorch back end, its layers are tensor operations."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgemp.errors import EdgempError
from edgemp.importers import refusals
from edgemp.importers.capture import Feed
from edgemp.importers.torch.loading.keras_loops import is_a_plain_loop, looped
from edgemp.importers.torch.loading.signatures import Signature

_BATCH = 2
_REFUSED = {
    "GaussianDropout|AlphaDropout": "it has other mathematics than dropout. Train with Dropout.",
    "ConvLSTM.D": f"convolutional recurrent layers are not supported. {refusals.LEAVE_IT_OUT}",
    ".*Attention": refusals.ATTENTION,
}


class _Inference:
    """As `training`, this is false. Unlike False itself, it shows that the model's own code did not turn a part off."""

    def __bool__(self) -> bool:
        return False


def is_keras(model: Any) -> bool:
    return any(base.__name__ == "Layer" and "keras" in base.__module__ for base in type(model).__mro__)


def load_keras(path: Path) -> Any:
    """Safe mode refuses a file that would run code of its own."""
    if find_spec("keras") is None:
        raise EdgempError(f"{path} is a Keras file, which needs Keras. Install edgemp[keras].")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras's notes on old files are nothing that the user can act on.
            return _keras().saving.load_model(path, compile=False, safe_mode=True)
    except EdgempError:
        raise
    except Exception as error:  # Keras and h5py raise many types.
        raise EdgempError(
            f"Keras cannot open {path} as a model in safe mode ({refusals.summary(error)}). If it holds weights alone,"
            " layers of your own or a Lambda, load it yourself and give that model. Otherwise convert it with tf2onnx."
        ) from error


class KerasModel(nn.Module):
    """Its parts stand for the Keras layers, under their names, so that sites and refusals can name those."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        _keras()
        if nn.Module not in type(model).__mro__:
            raise EdgempError(
                "Only Keras 3 models can be frozen. Save this one to a .keras or .h5 file, and give that."
            )
        if not model.built:
            raise EdgempError("The Keras model has no weights yet. Call it once, then load its weights.")
        self._call = model.__call__
        # A layer of the user's own may keep a state in its variables, so each is an attribute here.
        variables = {f"{each.path}#{at}": each for at, each in enumerate(model.weights)}
        self._variables = variables.items
        vars(self).update({name: variable.value.detach() for name, variable in variables.items()})
        every = model._flatten_layers()
        looped_cells = [id(layer.cell) for layer in every if is_a_plain_loop(layer)]
        for layer in (layer for layer in every if id(layer) not in looped_cells):
            name = layer.name.replace(".", "_")
            while hasattr(self, name):
                name += "_"
            self.add_module(name, _Part(layer))

    def forward(self, x: Any) -> Any:
        # In a stateless scope, a layer that updates its statistics leaves the user's model as it was.
        values = [(variable, vars(self)[name]) for name, variable in self._variables()]
        with ExitStack() as stack, _keras().StatelessScope(values) as scope:
            stack.enter_context(patch.object(import_module("keras.src.backend").random, "dropout", _dropout))
            for part in self.children():
                stack.enter_context(part.standing_in())  # type: ignore[operator]
            result = self._call(x, training=_Inference())
        vars(self).update({name: scope.get_current_value(variable) for name, variable in self._variables()})
        return result


class _Part(nn.Module):
    """This calls one layer. A dropout is called for training, unless the model's own code says never to."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.original_name = type(layer).__name__
        self._layer: Callable[[], Any] = lambda: layer  # As a plain attribute, it would become a part of this module.
        self._call: Callable[..., Any] = layer.call
        self.states: list[Tensor] | None = None
        """A stateful layer keeps its states here, and starts from zeros as after `reset_states`."""
        self._is_stateful = getattr(layer, "stateful", False)
        self._check(layer)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        layer = self._layer()
        loop = {"inner_loop": self._loop, "stateful": False} if is_a_plain_loop(layer) else {}
        with patch.dict(vars(layer), call=self, **loop):
            yield

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer()
        is_own_code = not self._call.__module__.startswith("keras.")
        is_dropout = isinstance(layer, _keras().layers.Dropout)
        if "training" in signature(self._call).parameters:
            # A user's own layer may hide dropout in its training branch, which the search for such sites must see.
            may_draw = is_own_code or self.original_name == "GaussianNoise"
            arguments = signature(self._call).bind(*args, **kwargs)
            if arguments.arguments.get("training") is not False:
                arguments.arguments["training"] = is_dropout or (self.training and may_draw) or _Inference()
            args, kwargs = arguments.args, arguments.kwargs
        return self._call(*args, **kwargs)

    def _loop(self, sequences: Tensor, initial_state: list[Tensor], mask: Any, training: Any) -> Any:
        layer, starts = self._layer(), self.states or initial_state
        x = _dropout(sequences, layer.cell.dropout, (None, 1, None)) if layer.cell.dropout else sequences
        if mask is None:
            outputs, *ends = looped(layer.cell, x.flip(1) if layer.go_backwards else x, starts)
            last = ends[0]
        else:
            last, outputs, ends = type(layer).inner_loop(layer, x, starts, mask, False)
        self.states = list(ends) if self._is_stateful else None
        return last, outputs, ends

    def _check(self, layer: Any) -> None:
        reasons = [reason for kind, reason in _REFUSED.items() if re.fullmatch(kind, self.original_name)]
        cell, is_plain = getattr(layer, "cell", layer), is_a_plain_loop(layer)
        has_one_mask = is_plain and getattr(cell, "implementation", 2) == 2
        if hasattr(cell, "recurrent_dropout") and (cell.recurrent_dropout or (cell.dropout and not has_one_mask)):
            reasons.append(
                "its own dropout holds masks inside the cell over all the steps. Use a Dropout layer beside it."
            )
        if self._is_stateful and hasattr(layer, "cell") and not is_plain:
            reasons.append(
                "with this cell it cannot be stateful. Take its state as an input, and name that with state=."
            )
        if reasons:
            raise refusals.refusal(f"layer {layer.name!r} ({self.original_name})", reasons[0])


def signature_of(model: Any) -> Signature | None:
    """A subclassed model, or one with an open axis, does not state all of its shapes."""
    inputs = getattr(model, "inputs", None) or []
    shapes = tuple(tuple(each.shape[1:]) for each in inputs)
    if not shapes or any(None in shape for shape in shapes):
        return None
    names = list(model.input) if isinstance(getattr(model, "input", None), dict) else [each.name for each in inputs]
    structure = getattr(model, "input", inputs[0])
    if isinstance(structure, dict):
        names = sorted(names)  # Keras flattens a dict in this order.

    def call(module: nn.Module, arguments: list[Tensor]) -> Any:
        return module(_keras().tree.pack_sequence_as(structure, arguments))

    return Signature(Feed(shapes, inputs[0].shape[0] or _BATCH), names, call, tuple((1, *shape) for shape in shapes))


def _dropout(inputs: Tensor, rate: float, noise_shape: Any = None, seed: Any = None) -> Tensor:
    """Stand in for Keras's dropout, whose own seeds would make its masks repeat in a stateless scope.

    `noise_shape` is 1 along the axes that share a mask, as with SpatialDropout.
    """
    x, rate = inputs, float(rate)
    if noise_shape is None or not rate:
        return functional.dropout(x, rate, training=False)
    sizes = zip(x.shape[-len(noise_shape) :], noise_shape, strict=True)
    return x * functional.dropout(torch.ones([size if given is None else given for size, given in sizes]), rate)


def _keras() -> Any:
    """Keras settles its back end for good when it is first imported."""
    if "keras" not in sys.modules:
        with patch.dict(os.environ, KERAS_BACKEND="torch"):
            import_module("keras")
    keras = sys.modules["keras"]
    if keras.backend.backend() != "torch":
        raise EdgempError(
            f"Keras is running on {keras.backend.backend()}, but edgemp follows it on PyTorch. Save the model to a file"
            " and use `edgemp freeze`, or set KERAS_BACKEND=torch before Keras is imported."
        )
    return keras
