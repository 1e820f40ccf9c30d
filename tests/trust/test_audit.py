import json

import numpy as np
import pytest
from scipy import stats

import edgemp
from edgemp.graph.layers import Softmax
from edgemp.methods import METHODS
from edgemp.trust.auditing import Auditor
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
    report, _ = Auditor(classifier, INPUTS, None, None, QUICK_MASKS, 0).run(methods=["skew"])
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
    assert kinds(bundle, truth=INPUTS[:, :2], input_variance=input_variance) == ["no_uncertainty", "poor_coverage"]


def test_one_row_is_enough():
    assert kinds(bundles.healthy(), INPUTS[0], truth=bundles.exact_moments(bundles.healthy(), INPUTS[:1])[0][0]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bundle": "model.emp"}, "A bundle is needed"),
        ({"inputs": INPUTS[:, :2]}, "rows of 3 values"),
        ({"truth": np.zeros((5, 2))}, "truth has 5 rows"),
        ({"truth": np.full((400, 2), np.nan)}, r"truth\[0, 0\] is nan"),
        ({"input_variance": [1, 1]}, r"\(3,\) or \(400, 3\)"),
        ({"input_variance": -1}, "not negative"),
        ({"masks": 10}, "masks must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.audit(**{"bundle": bundles.healthy(), "inputs": INPUTS} | arguments)
