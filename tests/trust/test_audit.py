import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import edgemp
from edgemp.graph.layers import Softmax
from edgemp.methods import METHODS
from edgemp.trust.auditing import Auditor, screened
from tests import recurrent
from tests.trust import bundles
from tests.trust.bundles import QUICK_MASKS, rows

INPUTS = rows(400)


def kinds(bundle, inputs=INPUTS, truth=None, **options):
    report = edgemp.audit(bundle, inputs, truth, **{"masks": QUICK_MASKS} | options)
    json.dumps(report.to_dict(), allow_nan=False)
    return [finding.kind for finding in report.findings]


@pytest.fixture(scope="module")
def report():
    return edgemp.audit(bundles.healthy(), INPUTS[:64])


def test_an_exact_single_shot_passes_without_findings(report):
    assert report.passed
    assert report.findings == []
    assert list(report.methods) == list(METHODS)
    assert report.methods["skew"].median_error < 0.01
    assert report.methods["skew"].equivalent_samples > 2000
    assert report.recommended.method == "diagonal"


def test_errors_are_those_against_the_exact_moments(report):
    mean, variance = bundles.exact_moments(bundles.healthy(), INPUTS[:64])
    sampled_mean, sampled_variance = edgemp.compile(bundles.healthy(), method="mc")(INPUTS[:64])
    median, p95 = np.percentile(np.abs(np.sqrt(sampled_variance / variance) - 1), [50, 95])
    score = report.methods["mc"]
    assert (score.median_error, score.p95_error) == pytest.approx((median, p95), abs=0.015)
    assert score.mean_error == pytest.approx(np.median(np.abs(sampled_mean - mean) / np.sqrt(variance)), abs=0.015)
    assert 12 < score.equivalent_samples < 75
    assert not score.within_tolerance
    assert (report.methods["plain"].median_error, report.methods["plain"].cost) == (1, 1)


def test_the_seed_decides_the_errors():
    first, again, other = (
        edgemp.audit(bundles.healthy(), INPUTS, masks=QUICK_MASKS, seed=seed).methods["skew"].median_error
        for seed in (0, 0, 1)
    )
    assert first == again != other


def test_few_masks_widen_the_tolerance_instead_of_failing_the_method():
    report = edgemp.audit(bundles.healthy(), INPUTS, masks=QUICK_MASKS)
    assert report.passed
    assert report.tolerance.median_error > 0.07
    assert (report.rows, report.sampled_rows, report.masks) == (400, 256, QUICK_MASKS)


def test_saturating_sensor_noise_is_a_disagreement_and_slight_noise_is_not():
    bundle = bundles.two_saturating_layers(input_variance=np.full(3, 4))
    assert kinds(bundle, input_variance=np.full(INPUTS.shape, 1e-6)) == ["saturating_output"]
    report = edgemp.audit(bundle, INPUTS, masks=QUICK_MASKS)
    assert not report.passed
    assert [finding.kind for finding in report.findings] == ["disagrees_with_mc", "saturating_output"]
    assert report.recommended.method == "mc"
    assert report.findings[0].remedy.startswith("Refine")
    assert f"mc with {report.recommended.samples:,} samples" in report.findings[0].remedy


def test_an_audit_with_nothing_to_judge_says_so_and_fails():
    report = edgemp.audit(bundles.healthy(0, last_bias=(0.5, 0.5)), INPUTS, masks=QUICK_MASKS)
    assert (report.passed, report.methods) == (False, {})
    assert [finding.kind for finding in report.findings] == ["nothing_to_judge", "variance_collapsed"]


def test_an_offset_changes_neither_the_errors_nor_the_findings():
    near, far = (
        edgemp.audit(bundles.rescaled(bundles.healthy(), 0.1, offset), INPUTS, masks=QUICK_MASKS) for offset in (1, 1e6)
    )
    assert near.methods["skew"].median_error == far.methods["skew"].median_error > 0
    assert far.passed and far.findings == []


