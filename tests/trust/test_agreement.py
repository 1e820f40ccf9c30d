import numpy as np
import pytest

from edgemp.graph.structure import SoftmaxHead
from edgemp.trust.agreement import MethodScore, Recommendation, recommend, score, total_variation
from edgemp.trust.moments import Predictions
from edgemp.trust.monte_carlo import BATCHES, MonteCarlo


@pytest.fixture(scope="module")
def gaussian_run():
    batches = np.random.default_rng(0).normal(size=(BATCHES, 200, 500, 1))
    return MonteCarlo([Predictions(batch.mean(axis=0), batch.var(axis=0, ddof=1)) for batch in batches], 200)


def test_the_convergence_of_a_gaussian_is_the_textbooks(gaussian_run):
    # A std from n samples has a relative standard error of 1 / sqrt(2 n), and the median error is 0.6745 of that.
    assert gaussian_run.one_sample_error == pytest.approx(0.6745 / np.sqrt(2), rel=0.05)


@pytest.mark.parametrize(
    ("agreeing", "skew_cost", "expected"),
    [
        ({"adjoint", "skew"}, 4, Recommendation("adjoint")),
        ({"skew"}, 4, Recommendation("skew")),
        ({"skew"}, 400, Recommendation("mc", 200)),
        ({"mc"}, 4, Recommendation("mc", 200)),
    ],
)
def test_the_cheapest_way_to_agree_is_recommended(gaussian_run, agreeing, skew_cost, expected):
    costs = {"diagonal": 2, "adjoint": 3, "skew": skew_cost, "mc": 15}
    scores = {name: MethodScore(0, 0, 0, 1, cost, name in agreeing) for name, cost in costs.items()}
    assert recommend(scores, gaussian_run) == expected


@pytest.mark.parametrize(("claimed", "agrees"), [(0.01, True), (0.5, False)])
def test_entries_without_spread_are_judged_apart_against_the_usual_std(claimed, agrees):
    true_std, std = (np.repeat([[2.0], [2 * small]], [70, 30], axis=0) for small in (1e-4, claimed))
    truth = MonteCarlo([Predictions(0 * std, true_std**2)] * BATCHES, 200)
    result = score(Predictions(0 * std, std**2), truth, 1, None)
    assert (result.p95_error, result.apart_error) == pytest.approx((0, claimed - 1e-4))
    assert result.within_tolerance == agrees


@pytest.mark.parametrize("form", [np.log, np.array])
def test_total_variation_is_the_misplaced_probability(form):
    ours, true = form([[9, 0.2, 0.8], [9, 0.5, 0.5]]), form([[1, 0.3, 0.7], [1, 0.5, 0.5]])
    assert total_variation([SoftmaxHead(1, 2, form is np.log)], ours, true) == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("rows", "std_factor", "mean_shift", "agrees"),
    [
        (32, 1.8, 0, False),
        (32, 1.1, 0, False),
        (32, 1, 1, False),
        (8, 2, 0, False),
        (3, 2, 0, True),
        (32, 1.04, 0, True),
    ],
)
def test_one_bad_output_among_many_is_not_pooled_away(rows, std_factor, mean_shift, agrees):
    mean, std = np.zeros((32, 24)), np.ones((32, 24))
    baseline = MonteCarlo([Predictions(mean.copy(), std**2)] * BATCHES, 200)
    mean[:rows, 7], std[:rows, 7] = mean_shift, std_factor
    result = score(Predictions(mean, std**2), baseline, 1, None)
    assert (result.median_error, result.p95_error, result.mean_error) == (0, 0, 0)
    assert result.within_tolerance == agrees
    assert agrees or result.worst.output == 7
