"""Each finding against the truth: cases that provoke it, and near misses that must not."""

import numpy as np
import pytest
from scipy.special import softmax

from edgemp.trust import accuracy
from edgemp.trust.classes import class_scores

RANDOM = np.random.default_rng(0)
TRUTH, NOISE = RANDOM.normal(size=(2, 2000, 3)) * [1, 0, 1]
LOGITS = 2 * RANDOM.normal(size=(2000, 3))
LABELS = (LOGITS + RANDOM.gumbel(size=LOGITS.shape)).argmax(1)


@pytest.mark.parametrize("wild", [0, 1e6])
@pytest.mark.parametrize(
    ("mean", "named"),
    [
        (TRUTH + 0.5, []),
        (TRUTH * [1, 1, 0], []),  # Nothing may be able to predict the knee.
        (TRUTH + NOISE * [0, 0, 1.15], ["knee"]),
        (TRUTH[:, ::-1], ["hip", "knee"]),
        (0.05 * NOISE, ["hip", "knee"]),  # Untrained weights give small outputs.
    ],
)
def test_a_model_that_is_no_better_than_a_constant_is_found_despite_a_wild_row(mean, named, wild):
    truth = TRUTH.copy()
    truth[7] += [wild, 0, wild]
    text = " ".join(each.message for each in accuracy.worse_than_a_constant(["hip", "fixed", "knee"], mean, truth))
    assert [name for name in ("hip", "fixed", "knee") if name in text] == named


@pytest.mark.parametrize(
    ("logits", "found"), [(LOGITS, False), (LOGITS[::-1], True), (np.tile([9.0, 0, 0], (2000, 1)), True)]
)
def test_a_classifier_must_beat_the_commonest_class(logits, found):
    assert len(list(accuracy.no_better_than_the_commonest_class(softmax(logits, axis=1), LABELS))) == found


@pytest.mark.parametrize(("sharpness", "found"), [(0.5, False), (1, False), (3, True)])
def test_overconfidence_is_found(sharpness, found):
    scores = class_scores(softmax(sharpness * LOGITS, axis=1), LABELS)
    assert len(list(accuracy.overconfidence(scores, LOGITS.argmax(1) == LABELS, calibrated=False))) == found


@pytest.mark.parametrize(
    ("true_std", "rows", "expected"),
    [(1, 30, []), (1, 5000, []), (1.3, 30, []), (1.3, 5000, ["poor_coverage"]), (0.5, 5000, ["intervals_too_wide"])],
)
def test_coverage_is_judged_beyond_chance(true_std, rows, expected):
    hits = np.abs(np.random.default_rng(0).normal(0, true_std, rows)) <= 1.645
    found = list(accuracy.miscoverage({"torque": hits}, 0.9, calibrated=False))
    assert [finding.kind for finding in found] == expected
    assert all("torque" in finding.message for finding in found)


@pytest.mark.parametrize(("missed", "found"), [(70, False), (300, True)])
def test_errors_that_persist_earn_only_a_bounded_slack(missed, found):
    hits = (np.arange(1000) % 10 > 0) & (np.arange(1000) >= missed)
    assert len(list(accuracy.miscoverage({"torque": hits}, 0.9, calibrated=True))) == found


def test_a_truth_that_never_changes_can_judge_no_model():
    (found,) = accuracy.worse_than_a_constant(["hip", "fixed", "knee"], NOISE, 0 * TRUTH)
    assert "same in all 2,000 rows" in found.evidence


def test_a_short_log_does_not_fail_one_of_many_outputs_by_chance():
    """Each trial fits a conformal factor to 90 rows, and tries it on 60, as for a log of 300 rows."""
    errors = np.abs(np.random.default_rng(0).normal(size=(100, 24, 150)))
    hits = errors[..., 90:] <= np.sort(errors[..., :90])[..., [81]]
    failures = sum(any(accuracy.miscoverage(dict(enumerate(each)), 0.9, calibrated=True)) for each in hits)
    assert failures <= 3


@pytest.mark.parametrize(
    ("late", "error", "expected"),
    [(0, 0.01, []), (2, 0.01, ["truth_is_late"]), (-1, 0.01, ["model_lags_truth"]), (1, 0.3, [])],
)
def test_a_shifted_truth_is_found_within_short_runs_where_it_matters(late, error, expected):
    steps, phases = np.arange(20), np.random.default_rng(0).uniform(0, 6, (100, 1))
    mean, truth = (np.sin(0.3 * each + phases).reshape(-1, 1) for each in (steps, steps - late))
    found = list(accuracy.out_of_step(mean + error * NOISE[:, :1], truth, np.arange(2000), np.arange(2000) // 20))
    assert [each.kind for each in found] == expected
    assert all(f"by {abs(late)} row" in each.remedy for each in found)


def test_one_sensor_that_is_late_by_many_rows_is_found():
    steps, rates = np.arange(2000), np.array([0.01, 0.02, 0.03])
    mean, truth = np.sin(steps[:, None] * rates), np.sin((steps[:, None] - [0, 37, 0]) * rates)
    (found,) = accuracy.out_of_step(mean + 0.02 * NOISE, truth, steps, 0 * steps)
    assert "of output 1" in found.evidence and "up by 37 rows" in found.remedy
