"""The PyTorch front end."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from edgemp.errors import EdgempError
from edgemp.importers import checks, refusals, sites
from edgemp.importers.capture import Capture, Examples, Feed
from edgemp.importers.outputs import network_of, shapes_of
from edgemp.importers.torch import feeds, files, hidden_sites
from edgemp.importers.torch.calls import Caller
from edgemp.importers.torch.kept_masks import possible_resets, warn_of_fixed_masks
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
    loaded = files.load_model(given, trust_pickle)
    owner, method = (loaded.__self__, loaded.__func__) if inspect.ismethod(loaded) else (loaded, None)
    model, signature = module_and_signature(owner)
    with borrowed(model) as module:
        if weights is not None:
            load_weights(module, weights, trust_pickle)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise EdgempError("The model has lazy layers without weights. Call it once, then load its weights.")
        check_traced_dropout(module)
        caller = Caller(module, output, signature, method)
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
            feed, evaluator = _feed_and_resets(caller, examples)
            caller = hidden_sites.with_all_dropout(evaluator, feed, row)
            recorder, outputs = caller.recorded(feed, row)
            network = network_of(recorder.builder.wiring, outputs, feed)
            if has_own_masks := sites.has_own_masks(network):
                hidden_sites.check_masks_are_fresh(caller, feed, row)
        if recorder.exits:
            warnings.warn(
                f"Values leave PyTorch through {recorder.exits[0]}, and what is done with them is not followed. If it"
                " can change the output, as a clip or a branch for rare inputs does, write it in tensor operations.",
                stacklevel=3,
            )
        warn_of_fixed_masks(caller.module, [site.name for site in network.every(sites.Site)])

        def run(rows: Float64) -> Float64:
            with _failures_explained():
                outputs = checks.with_dropout_off(network, rows, np.array([caller.outputs(feed, row) for row in rows]))
                if caller.training:
                    in_eval_mode = np.array([evaluator.outputs(feed, row) for row in rows])
                    hidden_sites.compare_modes(outputs, in_eval_mode, has_own_masks)
            return outputs

        return Capture(network, run, shapes_of(outputs, feed))


def _feed_and_resets(caller: Caller, examples: Examples) -> tuple[Feed, Caller]:
    resets = tuple(possible_resets(caller.module))
    try:
        feed = feeds.find_feed(caller, examples)
    except EdgempError:
        if not resets:
            raise
        with borrowed(caller.module) as module:  # its masks may be missing, or made for another batch
            feed = feeds.find_feed(replace(caller, module=module, resets=resets), examples)
    return feed, hidden_sites.with_needed_resets(replace(caller, resets=resets), feed, examples.rows[0])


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
