"""What a correct implementation returns for a bundle, a method and some inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.bundle import Bundle
from edgemp.graph import draws, formulas, structure
from edgemp.graph.layers import Node
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.graph.structure import InputCases
from edgemp.methods import Method, Traits
from edgemp.reference import stepping
from edgemp.reference.calibration import calibrated, startup_variance
from edgemp.reference.correction import corrected
from edgemp.reference.guard import familiarity
from edgemp.reference.input_noise import InputNoise, cholesky
from edgemp.reference.monte_carlo import monte_carlo
from edgemp.reference.sampling import every_value, rows_at_once, with_states
from edgemp.reference.sweeps import Moments, Sweep
from edgemp.reference.tolerance import rounding_room, tolerances_for
from edgemp.status import Status
from edgemp.support.arrays import Float64

_ROWS_AT_ONCE = 32
_CASE_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Expected:
    mean: Float64
    covariance: Float64
    jacobian: Float64
    status: NDArray[np.int64]
    borderline: NDArray[np.int64]
    """Rounding may flip these bits of the status."""
    mean_tolerance: Float64
    std_tolerance: Float64

    @property
    def variance(self) -> Float64:
        return np.diagonal(self.covariance, axis1=1, axis2=2)


def expected(bundle: Bundle, rows: ArrayLike, method: Method, input_covariance: ArrayLike | None = None) -> Expected:
    """A bundle with a state takes the rows as one run."""
    x = np.asarray(rows, np.float64)
    noise = InputNoise(np.zeros(bundle.inputs))
    if method.traits.uncertain and input_covariance is not None:
        matrix = np.zeros((bundle.inputs, bundle.inputs)) + np.asarray(input_covariance)
        noise = InputNoise(np.diag(matrix), matrix)
    elif method.traits.uncertain and bundle.input_variance is not None:
        noise = InputNoise(bundle.input_variance.astype(np.float64))
    step = len(x) if bundle.network.has_state else rows_at_once(bundle.network, _ROWS_AT_ONCE, copies=bundle.outputs)
    with np.errstate(all="ignore"):  # Overflows are reported in the status.
        parts = [_expected(bundle, x[at : at + step], method, noise) for at in range(0, len(x), step)]
    return Expected(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def _expected(bundle: Bundle, x: Float64, method: Method, noise: InputNoise) -> Expected:
    plain = not method.traits.uncertain
    network = structure.without_dropout(bundle.network) if plain else bundle.network
    fit = bundle.variance_fit(method.name)
    mean, covariance, jacobian = _moments(bundle, network, method, x, noise)
    leaves = with_states(network, x)
    variances = np.zeros_like(leaves)
    variances[:, : bundle.inputs] = noise.variances
    rooms = [rounding_room(_tempered(bundle, member), leaves, variances) for member in network.members]
    status, room = np.zeros(len(x), np.int64), np.max(rooms, axis=0)
    raw_std, std_room, borderline = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2)), room, np.zeros_like(status)
    if bundle.input_range:
        status[((x < bundle.input_range[0]) | (x > bundle.input_range[1])).any(1)] |= Status.INPUT_OUT_OF_RANGE
    if bundle.guard:
        frozen = np.zeros_like(x) + (0 if plain or bundle.input_variance is None else bundle.input_variance)
        seen = familiarity(bundle.guard, staged(network.members[0]).trunk, method.traits, x, frozen)
        status[seen.unfamiliar] |= Status.UNFAMILIAR
        borderline[seen.borderline] |= Status.UNFAMILIAR
    if fit:
        is_apart = noise.any() and not network.has_state  # A state mixes the sensors' noise with dropout's.
        quiet = _moments(bundle, network, method, x, noise.silenced()).covariance if is_apart else covariance
        noisy, distance = Moments(mean, covariance, jacobian), seen.hidden_distance if bundle.guard else None
        covariance, limited = calibrated(bundle, fit, noisy, quiet, noise, distance)
        if network.has_state:
            ages = np.maximum(np.cumsum(np.isfinite(x).all(1)) - 1, 0)
            covariance = covariance + startup_variance(fit.startup_variance, ages)[..., None] * np.eye(bundle.outputs)
        std_room = room * np.maximum(1, np.sqrt(fit.variance_scale))
        if fit.distance_scale is not None:
            std_room += np.outer(seen.room, np.sqrt(fit.distance_scale))
    variance = np.diagonal(covariance, axis1=1, axis2=2)
    fractions = tolerances_for(network)
    tolerances = room + fractions.mean * raw_std, std_room + fractions.std * np.sqrt(variance)
    if fit:
        excess = np.sqrt(limited) - np.sqrt(fit.variance_limit, dtype=np.float64)
        status[(excess > 0).any(1)] |= Status.VARIANCE_HIGH
        borderline[(np.abs(excess) <= tolerances[1]).any(1)] |= Status.VARIANCE_HIGH
    elif not (plain or network.is_random or noise.any()):
        status |= Status.NO_UNCERTAINTY
    if noise.covariance is not None and bundle.refuses_call_noise(method.name):
        status |= Status.NO_UNCERTAINTY
    failed = ~np.isfinite(np.hstack([x, mean, variance]).astype(np.float32)).all(1)
    status[failed], mean[failed], jacobian[failed] = Status.NOT_FINITE, np.nan, np.nan
    unknown = plain | (status & (Status.NOT_FINITE | Status.NO_UNCERTAINTY) != 0)
    covariance[unknown] = np.diag(np.full(bundle.outputs, np.inf))
    return Expected(mean, covariance, jacobian, status, borderline, *map(np.nan_to_num, tolerances))


def _moments(bundle: Bundle, network: Network, method: Method, x: Float64, noise: InputNoise) -> Moments:
    """Return the moments of the mixture that picks a member, and then its masks."""
    count, methods = len(network.members), method.shared_among(len(network.members))
    members = [_member(bundle, index, member, methods[index], x, noise) for index, member in enumerate(network.members)]
    mean, covariance, jacobian = (np.mean(part, axis=0) for part in zip(*members, strict=True))
    if method.traits.sampled:  # The scatter of sampled means already holds some of the members' own variance.
        covariance *= 1 - (1 - 1 / count) / methods[0].samples
    deviations = method.traits.uncertain * (np.array([member.mean for member in members]) - mean)
    return Moments(mean, covariance + np.einsum("mni,mnj->nij", deviations, deviations) / count, jacobian)


def _member(bundle: Bundle, index: int, network: Network, method: Method, x: Float64, noise: InputNoise) -> Moments:
    trunk, tail = staged(network)
    if network.has_state:
        result = stepping.stepped(bundle, network, method, x, noise)
    else:
        result = corrected(bundle, method, index, trunk, x, noise, partial(_swept, trunk, method.traits, x))
    if tail:
        result = _through_tail(_tempered(bundle, tail), result)
    if method.traits.sampled:
        whole = formulas.fused(_tempered(bundle, network))
        by_row = (monte_carlo(whole, method, row, noise) for row in x)
        if network.has_state:
            by_row = (step for step in stepping.particles(whole, method, x, noise))
        mean, covariance = map(np.array, zip(*by_row, strict=True))
        return Moments(mean, covariance, result.jacobian)
    return result


def _swept(trunk: Network, traits: Traits, x: Float64, noise: InputNoise) -> Moments:
    def sweep(rows: Float64, masks: dict[Node, Float64]) -> Moments:
        result = Sweep(trunk, traits, rows, np.broadcast_to(noise.variances, rows.shape), masks).moments()
        if traits.correlated and noise.any():
            result.covariance[:] += noise.through(result.jacobian)
        return result

    cases = structure.input_cases(trunk) if traits.skewed else None
    return _mixture(cases, x, sweep) if cases else sweep(x, {})


def _mixture(cases: InputCases, x: Float64, sweep: Callable[[Float64, dict[Node, Float64]], Moments]) -> Moments:
    """There can be thousands of cases, so they are swept as rows, and their Jacobians are summed as they come."""
    count, dropout = len(cases.dropped), cases.dropout
    means: list[Float64] = []
    sums: list[Float64] = []
    for batch in np.array_split(np.arange(count), math.ceil(count * len(x) / _CASE_ROWS_AT_ONCE)):
        masks = np.full((len(batch), dropout.masks), 1 / (1 - dropout.rate))
        for mask, case in zip(masks, batch, strict=True):
            mask[list(cases.dropped[case])] = 0
        by_unit = np.tile(masks, dropout.width // dropout.masks)
        swept = sweep(np.tile(x, (len(batch), 1)), {dropout: np.repeat(by_unit, len(x), axis=0)})
        by_case = [part.reshape(len(batch), len(x), *part.shape[1:]) for part in swept]
        weighted = [np.tensordot(cases.weights[batch], part, 1) for part in by_case]
        sums = [total + part for total, part in zip(sums, weighted, strict=True)] if sums else weighted
        means.extend(by_case[0])
    mean, covariance, jacobian = sums
    deviations = np.array(means) - (mean if cases.about_mean else means[0])
    scatter = np.einsum("c,cni,cnj->nij", cases.spread_weights, deviations, deviations)
    return Moments(mean, covariance + scatter, jacobian)


def _through_tail(tail: Network, trunk: Moments) -> Moments:
    factors = np.array([cholesky(covariance) for covariance in trunk.covariance])
    points = every_value(tail, trunk.mean[:, None] + draws.normal_points(tail.input.width) @ factors)
    outputs = points[tail.output]
    deviations = outputs - outputs[:, :1]  # This is exactly 0 where there is no noise.
    deviations -= deviations.mean(1, keepdims=True)
    slopes = Sweep(tail, Traits(), trunk.mean, np.zeros_like(trunk.mean), {}, points).moments().jacobian
    return Moments(outputs.mean(1), deviations.swapaxes(1, 2) @ deviations / outputs.shape[1], slopes @ trunk.jacobian)


def _tempered(bundle: Bundle, network: Network) -> Network:
    return bundle.calibration.tempered(network) if bundle.calibration else network
