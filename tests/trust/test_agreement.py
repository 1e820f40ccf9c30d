import numpy as np
import pytest

from edgemp.trust.agreement import MethodScore, Recommendation, recommend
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
