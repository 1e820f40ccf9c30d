"""The PyTorch front end."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from edgemp.errors import EdgempError
from edgemp.importers import refusals
from edgemp.importers.builder import NetworkBuilder
from edgemp.importers.capture import Capture, Examples, Feed
from edgemp.importers.outputs import network_of
from edgemp.importers.torch import feeds, files
from edgemp.importers.torch.calls import Caller
from edgemp.importers.torch.recorder import DropoutOff, Recorder
from edgemp.importers.torch.signatures import module_and_signature
from edgemp.importers.torch.state import borrowed
from edgemp.importers.torch.traces import check_traced_dropout
from edgemp.importers.torch.weights import load_weights
from edgemp.support.arrays import Float64
from edgemp.support.files import PathLike


@contextmanager
def open_module(
    given: Any, output: str | Sequence[str] | None, weights: PathLike | None, trust_pickle: bool
) -> Iterator["TorchSource"]:
    model, signature = module_and_signature(files.load_model(given, trust_pickle))
    with borrowed(model) as module:
        if weights is not None:
            load_weights(module, weights, trust_pickle)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise EdgempError("The model has lazy layers without weights. Call it once, then load its weights.")
        check_traced_dropout(module)
        caller = Caller(module, output, signature)
        with _failures_explained():
            caller.set_training(False)
        yield TorchSource(caller)


class TorchSource:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    @cached_property
    def width(self) -> int | None:
        with _failures_explained():
            return feeds.certain_width(self._caller)

    def capture(self, examples: Examples | None) -> Capture:
        if examples is None:
            if self.width is None:
                raise feeds.unknown_width(self._caller.module)
            examples = Examples(np.ones((1, self.width)))
        caller, row = replace(self._caller, keys=examples.keys, in_tensordict=examples.in_tensordict), examples.rows[0]
        with _failures_explained():
            feed = feeds.find_feed(caller, examples)

        builder = NetworkBuilder(feed.width)
        recorder = Recorder(builder, caller.module)
        with torch.inference_mode(), recorder.following_modules(), _failures_explained():
            arguments = caller.arguments(feed, row)
            for tensor, units in zip(arguments, feed.units(builder.wiring.input_units), strict=True):
                recorder.mark(tensor, units)
            outputs = {name: recorder.value_of(tensor) for name, tensor in caller.call(arguments, recorder).items()}
        if recorder.branches:
            raise recorder.branches[0]
        network = network_of(builder.wiring, outputs, feed)
        _check_train_mode_hides_nothing(caller, feed, row, recorder)

        def run(rows: Float64) -> Float64:
            with _failures_explained():
                return np.array([caller.outputs(feed, row) for row in rows])

        return Capture(network, run)


def _check_train_mode_hides_nothing(caller: Caller, feed: Feed, row: Float64, evaluation: DropoutOff) -> None:
    def outputs_in_train_mode(mode: DropoutOff) -> list[torch.Tensor]:
        with borrowed(caller.module) as module:  # a running normaliser would learn from this call
            trainer = replace(caller, module=module)
            trainer.set_training(True)
            return list(trainer.call(trainer.arguments(feed, row), mode).values())

    training = DropoutOff()
    try:
        pairs = zip(outputs_in_train_mode(training), outputs_in_train_mode(DropoutOff()), strict=True)
        repeats = all(torch.allclose(first, second, equal_nan=True) for first, second in pairs)
    except Exception as error:  # the user's code may raise anything
        warnings.warn(
            f"The model fails in train mode ({refusals.summary(error)}), so dropout that runs only there would be"
            " missed. Check the sites with `edgemp inspect`.",
            stacklevel=4,
        )
        return
    if training.dropouts != evaluation.dropouts:
        raise EdgempError(
            f"The model has dropout rates {[rate for _, rate in training.dropouts]} in train mode but"
            f" {[rate for _, rate in evaluation.dropouts]} in eval mode: a branch such as `if self.training:`"
            " hides a site. Call nn.Dropout, or F.dropout(x, p, self.training), outside the branch."
        )
    hidden = [draw for draw in training.draws if draw not in evaluation.draws]
    if masks := [draw for draw in hidden if "normal" not in draw and "randn" not in draw]:
        raise refusals.refusal(f"{masks[0]}, which the model calls in train mode only", refusals.RANDOM)
    if hidden:
        warnings.warn(f"Noise that the model adds in train mode ({hidden[0]}) is left out.", stacklevel=4)
    if not repeats:  # although `borrowed` gave both calls the same draws from PyTorch
        warnings.warn(
            "In train mode the model draws random numbers of its own, as with NumPy, and they are left out."
            " If they are dropout masks, the variance will be too low: use nn.Dropout.",
            stacklevel=4,
        )


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except EdgempError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise EdgempError(
            f"The model failed when called ({refusals.summary(error)}). Check it on typical inputs."
        ) from error
