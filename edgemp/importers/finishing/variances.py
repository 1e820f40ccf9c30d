"""Say when a new bundle's variance will be zero, or will not mean what it seems to."""

import warnings
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.graph import saturation
from edgemp.graph.layers import Add, Concat, Dense, Dropout, Node, Scale, Slice
from edgemp.graph.network import Network
from edgemp.graph.structure import noisy_states
from edgemp.importers.building import sites
from edgemp.importers.finishing.weak_cases import check_weak_cases
from edgemp.reference import sampling
from edgemp.support.arrays import Float64, rms

# The root of float32's smallest normal number is 1e-19. A variance is a sum of many smaller terms.
_SMALLEST_STD = 1e-17


def check_variances(bundle: Bundle, allow_deterministic: bool) -> None:
    network = bundle.network
    if len(network.members) > 1:
        means = [sampling.plain(member, bundle.test_inputs) for member in network.members]
        _warn(
            bundle,
            (output for output in _outputs_without_dropout(bundle) if not np.ptp(means, 0)[:, output].any()),
            "The members agree on these outputs, and no dropout lies upstream, so their variance is exactly zero: {}.",
        )
    elif network.every(Dropout):
        _warn(
            bundle,
            _outputs_without_dropout(bundle),
            "No dropout lies upstream of these outputs, so without sensor noise their variance is exactly zero: {}.",
        )
    elif not allow_deterministic:
        if bundle.input_variance is None:
            raise sites.no_dropout(network)
        warnings.warn("No dropout was found, so the variance will come from sensor noise alone.", stacklevel=3)
    _warn(
        bundle,
        (output for output, end in saturation.saturating_outputs(network).items() if end.is_hard),
        "These outputs end in a clamp or a ReLU: {}. Wherever that saturates their variance is zero, so the model looks"
        f" most certain far from its data. {saturation.REMEDY}",
    )
    stds = _typical_stds(bundle)
    if labels := _labels(bundle, np.flatnonzero((stds > 0) & (stds < _SMALLEST_STD) & _are_linear(network))):
        raise EdgempError(
            f"These outputs vary so little that their variance underflows in float32: {labels}."
            " Give them in smaller units, such as nanometres for metres, through output_scaler."
        )
    check_weak_cases(bundle)


def _warn(bundle: Bundle, outputs: Iterable[int], message: str) -> None:
    if labels := _labels(bundle, outputs):
        warnings.warn(message.format(labels), stacklevel=4)


def _labels(bundle: Bundle, outputs: Iterable[int]) -> str:
    return ", ".join(bundle.output_names[index] if bundle.output_names else str(index) for index in outputs)


def _are_linear(network: Network) -> NDArray[np.bool_]:
    """Mark the outputs that a dense layer gives. Others, such as an unlikely class, may rightly have no variance."""

    def marks(node: Node) -> NDArray[np.bool_]:
        if isinstance(node, Slice):
            return marks(node.source)[node.start : node.stop]
        if isinstance(node, Scale | Concat | Dropout):
            return np.concatenate([marks(source) for source in node.sources])
        return np.full(node.width, isinstance(node, Dense | Add))

    return marks(network.members[0].output)


def _outputs_without_dropout(bundle: Bundle) -> list[int]:
    """Mark each dropout's result as NaN, and see which outputs that does not reach."""
    network = bundle.network
    noisy = noisy_states(network, False)
    marks = [np.full(state.width, np.nan if state in noisy else 0) for state in network.states]
    leaves = [np.concatenate([row, *marks]) for row in bundle.test_inputs]
    with np.errstate(all="ignore"):
        outputs = sampling.one_call(network, leaves, lambda _, values: values * np.nan)[network.output]
    return [int(index) for index in np.flatnonzero(~np.isnan(outputs).any(0))]


def _typical_stds(bundle: Bundle) -> Float64:
    """Measure how far masks move each output, or without dropout how far the test inputs do."""
    node, factors = bundle.network.members[0].output, np.ones(bundle.outputs)
    while isinstance(node, Scale):  # Its shift would swallow small changes, even in float64.
        factors, node = factors * node.scale, node.source
    network, draws = Network(node, bundle.network.updates), np.random.default_rng(0)

    def drop(site: Dropout, values: Float64) -> Float64:
        return values * (draws.random(values.shape) >= site.rate) / (1 - site.rate)

    with np.errstate(all="ignore"):
        plain = sampling.plain(network, bundle.test_inputs)
        moved = sampling.run(network, bundle.test_inputs, drop) if network.every(Dropout) else plain.mean(0)
        return np.asarray(np.abs(factors) * rms(moved - plain))
