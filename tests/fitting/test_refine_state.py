"""`refine` on a bundle whose noise reaches its state, against PyTorch's own masks."""

import numpy as np
import pytest

import edgemp
from edgemp import reference
from edgemp.fitting import refining
from edgemp.fitting.refining import RefineStep
from edgemp.fitting.steps import run_step
from edgemp.methods import Method
from edgemp.trust.screening import screen_for
from tests.recurrent import Observer, drifting_run, monte_carlo, stateful

MODEL = Observer(hidden=16, ahead=0.1)
LONG_RUN = drifting_run(300, seed=99)


@pytest.fixture(scope="module")
def refined(tmp_path_factory):
    bundle, runs = stateful(MODEL), [drifting_run(150, seed) for seed in range(10)]
    runs[0][40, 1], runs[1][7, 0] = 65535, np.nan
    path = tmp_path_factory.mktemp("refined") / "net.emp"
    run_step(RefineStep(most_examples=6_000), bundle, screen_for(bundle, edgemp.Log(runs))).bundle.save(path)
    return edgemp.load(path)


def test_few_directions_carry_the_covariance(refined):
    basis = refined.refinement.basis
    assert basis.rank < 16
    np.testing.assert_allclose(basis.readouts @ basis.directions.T, np.eye(basis.rank), atol=1e-3)


@pytest.mark.parametrize(("method", "limit"), [("skew", 0.03), ("diagonal", 0.08)])
def test_the_std_is_that_of_monte_carlo_and_does_not_drift(refined, method, limit):
    _, variance = monte_carlo(MODEL, LONG_RUN, samples=2000)
    found = edgemp.compile(refined, method)(LONG_RUN)[1]
    errors = np.abs(np.sqrt(found / variance) - 1)
    assert max(np.median(errors[:100]), np.median(errors[-100:])) < limit
    expected = reference.expected(refined, LONG_RUN[:20], Method(method))
    np.testing.assert_allclose(found[:20], expected.variance, rtol=0.01)


def test_a_method_that_needs_no_correction_is_no_longer_refused(refined, monkeypatch):
    monkeypatch.setattr(refining, "fit_basis", lambda *_: refined.refinement.basis)
    monkeypatch.setattr(refining, "_MOST_REPEATS", 2)
    monkeypatch.setattr(refining, "_errors", lambda *_: np.full(10, 0.01))
    monkeypatch.setattr(refining, "fit_correction", lambda *_: None)
    bundle, log = stateful(MODEL), edgemp.Log([LONG_RUN, drifting_run(300)])
    result = run_step(RefineStep(most_examples=500), bundle, screen_for(bundle, log)).bundle
    assert bundle.refusal("diagonal") and not result.refusal("diagonal")
