from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import edgemp
from edgemp import EdgempError, Status
from edgemp.graph.layers import Dense, Input
from tests.networks import bundle_of, calibrated, dropout, mlp

RNG = np.random.default_rng(0)
STARTS, CONTROLS = RNG.normal(size=(4, 2)), RNG.normal(size=(4, 12, 1))
START_COVARIANCE = np.array([[0.04, -0.03], [-0.03, 0.04]])
PERSISTENCE = np.array([[3.0, 1.0], [1.0, 2.0]])


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 2))
    model[-1].weight.data *= 0.3  # as in a model of dynamics, one step is small beside the scale of the curvature
    return model


@pytest.fixture(scope="module")
def bundle(model):
    return edgemp.freeze(model, RNG.normal(size=(16, 3)))


@pytest.fixture(scope="module")
def predictor(bundle):
    return edgemp.compile(bundle, threads=2)


def with_persistent_errors(bundle):
    fitted = calibrated(bundle)
    errors = {"correlation": np.array([[1, 0.5], [0.5, 1]]), "long_run_covariance": PERSISTENCE}
    return replace(fitted, calibration=replace(fitted.calibration, **errors))


@pytest.mark.parametrize("delta", [False, True])
def test_it_follows_particles_that_draw_fresh_masks(model, predictor, delta):
    mean, covariance, status = predictor.rollout(STARTS[0], CONTROLS[0], delta, START_COVARIANCE)
    torch.manual_seed(1)
    particles = np.random.default_rng(1).multivariate_normal(STARTS[0], START_COVARIANCE, 20_000)
    for step, control in enumerate(CONTROLS[0]):
        inputs = torch.tensor(np.c_[particles, np.tile(control, (len(particles), 1))], dtype=torch.float32)
        particles = delta * particles + model.train()(inputs).detach().numpy()
        std = particles.std(0)
        assert np.abs((mean[step] - particles.mean(0)) / std).max() < 0.05
        assert np.abs((covariance[step] - np.cov(particles.T)) / np.outer(std, std)).max() < 0.06
    assert status.tolist() == [0] * 12


@pytest.mark.parametrize("method", ["skew", "diagonal"])
def test_once_calibrated_errors_persist_after_the_first_step(bundle, method):
    predictor = edgemp.compile(with_persistent_errors(bundle), method)
    means, covariances, _ = predictor.rollout(STARTS[0], CONTROLS[0], True, START_COVARIANCE)
    mean, covariance = STARTS[0], START_COVARIANCE
    for step, control in enumerate(CONTROLS[0]):
        change, added, jacobian = predictor.linearize([*mean, *control])
        std, slopes = np.diag(added) ** 0.5, np.eye(2) + jacobian[:, :2]
        mean = mean + change
        covariance = slopes @ covariance @ slopes.T + (PERSISTENCE * np.outer(std, std) if step else added)
        np.testing.assert_allclose(means[step], mean, atol=1e-5)
        np.testing.assert_allclose(covariances[step], covariance, rtol=1e-4, atol=1e-6)


def test_the_first_step_has_the_frozen_sensor_noise(bundle):
    noisy = edgemp.compile(replace(bundle, input_variance=[0.01, 0.02, 0.03]))
    first = noisy.rollout(STARTS, CONTROLS)[1][:, 0]
    np.testing.assert_allclose(first, noisy.covariance(np.c_[STARTS, CONTROLS[:, 0]])[1], rtol=1e-4, atol=1e-8)


def test_a_batch_equals_its_rollouts_and_either_argument_may_be_shared(predictor):
    starts, controls = np.tile(STARTS, (500, 1)), np.tile(CONTROLS, (500, 1, 1))  # enough for both threads
    spreads = np.arange(2000)[:, None, None] % 4 * START_COVARIANCE
    together = predictor.rollout(starts, controls, True, spreads)
    for batch, alone in zip(together, predictor.rollout(STARTS[3], CONTROLS[3], True, spreads[3]), strict=True):
        np.testing.assert_array_equal(batch[3::4], np.broadcast_to(alone, (500, *alone.shape)))
    alone = predictor.rollout(STARTS[1], CONTROLS[1])[1]
    np.testing.assert_array_equal(predictor.rollout(STARTS[1], CONTROLS)[1][1], alone)
    np.testing.assert_array_equal(predictor.rollout(STARTS, CONTROLS[1])[1][1], alone)
    assert predictor.rollout(STARTS, CONTROLS[:, :0])[1].shape == (4, 0, 2, 2)


def test_a_bad_step_spoils_the_later_steps_and_no_other_rollout(predictor):
    controls = CONTROLS.copy()
    controls[1, 5] = np.nan
    mean, covariance, status = predictor.rollout(STARTS, controls, True)
    assert status[1].tolist() == [0] * 5 + [Status.NOT_FINITE] * 7 and not status[[0, 2, 3]].any()
    assert np.isnan(mean[1, 5:]).all() and (covariance[1, 5:] == np.diag([np.inf] * 2)).all()
    assert np.isfinite(covariance[status == 0]).all()


def test_a_rollout_that_diverges_ends_as_not_finite():
    doubling = Dense(sources=(dropout(Input(size=2)),), weight=np.eye(2), bias=np.zeros(2))
    mean, covariance, status = edgemp.compile(bundle_of(doubling)).rollout([1, 1], np.zeros((200, 0)), delta=True)
    np.testing.assert_allclose(mean[9], [1024, 1024])
    assert np.isfinite(covariance[status == 0]).all() and status[-1] == Status.NOT_FINITE


def test_a_step_outside_the_data_flags_the_steps_that_build_on_it(bundle):
    controls = CONTROLS[0].copy()
    controls[2] = 9
    status = edgemp.compile(with_persistent_errors(bundle)).rollout(STARTS[0], controls)[2]
    assert status.tolist() == [0] * 2 + [Status.INPUT_OUT_OF_RANGE] * 10


def test_plain_gives_means_with_infinite_variances(model, bundle):
    mean, covariance, status = edgemp.compile(bundle, "plain").rollout(STARTS[0], CONTROLS[0])
    last = model.eval()(torch.tensor([*mean[-2], *CONTROLS[0, -1]], dtype=torch.float32))
    np.testing.assert_allclose(mean[-1], last.detach(), atol=1e-5)
    assert (covariance == np.diag([np.inf] * 2)).all() and not status.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": np.zeros(3)}, r"start has shape \(3,\)"),
        ({"controls": np.zeros(12)}, r"needs \(steps, 1\)"),
        ({"delta": np.eye(2)}, "delta must be True or False"),
        ({"controls": CONTROLS[:3]}, "4 rows, but controls has 3"),
        ({"start_covariance": [[1, 2], [2, 1]]}, "start_covariance is not positive semidefinite"),
    ],
)
def test_bad_arguments_are_named(predictor, arguments, message):
    with pytest.raises(EdgempError, match=message):
        predictor.rollout(**{"start": STARTS, "controls": CONTROLS} | arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: mlp((2, 3, 3)), "3 outputs and only 2 inputs"),
        (lambda bundle: replace(bundle, input_names=("u", "a", "b"), output_names=("a", "b")), "the first inputs"),
        (lambda bundle: replace(bundle, input_names=tuple("abu"), output_names=("b_next", "dA")), "in one order"),
        (calibrated, "Calibrate the bundle again"),
    ],
)
def test_a_bundle_that_cannot_be_rolled_out_is_refused(bundle, change, message):
    with pytest.raises(EdgempError, match=message):
        edgemp.compile(change(bundle)).rollout(STARTS, CONTROLS)
