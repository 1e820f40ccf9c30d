"""The PyTorch front end."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import nn

from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers import refusals, runs
from edgemp.importers.building import sites
from edgemp.importers.building.outputs import network_of, shapes_of
from edgemp.importers.capture import AS_BUILT, Capture, Examples, Feed, Weights
from edgemp.importers.finishing import checks
from edgemp.importers.torch.calling import feeds, hidden_sites, probes
from edgemp.importers.torch.calling.calls import Caller
from edgemp.importers.torch.calling.kept_masks import check_no_fixed_masks, possible_resets
from edgemp.importers.torch.loading import files
from edgemp.importers.torch.loading.borrowing import borrowed
from edgemp.importers.torch.loading.keras import KerasModel, is_keras, signature_of
from edgemp.importers.torch.loading.normalisers import holds_statistics, spare_statistics
from edgemp.importers.torch.loading.signatures import is_agent, module_and_signature, was_trained_normalised
from edgemp.importers.torch.loading.traces import check_traced_dropout
from edgemp.importers.torch.loading.weights import load_weights
from edgemp.importers.torch.stepping.finding import over_time
from edgemp.importers.torch.stepping.steppers import RunCaller
from edgemp.importers.torch.stepping.trials import check_no_dropout_between_steps, on_a_copy
from edgemp.support.arrays import Float64


@contextmanager
def open_module(
    given: Any, output: str | Sequence[str] | None, pairs: Mapping[str, str], weights: Weights, trust_pickle: bool
) -> Iterator["TorchSource"]:
    loaded = files.load_model(given, trust_pickle)
    is_method = inspect.ismethod(loaded.model)
    owner, method = (loaded.model.__self__, loaded.model.__func__) if is_method else (loaded.model, None)
    if is_keras(owner) and (method or weights not in (None, AS_BUILT)):
        raise EdgempError("Give a Keras model whole, with its weights already loaded, as by model.load_weights().")
    model, signature = (KerasModel(owner), signature_of(owner)) if is_keras(owner) else module_and_signature(owner)
    untrained = loaded.draws.untrained(model, weights is not None) if loaded.draws and weights is not AS_BUILT else []
    if is_keras(owner) and loaded.draws and weights is None:
        probes.refuse_untrained(loaded.draws.untrained(owner))
    with borrowed(model) as module:
        if weights is not None and weights is not AS_BUILT:
            loaded = load_weights(module, weights, trust_pickle)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise EdgempError("The model has lazy layers without weights. Call it once, then load its weights.")
        check_traced_dropout(module)
        caller = Caller(module, output, signature, method)
        with _failures_explained():
            caller.set_training(False)
        yield TorchSource(caller, pairs, untrained, partial(_missing_scalers, owner, module, loaded))


class TorchSource:
    column_names: tuple[str, ...] = ()

    def __init__(
        self,
        caller: Caller,
        pairs: Mapping[str, str],
        untrained: list[str],
        missing_scalers: Callable[[Network], dict[str, str]],
    ) -> None:
        self._pairs = pairs
        self._caller = caller
        self._untrained = untrained
        self._missing_scalers = missing_scalers

    @cached_property
    def width(self) -> int | None:
        with _failures_explained(), on_a_copy(self._caller) as copy:
            return feeds.certain_width(copy)

    def capture(self, examples: Examples | None) -> Capture:
        if examples is None:
            if self.width is None:
                raise feeds.unknown_width(self._caller.module)
            examples = Examples(np.ones((1, self.width)), is_made_up=True)
        caller, row = replace(self._caller, keys=examples.keys, in_tensordict=examples.in_tensordict), examples.rows[0]
        with _failures_explained():
            feed, evaluator = _feed_and_resets(caller, examples, self._pairs)
            caller = hidden_sites.with_all_dropout(evaluator, feed, row)
            recorder, outputs = caller.recorded(feed, row)
            network = network_of(recorder.builder.wiring, outputs, feed)
            runs.check_steppable(network, recorder.builder.wiring)
            if isinstance(caller, RunCaller) and recorder.rates:
                check_no_dropout_between_steps(caller, feed, row)
            if sites.has_own_masks(network):
                hidden_sites.check_masks_are_fresh(caller, feed, row)
            probes.check_trained(evaluator, feed, row, self._untrained)
            probes.check_rows_are_apart(caller, feed, row)
            probes.check_batch_size(caller, feed, row, network)
        check_no_fixed_masks(caller.module, [site.name for site in network.every(sites.Site)])

        def run(rows: Float64) -> Float64:
            with _failures_explained():
                outputs = checks.with_dropout_off(network, rows, caller.run(feed, rows))
                if caller.training:
                    hidden_sites.compare_modes(network, rows, outputs, evaluator.run(feed, rows))
            return outputs

        return Capture(network, run, shapes_of(outputs, feed), self._missing_scalers(network))


def _missing_scalers(owner: Any, module: nn.Module, loaded: files.Loaded, network: Network) -> dict[str, str]:
    widths = {"input_scaler": network.input.width, "output_scaler": network.output.width}
    spare = spare_statistics(loaded.checkpoint, module, loaded.prefix, *widths.values())
    reasons = {
        argument: f"The checkpoint also holds {refusals.some(names)}, which the model does not apply. That looks like a"
        " normaliser or a scaler, and without it the outputs would be wrong. Build the model with it, or give its mean"
        " and scale"
        for argument, names in spare.items()
        # A factory that read the checkpoint itself may have kept the statistics in another form.
        if names and not (loaded.draws and holds_statistics(module, widths[argument]))
    }
    if is_agent(owner) and was_trained_normalised(owner):
        reasons["input_scaler"] = (
            "The agent was trained behind a VecNormalize, which predict() does not apply. Give that, from"
            " agent.get_vec_normalize_env() or VecNormalize.load(),"
        )
    return reasons


def _feed_and_resets(caller: Caller, examples: Examples, pairs: Mapping[str, str]) -> tuple[Feed, Caller]:
    resets = tuple(possible_resets(caller.module))
    stepped = over_time(caller, examples, pairs)
    try:
        feed, caller = stepped or (feeds.find_feed(caller, examples), caller)
    except EdgempError:
        if not resets:
            raise
        with borrowed(caller.module) as module:  # Its masks may be missing, or made for another batch.
            feed = feeds.find_feed(replace(caller, module=module, resets=resets), examples)
    return feed, hidden_sites.with_needed_resets(replace(caller, resets=resets), feed, examples.rows[0])


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except EdgempError:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise EdgempError(
            f"The model failed when called ({refusals.summary(error)}). Check it on typical inputs."
        ) from error