def test_a_confident_classifier_is_judged_by_its_logits_and_its_mean_probabilities():
    logits = bundles.healthy(last_scale=8)
    classifier = bundles.bundle_of(Softmax(sources=(logits.network.output,)))
    report, _ = Auditor(classifier, screened(classifier, INPUTS), masks=QUICK_MASKS).run(methods=["skew"])
    score = report.methods["skew"]
    assert report.passed
    assert score.p95_error == edgemp.audit(logits, INPUTS, masks=QUICK_MASKS).methods["skew"].p95_error
    assert 0 < score.probability_error < 0.03


def test_dead_units_are_a_collapse_and_do_not_dilute_the_errors():
    report = edgemp.audit(bundles.proportional(), INPUTS - 0.5, masks=QUICK_MASKS)
    assert [finding.kind for finding in report.findings] == ["variance_collapsed", "variance_follows_output"]
    assert report.methods["plain"].median_error == 1
    assert report.apart_share == pytest.approx(np.mean(INPUTS[:, 0] < 0.5), abs=0.05)


def test_accuracy_is_that_of_a_gaussian():
    bundle = bundles.healthy(output_names=("left", "right"))
    truth = bundles.observed(bundle, INPUTS, 2, 0.1)
    mean, variance = bundles.exact_moments(bundle, INPUTS)
    belief = stats.norm(mean[:, 1], np.sqrt(variance[:, 1]))
    low, high = belief.interval(0.9)
    right = edgemp.audit(bundle, INPUTS, truth, masks=QUICK_MASKS).accuracy["right"]
    assert right.rmse == pytest.approx(np.sqrt(np.mean((truth - mean)[:, 1] ** 2)), rel=1e-4)
    assert right.nll == pytest.approx(-belief.logpdf(truth[:, 1]).mean(), rel=1e-4)
    assert right.coverage == np.mean((low <= truth[:, 1]) & (truth[:, 1] <= high))


@pytest.mark.parametrize("input_variance", [None, 0])
def test_a_model_without_uncertainty_does_not_pass(input_variance):
    bundle = bundles.two_saturating_layers()
    report = edgemp.audit(bundle, INPUTS, input_variance=input_variance)
    assert (report.passed, report.methods, report.recommended) == (False, {}, None)
    found = kinds(bundle, truth=INPUTS[:, :2], input_variance=input_variance)
    assert found == ["worse_than_a_constant", "no_uncertainty"]


def test_the_verdict_is_for_the_method_that_the_bundle_records():
    bundle = replace(bundles.healthy(), method="plain")
    own, other = (edgemp.audit(bundle, INPUTS, method=method, masks=QUICK_MASKS) for method in (None, "diagonal"))
    assert (own.method, own.passed, other.method, other.passed) == ("plain", False, "diagonal", True)


def test_glitches_are_named_and_move_no_figure():
    bundle = bundles.healthy()
    inputs, truth = INPUTS.copy(), bundles.observed(bundle, INPUTS, 1, 0)
    clean = edgemp.audit(bundle, inputs, truth, masks=QUICK_MASKS)
    inputs[123, 1], truth[200, 0], inputs[7] = 65535, -9999, np.nan
    dirty, kept = (edgemp.audit(bundle, inputs, truth, masks=QUICK_MASKS, keep_all=each) for each in (False, True))
    assert (dirty.passed, dirty.findings, dirty.rows) == (True, [], clean.rows - 3)
    assert dirty.accuracy["output 0"].rmse == pytest.approx(clean.accuracy["output 0"].rmse, rel=0.02)
    assert all(f"row {row}" in " ".join(dirty.set_aside) for row in (7, 123, 200))
    assert kept.accuracy["output 0"].rmse > 100


