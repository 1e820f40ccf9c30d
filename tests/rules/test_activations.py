"""Each activation's compiled float32 moments, against quadrature of PyTorch's function."""

from functools import cache

import numpy as np
import pytest
import torch

import edgemp
from edgemp.graph.layers import Concat, Input
from edgemp.reference.quadrature import activation_moments
from tests.networks import FUNCTIONS, MORE_FUNCTIONS, PARAMETERS, activation, bundle_of
from tests.oracles import TORCH_ACTIVATIONS, double, normal_moments

CASES = [(kind, PARAMETERS.get(kind, ())) for kind in FUNCTIONS + MORE_FUNCTIONS if kind != "exp"]
CASES += [("elu", (1.67,)), ("leaky_relu", (-0.5,)), ("clip", (0.0, 6.0)), ("clip", (-np.inf, 0.5))]
MEANS = np.linspace(-6, 6, 49)
every_case = pytest.mark.parametrize("case", CASES, ids=str)


def in_torch(case):
    return lambda x: TORCH_ACTIVATIONS[case[0]](x, *case[1])


@cache
def side_by_side(method):
    x = Input(size=1)
    return edgemp.compile(bundle_of(Concat(sources=tuple(activation(x, *case) for case in CASES))), method)


def compiled_moments(case, mean, std):
    results = side_by_side("diagonal").linearize(mean[:, None], input_variance=std[:, None] ** 2)
    i = CASES.index(case)
    return results[0][:, i], np.sqrt(results[1][:, i, i]), results[2][:, i, 0]


@every_case
@pytest.mark.parametrize(
    "std", [0.003, 0.06, 0.08, 0.15, 0.17, 0.3, 0.49, 0.51, 0.59, 0.61, 0.71, 0.81, 0.83, 1.01, 4, 8]
)
def test_moments_match_quadrature(case, std):
    means = np.float32([*MEANS, *(std * np.linspace(-3, 3, 13))]).astype(float)
    stds = np.full_like(means, std)
    mean, spread, slope = compiled_moments(case, means, stds)
    true_mean, true_spread, true_slope = normal_moments(in_torch(case), means, stds)
    np.testing.assert_allclose(mean, true_mean, atol=0.002 * std, rtol=0)
    np.testing.assert_allclose(spread, true_spread, atol=0.002 * std, rtol=0)
    np.testing.assert_allclose(slope, true_slope, atol=0.002, rtol=0)


@every_case
@pytest.mark.parametrize("std", [1e-4, 1e-8, 1e-12])
def test_std_tends_to_slope_times_std(case, std):
    means = MEANS + 0.1  # off the corners
    x = double(means).requires_grad_()
    [slope] = torch.autograd.grad(in_torch(case)(x).sum(), x)
    _, spread, _ = compiled_moments(case, means, np.full_like(means, std))
    np.testing.assert_allclose(spread / std, slope.abs(), rtol=1e-3, atol=1e-6)


@every_case
def test_values_are_good_to_float32(case):
    x = np.float32([*np.linspace(-20, 20, 401), 0, 1e-20, -1e-5, 1000, 1e4, -1e4, 1e12, -1e12])
    x = x[:-2] if case[0] in ("sin", "cos") else x  # float32 no longer tells such angles' turns apart
    values = side_by_side("plain")(x[:, None])[0][:, CASES.index(case)]
    np.testing.assert_allclose(values, in_torch(case)(double(x)), rtol=2e-6, atol=1e-7)


@every_case
def test_reference_matches_quadrature(case):
    means, stds = (grid.ravel() for grid in np.meshgrid(MEANS, [0.01, 0.5, 8]))
    mean, slope, _, residual = activation_moments(activation(Input(size=1), *case), means, stds**2)
    moments = mean, np.sqrt(slope**2 * stds**2 + residual), slope * stds
    true_mean, true_spread, true_slope = normal_moments(in_torch(case), means, stds)
    np.testing.assert_allclose(moments / stds, (true_mean, true_spread, true_slope * stds) / stds, atol=1e-5)


@pytest.mark.parametrize("ratio", [0, 1e3, 1e4, 1e7])
def test_relu_keeps_its_variance_far_from_the_corner(ratio):
    """The paper's equation 7, as printed, loses it all in float32."""
    _, spread, _ = compiled_moments(("relu", ()), np.array([ratio, -ratio]), np.ones(2))
    np.testing.assert_allclose(spread**2, [1, 0] if ratio else 0.5 - 1 / (2 * np.pi), rtol=1e-5)


def test_exp_is_lognormal_until_it_overflows():
    predictor = edgemp.compile(bundle_of(activation(Input(size=1), "exp")))
    m, s = (grid.reshape(-1, 1) for grid in np.meshgrid(MEANS, [1e-6, 1e-3, 0.1, 1, 3, 6]))
    mean, variance = predictor(m, input_variance=s**2)
    np.testing.assert_allclose(mean, np.exp(m + s**2 / 2), rtol=1e-5)
    np.testing.assert_allclose(variance, np.exp(2 * m + s**2) * np.expm1(s**2), rtol=1e-4)
    assert predictor.status([0], input_variance=[64]) == edgemp.Status.NOT_FINITE
