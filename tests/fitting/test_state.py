"""`guard` and `calibrate` step a model with a state over its runs."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

import edgemp
from edgemp import Log, Status, reference
from edgemp.bundle import Bundle
from edgemp.graph.layers import Add, Dense, Dropout, Input, Softmax, State
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.predictor import Predictor
from tests import recurrent

pytestmark = pytest.mark.filterwarnings("ignore:Set aside")
MODEL = recurrent.Observer(ahead=0.05).eval()


def logged(count, seed):
    """The plant was at work before each run began, so a fresh state is wrong at first."""
    x = np.array([recurrent.drifting_run(230, 100 * seed + run) for run in range(count)])
    with torch.no_grad():
        y = MODEL(torch.tensor(x)).numpy() + np.random.default_rng(seed).normal(0, 0.005, (count, 230, 2))
    return x[:, 30:], y[:, 30:]


def as_log(runs):
    return Log(list(runs))


@pytest.fixture(scope="module")
def calibrated():
    x, y = logged(16, 0)
    x[3, 50, 1], x[5, 60:63] = 65535, np.nan
    guarded = edgemp.guard(recurrent.stateful(MODEL), as_log(x))
    return edgemp.calibrate(guarded, as_log(x), as_log(y))


def test_a_fresh_state_raises_no_alarm_and_its_intervals_cover(calibrated):
    x, y = logged(40, 1)
    predictor = Predictor(calibrated, Method())
    assert 0 < calibrated.guard.settling < 50 and "diagonal" not in calibrated.calibration.fits
    assert np.mean(predictor.status(as_log(x)) != 0) < 0.01
    mean, variance = (np.reshape(each, y.shape) for each in predictor(as_log(x)))
    covered = (y - mean) ** 2 <= 1.645**2 * variance
    assert 0.86 < covered.mean() < 0.95 and covered[:, :4].mean() > 0.8
    assert variance[:, 0].mean() > 5 * variance[:, 100:].mean()
    for run in zip(mean[:10], variance[:10], y[:10], strict=True):
        watch = predictor.monitor()
        assert not any(watch.update(*step) for step in zip(*run, strict=True))


def test_the_compiled_steps_follow_the_reference(calibrated):
    run, predictor = logged(1, 2)[0][0, :110], Predictor(calibrated, Method())
    run[90:] *= 4
    wanted = reference.expected(calibrated, run, Method())
    np.testing.assert_allclose(predictor(run)[1], wanted.variance, rtol=0.01)
    assert wanted.status[-1] and not ((predictor.status(run) ^ wanted.status) & ~wanted.borderline).any()


def averaging(head=lambda node: node):
    """Its state averages each input over about five steps, and its outputs are those averages."""
    x, state, same = Input(size=2), State(size=2), np.eye(2)
    parts = (Dense(sources=(node,), weight=gain * same, bias=np.zeros(2)) for node, gain in ((x, 0.2), (state, 0.8)))
    update = Add(sources=tuple(parts))
    network = Network(head(Dense(sources=(update,), weight=20 * same, bias=np.zeros(2))), {state: update})
    return Bundle("net", network, np.ones((3, 2)), reference.plain(network, np.ones((3, 2))))


def test_the_state_shows_a_strange_history_of_familiar_inputs():
    x = np.random.default_rng(0).normal(size=(3000, 2))
    guarded = edgemp.guard(averaging(), x)
    statuses = Predictor(guarded, Method("plain")).status(np.full((60, 2), 2.0))
    settling = guarded.guard.settling
    # Nine in ten running states lie within 1.5 stds of zero, and a fresh one closes a fifth of the gap at each step.
    assert settling == pytest.approx(np.log(0.02 / 1.5) / np.log(0.8), abs=3)
    assert not statuses[:settling].any() and (statuses[settling:] == Status.UNFAMILIAR).all()


def test_a_classifier_with_a_state_gets_its_temperature():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 2))
    chances = softmax(reference.plain(averaging().network, x) / 4, axis=1)
    bundle = averaging(lambda logits: Softmax(sources=(Dropout(sources=(logits,), rate=0.001),), log=False))
    labels = rng.random(len(x)) < chances[:, 1]
    assert edgemp.calibrate(bundle, x, labels.astype(int)).calibration.temperature == pytest.approx(4, rel=0.12)


def test_the_first_steps_are_covered_although_a_slow_truth_misses_them():
    x, y = logged(16, 0)
    slow = np.where(np.arange(200)[:, None] % 4 == 0, y, np.nan)
    predictor = Predictor(edgemp.calibrate(recurrent.stateful(MODEL), as_log(x), as_log(slow)), Method())
    mean, variance = (np.reshape(each, y.shape) for each in predictor(as_log(x)))
    assert np.mean(((y - mean) ** 2 <= 1.645**2 * variance)[:, 1:4]) > 0.85
