"""What `calibrate` adds to a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgemp.errors import EdgempError
from edgemp.methods import METHODS
from edgemp.support.arrays import Float32, frozen_array

CALIBRATED_METHODS = tuple(name for name, traits in METHODS.items() if traits.uncertain)
DEFAULT_COVERAGE = 0.9

MONITOR_MEMORY = 20.0
"""The monitor's level is an average over about this many steps."""
GREATEST_SURPRISE = 9.0
"""One output's squared error counts for at most this many variances, so that a single glitch raises no alarm."""


@dataclass(frozen=True, eq=False)
class MethodFit:
    """Its arrays have one value for each output.

    variance = variance_scale * dropout's share + noise_variance + distance_scale * distance + a head + sensor noise
    """

    variance_scale: Float32
    noise_variance: Float32
    conformal_factor: Float32
    """mean +- conformal_factor * std covers the requested share of the targets."""
    variance_limit: Float32
    """A predictive variance above this sets `Status.VARIANCE_HIGH`."""
    distance_scale: Float32 | None = None
    """Multiplies the guard's hidden distance, if there is a guard."""
    monitor_limit: float | None = None
    """A monitor's level above this sets `Status.MODEL_MISMATCH`. The first release fitted none."""

    def __post_init__(self) -> None:
        names = ["variance_scale", "noise_variance", "conformal_factor", "variance_limit"]
        for name in names if self.distance_scale is None else [*names, "distance_scale"]:
            what = f"The calibration's {name}"
            values = frozen_array(getattr(self, name), what, (len(self.variance_scale),))
            if (values < 0).any():
                raise EdgempError(f"{what} is negative.")
            object.__setattr__(self, name, values)
        if self.monitor_limit is not None and not 1 < self.monitor_limit < GREATEST_SURPRISE:
            raise EdgempError(f"The calibration's monitor_limit is {self.monitor_limit}, which no level could cross.")


@dataclass(frozen=True, eq=False)
class Calibration:
    coverage: float
    fits: Mapping[str, MethodFit]
    input_low: Float32
    input_high: Float32
    """An input outside these bounds sets `Status.INPUT_OUT_OF_RANGE`."""
    variance_heads: tuple[tuple[int, int], ...] = ()
    """Pairs (output, head): the mean of output `head`, if positive, is added to the variance of `output`."""
    held_out: Mapping[str, Any] | None = None
    """A record, in JSON values, of the default method on `rows` rows that were not fitted: `before` and `after`."""

    def __post_init__(self) -> None:
        for name in ("input_low", "input_high"):
            values = frozen_array(getattr(self, name), f"The calibration's {name}", (len(self.input_low),))
            object.__setattr__(self, name, values)
        object.__setattr__(self, "variance_heads", tuple((int(a), int(b)) for a, b in self.variance_heads))
        if not 0 < self.coverage < 1:
            raise EdgempError(f"coverage is {self.coverage}, but must lie above 0 and below 1.")
        if not self.fits or not set(self.fits) <= set(CALIBRATED_METHODS):
            raise EdgempError(f"A calibration needs fits for methods from {', '.join(CALIBRATED_METHODS)}.")

    @property
    def predicted(self) -> list[int]:
        """Every output but the variance heads."""
        heads, fit = {head for _, head in self.variance_heads}, next(iter(self.fits.values()))
        return [output for output in range(len(fit.variance_scale)) if output not in heads]

    def fit_for(self, method: str) -> MethodFit:
        if method not in self.fits:  # a method that is newer than the bundle
            raise EdgempError(f"The bundle's calibration has no fit for {method}. Calibrate it again.")
        return self.fits[method]

    def check_sizes(self, inputs: int, outputs: int, *, is_guarded: bool) -> None:
        if not is_guarded and any(fit.distance_scale is not None for fit in self.fits.values()):
            raise EdgempError("The calibration has a distance term, but there is no guard to give the distance.")
        if (
            len(self.input_low) != inputs
            or any(len(fit.variance_scale) != outputs for fit in self.fits.values())
            or any(not 0 <= index < outputs for pair in self.variance_heads for index in pair)
            or len(dict(self.variance_heads)) != len(self.variance_heads)
            or not self.predicted
        ):
            raise EdgempError(f"The calibration does not fit a network of {inputs} inputs and {outputs} outputs.")
