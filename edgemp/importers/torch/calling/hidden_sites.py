"""Find the dropout that a call in eval mode hides: under `if self.training:`, or in a mask from an earlier call."""

import pickle
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from edgemp import reference
from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers import refusals
from edgemp.importers.building import sites
from edgemp.importers.capture import Feed
from edgemp.importers.torch.calling.calls import Caller
from edgemp.importers.torch.internals import Arguments, name_of, storage_of
from edgemp.importers.torch.loading.borrowing import borrowed
from edgemp.importers.torch.recording.observer import Observer, tensors_in
from edgemp.importers.torch.recording.recorder import Recorder
from edgemp.support.arrays import Float64

_REPEATS = 3


class _NoisyFactors(Observer):  # type: ignore[no-untyped-call]
    """With normal noise at its mean, Gaussian dropout shows as a product with ones that came from that noise."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False
        self._noisy: dict[int, Tensor] = {}  # The tensors are kept, so that no storage's address is used again.

    def run(self, operation: Any, arguments: Arguments) -> Any:
        name, noisy = name_of(operation), [each for each in tensors_in(arguments) if storage_of(each) in self._noisy]
        self.found |= name == "mul" and any(each.numel() > 1 and bool((each == 1).all()) for each in noisy)
        result = super().run(operation, arguments)
        if noisy or self.is_silenced(name):
            self._noisy.update({storage_of(each): each for each in tensors_in(result)})
        return result


def with_needed_resets(caller: Caller, feed: Feed, row: Float64) -> Caller:
    """Drop the resets that reveal no mask. Those may be for something else, such as pruning."""

    def masks(trial: Caller) -> int:
        return sum(_tried(trial, feed, row, training).builder.mask_count for training in (False, True))

    for reset in caller.resets:
        without = replace(caller, resets=tuple(other for other in caller.resets if other != reset))
        if masks(without) >= masks(caller):
            caller = without
    return caller


def with_all_dropout(caller: Caller, feed: Feed, row: Float64) -> Caller:
    """Return a caller that has as few modules in train mode as it takes to show every site."""
    evaluation, _ = caller.recorded(feed, row)
    training, repeats = _in_train_mode(caller, feed, row)
    if not repeats:
        raise EdgempError(
            "In train mode the model draws random numbers outside PyTorch, as with NumPy. If they are dropout masks,"
            " the variance would be too low, so draw them with PyTorch. If they are not, take them out of forward()."
            " A state that is kept outside its modules also looks like this. Keep that in a module's own attribute."
        )
    if hidden := [draw for draw in training.normal_draws if draw not in evaluation.normal_draws]:
        _refuse_gaussian_dropout(caller, feed, row)
        _warn(f"Noise that the model adds in train mode ({hidden[0]}) is left out.")
    if training.site_count > evaluation.site_count:
        paths = _modules_that_hide_sites(caller, feed, row, training.site_count)
        return replace(caller, training=paths, without_normal_noise=not evaluation.normal_draws)
    if training.rates != evaluation.rates:
        raise EdgempError(
            f"The model has dropout rates {training.rates} in train mode but {evaluation.rates} in eval mode."
            " Give it the rates that it was trained with in both."
        )
    return caller


def _refuse_gaussian_dropout(caller: Caller, feed: Feed, row: Float64) -> None:
    factors = _NoisyFactors()
    with _borrowed(replace(caller, output=None, without_normal_noise=True), training=True) as trainer:
        trainer.outputs(feed, row, factors)
    if factors.found:
        raise EdgempError(
            "In train mode the model multiplies units by normal noise. That is Gaussian dropout, and without it the"
            " variance would be too low. Train with nn.Dropout, or take that noise out of forward()."
        )


def check_masks_are_fresh(caller: Caller, feed: Feed, row: Float64) -> None:
    observers = Observer(), Observer()
    for observer in observers:
        caller.outputs(feed, row, observer)
    states = [state for observer in observers for state in observer.generator_states]
    if len(set(states)) < len(states):
        raise EdgempError("The model seeds its generator as it runs, so its masks repeat. Seed it outside forward().")


def compare_modes(network: Network, rows: Float64, in_training: Float64, in_evaluation: Float64) -> None:
    """The branch that hides a site may hide more. The modes may differ only by masks that neither rescales."""
    if _agree(in_training, in_evaluation):
        return
    unscaled = sites.without_sites(network, lambda site: 1 / (1 - site.rate))
    if not sites.has_own_masks(network) or not _agree(reference.plain(unscaled, rows), in_evaluation):
        raise EdgempError(
            "The model has dropout in train mode only, where it also computes something else than in eval mode."
            " Call nn.Dropout, or F.dropout(x, p, self.training), outside the branch."
        )
    _warn(
        "The model does not make up for dropped units with 1 - p in either mode, so its eval mode is not the mean of"
        " what was trained. The bundle follows train mode, as Monte Carlo dropout does."
    )


def _agree(first: Float64, second: Float64) -> bool:
    room = 1e-3 * np.nanstd(second, axis=0) + 1e-6
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, atol=room, equal_nan=True)


def _in_train_mode(caller: Caller, feed: Feed, row: Float64) -> tuple[Recorder, bool]:
    """Record a call in train mode, and tell whether it draws only from PyTorch's generators."""
    failure = None
    # The chosen outputs may exist in eval mode only.
    for trial in (caller, replace(caller, output=None)):
        try:
            before = _foreign_generators()
            with _borrowed(trial, training=True) as trainer:
                recorder, outputs = trainer.recorded(feed, row)
            first = np.concatenate([feed.first_row(output.numbers) for output in outputs.values()])
            repeats = _foreign_generators() == before
            for _ in range(_REPEATS):  # A generator of the model's own shows only in the results.
                with _borrowed(trial, training=True) as trainer:
                    again = trainer.outputs(feed, row)
                repeats = repeats and np.allclose(first, again, atol=1e-6, rtol=1e-4, equal_nan=True)
            return recorder, repeats
        except Exception as error:  # The user's code may raise anything.
            failure = failure or error
    assert failure
    raise EdgempError(
        f"The model fails in train mode ({refusals.summary(failure)}), so dropout that runs only there would be missed."
        " Freeze a method or a part of it that runs on the same inputs in both modes."
    ) from failure


def _foreign_generators() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _modules_that_hide_sites(caller: Caller, feed: Feed, row: Float64, site_count: int) -> tuple[str, ...]:
    """Each module goes back to eval mode, and stays there unless a site vanishes."""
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
    with borrowed(caller.module) as module:  # A running normaliser would learn from these calls.
        trial = replace(caller, module=module)
        if training is not None:
            trial.set_training(training)
            for part in module.modules():  # BatchNorm hides no dropout, and in train mode it refuses a batch of one.
                if type(part).__name__.startswith("BatchNorm") and type(part).__module__.startswith("torch.nn."):
                    part.eval()
        yield trial


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
