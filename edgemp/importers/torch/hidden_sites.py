"""Find the dropout that a call in eval mode hides: under `if self.training:`, or in a mask from an earlier call."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from edgemp.errors import EdgempError
from edgemp.importers import refusals
from edgemp.importers.capture import Feed
from edgemp.importers.torch.calls import Caller
from edgemp.importers.torch.observer import Observer
from edgemp.importers.torch.recorder import Recorder
from edgemp.importers.torch.state import borrowed
from edgemp.support.arrays import Float64


def with_needed_resets(caller: Caller, feed: Feed, row: Float64) -> Caller:
    """Without the resets that bring no mask to light. Those may be for something else, such as pruning."""

    def masks(trial: Caller) -> int:
        return sum(_tried(trial, feed, row, training).builder.mask_count for training in (False, True))

    for reset in caller.resets:
        without = replace(caller, resets=tuple(other for other in caller.resets if other != reset))
        if masks(without) >= masks(caller):
            caller = without
    return caller


def with_all_dropout(caller: Caller, feed: Feed, row: Float64) -> Caller:
    """A caller that has as few modules in train mode as it takes to show every site."""
    evaluation, _ = caller.recorded(feed, row)
    try:
        with _borrowed(caller, training=True) as trainer:
            training, outputs = trainer.recorded(feed, row)
        with _borrowed(caller, training=True) as trainer:
            first = np.concatenate([feed.first_row(output.numbers) for output in outputs.values()])
            repeats = np.allclose(first, trainer.outputs(feed, row), atol=1e-6, rtol=1e-4, equal_nan=True)
    except Exception as error:  # the user's code may raise anything
        _warn(
            f"The model fails in train mode ({refusals.summary(error)}), so dropout that runs only there would be"
            " missed. Check the sites with `edgemp inspect`."
        )
        return caller
    if hidden := [draw for draw in training.normal_draws if draw not in evaluation.normal_draws]:
        _warn(f"Noise that the model adds in train mode ({hidden[0]}) is left out.")
    if not repeats:
        _warn(
            "In train mode the model draws random numbers of its own, as with NumPy, and they are left out."
            " If they are dropout masks, the variance will be too low: draw them with PyTorch."
        )
    if training.site_count > evaluation.site_count:
        paths = _modules_that_hide_sites(caller, feed, row, training.site_count)
        return replace(caller, training=paths, without_normal_noise=not evaluation.normal_draws)
    if training.rates != evaluation.rates:
        raise EdgempError(
            f"The model has dropout rates {training.rates} in train mode but {evaluation.rates} in eval mode."
            " Give it the rates that it was trained with in both."
        )
    return caller


def check_masks_are_fresh(caller: Caller, feed: Feed, row: Float64) -> None:
    observers = Observer(), Observer()
    for observer in observers:
        caller.outputs(feed, row, observer)
    states = [state for observer in observers for state in observer.generator_states]
    if len(set(states)) < len(states):
        raise EdgempError("The model seeds its generator as it runs, so its masks repeat. Seed it outside forward().")


def compare_modes(in_training: Float64, in_evaluation: Float64, has_own_masks: bool) -> None:
    """The branch that hides a site may hide more."""
    if in_training.shape == in_evaluation.shape:
        room = 1e-3 * np.nanstd(in_evaluation, axis=0) + 1e-6
        if np.allclose(in_training, in_evaluation, rtol=1e-4, atol=room, equal_nan=True):
            return
    if not has_own_masks:
        raise EdgempError(
            "The model has dropout in train mode only, where it also computes something else than in eval mode."
            " Call nn.Dropout, or F.dropout(x, p, self.training), outside the branch."
        )
    _warn(
        "With each mask at its mean, the model's train mode differs from its eval mode, as when neither makes up for"
        " the dropped units with 1 - p. The bundle follows train mode, as Monte Carlo dropout does."
    )


def _modules_that_hide_sites(caller: Caller, feed: Feed, row: Float64, site_count: int) -> tuple[str, ...]:
    """Each goes back to eval mode, and stays there unless a site vanishes."""
    with _borrowed(caller, training=True) as trainer:
        modules = {path: module for path, module in trainer.module.named_modules() if module.training}
        for module in modules.values():
            module.training = False
            # Under vmap, or outside inference mode, even PyTorch's own dropout is only a mask in train mode.
            if "Dropout" in type(module).__name__ or not type(module).__module__.startswith("torch.nn."):
                module.training = _tried(trainer, feed, row, training=None).site_count < site_count
        return tuple(path for path, module in modules.items() if module.training)


def _tried(caller: Caller, feed: Feed, row: Float64, training: bool | None) -> Recorder:
    """A call that fails, as one in a mixture of modes may, shows nothing."""
    with suppress(Exception), _borrowed(caller, training) as trial:
        return trial.recorded(feed, row)[0]
    return Recorder(feed.width, caller.module)


@contextmanager
def _borrowed(caller: Caller, training: bool | None) -> Iterator[Caller]:
    with borrowed(caller.module) as module:  # a running normaliser would learn from these calls
        trial = replace(caller, module=module)
        if training is not None:
            trial.set_training(training)
        yield trial


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
