"""What `calibrate` adds to a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.layers import Node, Scale, Softmax
from edgemp.graph.network import Network
from edgemp.methods import METHODS
from edgemp.support.arrays import Float32, frozen_array

CALIBRATED_METHODS = tuple(name for name, traits in METHODS.items() if traits.uncertain)
DEFAULT_COVERAGE = 0.9

MONITOR_MEMORY = 20.0
"""The monitor's level is an average over about this many steps."""
GREATEST_SURPRISE = 9.0
"""One output's squared error counts for at most this many variances, so that a single glitch raises no alarm."""
STARTUP_ROWS = 10
"""A start-up variance has this many rows. Row r serves from r² steps after a fresh state until the next row does."""
LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.01, 1000.0

_ROUNDING = 1e-5  # A stored matrix may fall this far short of being positive semidefinite, for each output.


@dataclass(frozen=True, eq=False)
class MethodFit:
    """This makes one method's variance predictive. Each array has one value for each output.

    variance = variance_scale * dropout's part + noise_variance + distance_scale * distance
               + head_scale * a variance head + sensor noise's part
    """

    variance_scale: Float32
    noise_variance: Float32
    conformal_factor: Float32
    """mean +- conformal_factor * std covers the requested fraction of the targets."""
    variance_limit: Float32
    """A predictive variance above this sets `Status.VARIANCE_HIGH`."""
    distance_scale: Float32 | None = None
    """This is None for a bundle without a guard, which is what gives the distance."""
    monitor_limit: float | None = None
    """A monitor's level above this sets `Status.MODEL_MISMATCH`. The first release fitted none."""
    head_scale: Float32 | None = None
    """This shrinks a variance head that is larger than the errors. None stands for ones."""
    startup_variance: Float32 | None = None
    """This is added in a fresh state's first steps, when the model knows less. It is (`STARTUP_ROWS`, outputs)."""

    def __post_init__(self) -> None:
        names = ["variance_scale", "noise_variance", "conformal_factor", "variance_limit"]
        optional = ["distance_scale", "head_scale", "startup_variance"]
        names += [name for name in optional if getattr(self, name) is not None]
        for name in names:
            what = f"The calibration's {name}"
            rows = (STARTUP_ROWS,) if name == "startup_variance" else ()
            values = frozen_array(getattr(self, name), what, (*rows, len(self.variance_scale)))
            if (values < 0).any():
                raise EdgempError(f"{what} is negative.")
            object.__setattr__(self, name, values)
        if self.monitor_limit is not None and not 1 < self.monitor_limit < GREATEST_SURPRISE:
            raise EdgempError(f"The calibration's monitor_limit is {self.monitor_limit}, which no level could cross.")

    @property
    def head_scales(self) -> Float32:
        return np.ones_like(self.variance_scale) if self.head_scale is None else self.head_scale


@dataclass(frozen=True, eq=False)
class Calibration:
    coverage: float
    fits: Mapping[str, MethodFit]
    """Each method that gives a variance has a fit, unless the truth held class labels. Then there are none."""
    variance_heads: tuple[tuple[int, int], ...] = ()
    """In each pair (output, head), the mean of output `head`, if positive, is added to the variance of `output`."""
    held_out: Mapping[str, Any] | None = None
    """This records, in JSON values, the default method `before` and `after` on `rows` rows that were not fitted."""
    correlation: Float32 | None = None
    """These are the real errors' correlations, (k, k). Without them, dropout's are kept."""
    long_run_covariance: Float32 | None = None
    """This is the z-scores' covariance summed over nearby steps, (k, k). A rollout needs it, since errors persist."""
    temperature: float | None = None
    """A classifier's logits are divided by this."""

    @property
    def faults(self) -> list[str]:
        """Return a sentence for each way in which the model failed on the truth that it was calibrated to."""
        return list(map(str, (self.held_out or {}).get("faults", ())))

    def __post_init__(self) -> None:
        object.__setattr__(self, "variance_heads", tuple((int(a), int(b)) for a, b in self.variance_heads))
        if not 0 < self.coverage < 1:
            raise EdgempError(f"coverage is {self.coverage}, but must lie above 0 and below 1.")
        if bool(self.fits) == (self.temperature is not None) or not set(self.fits) <= set(CALIBRATED_METHODS):
            methods = ", ".join(CALIBRATED_METHODS)
            raise EdgempError(f"A calibration needs either a temperature or fits for methods from {methods}.")
        if self.temperature is not None and not LOWEST_TEMPERATURE <= self.temperature <= HIGHEST_TEMPERATURE:
            raise EdgempError(f"The calibration's temperature is {self.temperature}, which is out of range.")
        for name in ("correlation", "long_run_covariance"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _checked_covariance(getattr(self, name), f"The calibration's {name}"))
        if self.correlation is not None and (np.diag(self.correlation) != 1).any():
            raise EdgempError("The calibration's correlation needs ones on its diagonal.")

    @property
    def predicted(self) -> list[int]:
        """List the outputs whose variance was fitted, which are all but the variance heads."""
        heads = {head for _, head in self.variance_heads}
        count = max((len(fit.variance_scale) for fit in self.fits.values()), default=0)
        return [output for output in range(count) if output not in heads]

    def tempered(self, network: Network) -> Network:
        return network if self.temperature is None else with_temperature(network, self.temperature)

    def fit_for(self, method: str) -> MethodFit:
        if method not in self.fits:  # The method is newer than the bundle.
            raise EdgempError(f"The bundle's calibration has no fit for {method}. Calibrate it again.")
        return self.fits[method]

    def check_sizes(self, inputs: int, outputs: int, *, is_guarded: bool) -> None:
        if not is_guarded and any(fit.distance_scale is not None for fit in self.fits.values()):
            raise EdgempError("The calibration has a distance term, but there is no guard to give the distance.")
        if (
            any(len(fit.variance_scale) != outputs for fit in self.fits.values())
            or any(not 0 <= index < outputs for pair in self.variance_heads for index in pair)
            or len(dict(self.variance_heads)) != len(self.variance_heads)
            or any(len(each) != outputs for each in (self.correlation, self.long_run_covariance) if each is not None)
            or (self.fits and not self.predicted)
        ):
            raise EdgempError(f"The calibration does not fit a network of {inputs} inputs and {outputs} outputs.")


def with_temperature(network: Network, temperature: float) -> Network:
    """Return the network with the logits of each softmax divided by `temperature`."""

    def divided(_: Node, node: Node) -> Node:
        if not isinstance(node, Softmax):
            return node
        factors = np.full(node.width, 1 / temperature, np.float32)
        return replace(node, sources=(Scale(sources=node.sources, scale=factors, shift=0 * factors),))

    return network.rewritten(divided)


def _checked_covariance(values: Any, what: str) -> Float32:
    matrix = frozen_array(values, what, (len(values), len(values)))
    slack = _ROUNDING * np.trace(matrix)
    if (matrix != matrix.T).any() or np.linalg.eigvalsh(matrix.astype(np.float64))[0] < -slack:
        raise EdgempError(f"{what} is not symmetric and positive semidefinite.")
    return matrix
