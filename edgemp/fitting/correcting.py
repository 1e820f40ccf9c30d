"""Fit one method's correction to the variances that it should have given."""

from typing import Any

import numpy as np

from edgemp.bundle.refinement import Correction
from edgemp.errors import EdgempError
from edgemp.fitting.distillation import Reader
from edgemp.fitting.quantization.rounding import rounded
from edgemp.fitting.regression import Examples, fit_head
from edgemp.graph.channels import channels_of
from edgemp.graph.layers import Dropout, Node
from edgemp.reference.correction import Readings
from edgemp.support.arrays import Float32, Table
from edgemp.trust.moments import Predictions, resolution

_FLOOR = 1e-3  # Below this fraction of a dropout's usual noise, its features fade, and magnify no rounding errors.
_DROPOUT_LENGTH = 3  # A dropout's features get this length in all, beside slopes of about 1 each.
_LARGEST_EXPONENT = 7
_ROUNDING_ROWS = 4_000


@np.errstate(all="ignore")  # Far rows may overflow.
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
    scales = np.repeat([_scale(node) for node in sources.units], sources.widths)
    scales = scales.astype(np.float32)
    features = readings.features(sources, floors)
    head = fit_head(Examples(features * scales, readings.shares(), exponents), sources.rank, random)
    sums = _stored(head.weight.T * scales, head.bias, features, read.trunk.precision)
    lowest, highest = np.quantile(np.nan_to_num(exponents), [0.0005, 0.9995], axis=0)
    return Correction(
        floors, *sums, head.linear.T, head.nonlinear.T, head.by_share, head.offset, lowest, highest, sources.reads
    )


def _stored(weight: Table, bias: Table, features: Table, precision: Any) -> tuple[Table, Table, Table]:
    """Return the weights as small values and their scales, with a bias that makes up for the rounding."""
    if precision == "float32" or not weight.size:
        return weight.astype(precision), np.ones_like(bias), bias
    centre = features.mean(0, np.float64)
    values, scales = rounded(weight.astype(np.float64), features[:_ROUNDING_ROWS] - centre, 0 * centre, precision)
    return values, scales, bias + (weight - scales[:, None] * values) @ centre


def _scale(node: Node) -> float:
    per_unit = _DROPOUT_LENGTH * (node.rate / (1 - node.rate)) ** 0.5 if isinstance(node, Dropout) else 1
    return float(per_unit * (channels_of(node) / node.width) ** 0.5)
