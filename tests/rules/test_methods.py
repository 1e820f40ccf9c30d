"""The compiled methods against exhaustive masks, PyTorch's dropout, and the papers' equations."""

import numpy as np
import pytest
from scipy import stats

import edgemp
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, Input, Scale, Softmax
from tests.networks import CURVES, Layers, activation, affine, bundle_of, dropout, mlp, op, part, summed, unit_length
from tests.oracles import exhaustive_moments, torch_moments


def std_error(covariance, truth):
    return np.abs(np.sqrt(np.diagonal(covariance, 0, -2, -1) / np.diagonal(truth, 0, -2, -1)) - 1)


def assert_exact(bundle, method, *, jacobian=True):
    predictor = edgemp.compile(bundle, method)
    for row in bundle.test_inputs[:3]:
        mean, covariance, slopes = exhaustive_moments(bundle.network, row)
        np.testing.assert_allclose(predictor(row), (mean, np.diag(covariance)), rtol=1e-4, atol=1e-6)
        if method != "diagonal":
            np.testing.assert_allclose(predictor.covariance(row)[1], covariance, rtol=1e-4, atol=1e-6)
        if jacobian:
            np.testing.assert_allclose(predictor.linearize(row)[2], slopes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["diagonal", "skew"])
def test_one_dropout_before_the_last_layer_is_exact(method):
    assert_exact(mlp((3, 10, 2), rate=0.3), method)


@pytest.mark.parametrize("method", ["adjoint", "skew"])
def test_backward_sweep_is_exact_for_a_linear_network_with_a_skip(method):
    layers = Layers()
    first = dropout(layers.dense(Input(size=3), 5), 0.2)
    joined = Add(sources=(first, layers.dense(layers.scale(first), 5)))
    assert_exact(bundle_of(layers.dense(Concat(sources=(joined, first)), 3)), method)


@pytest.mark.parametrize(("kind", "batch_norm"), [("relu", False), ("sigmoid", False), ("gelu", True)])
def test_dropout_ahead_of_an_activation_is_exact(kind, batch_norm):
    layers = Layers()
    dropped = dropout(layers.dense(Input(size=3), 9), 0.25)
    assert_exact(bundle_of(layers.dense(activation(layers.scale(dropped) if batch_norm else dropped, kind), 2)), "skew")


@pytest.mark.parametrize("input_rate", [0.1, 0.9])
def test_dropout_on_up_to_four_inputs_is_exact(input_rate):
    assert_exact(mlp((4, 8, 2), rate=0.2, input_rate=input_rate), "skew")


@pytest.mark.parametrize(("inputs", "limit"), [(6, 0.02), (9, 0.06)])
def test_listing_input_masks_beats_the_ordinary_rule(inputs, limit):
    bundle = mlp((inputs, 6, 2), rate=0.05, input_rate=0.05)
    truth = np.array([exhaustive_moments(bundle.network, row)[1] for row in bundle.test_inputs])
    skew, adjoint = (edgemp.compile(bundle, method).covariance(bundle.test_inputs)[1] for method in ("skew", "adjoint"))
    assert std_error(skew, truth).max() < limit < std_error(adjoint, truth).max()


def test_diagonal_is_the_first_papers_equations_1_to_7():
    bundle = mlp((5, 12, 9, 3), rate=0.2, input_rate=0.1)
    mean, variance = bundle.test_inputs.astype(float), 0
    for node in bundle.network.nodes:
        if isinstance(node, Dropout):  # then PyTorch's rescaling
            p = node.rate
            variance = (variance * p * (1 - p) + variance * (1 - p) ** 2 + mean**2 * p * (1 - p)) / (1 - p) ** 2
        elif isinstance(node, Dense):
            mean, variance = mean @ node.weight.T + node.bias, variance @ node.weight.T**2
        elif isinstance(node, Activation):
            s = np.sqrt(variance)
            cdf, pdf = stats.norm.cdf(mean / s), stats.norm.pdf(mean / s)
            mean, square = mean * cdf + s * pdf, (mean**2 + variance) * cdf + mean * s * pdf
            variance = square - mean**2
    np.testing.assert_allclose(edgemp.compile(bundle, "diagonal")(bundle.test_inputs), (mean, variance), rtol=1e-4)


@pytest.mark.parametrize(("rate", "published"), [(0.2, 0.050), (0.5, 0.199)])
def test_second_papers_equation_6(rate, published):
    units, target = 500, 10
    weight = target / (units * (1 - rate) + rate) * (1 - rate)  # equation 5, without PyTorch's rescaling
    layer = Dense(sources=(dropout(Input(size=units), rate),), weight=np.full((1, units), weight), bias=[0])
    mean, variance = edgemp.compile(bundle_of(layer))(np.ones(units))
    assert variance[0] == pytest.approx(published, abs=5e-4)
    assert mean[0] == pytest.approx(units * weight, rel=1e-5)


def droq(layers):
    node = Input(size=8)
    for _ in range(2):
        node = activation(layers.layer_norm(dropout(layers.dense(node, 96), 0.02)))
    return layers.dense(node, 2)


def residual(layers):
    node = layers.dense(Input(size=8), 48)
    for _ in range(2):
        hidden = dropout(activation(layers.dense(layers.layer_norm(node), 64), "gelu"))
        node = Add(sources=(node, layers.dense(hidden, 48)))
    return layers.dense(node, 2)


def chain(kind):
    return lambda _: mlp((8, 64, 64, 2), kind).network.output


def hidden(layers):
    return dropout(activation(layers.dense(Input(size=8), 160), "silu"), 0.05)


