from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis

import edgemp
from edgemp import EdgempError, Status, reference
from edgemp.fitting.calibrating import split_rows
from edgemp.fitting.distances import DistanceFitter, Shape
from edgemp.graph.layers import Input
from edgemp.methods import Method
from edgemp.reference.guard import distance
from edgemp.trust.familiarity import distances, hidden_vectors
from edgemp.trust.screening import screen_for
from tests.networks import Layers, activation, bundle_of, mlp, op
from tests.trust import bundles


def ring(count, seed=0, radius=1.0):
    """Two inputs on a circle, and a third that is free. The circle's middle lies inside every input's range."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, count)
    circle = radius * np.c_[np.cos(angle), np.sin(angle)] + 0.02 * rng.normal(size=(count, 2))
    return np.float32(np.c_[circle, rng.uniform(-1, 1, count)])


def truth_of(bundle, x, seed=0, growth=0.0):
    std = 0.05 + growth * np.abs(x[:, :1])
    return np.random.default_rng(seed).normal(reference.plain(bundle.network, x), std)


@pytest.fixture(scope="module")
def guarded():
    return edgemp.guard(bundles.healthy(), ring(4000))


@pytest.fixture(scope="module")
def deterministic():
    return edgemp.guard(mlp((3, 24, 2), rate=0), bundles.rows(3000))


@pytest.mark.parametrize("method", ["diagonal", "plain"])
def test_it_flags_new_combinations_of_familiar_values(guarded, method):
    predictor = edgemp.compile(guarded, method)
    assert np.mean(predictor.status(ring(4000, seed=1)) != 0) < 0.005
    assert np.mean(predictor.status(ring(200, seed=2, radius=0.2)) == Status.UNFAMILIAR) > 0.95
    assert predictor.status([0, 1, 9]) & Status.INPUT_OUT_OF_RANGE
    assert predictor.status([0, np.nan, 9]) == Status.NOT_FINITE


def test_a_distance_that_overflows_is_unfamiliar(guarded):
    assert edgemp.compile(guarded, "plain").status([1e30, 0, 0]) == Status.INPUT_OUT_OF_RANGE | Status.UNFAMILIAR


def test_it_changes_no_prediction(guarded):
    x = ring(20)
    np.testing.assert_array_equal(
        edgemp.compile(guarded, "diagonal")(x), edgemp.compile(bundles.healthy(), "diagonal")(x)
    )


def test_noise_given_in_a_call_makes_no_input_unfamiliar(guarded):
    predictor, x = edgemp.compile(guarded, "diagonal"), np.vstack([ring(200, seed=1), ring(50, radius=0.6)])
    np.testing.assert_array_equal(predictor.status(x, input_variance=4.0), predictor.status(x))


def test_one_cluster_of_full_rank_is_mahalanobis_distance():
    rng = np.random.default_rng(0)
    z = np.float32(rng.normal(size=(5000, 4)) @ (np.eye(4) + 0.5) * [1, 1e3, 1e-3, 5] + [0, 1e4, 0, 0])
    table = DistanceFitter(z, rng.permuted(z, axis=0), z.var(0, dtype=float), Shape(1, 4)).fit(np.arange(len(z)))
    inverse = np.linalg.inv(np.cov(z.T))
    wanted = [mahalanobis(row, z.mean(0, dtype=float), inverse) ** 2 / 4 for row in z[:50]]
    np.testing.assert_allclose(distance(table, z[:50]), wanted, rtol=0.02)


@pytest.mark.parametrize("count", [10, 40, 300])
def test_few_rows_and_constant_columns_raise_few_alarms(count):
    x = bundles.rows(count + 2000) * [1, 0, 1] + [0, 101325, 0]
    bundle = edgemp.guard(bundles.healthy(), x[:count])
    predictor = edgemp.compile(bundle, "plain")
    assert np.mean(predictor.status(x[count:]) != 0) < 0.5 / count**0.7
    assert predictor.status([0, 101326, 0]) & Status.INPUT_OUT_OF_RANGE


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ring(9), "at least 10 rows"),
        (
            np.r_[ring(20), [[0, np.nan, 0]] * 21],
            "Over half .* input column 1 is nan in float32: row 20 and the next 20",
        ),
        (np.r_[ring(20), [[3e38, -3e38, 3e38]]], "overflows float32, .* row 20"),
        (np.zeros((20, 4)), "rows of 3 values"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(EdgempError, match=message):
        edgemp.guard(bundles.healthy(), rows, keep_all=True)


def test_it_is_saved_replaced_and_kept_in_order(guarded, tmp_path):
    guarded.save(tmp_path / "a.emp")
    assert edgemp.load(tmp_path / "a.emp").sha256 == guarded.sha256 == edgemp.guard(guarded, ring(4000)).sha256
    with pytest.raises(EdgempError, match="does not fit"):
        replace(mlp((3, 24, 2)), guard=guarded.guard, input_range=guarded.input_range)


def test_the_variance_of_a_model_without_dropout_grows_away_from_the_data(deterministic):
    x, fresh = bundles.rows(2000, seed=1), 2.5 * bundles.rows(2000, seed=2)
    calibrated = edgemp.calibrate(deterministic, x, truth_of(deterministic, x, growth=0.3))
    assert calibrated.guard is deterministic.guard
    np.testing.assert_array_equal(calibrated.input_range, deterministic.input_range)
    with pytest.raises(EdgempError, match="order of the steps"):
        edgemp.guard(calibrated, x)

    mean, variance = edgemp.compile(calibrated)(fresh)
    squares = (truth_of(deterministic, fresh, 1, growth=0.3) - mean) ** 2
    constant = np.mean((truth_of(deterministic, x, growth=0.3) - reference.plain(deterministic.network, x)) ** 2)
    assert np.mean(squares <= 1.645**2 * constant) < 0.7 < 0.85 < np.mean(squares <= 1.645**2 * variance)


def test_a_distance_term_that_clearly_loses_on_rows_that_it_was_not_fitted_to_is_dropped(deterministic):
    x = bundles.rows(1000, seed=1)
    truth = truth_of(deterministic, x, growth=0.3)
    tried = split_rows(screen_for(deterministic, x), np.arange(len(x)))[1]
    truth[tried] = truth_of(deterministic, x)[tried] + 1.0 * (np.abs(x[tried]).max(1, keepdims=True) < 1)
    assert not edgemp.calibrate(deterministic, x, truth).calibration.fits["skew"].distance_scale.any()


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_a_quantised_bundle_gets_small_tables_that_see_as_much(precision):
    bundle = edgemp.guard(edgemp.quantize(bundles.healthy(), ring(300), to=precision), ring(4000))
    assert bundle.guard.inputs.projection.dtype == bundle.guard.hidden.projection.dtype == precision
    familiar, strange = (reference.expected(bundle, ring(200, 1, radius), Method("plain")) for radius in (1, 0.2))
    assert np.mean(familiar.status != 0) <= 0.01 and np.mean(strange.status == Status.UNFAMILIAR) > 0.95


def test_outliers_outside_a_roots_domain_do_not_blind_the_hidden_distance():
    layers, rng = Layers(), np.random.default_rng(0)
    x = np.abs(rng.uniform(0.05, 1, (2000, 1)) + 0.03 * rng.normal(size=(2000, 4)))
    bundle = bundle_of(layers.dense(activation(layers.dense(op("sqrt", Input(size=4)), 24)), 2), inputs=x[:8])
    hidden, odd = edgemp.guard(bundle, x).guard.hidden, np.float32(rng.uniform(0.05, 1, (500, 4)))
    assert np.mean(distances(hidden, hidden_vectors(bundle, hidden.layer)(odd)) > hidden.limit) > 0.3
    with pytest.raises(EdgempError, match="is undefined, on the inputs of row 0"):
        edgemp.guard(bundle, np.vstack([-x[:1], x]))
