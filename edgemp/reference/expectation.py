"""What a correct implementation returns for a bundle, a method and some inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.bundle import Bundle, Calibration
from edgemp.graph import draws, formulas, structure
from edgemp.graph.layers import Node
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.graph.structure import InputCases
from edgemp.methods import Method, Traits
from edgemp.reference.correction import corrected
from edgemp.reference.guard import familiarity
from edgemp.reference.monte_carlo import cholesky, monte_carlo
from edgemp.reference.sampling import every_value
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
    """The bits of the status that rounding may flip."""
    mean_tolerance: Float64
    std_tolerance: Float64

    @property
    def variance(self) -> Float64:
        return np.diagonal(self.covariance, axis1=1, axis2=2)


def expected(bundle: Bundle, rows: ArrayLike, method: Method, input_covariance: ArrayLike | None = None) -> Expected:
    x = np.asarray(rows, np.float64)
    noise = np.zeros((bundle.inputs, bundle.inputs))
    if method.traits.uncertain and input_covariance is not None:
        noise[:] = input_covariance
    elif method.traits.uncertain and bundle.input_variance is not None:
        np.fill_diagonal(noise, bundle.input_variance)
    with np.errstate(all="ignore"):  # overflows are reported in the status
        parts = [_expected(bundle, x[at : at + _ROWS_AT_ONCE], method, noise) for at in range(0, len(x), _ROWS_AT_ONCE)]
    return Expected(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def _expected(bundle: Bundle, x: Float64, method: Method, noise: Float64) -> Expected:
    plain = not method.traits.uncertain
    network = structure.without_dropout(bundle.network) if plain else bundle.network
    calibration = None if plain else bundle.calibration
    mean, covariance, jacobian = _moments(bundle, network, method, x, noise)
    rooms = [rounding_room(member, x, np.broadcast_to(np.diag(noise), x.shape)) for member in network.members]
    status, room = np.zeros(len(x), np.int64), np.max(rooms, axis=0)
    raw_std, std_room, borderline = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2)), room, np.zeros_like(status)
    if bundle.input_range and (calibration or bundle.guard):
        status[((x < bundle.input_range[0]) | (x > bundle.input_range[1])).any(1)] |= Status.INPUT_OUT_OF_RANGE
    if bundle.guard:
        frozen = np.zeros_like(x) + (0 if plain or bundle.input_variance is None else bundle.input_variance)
        seen = familiarity(bundle.guard, staged(network.members[0]).trunk, method.traits, x, frozen)
        status[seen.unfamiliar] |= Status.UNFAMILIAR
        borderline[seen.borderline] |= Status.UNFAMILIAR
    if calibration:
        fit = calibration.fit_for(method.name)
        quiet = _moments(bundle, network, method, x, 0 * noise).covariance if noise.any() else covariance
        linear = jacobian @ noise @ jacobian.swapaxes(1, 2)
        sensors = linear + np.maximum(covariance - quiet - linear, 0) * np.eye(bundle.outputs)
        covariance = _calibrated(calibration, method, mean, quiet) + sensors
        std_room = room * np.maximum(1, np.sqrt(fit.variance_scale))
        if fit.distance_scale is not None:
            covariance += seen.hidden_distance[:, None, None] * np.diag(fit.distance_scale)
            std_room += np.outer(seen.room, np.sqrt(fit.distance_scale))
    variance = np.diagonal(covariance, axis1=1, axis2=2)
    shares = tolerances_for(network)
    tolerances = room + shares.mean * raw_std, std_room + shares.std * np.sqrt(variance)
    if calibration:
        excess = np.sqrt(variance) - np.sqrt(fit.variance_limit, dtype=np.float64)
        status[(excess > 0).any(1)] |= Status.VARIANCE_HIGH
        borderline[(np.abs(excess) <= tolerances[1]).any(1)] |= Status.VARIANCE_HIGH
    elif not (plain or network.is_random or noise.any()):
        status |= Status.NO_UNCERTAINTY
    failed = ~np.isfinite(np.hstack([x, mean, variance]).astype(np.float32)).all(1)
    status[failed], mean[failed], jacobian[failed] = Status.NOT_FINITE, np.nan, np.nan
    covariance[status & (Status.NOT_FINITE | Status.NO_UNCERTAINTY) != 0] = np.diag(np.full(bundle.outputs, np.inf))
    return Expected(mean, covariance, jacobian, status, borderline, *map(np.nan_to_num, tolerances))


def _moments(bundle: Bundle, network: Network, method: Method, x: Float64, noise: Float64) -> Moments:
    """Of the mixture: pick a member, and then its masks."""
    count, methods = len(network.members), method.shared_among(len(network.members))
    members = [_member(bundle, index, member, methods[index], x, noise) for index, member in enumerate(network.members)]
    mean, covariance, jacobian = (np.mean(part, axis=0) for part in zip(*members, strict=True))
    if method.traits.sampled:  # the scatter of sampled means holds some of the members' own variance already
        covariance *= 1 - (1 - 1 / count) / methods[0].samples
    deviations = method.traits.uncertain * (np.array([member.mean for member in members]) - mean)
    return Moments(mean, covariance + np.einsum("mni,mnj->nij", deviations, deviations) / count, jacobian)


def _member(bundle: Bundle, index: int, network: Network, method: Method, x: Float64, noise: Float64) -> Moments:
    trunk, tail = staged(network)
    result = corrected(bundle, method, index, trunk, x, noise, partial(_swept, trunk, method.traits, x))
    if tail:
        result = _through_tail(tail, result)
    if method.traits.sampled:
        whole = formulas.fused(network)
        mean, covariance = map(np.array, zip(*(monte_carlo(whole, method, row, noise) for row in x), strict=True))
        return Moments(mean, covariance, result.jacobian)
    return result


def _swept(trunk: Network, traits: Traits, x: Float64, noise: Float64) -> Moments:
    variances = np.diag(noise)
    independent = np.count_nonzero(noise) == np.count_nonzero(variances)

    def sweep(rows: Float64, masks: dict[Node, Float64]) -> Moments:
        result = Sweep(trunk, traits, rows, np.broadcast_to(variances, rows.shape), masks).moments()
        if traits.correlated and variances.any():
            weighted = result.jacobian * variances if independent else result.jacobian @ noise
            result.covariance[:] += weighted @ result.jacobian.swapaxes(1, 2)
        return result

    cases = structure.input_cases(trunk) if traits.skewed else None
    return _mixture(cases, x, sweep) if cases else sweep(x, {})


def _mixture(cases: InputCases, x: Float64, sweep: Callable[[Float64, dict[Node, Float64]], Moments]) -> Moments:
    """There can be thousands of cases, so they are swept as rows, and their Jacobians are summed as they come."""
    count, dropout = len(cases.dropped), cases.dropout
    means: list[Float64] = []
    sums: list[Float64] = []
    for batch in np.array_split(np.arange(count), math.ceil(count * len(x) / _CASE_ROWS_AT_ONCE)):
        masks = np.full((len(batch), dropout.width), 1 / (1 - dropout.rate))
        for mask, case in zip(masks, batch, strict=True):
            mask[list(cases.dropped[case])] = 0
        swept = sweep(np.tile(x, (len(batch), 1)), {dropout: np.repeat(masks, len(x), axis=0)})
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
    deviations = outputs - outputs[:, :1]  # exactly 0 where there is no noise
    deviations -= deviations.mean(1, keepdims=True)
    slopes = Sweep(tail, Traits(), trunk.mean, np.zeros_like(trunk.mean), {}, points).moments().jacobian
    return Moments(outputs.mean(1), deviations.swapaxes(1, 2) @ deviations / outputs.shape[1], slopes @ trunk.jacobian)


def _calibrated(calibration: Calibration, method: Method, mean: Float64, covariance: Float64) -> Float64:
    fit = calibration.fit_for(method.name)
    scales = np.sqrt(fit.variance_scale, dtype=np.float64)
    result: Float64 = covariance * np.outer(scales, scales) + np.diag(fit.noise_variance)
    for output, head in calibration.variance_heads:
        result[:, output, output] += np.maximum(mean[:, head], 0)
    return result
