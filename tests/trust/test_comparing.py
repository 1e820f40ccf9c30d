import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.special import softmax

import edgemp
from edgemp import EdgempError, Log, reference
from edgemp.graph.layers import Dense, Softmax
from edgemp.trust.comparing import compare, screened_for_both
from edgemp.trust.moments import Predictions
from edgemp.trust.scores import label_scores, value_scores
from tests import recurrent
from tests.trust import bundles

INPUTS = bundles.rows(1000)
OLD = bundles.healthy(input_names=tuple("abc"), output_names=tuple("uv"))
TRUTH = bundles.observed(OLD, INPUTS, 1, 0)


def compared(old, new, inputs=INPUTS, truth=TRUTH):
    comparison = compare(old, new, screened_for_both(old, new, inputs, truth))
    json.dumps(comparison.to_dict(), allow_nan=False)
    return comparison


def test_the_figures_are_those_of_the_change_and_only_the_worse_output_fails():
    comparison = compared(OLD, bundles.healthy(last_scale=(1, 2)))
    mean = bundles.exact_moments(OLD, INPUTS)[0][:, 1]
    same, doubled = comparison.outputs["u"], comparison.outputs["v"]
    assert (same.mean_change, same.std_ratio) == (0, [1, 1, 1])
    assert doubled.mean_change == pytest.approx(np.sqrt(np.mean(mean**2)), rel=1e-4)
    assert doubled.largest_mean_change == pytest.approx(np.abs(mean).max(), rel=1e-4)
    assert doubled.std_ratio == pytest.approx([2, 2, 2], rel=1e-4)
    assert {score.output for score in comparison.scores if score.is_clearly_worse} == {"v"}
    assert compared(bundles.healthy(last_scale=(1, 2)), OLD).passed
    assert compared(OLD, bundles.healthy(last_scale=(1, 2)), truth=None).passed


def test_the_same_model_with_its_columns_in_another_order_has_not_moved():
    first, last = OLD.network.every(Dense)
    names = {"input_names": tuple("cba"), "output_names": tuple("vu")}
    new = bundles.with_dropout(first.weight[:, ::-1], first.bias, last.weight[::-1], last.bias, **names)
    spoilt = INPUTS.copy()
    spoilt[5, 1], spoilt[9, 0] = 65535, np.nan
    comparison = compared(OLD, new, Log([spoilt[:, [1, 2, 0]]], names=list("bca")))
    assert comparison.passed and comparison.rows == len(INPUTS) - 2
    assert max(change.largest_mean_change for change in comparison.outputs.values()) < 1e-5
    assert len(comparison.differences) == 2
    with pytest.raises(EdgempError, match="Only the new bundle takes 'q'"):
        compared(OLD, replace(OLD, input_names=tuple("qbc")))
    with pytest.raises(EdgempError, match="outputs are 'u', 'v'"):
        compared(OLD, replace(OLD, output_names=tuple("uw")))


def test_statuses_are_counted_and_a_lost_result_or_variance_fails():
    guarded = edgemp.guard(OLD, INPUTS[INPUTS[:, 0] < 0])
    flagged = np.count_nonzero(edgemp.compile(guarded).status(INPUTS))
    comparison = compared(OLD, guarded)
    assert comparison.passed and flagged > 50
    assert vars(comparison.statuses["any"]) == {"old": 0, "new": flagged, "both": 0}
    assert "no variance" in compared(OLD, replace(OLD, method="plain")).faults[0]
    assert "no finite result" in compared(OLD, bundles.healthy(last_scale=1e25)).faults[0]


def test_classifiers_are_judged_by_their_labels():
    logits = bundles.healthy(last_scale=6).network
    old = replace(bundles.bundle_of(Softmax(sources=(logits.output,))), method="plain")
    logarithms = replace(bundles.bundle_of(Softmax(sources=(logits.output,), log=True)), method="plain")
    swapped = bundles.bundle_of(Softmax(sources=(bundles.healthy(last_scale=-6).network.output,)))
    labels = reference.plain(logits, INPUTS).argmax(1)
    errors, losses = compared(old, logarithms, truth=labels).scores
    assert (errors.old, errors.new, losses.new) == (0, 0, pytest.approx(losses.old, rel=1e-4))
    assert "error rate" in compared(old, replace(swapped, method="plain"), truth=labels).faults[0]
    with pytest.raises(EdgempError, match="whole number from 0 to 1"):
        compared(old, old, truth=labels + 1)


