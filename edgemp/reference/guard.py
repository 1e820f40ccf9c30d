"""The guard's distances."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.bundle.guard import FARTHEST, Distance, Guard
from edgemp.graph import structure
from edgemp.graph.network import Network
from edgemp.methods import Traits
from edgemp.reference.sampling import every_value, next_states
from edgemp.reference.sweeps import Sweep
from edgemp.reference.tolerance import REMEMBERED, tolerances_for
from edgemp.support.arrays import Float32, Float64

_OPERAND = 1e-4  # An operand is rounded by this fraction of the largest scaled unit.


class Familiarity(NamedTuple):
    unfamiliar: NDArray[np.bool_]
    borderline: NDArray[np.bool_]
    hidden_distance: Float64
    room: Float64
    """Rounding may move the square root of that distance by this much."""


def distance(table: Distance, vectors: ArrayLike) -> Float64:
    projected = _scaled(table, vectors) @ _projection(table).swapaxes(1, 2) + table.shift[:, None]
    nearest: Float64 = np.fmin((projected**2).sum(-1).min(0), FARTHEST)
    return nearest


def familiarity(guard: Guard, trunk: Network, traits: Traits, x: Float64, frozen_noise: Float64) -> Familiarity:
    table, fractions, settled = guard.hidden_for(traits), tolerances_for(trunk), np.ones(len(x), bool)
    if trunk.has_state:
        z = next_states(trunk, every_value(trunk, x))
        errors, is_taken = REMEMBERED * fractions.nudge * np.abs(z), np.isfinite(x).all(1)
        settled = np.cumsum(is_taken) > guard.settling
    else:
        sweep, layer = Sweep(trunk, Traits(), x, frozen_noise, {}), structure.readable_layers(trunk)[table.layer]
        z = sweep.means[layer]
        errors = fractions.nudge * np.abs(z) + fractions.mean * np.sqrt(sweep.variances[layer])
    z, errors = (each.reshape(len(x), table.positions, -1).sum(1) for each in (z, errors))
    hidden, room = settled * distance(table, z), settled * _room(table, z, errors)
    excess, rooms = np.sqrt([hidden]) - np.sqrt(table.limit), room[None]
    if guard.inputs:
        excess = np.vstack([excess, np.sqrt(distance(guard.inputs, x)) - np.sqrt(guard.inputs.limit)])
        rooms = np.vstack([rooms, _room(guard.inputs, x, 0 * x)])
    surely, unfamiliar, perhaps = (excess > np.stack([rooms, 0 * rooms, -rooms])).any(1).reshape(3, -1)
    return Familiarity(unfamiliar, perhaps & ~surely, hidden, room)


def strange_rows(rows: Float32) -> Float32:
    """Shuffle each column of the rows, and stretch them more and more, so that a check sees the guard fire."""
    centre, mixed = rows.mean(0), np.random.default_rng(0).permuted(rows, axis=0)
    return np.asarray(centre + np.linspace(1, 3, len(rows))[:, None] * (mixed - centre), np.float32)


def _scaled(table: Distance, vectors: ArrayLike) -> Float64:
    return (np.asarray(vectors, np.float64) - table.centre) * table.scale


def _projection(table: Distance) -> Float64:
    return table.projection.astype(np.float64) * (1 if table.scales is None else table.scales[..., None])


def _room(table: Distance, z: Float64, errors: Float64) -> Float64:
    errors = errors * table.scale + _OPERAND * np.abs(_scaled(table, z)).max(1, keepdims=True, initial=1)
    return np.asarray(np.sqrt(errors**2 @ (_projection(table) ** 2).sum(1).max(0)))
