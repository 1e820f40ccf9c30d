"""Say when a new bundle's variance will be zero, or will not mean what it seems to."""

import warnings
from collections.abc import Iterable

import numpy as np

from edgemp.bundle import Bundle
from edgemp.graph import saturation
from edgemp.graph.layers import Dropout, Scale
from edgemp.graph.network import Network
from edgemp.importers import sites
from edgemp.reference import sampling
from edgemp.support.arrays import Float64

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
    _warn(
        bundle,
        np.flatnonzero((stds > 0) & (stds < _SMALLEST_STD)),
        "These outputs vary so little that their variance underflows in float32, and loses digits or becomes zero: {}."
        " Give them in smaller units, such as nanometres for metres, through output_scaler.",
    )


def _warn(bundle: Bundle, outputs: Iterable[int], message: str) -> None:
    if labels := [bundle.output_names[index] if bundle.output_names else str(index) for index in outputs]:
        warnings.warn(message.format(", ".join(labels)), stacklevel=4)


def _outputs_without_dropout(bundle: Bundle) -> list[int]:
    """Mark each dropout's result as NaN, and see which outputs that does not reach."""
    with np.errstate(all="ignore"):
        outputs = sampling.run(bundle.network, bundle.test_inputs, lambda _, values: values * np.nan)
    return [int(index) for index in np.flatnonzero(~np.isnan(outputs).any(0))]


def _typical_stds(bundle: Bundle) -> Float64:
    """How far masks move each output, or without dropout how far the test inputs do."""
    node, factors = bundle.network.members[0].output, np.ones(bundle.outputs)
    while isinstance(node, Scale):  # its shift would swallow small changes, even in float64
        factors, node = factors * node.scale, node.source
    network, draws = Network(node), np.random.default_rng(0)

    def drop(site: Dropout, values: Float64) -> Float64:
        return values * (draws.random(values.shape) >= site.rate) / (1 - site.rate)

    with np.errstate(all="ignore"):
        plain = sampling.plain(network, bundle.test_inputs)
        moved = sampling.run(network, bundle.test_inputs, drop) if network.every(Dropout) else plain.mean(0)
        return np.asarray(np.abs(factors) * np.sqrt(np.mean((moved - plain) ** 2, axis=0)))