def test_a_state_starts_afresh_with_each_run_and_steps_over_a_glitch():
    model, runs = recurrent.Observer(), np.stack([recurrent.drifting_run(300, seed) for seed in range(3)])
    truth = model(torch.tensor(runs)).detach().numpy()
    log = Log([np.insert(runs[0], 50, 65535, axis=0), *runs[1:]])
    bundle = replace(recurrent.stateful(model), method="plain")
    comparison = compared(bundle, bundle, log, Log([np.insert(truth[0], 50, 0, axis=0), *truth[1:]]))
    assert comparison.passed and max(score.new for score in comparison.scores) < 1e-5


def worse_measures(old_errors, new_errors, old_std=1.0, new_std=1.0):
    old, new = (
        Predictions(errors[:, None], np.full((len(errors), 1), std**2))
        for errors, std in ((old_errors, old_std), (new_errors, new_std))
    )
    return [each.measure for each in value_scores(["y"], old, new, np.zeros_like(old.mean)) if each.is_clearly_worse]


@pytest.mark.parametrize(("rows", "persistence"), [(40, 0), (300, 0), (3000, 0.98)])
def test_an_equally_good_model_rarely_fails(rows, persistence):
    noise = np.random.default_rng(0).normal(size=(200, 2, rows))
    errors = lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], noise)
    assert np.mean([bool(worse_measures(*pair)) for pair in errors]) < 0.05


@pytest.mark.parametrize("spoilt", [np.s_[:], np.s_[:200], np.s_[500:503]])
def test_a_rise_fails_wherever_in_the_log_it_lies(spoilt):
    old, new = np.random.default_rng(0).normal(size=(2, 2000))
    new[spoilt] *= np.sqrt(1 + len(new) / len(new[spoilt]) * 2)
    assert "RMSE" in worse_measures(old, new)


@pytest.mark.parametrize("std", [0.3, 3])
def test_intervals_that_became_too_narrow_or_too_wide_fail(std):
    errors = np.random.default_rng(0).normal(size=1000)
    assert worse_measures(errors, errors, new_std=std) == ["interval score"]
    assert worse_measures(errors, errors, old_std=std) == []


def test_two_more_mistakes_do_not_fail_a_perfect_classifier():
    labels = np.arange(500) % 3
    old = softmax(9 * np.eye(3)[labels], axis=1)
    for mistakes, fails in ((2, False), (20, True)):
        new = np.r_[old[:mistakes, [1, 2, 0]], old[mistakes:]]
        assert any(score.is_clearly_worse for score in label_scores(old, new, labels)) == fails


def test_an_image_is_screened_by_channel_so_that_a_seldom_lit_pixel_is_no_glitch():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3, 3), torch.nn.Flatten(), torch.nn.Linear(32, 1))
    random = np.random.default_rng(0)
    images = random.random((600, 1, 12, 12)) * np.where(random.random((600, 1, 12, 12)) < 0.003, 1, 0.01)
    images[:, 0, 6] = random.random((600, 12))
    bundle = edgemp.freeze(model, images.astype(np.float32), allow_deterministic=True)
    assert screened_for_both(bundle, bundle, images).usable.all()


def test_rows_on_which_both_are_wild_hide_no_rise():
    spoilt = TRUTH.copy()
    spoilt[::40] = np.random.default_rng(0).uniform(-3e4, 3e4, (25, 2))
    assert compared(OLD, OLD, truth=spoilt).passed
    assert "RMSE (without wild rows) of v" in compared(OLD, bundles.healthy(last_bias=(0, 2)), truth=spoilt).faults[0]
