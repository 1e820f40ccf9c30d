"""`quantize`: give a bundle small weights, and keep in float16 whichever layers int8 cannot hold."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from edgemp.bundle import Bundle, require_bundle
from edgemp.errors import EdgempError
from edgemp.fitting.quantization.errors import Figure, RoundingErrors
from edgemp.fitting.quantization.layers import Quantizer
from edgemp.fitting.quantization.rounding import Precision
from edgemp.fitting.steps import Fitted, run_and_warn
from edgemp.graph.dense import Weighted
from edgemp.reference.sampling import with_states
from edgemp.support.arrays import Table
from edgemp.support.progress import Progress
from edgemp.trust.moments import Rows
from edgemp.trust.screening import ScreenedLog, screen_for

_MOST_ROWS = 2_048
_MOST_STEPS = 4_096  # The reference takes a state through these one at a time.


def quantize(bundle: Bundle, inputs: Any = None, to: str = "int8", *, keep_all: bool = False) -> Bundle:
    """Return a new bundle whose dense layers and convolutions have "int8" or "float16" weights.

    `inputs` are typical rows, or a `Log`. Without them, the rows that `freeze` was given serve. The compiled result is
    measured against the original, and a warning names any layer that had to stay in float16.
    """
    require_bundle(bundle)
    log = screen_for(bundle, own_rows(bundle) if inputs is None else inputs, keep_all=keep_all)
    return run_and_warn(QuantizeStep(to), bundle, log)


def own_rows(bundle: Bundle) -> Table:
    if bundle.made_up_rows:
        raise EdgempError(
            "quantize needs typical inputs, and the bundle was frozen without any."
            " Give them with --inputs, or as `inputs` in Python."
        )
    return bundle.test_inputs


@dataclass(frozen=True)
class QuantizeStep:
    name = "quantize"
    reads_truth = False

    to: Any = "int8"

    def fit(self, bundle: Bundle, log: ScreenedLog, progress: Progress) -> Fitted:
        if self.to not in get_args(Precision):
            raise EdgempError(f"Weights can be quantised to {' or '.join(get_args(Precision))}, not to {self.to!r}.")
        if (precision := bundle.network.precision) != "float32":
            raise EdgempError(f"The bundle's weights are {precision} already. Start from the float32 one.")
        progress("Rounding", 0)
        quantizer, errors = Quantizer(bundle.network, _typical_leaves(bundle, log)), RoundingErrors(bundle, log)
        attempts = list(_attempts(quantizer, self.to))
        excess: Figure | None = None
        for done, (in_float16, factorised) in enumerate(attempts):
            progress("Measuring", done / len(attempts))
            build = replace(bundle, network=quantizer.network(in_float16, factorised))
            reason, excess = excess, errors.excess(build)
            if excess is None:
                if reason and in_float16:
                    warnings.warn(_kept_in_float16(in_float16, reason), stacklevel=2)
                return Fitted(build, log)
        raise EdgempError(f"The model does not survive rounding: even in float16, {excess}. Keep it in float32.")


def _attempts(quantizer: Quantizer, to: Precision) -> Iterator[tuple[list[Weighted], bool]]:
    """Yield the layers to keep in float16 and whether to factorise the squared weights, the quickest build first."""
    layers = quantizer.layers
    if to == "int8" and layers:
        if quantizer.can_factorise:
            yield [], True
        yield [], False
        suspects = sorted(layers, key=lambda layer: -quantizer.int8_error(layer) / layer.weight.size)
        count = 1
        while count < len(layers):
            yield suspects[:count], False
            count += max(count // 2, 1)
    yield layers, False


def _kept_in_float16(layers: list[Weighted], reason: Figure) -> str:
    names = ", ".join(repr(layer) for layer in layers)
    return f"Int8 cannot hold {names}, which quantize has kept in float16. With more layers in int8, {reason}."


def _typical_leaves(bundle: Bundle, log: ScreenedLog) -> Table:
    """Choose rows to fit to. With a state, each row is followed by the state that it meets."""
    rows = log.inputs[log.fitted if log.fitted.any() else log.kept]
    if bundle.network.has_state:
        steps = Rows(log.inputs[log.stepped], None, (log.source, log.stepped)).stretches(_MOST_STEPS)
        rows = with_states(bundle.network, steps.inputs, steps.starts)
    return rows[np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]]
