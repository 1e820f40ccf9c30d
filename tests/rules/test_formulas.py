"""Compiled operations and formulas, against PyTorch's functions and their gradients."""

from functools import cache

import numpy as np
import pytest
import torch

import edgemp
from edgemp import Status, reference
from edgemp.graph import operations
from edgemp.graph.layers import Concat, Input
from edgemp.graph.network import Network
from edgemp.methods import Method
from tests.networks import CURVES, Layers, activation, bundle_of, op, part, summed
from tests.oracles import double, normal_moments, run_in_torch

KINDS = list(operations.FUNCTIONS)
POSITIVE_FIRST = ("sqrt", "log", "log1p", "power")


@cache
def side_by_side():
    """Each operation, on the inputs (a, b, c), or on (p, b) if it needs a positive operand."""
    x = Input(size=4)
    a, b, c, p = (part(x, i, i + 1) for i in range(4))
    operands = {kind: (p if kind in POSITIVE_FIRST else a, b, c)[: operations.operand_count(kind)] for kind in KINDS}
    bundle = bundle_of(Concat(sources=tuple(op(kind, *operands[kind]) for kind in KINDS)), inputs=np.ones((1, 4)))
    return bundle, edgemp.compile(bundle, "diagonal")


def rows(count=400):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 4)) * 10.0 ** rng.uniform(-2, 1, (count, 4))
    x[:, 1] = np.where(x[:, 1] > 0, 0.1, -0.1) + x[:, 1] / 4
    x[:, 3] = np.abs(x[:, 3])
    return np.float32(x)


def test_values_and_slopes_are_pytorchs():
    bundle, predictor = side_by_side()
    ties = [[whole / 2, 1.5, 1, 1 + whole * 1e-4] for whole in range(-7, 8) if whole]
    x = double(np.vstack([rows(), np.float32([*ties, [-1000.25, 2 * np.pi, 1, 1e-20], [-50, 1, 1, 1e15]])]))
    truth = run_in_torch(bundle.network, x.requires_grad_())
    mean, _, jacobian = predictor.linearize(x.detach().numpy(), input_variance=1e-20)
    np.testing.assert_allclose(mean, truth.detach(), rtol=2e-5, atol=1e-7)
    slopes = [torch.autograd.grad(column.sum(), x, retain_graph=True)[0][:400] for column in truth.T]
    np.testing.assert_allclose(jacobian[:400], torch.stack(slopes, 1), rtol=1e-4, atol=1e-6)


def test_the_reference_agrees():
    bundle, predictor = side_by_side()
    expected = reference.expected(bundle, rows(), Method("diagonal"), 1e-4 * np.eye(4))
    mean, variance = predictor(rows(), input_variance=1e-4)
    np.testing.assert_array_less(np.abs(mean - expected.mean), expected.mean_tolerance + 1e-30)
    np.testing.assert_array_less(np.abs(variance**0.5 - expected.variance**0.5), expected.std_tolerance + 1e-30)


@pytest.mark.parametrize("row", [[0, 1, 1, 1], [1, 0, 1, 1], [1, 1, 1, 0], [1, 1, 1, -0.5]], ids=str)
def test_a_value_outside_a_domain_is_not_finite(row):
    bundle, predictor = side_by_side()
    assert predictor.status(row, input_variance=1e-6) == Status.NOT_FINITE
    assert reference.expected(bundle, [row], Method("plain")).status == Status.NOT_FINITE


@pytest.mark.parametrize("method", ["plain", "mc"])
def test_a_later_layer_cannot_hide_it_and_a_batch_blames_only_its_row(method):
    hidden = Layers().dense(activation(op("greater", op("log", Input(size=3)), 0)), 2)
    bundle = bundle_of(hidden, inputs=np.ones((1, 3)), input_variance=np.full(3, 1e-6))
    x = np.ones((30, 3), np.float32)
    x[17, 2] = -1
    with pytest.raises(edgemp.EdgempError, match="row 17"):
        edgemp.compile(bundle, method)(x)


def test_a_vector_at_rest_has_a_length_and_a_jacobian():
    predictor = edgemp.compile(bundle_of(op("sqrt", summed(activation(Input(size=3), "square")))))
    mean, covariance, jacobian = predictor.linearize(np.zeros(3), input_variance=0.01)
    assert not jacobian.any()
    np.testing.assert_allclose([mean[0], covariance[0, 0] ** 0.5], [0.16, 0.067], rtol=0.1)  # Maxwell's distribution


@cache
def curves():
    x = Input(size=1)
    return edgemp.compile(bundle_of(Concat(sources=tuple(build(x) for build in CURVES.values()))), "diagonal")


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("std", [1e-7, 1e-4, 0.01, 0.3, 1])
def test_a_formula_of_one_variable_is_one_function(name, std):
    network, means, i = Network(CURVES[name](Input(size=1))), np.arange(-4.125, 4, 0.25), list(CURVES).index(name)
    mean, covariance, slope = curves().linearize(means[:, None], input_variance=std**2)
    true_mean, spread, true_slope = normal_moments(
        lambda x: run_in_torch(network, x[..., None])[..., 0], means, np.full_like(means, std)
    )
    np.testing.assert_allclose(mean[:, i], true_mean, atol=0.01 * std + 1e-6)
    np.testing.assert_allclose(np.sqrt(covariance[:, i, i]) / std, spread / std, atol=0.01, rtol=0.005)
    np.testing.assert_allclose(slope[:, i, 0], true_slope, atol=0.01, rtol=0.005)


def test_a_smooth_formula_keeps_its_slope_where_its_parts_jump():
    assert curves().linearize([0.0], input_variance=1e-37)[2][list(CURVES).index("symlog")] == pytest.approx(1)
