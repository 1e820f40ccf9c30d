"""The activations' moments in fixed point, against quadrature."""

import numpy as np
import pytest

from edgemp.compiler.instruction_sets import FIXED_POINT_IN_NUMBA
from edgemp.compiler.numba.probe import Probe
from edgemp.compiler.plan.steps import Matrix
from edgemp.graph.activations import FUNCTIONS
from edgemp.rules.activations.table import curve_of
from edgemp.rules.fixed_point.tables import SHAPES

WIDTH = 8
Z = np.arange(-8, 8, 0.002) + 0.001
WEIGHTS = np.exp(-Z * Z / 2) / np.exp(-Z * Z / 2).sum()


def integrated(function, m, std):
    values = function(m[:, None] + std[:, None] * Z)
    mean = values @ WEIGHTS
    moves = values - mean[:, None]
    first, second = moves @ (WEIGHTS * Z), moves @ (WEIGHTS * (Z * Z - 1))
    return mean, first / std, second / std**2, np.square(moves - first[:, None] * Z) @ WEIGHTS


@pytest.mark.parametrize("kind", ["relu", *SHAPES])
def test_moments_hold_for_inputs_of_any_size(kind, monkeypatch):
    monkeypatch.setattr("edgemp.compiler.numba.probe.host_instruction_set", lambda: FIXED_POINT_IN_NUMBA)
    parameters, rng = (1.0,) * (kind == "elu"), np.random.default_rng(0)
    curve, identity = curve_of(kind, parameters), Matrix("identity", 64 * np.eye(WIDTH, dtype=np.int8))

    def plan(builder, m, v):
        """Only an int8 product's results are held in fixed point."""
        operands = builder.product("m", identity, m), builder.product("v", identity, v)
        return [*operands, *builder.map_several(list("abcd"), curve.moments, *operands, *curve.arguments)]

    sizes = np.r_[np.geomspace(1e-4, 0.1, 6), np.geomspace(0.1, 10, 24), 100, 1e3, 1e6, 1e12][:, None]
    stds = sizes * rng.uniform(0.5, 1, (len(sizes), WIDTH))
    means = np.maximum(sizes, 1) * rng.normal(size=stds.shape) * np.geomspace(0.1, 8, WIDTH)
    found = Probe([WIDTH, WIDTH], plan)(means / 64, stds**2 / 64).astype(float)
    m, v, mean, slope, curvature, residual = (part.ravel() for part in np.split(found, 6, axis=1))
    std = np.sqrt(v)
    right = integrated(lambda x: FUNCTIONS[kind](x, *parameters), m, std)
    unit = std if kind == "relu" or SHAPES[kind].is_ramp else np.minimum(std, 1)
    np.testing.assert_array_less(np.abs(mean - right[0]), 0.005 * unit + 6e-5)
    np.testing.assert_array_less(np.abs(slope - right[1]) * std, 0.01 * unit)
    np.testing.assert_array_less(np.abs(curvature - right[2]) * v, 0.04 * unit)
    np.testing.assert_array_less(np.abs(residual**0.5 - right[3] ** 0.5), 0.015 * unit)
    assert kind == "relu" or (slope != 0).all()
