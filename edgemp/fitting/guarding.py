"""Learn which inputs are familiar, from rows without true values."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from edgemp.bundle import Bundle
from edgemp.bundle.guard import Distance, Guard
from edgemp.errors import EdgempError
from edgemp.fitting import limits
from edgemp.fitting.distances import Shape, fit_distance
from edgemp.fitting.order import ready_for
from edgemp.graph.layers import Dropout
from edgemp.support.arrays import Float32, as_float32
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.familiarity import hidden_vectors
from edgemp.trust.moments import input_rows

_FEWEST_ROWS = 10
_MOST_ROWS = 50_000
_MOST_FLOATS = 2**24
_STRANGERS = 6_000
_STRANGERS_NOISE = 0.5  # of each column's std
_MOST_CLUSTERS = 8
_LOWEST_RANK, _HIGHEST_RANK = 8, 32
_COST_SHARE = 0.2  # of the network's multiply-adds, for each distance
_LEAST_COST = 512


def guard(bundle: Bundle, inputs: ArrayLike) -> Bundle:
    """A new bundle whose status warns of inputs unlike `inputs` (n, d), with every method.

    Give rows from all the conditions in which the model is trusted, in the order in which they were logged.
    """
    return fit_guard(bundle, inputs)


def fit_guard(bundle: Bundle, inputs: ArrayLike, progress: Progress = no_progress) -> Bundle:
    bundle = ready_for("guard", bundle)
    rows = input_rows(bundle, inputs)
    if len(rows) < _FEWEST_ROWS:
        raise EdgempError(f"guard needs at least {_FEWEST_ROWS} rows, and there are {len(rows)}. Give thousands.")
    rng, widest = np.random.default_rng(0), max(node.width for node in bundle.network.nodes)
    most = min(_MOST_ROWS, _MOST_FLOATS // widest)
    numbers = np.sort(rng.permutation(len(rows))[:most])
    familiar, strangers = rows[numbers], _strangers(rows, min(_STRANGERS, most), rng)
    budget, precision = max(int(_COST_SHARE * bundle.network.multiply_adds), _LEAST_COST), bundle.network.precision

    def hidden(*, uncertain: bool) -> Distance:
        through = hidden_vectors(bundle, uncertain=uncertain)
        vectors, strange = through(familiar), through(strangers)
        if not (finite := np.isfinite(vectors).all(1)).all():
            row = numbers[finite.argmin()]
            raise EdgempError(f"The model overflows float32 on inputs[{row}], or is undefined there. Repair that row.")
        # A model that takes logarithms or roots may have no value for a stranger.
        strange = np.where(np.isfinite(strange), strange, vectors[0])
        variance, width = strange.var(0, dtype=np.float64), vectors.shape[1]
        rank = min(int(np.clip(budget // width, _LOWEST_RANK, _HIGHEST_RANK)), width)
        # The median keeps a unit that is seldom active from counting for as much as the others.
        return fit_distance(vectors, strange, variance + np.median(variance), Shape(1, rank, precision))

    progress("Fitting the inputs", 0)
    rank = min(bundle.inputs, _HIGHEST_RANK)
    shape = Shape(int(np.clip(budget // (rank * bundle.inputs), 1, _MOST_CLUSTERS)), rank, precision)
    of_inputs = fit_distance(familiar, strangers, familiar.var(0, dtype=np.float64), shape)
    progress("Fitting the hidden layer", 0.5)
    is_noisy = bundle.network.members[0].every(Dropout) or bundle.input_variance is not None
    of_hidden = hidden(uncertain=True), hidden(uncertain=False) if is_noisy else None
    return replace(bundle, guard=Guard(len(rows), *limits.input_range(rows), of_inputs, *of_hidden))


def _strangers(rows: Float32, count: int, rng: np.random.Generator) -> Float32:
    """New combinations of familiar values: each column comes from another row, and is blurred."""
    mixed = np.take_along_axis(rows, rng.integers(len(rows), size=(count, rows.shape[1])), axis=0)
    blurred = mixed + _STRANGERS_NOISE * mixed.std(0, dtype=np.float64) * rng.normal(size=mixed.shape)
    return np.nan_to_num(as_float32(blurred, "inputs"))
