"""Fit one method's correction to the variances that it should have given."""

from typing import Any

import numpy as np

from edgemp.bundle.refinement import Correction
from edgemp.errors import EdgempError
from edgemp.fitting.regression import Examples, fit_head
from edgemp.fitting.rounding import rounded
from edgemp.fitting.teaching import Reader
from edgemp.graph.layers import Dropout, Node
from edgemp.reference.correction import Readings
from edgemp.support.arrays import Float32, Table
from edgemp.trust.moments import Predictions, resolution

_FLOOR = 1e-3  # of a dropout's usual noise. Below it, its features fade instead of magnifying rounding errors
_DROPOUT_LENGTH = 3  # of the vector of its features, which the penalty weighs against slopes of about 1 each
_LARGEST_EXPONENT = 7
_ROUNDING_ROWS = 4_000


@np.errstate(all="ignore")  # far rows may overflow
def fit_correction(read: Reader, rows: Float32, wanted: Predictions, random: np.random.Generator) -> Correction:
    sources, readings = read.sources, read(rows)
    usable = np.isfinite(sum(part.reshape(len(rows), -1).sum(1) for part in (*readings, wanted.variance)))
    if usable.mean() < 0.1:
        raise EdgempError("The model's outputs are not finite near these rows. Check their units.")
    readings, variances = Readings(*(part[usable] for part in readings)), wanted.variance[usable]
    known = np.minimum(readings.variance, variances) > resolution(wanted.mean[usable]) ** 2
    exponents = np.log(variances / readings.variance).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    exponents = np.where(known, exponents, np.nan).astype(np.float32)

    floors = np.maximum(_FLOOR * np.median(readings.noises, axis=0), 1e-30)
    scales = np.repeat([_scale(node) for node in sources.units], [node.width for node in sources.units])
    scales = scales.astype(np.float32)
    features = readings.features(sources, floors)
    head = fit_head(Examples(features * scales, readings.shares(), exponents), sources.rank, random)
    sums = _stored(head.weight.T * scales, head.bias, features, read.trunk.precision)
    lowest, highest = np.quantile(np.nan_to_num(exponents), [0.0005, 0.9995], axis=0)
    return Correction(floors, *sums, head.straight.T, head.bent.T, head.by_share, head.offset, lowest, highest)


def _stored(weight: Table, bias: Table, features: Table, precision: Any) -> tuple[Table, Table, Table]:
    """Levels, steps, and a bias that makes up for the rounding."""
    if precision == "float32" or not weight.size:
        return weight.astype(precision), np.ones_like(bias), bias
    centre = features.mean(0, np.float64)
    levels, steps = rounded(weight.astype(np.float64), features[:_ROUNDING_ROWS] - centre, 0 * centre, precision)
    return levels, steps, bias + (weight - steps[:, None] * levels) @ centre


def _scale(node: Node) -> float:
    return _DROPOUT_LENGTH * (node.rate / (1 - node.rate)) ** 0.5 if isinstance(node, Dropout) else 1
