"""Fit the few directions in which a state's covariance is worth carrying. docs/methods.md has the formulas."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Basis
from edgemp.errors import EdgempError
from edgemp.graph import structure
from edgemp.graph.stages import staged
from edgemp.methods import DEFAULT_METHOD, METHODS
from edgemp.reference.stepping import Carried
from edgemp.support.arrays import Float32, Float64

_LEFT_OUT = (0.01, 0.002, 0.0004)
"""A basis may leave out these fractions of what the state does to the outputs. The first that does well is taken."""
_MOST_CHANGE = (0.02, 0.08)
"""In the median and at the 95th percentile, a basis may change the std by this much."""
_CHECKED_RUNS = 2


@np.errstate(all="ignore")
def fit_basis(bundle: Bundle, runs: Float32, progress: Callable[[float], None]) -> Basis | None:
    """Return None where no noise reaches the state, or where no small basis gives the std that the full one does."""
    trunk, noise = staged(bundle.network).trunk, bundle.input_variance
    if not structure.noisy_states(trunk, noise is not None):
        return None
    if refusal := bundle.refusal(DEFAULT_METHOD):
        raise EdgempError(refusal)
    variances = np.zeros(bundle.inputs) if noise is None else noise.astype(np.float64)
    full = Carried(trunk, METHODS[DEFAULT_METHOD], variances, None)
    covariances, seen, stds = np.zeros(()), np.zeros(()), []
    for done, run in enumerate(runs):
        progress(done / len(runs))
        run_covariances, run_seen, run_stds = _gramians(full, run.astype(np.float64))
        covariances, seen = covariances + run_covariances, seen + run_seen
        stds.append(run_stds)
    if not np.isfinite(covariances + seen).all():
        raise EdgempError("The state's covariance does not stay finite on these runs. Check their values and units.")

    factor = _square_root(covariances)
    importance, turns = np.linalg.eigh(factor.T @ seen @ factor)
    importance, turns = importance[::-1].clip(0), turns[:, ::-1]
    if not importance.any():
        return None
    for left_out in _LEFT_OUT:
        rank = 1 + int(np.searchsorted(importance.cumsum(), (1 - left_out) * importance.sum()))
        directions = (factor @ turns[:, :rank]).T
        readouts = directions @ seen / importance[:rank, None]
        basis = Basis(directions.astype(np.float32), readouts.astype(np.float32))
        reduced = replace(full, basis=basis)
        found = [[_stds(step.covariance) for step in reduced.steps(run)] for run in runs[:_CHECKED_RUNS].astype(float)]
        wanted = np.array(stds[:_CHECKED_RUNS])
        changes = np.abs(np.array(found) / wanted - 1)[wanted > 0]
        if (np.percentile(changes, [50, 95]) <= _MOST_CHANGE).all():
            return basis
    return None


def _gramians(full: Carried, run: Float64) -> tuple[Float64, Float64, Float64]:
    """Over a run, sum the state's covariance and the later outputs' sensitivity to it. Also return their stds."""
    covariances, stds, slopes = np.zeros(()), [], []
    for step in full.steps(run):
        covariances = covariances + step.state_covariance
        stds.append(_stds(step.covariance))
        slopes.append((step.output_slopes, step.state_slopes.astype(np.float32)))
    # A step at which an output has almost no spread must not decide the whole basis.
    units = np.maximum(stds, 0.1 * np.median(stds, axis=0))
    later, seen = np.zeros_like(covariances), np.zeros_like(covariances)
    for (output_slopes, state_slopes), unit in zip(slopes[::-1], units[::-1], strict=True):
        relative = output_slopes[unit > 0] / unit[unit > 0, None]
        later = relative.T @ relative + state_slopes.T @ later @ state_slopes
        seen += later
    return covariances / len(run), seen / len(run), np.array(stds)


def _stds(covariance: Float64) -> Float64:
    return np.asarray(np.sqrt(np.diag(covariance).clip(0)))


def _square_root(covariance: Float64) -> Float64:
    """The units of a state may differ widely in size, so the factor is taken of their correlations."""
    stds = _stds(covariance)
    scales = np.where(stds > 0, stds, 1)
    values, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
    return np.asarray(scales[:, None] * vectors * np.sqrt(values.clip(0)))
