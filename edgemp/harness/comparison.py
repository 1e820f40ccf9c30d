"""Judge a device's numbers against the float64 reference, with room for float32."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.methods import Method
from edgemp.reference import Expected
from edgemp.support.arrays import Float32, Float64


def stated_tolerances(bundle: Bundle) -> str:
    allowed = reference.tolerances_for(bundle.network)
    rounding = "integer products, typically 1e-3" if bundle.network.precision == "int8" else "float32, typically 2e-5"
    return (
        f"The mean may differ by {allowed.mean:.1%} of the std, and the std by {allowed.std:.1%} of itself. Both also"
        f" get the room for the rounding of {rounding} of the output's size. A covariance has the room that follows"
        f" from its two standard deviations. A Jacobian has {allowed.jacobian:.1%} of the output's steepest slope. Both"
        f" also get whatever they move by when the input moves by {allowed.nudge:.3%} of its size, as at a kink."
    )


@dataclass(frozen=True)
class Check:
    name: str
    error: float | None = None
    """A check of numbers gives its worst error, as a fraction of the tolerance."""
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None


def compare(name: str, found: ArrayLike, wanted: ArrayLike, tolerance: Float64) -> Check:
    """Arrays have a leading axis of rows. A value that is not finite must be matched exactly."""
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    with np.errstate(all="ignore"):
        errors = np.abs(found - wanted) / tolerance
    errors[np.isnan(errors)] = np.inf
    errors[(found == wanted) | (np.isnan(found) & np.isnan(wanted))] = 0
    worst = np.unravel_index(errors.argmax(), errors.shape)
    if errors[worst] <= 1:
        return Check(name, float(errors[worst]))
    row, *element = map(int, worst)
    place = f"row {row}, element {', '.join(map(str, element))}"
    failure = f"{place} is {found[worst]:.7g}, but should be {wanted[worst]:.7g} +- {tolerance[worst]:.2g}"
    return Check(name, float(errors[worst]), failure)


def deviations(variance: ArrayLike) -> Float64:
    """A negative variance gives NaN, which fails."""
    with np.errstate(invalid="ignore"):
        return np.sqrt(np.asarray(variance, np.float64))


def compare_status(name: str, found: ArrayLike, expected: Expected) -> Check:
    found = np.asarray(found)
    wrong = (found ^ expected.status) & ~expected.borderline
    if not wrong.any():
        return Check(name)
    row = np.flatnonzero(wrong)[0]
    return Check(name, failure=f"row {row} is {found[row]}, but should be {expected.status[row]}")


def matrix_tolerances(
    bundle: Bundle, rows: Float32, method: Method, input_covariance: Float32 | None, expected: Expected
) -> tuple[Float64, Float64]:
    """Return the tolerances for the covariance and for the Jacobian."""
    std, room = _finite(deviations(expected.variance)), _finite(expected.std_tolerance)
    covariance = room[:, :, None] * (std + room)[:, None, :] + std[:, :, None] * room[:, None, :]

    # Slopes are compared per typical step of each input, so that inputs' units do not matter.
    step, allowed = input_scale(bundle.test_inputs), reference.tolerances_for(bundle.network)
    steepest = np.abs(_finite(expected.jacobian) * step).max(axis=(0, 2))
    jacobian = (allowed.jacobian * steepest + _finite(expected.mean_tolerance))[:, :, None] / step

    # Where no noise smooths a kink, rounding decides which side a unit is on, and either slope is right.
    nudges = allowed.nudge * (np.abs(rows) + step) * np.random.default_rng(0).choice([-1, 1], (3, *rows.shape))
    nearby = reference.expected(bundle, np.concatenate([*(rows + nudges), *(rows - nudges)]), method, input_covariance)
    covariance += _reach(nearby.covariance, expected.covariance)
    jacobian += _reach(nearby.jacobian, expected.jacobian)
    return covariance, jacobian


def input_scale(inputs: Float32) -> Float64:
    """Return how much each input typically varies."""
    rows = inputs.astype(np.float64)
    spread, size = rows.std(axis=0), np.abs(rows).max(axis=0)
    return np.where(spread > 0, spread, np.where(size > 0, size, 1.0))


def _reach(nearby: Float64, centre: Float64) -> Float64:
    """Return how far from `centre` the furthest of the copies stacked in `nearby` lies."""
    reach: Float64 = np.abs(_finite(nearby).reshape(-1, *centre.shape) - _finite(centre)).max(axis=0)
    return reach


def _finite(values: Float64) -> Float64:
    return np.where(np.isfinite(values), values, 0.0)
