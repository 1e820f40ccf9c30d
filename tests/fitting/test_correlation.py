from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import edgemp
from edgemp import EdgempError, Status
from edgemp.fitting import z_scores
from tests.trust import bundles

INPUTS, FRESH = bundles.rows(3000), bundles.rows(200, seed=1)
NOISE = np.random.default_rng(0).multivariate_normal([0, 0], [[1, -0.9], [-0.9, 1]], len(INPUTS))
TRUTH = bundles.exact_moments(bundles.healthy(), INPUTS)[0] + NOISE * [0.3, 0.1]


@pytest.fixture(scope="module")
def calibrated():
    return edgemp.calibrate(bundles.healthy(), INPUTS, TRUTH)


def correlations(covariance):
    return covariance[:, 0, 1] / np.sqrt(covariance[:, 0, 0] * covariance[:, 1, 1])


def test_the_covariance_has_the_correlation_of_the_real_errors(calibrated):
    predictor = edgemp.compile(calibrated)
    covariance = predictor.covariance(FRESH)[1]
    np.testing.assert_allclose(correlations(covariance), -0.9, atol=0.015)
    np.testing.assert_allclose(covariance[:, [0, 1], [0, 1]], predictor(FRESH)[1], rtol=1e-5)


def test_the_noise_of_a_call_is_added_and_sets_no_status(calibrated):
    predictor, noise = edgemp.compile(calibrated), np.array([[4, 1, 0], [1, 4, 0], [0, 0, 0]])
    _, covariance, jacobian = predictor.linearize(FRESH, input_covariance=noise)
    added = covariance - predictor.covariance(FRESH)[1]
    np.testing.assert_allclose(added[:, 0, 1], (jacobian @ noise @ jacobian.swapaxes(1, 2))[:, 0, 1], atol=1e-4)
    assert (covariance[:, 1, 1] > calibrated.calibration.fits["skew"].variance_limit[1]).mean() > 0.9
    assert not predictor.status(FRESH, input_covariance=noise).any()
    assert predictor.status([30, 30, 30], input_covariance=noise) & Status.VARIANCE_HIGH


def test_an_older_calibration_keeps_the_correlations_of_dropout(calibrated):
    old = replace(calibrated, calibration=replace(calibrated.calibration, correlation=None, long_run_covariance=None))
    raw, kept = (edgemp.compile(each).covariance(FRESH)[1][:, 0, 1] for each in (bundles.healthy(), old))
    np.testing.assert_allclose(kept, raw * np.sqrt(old.calibration.fits["skew"].variance_scale.prod()), atol=1e-7)


def test_errors_that_are_the_same_in_every_output_stay_positive_definite():
    same = np.tile(np.random.default_rng(0).normal(size=(100_000, 1)), 12)
    rows = np.arange(len(same))
    for matrix in (z_scores.correlation(same), z_scores.long_run_covariance(same, rows, 0 * rows)):
        assert np.linalg.eigvalsh(matrix).min() > 1e-4


def test_persistence_is_summed_within_runs_only():
    z = lfilter([0.6], [1, -0.8], np.random.default_rng(0).normal(size=(50_000, 1)), axis=0)
    rows, lags = np.arange(len(z)), np.arange(1, 10)
    wanted = 1 + 2 * np.sum((1 - lags / 10) * 0.8**lags)
    assert z_scores.long_run_covariance(z, rows, 0 * rows) == pytest.approx(wanted, rel=0.05)
    assert z_scores.long_run_covariance(z, rows, rows) is None


def test_the_conformal_factor_allows_for_parts_of_the_log_that_differ():
    z = np.random.default_rng(0).normal(size=(3000, 1)) * np.repeat([1, 1, 1, 1, 2.5], 600)[:, None]
    in_order, mixed = (z_scores.conformal_factors(each, 0.9) for each in (z, np.random.default_rng(1).permutation(z)))
    assert np.mean(np.abs(z) <= mixed) < 0.91 < 0.93 < np.mean(np.abs(z) <= in_order)


@pytest.mark.parametrize("matrix", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[2, 0], [0, 1]], np.eye(3)])
def test_a_stored_matrix_that_is_no_correlation_is_refused(calibrated, matrix):
    with pytest.raises(EdgempError, match="calibration"):
        replace(calibrated, calibration=replace(calibrated.calibration, correlation=matrix))
