import subprocess
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import edgemp
from edgemp import Status
from edgemp.bundle import CALIBRATED_METHODS
from edgemp.fitting.calibrating import split_rows
from edgemp.fitting.variance_parts import VarianceParts
from edgemp.report.calibration import calibration_summary
from edgemp.trust.outputs import Outputs
from edgemp.trust.screening import screen_for
from tests import networks, toolchains
from tests.trust import bundles
from tests.trust.bundles import rows

INPUTS, FRESH = rows(6000), rows(6000, seed=1)
SCALE, NOISE = np.array([3, 0.5]), np.array([0.2, 0.05])
TRUTH = bundles.observed(bundles.healthy(), INPUTS, SCALE, NOISE)
FRESH_TRUTH = bundles.observed(bundles.healthy(), FRESH, SCALE, NOISE, seed=1)


@pytest.fixture(scope="module")
def calibrated():
    return edgemp.calibrate(bundles.healthy(), INPUTS, TRUTH)


def covered(bundle, inputs, truth, factor=1.645, method="skew"):
    mean, variance = edgemp.compile(bundle, method=method)(inputs)
    return np.mean(np.abs(truth - mean) <= factor * np.sqrt(variance), axis=0)


def test_the_variance_becomes_that_of_the_data(calibrated):
    _, dropout = bundles.exact_moments(calibrated, FRESH)
    _, variance = edgemp.compile(calibrated)(FRESH)
    assert np.median(np.abs(variance / (SCALE * dropout + NOISE) - 1)) < 0.05


@pytest.mark.parametrize("method", CALIBRATED_METHODS)
def test_every_methods_intervals_cover_fresh_rows(calibrated, method):
    for factor in (1.645, calibrated.calibration.fits[method].conformal_factor):
        assert covered(calibrated, FRESH, FRESH_TRUTH, factor, method) == pytest.approx([0.9, 0.9], abs=0.025)


def test_the_conformal_factor_covers_where_the_gaussians_does_not():
    def truth(inputs, seed):
        return bundles.exact_moments(bundles.healthy(), inputs)[0] + np.random.default_rng(seed).standard_t(
            2.5, (6000, 2)
        )

    bundle = edgemp.calibrate(bundles.healthy(), INPUTS, truth(INPUTS, 0), coverage=0.5)
    report = edgemp.audit(bundle, FRESH, truth(FRESH, 1), masks=bundles.QUICK_MASKS)
    assert report.findings == []
    for figures in report.accuracy.values():
        assert figures.coverage == pytest.approx(0.5, abs=0.03)
        assert figures.gaussian_coverage > 0.6


def test_before_and_after_are_recorded_and_survive_saving(calibrated, tmp_path):
    calibrated.save(tmp_path / "model.emp")
    loaded = edgemp.load(tmp_path / "model.emp")
    held_out = loaded.calibration.held_out
    assert loaded.sha256 == calibrated.sha256
    assert held_out["rows"] == 1200
    assert held_out["before"][0]["coverage"] < 0.7
    assert held_out["after"][0]["coverage"] == pytest.approx(0.9, abs=0.03)


def test_reported_rows_take_no_part_in_the_fit(calibrated):
    fitting, conformal, held_out = split_rows(screen_for(calibrated, INPUTS), np.arange(len(INPUTS)))
    assert sorted([*fitting, *conformal, *held_out]) == list(range(len(INPUTS)))
    spoiled = TRUTH.copy()
    spoiled[held_out] += 100
    calibration = edgemp.calibrate(bundles.healthy(), INPUTS, spoiled, keep_all=True).calibration
    unreported = {"monitor_limit": None}  # It needs every row, in order.
    np.testing.assert_equal(*(vars(each.fits["skew"]) | unreported for each in (calibration, calibrated.calibration)))
    assert calibration.held_out["after"][0]["coverage"] == 0


def test_a_further_step_forgets_the_method_that_deploy_chose():
    assert edgemp.calibrate(replace(bundles.healthy(), method="plain"), INPUTS[:50], TRUTH[:50]).method == "skew"


def test_calibrating_again_starts_from_the_raw_bundle(calibrated):
    assert edgemp.calibrate(calibrated, INPUTS, TRUTH).sha256 == calibrated.sha256


