"""Call a model again with something changed, to see whether its result depends on what it must not."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch

from edgemp import reference
from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers.building import sites
from edgemp.importers.building.outputs import network_of
from edgemp.importers.capture import Feed
from edgemp.importers.refusals import some
from edgemp.importers.torch.calling.calls import Caller
from edgemp.importers.torch.loading.borrowing import borrowed
from edgemp.support.arrays import Float64


def check_trained(caller: Caller, feed: Feed, row: Float64, untrained: list[str]) -> None:
    """Refuse tensors that a factory left random, unless the outputs do not need them, as with a critic's."""
    if not untrained:
        return

    def outputs(spoilt: list[str]) -> Float64:
        with borrowed(caller.module) as module:
            for name in spoilt:
                tensor = attrgetter(name)(module).detach()
                tensor.copy_(tensor + torch.randn(tensor.shape) if tensor.is_floating_point() else tensor.roll(1))
            return np.array([replace(caller, module=module).outputs(feed, each) for each in _rows_around(row)])

    if not np.array_equal(outputs([]), outputs(untrained), equal_nan=True):
        refuse_untrained(untrained)


def refuse_untrained(untrained: list[str]) -> None:
    if untrained:
        raise EdgempError(
            f"The factory leaves {some(untrained)} at random starting values, so this is not the trained model."
            " Give the trained weights with --weights FILE (weights= in Python), or load them in the factory."
            " A random constant must be saved with them, or drawn from the seed that training used."
        )


def check_batch_size(caller: Caller, feed: Feed, row: Float64, network: Network) -> None:
    """The size of the batch that was recorded, as in `x / len(x)`, would be frozen as a constant."""
    if feed.batch in (None, 1) or caller.signature:
        return
    assert feed.batch
    rows = _rows_around(row)

    def outputs(feed: Feed) -> Float64:
        with borrowed(caller.module) as module:
            trial = replace(caller, module=module)
            if not sites.has_own_masks(network):
                return np.array([trial.outputs(feed, each) for each in rows])
            recorder, results = trial.recorded(feed, row)  # Masks fall differently in a batch of another size.
            return reference.plain(sites.without_sites(network_of(recorder.builder.wiring, results, feed)), rows)

    expected = outputs(feed)
    for batch in (1, 2 * feed.batch + 1):
        try:
            actual = outputs(replace(feed, batch=batch))
        except Exception:  # A model may insist on some sizes, and its code may raise anything.
            continue
        room = 1e-3 * np.nanmax(np.abs(expected), initial=0)
        if actual.shape == expected.shape and not np.allclose(actual, expected, rtol=0, atol=room, equal_nan=True):
            raise EdgempError(
                f"The model gives a row one result in a batch of {feed.batch}, and another in a batch of {batch}."
                " A bundle predicts each row alone, so keep the batch's size, as in len(x), out of the arithmetic."
            )


def check_rows_are_apart(caller: Caller, feed: Feed, row: Float64) -> None:
    """Only a batch's first row is recorded, which would hide a loop that takes the rows for steps in time."""
    if feed.batch is None or caller.signature or (feed.batch == 1 and len(feed.shapes[0]) == 1):
        return
    _, usual, other = (caller.arguments(replace(feed, batch=max(feed.batch, 3)), each) for each in _rows_around(row))

    def outputs(changed: list[int]) -> Float64:
        arguments = [each.clone() for each in usual]
        for argument, source in zip(arguments, other, strict=True):
            argument[changed] = source[changed]
        with borrowed(caller.module) as module:
            results = replace(caller, module=module).call(arguments)
        return np.concatenate([each.numbers.ravel() for each in results.values()])

    try:
        before = outputs([])
        room = 1e-4 * np.nanmax(np.abs(before), initial=0)
        is_shared = (np.abs(outputs([0]) - before) > room) & (np.abs(outputs([1, 2]) - before) > room)
    except Exception:  # A model may insist on some sizes, and its code may raise anything.
        return
    if is_shared.any():
        raise EdgempError(
            "The model's result for one row depends on the other rows of its batch, as if they were steps in time. To"
            " step a cell that is written by hand, freeze a module that takes one step, and name its state with state="
            " (--state). For windows, put the batch ahead of the steps."
        )


def _rows_around(row: Float64) -> Float64:
    """The row itself may be all zeros, which hides a factor."""
    rows: Float64 = row + np.arange(3)[:, None] * np.random.default_rng(0).normal(size=(3, len(row)))
    return rows
