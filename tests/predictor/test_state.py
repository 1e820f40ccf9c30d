"""The predictor's calls on a model with a state."""

import pickle

import numpy as np
import pytest
import torch
from numba import njit

import edgemp
from edgemp import EdgempError, Status, reference
from edgemp.methods import Method
from tests.networks import mlp
from tests.recurrent import Observer, drifting_run, stateful

MODEL, RUN = Observer(ahead=0.1), drifting_run(30, seed=3)
BUNDLE = stateful(MODEL)


@pytest.fixture(scope="module")
def predictor():
    return edgemp.compile(BUNDLE, threads=2)


def test_plain_follows_pytorch_and_starts_each_run_of_a_log_afresh():
    runs = [RUN, drifting_run(9, seed=4)]
    wanted = np.vstack([MODEL.eval()(torch.tensor(run)).detach() for run in runs])
    np.testing.assert_allclose(edgemp.compile(BUNDLE, "plain")(edgemp.Log(runs))[0], wanted, atol=1e-5)


def test_steps_equal_a_whole_run_and_one_that_is_not_finite_changes_nothing(predictor):
    state, (means, variances) = predictor.new_state(), np.zeros((2, len(RUN), 2), np.float32)
    for x, mean, variance, bad in zip(RUN, means, variances, [np.nan, np.inf, 3e38] * 10, strict=True):
        before = state.tobytes()
        assert predictor.step_into(np.full_like(x, bad), mean, variance, state) == Status.NOT_FINITE
        assert state.tobytes() == before and np.isnan(mean).all() and np.isposinf(variance).all()
        assert predictor.step_into(x, mean, variance, state) == 0
    np.testing.assert_array_equal([means, variances], predictor(RUN))


def test_a_run_keeps_its_state_across_the_chunks_that_it_is_cut_into(predictor, monkeypatch):
    whole = predictor(RUN)
    monkeypatch.setattr(predictor._batches, "_chunk_rows", 16)
    np.testing.assert_array_equal(predictor(RUN), whole)


def test_the_covariance_of_a_run_is_the_references(predictor):
    wanted = reference.expected(BUNDLE, RUN, Method()).covariance
    np.testing.assert_allclose(predictor.covariance(RUN)[1], wanted, atol=0.002 * wanted.max())


def test_the_kernel_steps_inside_a_compiled_loop(predictor):
    kernel = predictor.step_kernel

    @njit
    def follow(weights, workspace, run, mean, variance, state):
        for i in range(len(run)):
            kernel(weights, workspace, run[i], mean, variance, state)

    mean, variance = np.zeros((2, 2), np.float32)
    follow(predictor.weights, predictor.new_workspace(), RUN, mean, variance, predictor.new_state())
    np.testing.assert_array_equal([mean, variance], np.array(predictor(RUN))[:, -1])


def test_a_warm_copy_gives_the_same_run(predictor, warm_predictors):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predictor))(RUN), predictor(RUN))


@pytest.mark.parametrize(
    "call",
    [
        lambda predictor: predictor(RUN[0]),
        lambda predictor: predictor(RUN[:1]),
        lambda predictor: predictor.status(edgemp.Log([RUN[:1]])),
        lambda predictor: predictor(edgemp.Log([RUN[:1], RUN[1:2]])),
        lambda predictor: predictor.covariance(RUN[0]),
        lambda predictor: predictor.predict_into(RUN[0], *np.zeros((2, 2), np.float32)),
        lambda predictor: predictor.linearize(RUN),
        lambda predictor: predictor.rollout([0, 0], RUN[:, :1]),
        lambda predictor: predictor.kernel,
    ],
)
def test_a_call_that_would_forget_the_state_is_refused(predictor, call):
    with pytest.raises(EdgempError, match="step_into"):
        call(predictor)


@pytest.mark.parametrize("state", [None, np.zeros(3, np.float32), np.zeros(122)], ids=["none", "short", "float64"])
def test_a_wrong_state_is_named(predictor, state):
    with pytest.raises(EdgempError, match=r"state is .*new_state"):
        predictor.step_into(RUN[0], *np.zeros((2, 2), np.float32), state)


def test_noise_with_a_call_is_refused(predictor):
    with pytest.raises(EdgempError, match="input_variance to freeze"):
        predictor(RUN, input_variance=[0.1] * 3)


def test_a_model_without_a_state_has_no_steps():
    with pytest.raises(EdgempError, match="has none"):
        edgemp.compile(mlp()).new_state()