def test_audit_compares_raw_moments_and_covers_with_predictive_ones(calibrated):
    before, after = (
        edgemp.audit(bundle, FRESH, FRESH_TRUTH, masks=bundles.QUICK_MASKS)
        for bundle in (bundles.healthy(), calibrated)
    )
    assert before.methods["skew"].median_error == after.methods["skew"].median_error
    assert [finding.kind for finding in before.findings] == ["poor_coverage"]
    assert after.findings == []


def test_a_given_noise_is_kept_and_the_scale_still_fitted():
    fit = edgemp.calibrate(bundles.healthy(), INPUTS, TRUTH, noise_variance=NOISE).calibration.fits["skew"]
    np.testing.assert_array_equal(fit.noise_variance, NOISE.astype(np.float32))
    np.testing.assert_allclose(fit.variance_scale, SCALE, rtol=0.1)


@pytest.mark.parametrize("bundle", [bundles.healthy(0), bundles.proportional()])
def test_no_variance_is_left_at_zero_even_for_perfect_predictions(bundle):
    perfect, _ = edgemp.compile(bundle, method="plain")(INPUTS[:100])
    predictor = edgemp.compile(edgemp.calibrate(bundle, INPUTS[:100], perfect))
    _, variance = predictor(FRESH)
    assert ((variance > 0) & np.isfinite(variance)).all()
    with pytest.raises(edgemp.EdgempError, match="no variance on some rows"):
        edgemp.calibrate(bundle, INPUTS[:100], perfect, noise_variance=0)


def test_frozen_sensor_noise_is_not_counted_twice():
    sensor = np.full(3, 0.06)
    bundle = bundles.healthy(input_variance=sensor)
    _, dropout = bundles.exact_moments(bundle, INPUTS)
    actual = np.random.default_rng(5).normal(INPUTS, np.sqrt(sensor))
    truth = bundles.observed(bundle, actual, 1, 0.01, seed=6)
    calibrated = edgemp.calibrate(bundle, INPUTS, truth)
    assert covered(calibrated, INPUTS, truth) == pytest.approx([0.9, 0.9], abs=0.02)
    _, without_sensor = edgemp.compile(replace(calibrated, input_variance=None))(INPUTS)
    _, with_sensor = edgemp.compile(calibrated)(INPUTS)
    assert without_sensor.mean(axis=0) == pytest.approx(dropout.mean(axis=0) + 0.01, rel=0.1)
    assert (with_sensor.mean(axis=0) > 1.2 * without_sensor.mean(axis=0)).all()


@pytest.mark.parametrize("method", ["diagonal", "skew"])
def test_the_fit_reads_the_variance_that_runs_when_a_noisy_bundle_is_refined(method):
    bundle = networks.refined(networks.mlp((3, 12, 9, 2), "tanh", input_variance=np.full(3, 0.05)))
    log = screen_for(bundle, INPUTS[:200], None, keep_all=True)
    parts = VarianceParts.read(Outputs.of(bundle), method, log, np.arange(200))
    fitted = networks.calibrated(bundle)
    fit = fitted.calibration.fits[method]
    expected = fit.variance_scale * parts.dropout + parts.sensors + fit.noise_variance
    np.testing.assert_allclose(edgemp.compile(fitted, method)(INPUTS[:200])[1], expected, rtol=1e-3)


def test_a_variance_head_supplies_the_noise():
    bundle = bundles.with_variance_head()
    mean, dropout = bundles.exact_moments(bundle, INPUTS)
    variance = dropout[:, 0] + mean[:, 1]
    truth = np.random.default_rng(3).normal(mean[:, 0], np.sqrt(variance))
    calibrated = edgemp.calibrate(bundle, INPUTS, truth, variance_output="spread")
    _, predicted = edgemp.compile(calibrated)(INPUTS)
    assert np.percentile(np.abs(predicted[:, 0] / variance - 1), 90) < 0.15
    assert (predicted > 0).all()
    with_head_column = np.column_stack([truth, np.full(len(truth), np.nan)])
    report = edgemp.audit(calibrated, INPUTS, with_head_column, masks=bundles.QUICK_MASKS)
    assert list(report.accuracy) == ["value"]


def test_a_head_that_is_too_large_is_shrunk():
    bundle = bundles.with_variance_head()
    truth = bundles.observed(bundle, INPUTS, 0.1, 0.01)[:, 0]
    calibrated = edgemp.calibrate(bundle, INPUTS, truth, variance_output="spread")
    mean, variance = edgemp.compile(calibrated)(INPUTS)
    squared_error = np.mean((truth - mean[:, 0]) ** 2)
    assert mean[:, 1].mean() > 5 * squared_error
    assert np.mean((truth - mean[:, 0]) ** 2 / variance[:, 0]) == pytest.approx(1, rel=0.1)


