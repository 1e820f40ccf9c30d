"""Step a network with a state through a run, as each method carries that state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Basis
from edgemp.graph import structure
from edgemp.graph.features import Sources
from edgemp.graph.layers import Node
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.methods import Method, Traits
from edgemp.reference.correction import read
from edgemp.reference.input_noise import InputNoise
from edgemp.reference.monte_carlo import sampled_values
from edgemp.reference.sampling import by_leaf, is_finite, next_states
from edgemp.reference.sweeps import Moments, Sweep
from edgemp.support.arrays import Float64

_SALT_STEP = 40503


class Step(NamedTuple):
    leaves: Float64
    """This holds the input, and then the mean of each state, as the step found them."""
    variances: Float64
    """These belong to `leaves`."""
    mean: Float64
    covariance: Float64
    output_slopes: Float64
    """These are the outputs' slopes in the basis."""
    state_slopes: Float64
    """These are the next state's slopes, in the basis on both sides."""
    state_covariance: Float64


@dataclass
class Carried:
    """It gives the moments of a trunk at each step, for a single shot or `plain`."""

    trunk: Network
    traits: Traits
    noise: Float64
    """This is each sensor's variance."""
    basis: Basis | None

    @property
    def cell(self) -> set[Node]:
        """These nodes lead to a noisy state. Curvature is held at 0 in them, where it has gained nothing."""
        noisy = structure.noisy_states(self.trunk, bool(self.noise.any()))
        return structure.upstream(self.trunk.updates[state] for state in noisy)

    def steps(self, run: Float64) -> Iterator[Step]:
        trunk = self.trunk
        noisy = structure.noisy_states(trunk, bool(self.noise.any()))
        basis = self.basis or Basis.of(None, noisy)
        directions, readouts = basis.by_state(noisy)
        # Rows of `placed` are the directions among all the leaves. They are 0 at the input and at the quiet states.
        placed = np.zeros((basis.rank, sum(leaf.width for leaf in trunk.leaves)))
        for leaf, columns in by_leaf(trunk, placed).items():
            columns += directions.get(leaf, 0)
        seeds = [(trunk.updates[state], readouts[state].astype(np.float64)) for state in noisy]
        cell = self.cell
        mean, variance = np.zeros((2, sum(state.width for state in trunk.states)))
        z = np.zeros((basis.rank, basis.rank))
        for x in run:
            leaves, variances = np.r_[x, mean], np.r_[self.noise, variance]
            sweep = Sweep(trunk, self.traits, leaves[None], variances[None], {}, flat=cell)
            output = Moments(*(part[0] for part in sweep.moments()))
            if self.traits.correlated:
                covariance, output_slopes = self._with_leaves(output.covariance, output.jacobian, placed, z)
                added, slopes = sweep.pulled_back(seeds) if seeds else (z[None], placed[None])  # Both are then empty.
                next_z, state_slopes = self._with_leaves(added[0], slopes[0], placed, z)
                next_variance = np.einsum("ri,rs,si->i", placed, next_z, placed, optimize=True)[len(x) :].clip(0)
            else:
                covariance, output_slopes, state_slopes, next_z = output.covariance, z[:0], z[:0], z
                next_variance = next_states(trunk, sweep.variances)[0]
            yield Step(leaves, variances, output.mean, covariance, output_slopes, state_slopes, z)
            next_mean = next_states(trunk, sweep.means)[0]
            if is_finite(x, output.mean, covariance, next_mean, next_variance, next_z):
                mean, variance, z = next_mean, next_variance, next_z

    def _with_leaves(self, added: Float64, slopes: Float64, placed: Float64, z: Float64) -> tuple[Float64, Float64]:
        by_input, in_basis = slopes[:, : len(self.noise)], slopes @ placed.T
        return added + (by_input * self.noise) @ by_input.T + in_basis @ z @ in_basis.T, in_basis


def stepped(bundle: Bundle, network: Network, method: Method, run: Float64, noise: InputNoise) -> Moments:
    """Return a single shot's moments of the trunk at each step, with their correction. The Jacobian is left at 0."""
    trunk, traits, refinement = staged(network).trunk, method.traits, bundle.refinement
    carried = Carried(trunk, traits, noise.variances, refinement.basis if refinement else None)
    steps = [(step.leaves, step.variances, step.mean, step.covariance) for step in carried.steps(run)]
    leaves, variances, mean, covariance = map(np.array, zip(*steps, strict=True))
    if correction := refinement and refinement.corrections.get(method.name):
        sources = Sources.of(trunk, traits, noise.any(), correction.reads)
        sweep = Sweep(trunk, sources.traits, leaves, variances, {}, flat=carried.cell)
        factors = read(trunk, sources, sweep, np.diagonal(covariance, axis1=1, axis2=2)).factors(sources, correction)
        covariance *= np.sqrt(factors[:, None] * factors[..., None])
    return Moments(mean, covariance, np.zeros((*mean.shape, run.shape[1])))


def particles(network: Network, method: Method, run: Float64, noise: InputNoise) -> Iterator[tuple[Float64, Float64]]:
    """Give the mean and the covariance at each step, with the masks that the compiled `mc` draws."""
    samples, salt_step = np.arange(method.samples), _SALT_STEP if structure.noisy_states(network, noise.any()) else 0
    kept, salt = np.zeros((method.samples, sum(state.width for state in network.states))), 0
    for x in run:
        values = sampled_values(network, method.seed, samples, x, noise, kept, salt)
        outputs, following = values[network.output], next_states(network, values)
        yield outputs.mean(0), np.atleast_2d(np.cov(outputs.T))
        if is_finite(x, outputs, following):
            kept, salt = following, (salt + salt_step) % 2**16