def gated(layers):
    both = layers.dense(hidden(layers), 128)
    return layers.dense(dropout(op("multiply", activation(part(both, 0, 64), "silu"), part(both, 64, 128))), 2)


def rms_droq(layers):
    node = layers.layer_norm(dropout(layers.dense(hidden(layers), 128), 0.05), centred=False, margin=0.2)
    return layers.dense(CURVES["hardswish"](node), 2)


def geometry(layers):
    """The lower of two critics, a length, and a unit quaternion."""
    node = hidden(layers)
    lower = op("minimum", layers.dense(node, 1), layers.dense(node, 1))
    length = op("sqrt", summed(activation(affine(layers.dense(node, 3), 1, 1), "square")))
    return Concat(sources=(lower, length, unit_length(affine(layers.dense(node, 4), 1, np.array([3, 3, 3, 3])))))


BUILDS = {"relu": chain("relu"), "tanh": chain("tanh"), "sin": chain("sin")}
BUILDS |= {build.__name__: build for build in (droq, residual, gated, rms_droq, geometry)}


@pytest.mark.parametrize("name", BUILDS)
def test_skew_agrees_with_pytorch_dropout(name):
    bundle = bundle_of(BUILDS[name](Layers()), rows=4)
    mean, covariance = edgemp.compile(bundle).covariance(bundle.test_inputs)
    true_mean, truth = map(np.array, zip(*(torch_moments(bundle.network, x) for x in bundle.test_inputs), strict=True))
    std = np.sqrt(np.diagonal(truth, 0, 1, 2))
    assert np.median(std_error(covariance, truth)) < 0.03
    assert std_error(covariance, truth).max() < 0.08
    assert np.abs((mean - true_mean) / std).max() < 0.1
    assert np.median(np.abs((covariance - truth)[:, 0, 1] / std[:, :2].prod(1))) < 0.03


def test_a_matrix_times_a_certain_vector_is_exact():
    layers, x = Layers(), Input(size=3)
    entries = layers.dense(dropout(activation(layers.dense(x, 9)), 0.3), 6)
    assert_exact(
        bundle_of(summed(op("multiply", entries, Concat(sources=(x, x))), groups=2)), "adjoint", jacobian=False
    )


def test_a_product_from_one_layer_has_the_exact_mean():
    layers = Layers()
    dropped = dropout(layers.dense(Input(size=3), 8), 0.3)
    bundle = bundle_of(op("multiply", layers.scale(layers.dense(dropped, 4)), layers.dense(dropped, 4)), rows=13)
    true_means = [exhaustive_moments(bundle.network, row)[0] for row in bundle.test_inputs]
    np.testing.assert_allclose(edgemp.compile(bundle, "diagonal")(bundle.test_inputs)[0], true_means, atol=1e-5)


@pytest.mark.parametrize(("classes", "log"), [(5, False), (5, True), (100, False)])
def test_softmax_gives_the_probabilities_mean_and_the_likely_classes_variance(classes, log):
    """An unlikely class among many owes its std to rare masks, and nobody acts on it."""
    bundle = bundle_of(Softmax(sources=(mlp((6, 64, classes)).network.output,), log=log), rows=4)
    predictor = edgemp.compile(bundle)
    for row in bundle.test_inputs:
        true_mean, truth = torch_moments(bundle.network, row)
        mean, variance = predictor(row)
        likely = np.argsort(true_mean)[-5:]
        assert np.abs((mean - true_mean) / np.sqrt(np.diag(truth))).max() < 0.05
        assert log or np.abs(mean - true_mean).sum() < 0.01
        assert std_error(np.diag(variance), truth)[likely].max() < 0.12


def test_mc_converges_on_the_exhaustive_moments():
    bundle = mlp((3, 6, 5, 2), rate=0.3)
    true_mean, truth, _ = exhaustive_moments(bundle.network, bundle.test_inputs[0])
    first, second = (edgemp.compile(bundle, "mc", samples=200_001, seed=seed) for seed in (0, 1))
    mean, covariance = first.covariance(bundle.test_inputs[0])
    np.testing.assert_allclose(mean, true_mean, atol=4 * np.sqrt(truth.max() / 200_000))
    np.testing.assert_allclose(covariance, truth, atol=0.015 * truth.max())
    assert np.array_equal(first.covariance(bundle.test_inputs[0])[0], mean)
    assert not np.array_equal(second.covariance(bundle.test_inputs[0])[0], mean)


@pytest.mark.parametrize("method", ["skew", "mc"])
@pytest.mark.parametrize("rate", [0, 0.05])
def test_correlated_sensor_noise_agrees_with_sampling(method, rate):
    bundle = mlp((4, 48, 48, 2), "silu", rate)
    factor = 0.1 * np.random.default_rng(0).normal(size=(4, 3))  # singular, as real noise can be
    noise, row = factor @ factor.T, bundle.test_inputs[0]
    _, truth = torch_moments(bundle.network, row, input_covariance=noise)
    _, covariance = edgemp.compile(bundle, method, samples=20_000).covariance(row, input_covariance=noise)
    np.testing.assert_allclose(covariance, truth, atol=0.05 * truth.max())


def test_a_large_input_offset_costs_no_precision():
    pressure = Scale(sources=(Input(size=2),), scale=[1, 1], shift=[-101_325, -101_325])
    bundle = bundle_of(Layers().dense(dropout(activation(Layers().dense(pressure, 8))), 1))
    row = np.float32([101_325.5, 101_324.25])
    mean, covariance, _ = exhaustive_moments(bundle.network, row)
    np.testing.assert_allclose(edgemp.compile(bundle)(row), (mean, covariance[0]), rtol=1e-5)