def test_frozen_noise_that_the_log_lacks_is_kept_with_a_warning():
    bundle = bundles.healthy(input_variance=np.full(3, 0.5))
    with pytest.warns(UserWarning, match="kept as declared") as caught:
        edgemp.calibrate(bundle, INPUTS[:200], bundles.observed(bundle, INPUTS[:200], 0.01, 0.001))
    assert caught[0].filename == __file__


def test_true_values_in_other_units_are_refused():
    with pytest.raises(edgemp.EdgempError, match=r"RMSE of output 1 .* units"):
        edgemp.calibrate(bundles.healthy(), INPUTS, TRUTH + np.array([0, 50]))


@pytest.mark.parametrize("variance_output", ["spread", 1, "1", [-1], np.array([1])])
def test_a_head_is_found_by_name_or_position(variance_output):
    assert Outputs.with_heads(bundles.with_variance_head(), variance_output).variance_heads == ((0, 1),)


def test_the_guard_passes_fresh_rows_and_flags_strange_ones(calibrated):
    predictor = edgemp.compile(calibrated)
    assert np.mean(predictor.status(FRESH) != 0) < 0.003
    assert predictor.status([0, 0, -6.5]) & Status.INPUT_OUT_OF_RANGE
    assert predictor.status([30, 30, 30]) == Status.INPUT_OUT_OF_RANGE | Status.VARIANCE_HIGH
    # Each input is within its range here, but together they are far out.
    corners = 3.8 * np.array(list(product([-1, 1], repeat=3)))
    assert set(predictor.status(corners)) <= {0, Status.VARIANCE_HIGH}
    assert predictor.status(corners).any()


C_PROGRAM = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
    static model_workspace work;
    float x[3], mean[2], variance[2];
    while (scanf("%f %f %f", x, x + 1, x + 2) == 3) {
        int status = model_predict(x, mean, variance, &work);
        printf("%d %.9g %.9g\n", status, variance[0], variance[1]);
    }
    return 0;
}
"""


def test_the_c_header_gives_the_same_variance_and_status(calibrated, tmp_path):
    toolchains.require("cc")
    edgemp.emit_c(calibrated, tmp_path)
    (tmp_path / "main.c").write_text(C_PROGRAM)
    subprocess.run(["cc", "-std=c99", "main.c", "-o", "main", "-lm"], cwd=tmp_path, check=True)
    inputs = 3 * FRESH[:200]
    text = "\n".join(" ".join(map(str, row)) for row in inputs)
    output = subprocess.run([tmp_path / "main"], input=text, capture_output=True, text=True, check=True).stdout
    table = np.loadtxt(output.splitlines())

    fit = calibrated.calibration.fits["skew"]
    _, dropout = bundles.exact_moments(calibrated, inputs)
    np.testing.assert_allclose(table[:, 1:], fit.variance_scale * dropout + fit.noise_variance, rtol=1e-4)
    np.testing.assert_array_equal(table[:, 0], edgemp.compile(calibrated).status(inputs))
    assert set(table[:, 0]) == {0, 4, 8, 12}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bundle": None}, "A bundle is needed"),
        ({"coverage": 90}, "give 0.9"),
        ({"coverage": 0.9999}, "at least 33,330 rows"),
        ({"inputs": INPUTS[:29], "truth": TRUTH[:29]}, "at least 30 rows"),
        ({"truth": TRUTH[:, :1]}, "rows of 2 values"),
        ({"noise_variance": [1, 2, 3]}, r"the shape \(2,\)"),
        ({"noise_variance": np.nan}, "must be finite"),
        ({"variance_output": "spread"}, "a position from 0 to 1"),
        ({"variance_output": [0, 1]}, "one variance head of its own"),
        ({"variance_output": 1, "bundle": bundles.healthy(last_bias=(0, -3))}, "log-variance"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.calibrate(**{"bundle": bundles.healthy(), "inputs": INPUTS, "truth": TRUTH} | arguments)


def test_the_summary_is_of_another_method_where_the_bundle_refuses_the_default(calibrated):
    only_mc = replace(calibrated.calibration, fits={"mc": calibrated.calibration.fits["mc"]})
    assert "Fitted for mc" in calibration_summary(replace(calibrated, calibration=only_mc)).renderables[0]