@pytest.mark.parametrize("log", [False, True])
def test_class_labels_give_the_accuracy_and_shuffled_ones_fail(log):
    logits = bundles.healthy(last_scale=3)
    classifier = bundles.bundle_of(Softmax(sources=(logits.network.output,), log=log))
    labels = bundles.exact_moments(logits, INPUTS)[0].argmax(1)
    right, wrong = (
        Auditor(classifier, screened(classifier, INPUTS, each), masks=QUICK_MASKS).run(methods=["skew"])[0]
        for each in (labels, labels[::-1])
    )
    assert right.classes.accuracy > 0.97 > right.classes.confidence > 0.5
    assert (right.passed, wrong.passed, wrong.findings[0].kind) == (True, False, "worse_than_a_constant")


def test_a_calibrated_bundle_fails_where_its_intervals_no_longer_cover():
    bundle = bundles.healthy()
    calibrated = edgemp.calibrate(bundle, INPUTS, bundles.observed(bundle, INPUTS, 1, 0))
    same, worn = (
        Auditor(calibrated, screened(calibrated, INPUTS, truth), masks=QUICK_MASKS).run(methods=["skew"])[0]
        for truth in (bundles.observed(bundle, INPUTS, scale, 0, seed=1) for scale in (1, 2.5))
    )
    assert (same.passed, worn.passed, worn.failures) == (True, False, ["poor_coverage"])
    assert same.flagged == np.mean(edgemp.compile(calibrated).status(INPUTS) != 0)


def test_a_state_is_audited_over_runs_as_pytorch_would_run_them():
    model, runs = recurrent.Observer(ahead=0.1), [recurrent.drifting_run(60, seed) for seed in range(3)]
    bundle, moments = recurrent.stateful(model), [recurrent.monte_carlo(model, run) for run in runs]
    mean, variance = np.concatenate(moments, axis=1)
    truth = mean.copy()
    truth[70] = np.nan  # The state must still meet that row's inputs.
    auditor = Auditor(bundle, screened(bundle, edgemp.Log(runs), truth), masks=2000)
    report, evidence = auditor.run(methods=["skew", "diagonal"])
    assert (report.passed, list(report.methods)) == (True, ["skew"])
    assert np.abs(evidence.monte_carlo.std[:70] / np.sqrt(variance[:70]) - 1).max() < 0.2
    assert np.abs(evidence.residuals.z_scores).max() < 0.3


def test_one_row_is_enough():
    assert kinds(bundles.healthy(), INPUTS[0], truth=bundles.exact_moments(bundles.healthy(), INPUTS[:1])[0][0]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bundle": "model.emp"}, "A bundle is needed"),
        ({"inputs": INPUTS[:, :2]}, "rows of 3 values"),
        ({"truth": np.zeros((5, 2))}, "truth has 5 rows"),
        ({"truth": np.full((400, 2), np.nan)}, "is nan"),
        ({"input_variance": [1, 1]}, r"\(3,\) or \(400, 3\)"),
        ({"input_variance": -1}, "not negative"),
        ({"masks": 10}, "masks must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.audit(**{"bundle": bundles.healthy(), "inputs": INPUTS} | arguments)


@pytest.mark.parametrize(("stds", "fails"), [(2, False), (5, True)])
def test_a_wide_miss_at_rest_fails_although_those_rows_are_set_aside(stds, fails):
    bundle, random = bundles.healthy(), np.random.default_rng(0)
    moving = bundles.rows(1000)
    x = np.r_[moving[0] + 1e-3 * random.normal(size=(1000, moving.shape[1])), moving]
    y = edgemp.compile(bundle)(x)[0] + 0.01 * random.normal(size=(2000, bundle.outputs))
    calibrated = edgemp.calibrate(bundle, x[1000:], y[1000:])
    y[:1000] += stds * edgemp.compile(calibrated)(x[0])[1] ** 0.5
    found = edgemp.audit(calibrated, x, y, masks=200).findings
    assert any(each.kind == "poor_coverage" and "idle rows" in each.evidence for each in found) == fails
