"""How well each method agrees with Monte Carlo, what it costs, and which one to use."""

import math
import timeit
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from edgemp.graph.structure import SoftmaxHead
from edgemp.methods import DEFAULT_SAMPLES, MAX_SAMPLES, SINGLE_SHOTS
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float64
from edgemp.trust.moments import Predictions, Rows
from edgemp.trust.monte_carlo import MonteCarlo

MEDIAN_TOLERANCE = 0.05
P95_TOLERANCE = 0.20
MEAN_TOLERANCE = 0.20
PROBABILITY_TOLERANCE = 0.02

_P95_OVER_MEDIAN = 2.9  # of the absolute value of a Gaussian error
_TIMED_REPEATS = 5


@dataclass(frozen=True)
class Tolerance:
    """The largest errors with which a method counts as agreeing."""

    median_error: float
    p95_error: float
    mean_error: float
    probability_error: float

    @classmethod
    def against(cls, truth: MonteCarlo) -> "Tolerance":
        """Widened by the MC run's own error, which is no fault of the method."""
        sampling = truth.one_sample_error / math.sqrt(truth.masks)
        return cls(
            MEDIAN_TOLERANCE + sampling,
            P95_TOLERANCE + _P95_OVER_MEDIAN * sampling,
            MEAN_TOLERANCE + sampling,
            PROBABILITY_TOLERANCE + sampling,
        )


@dataclass(frozen=True)
class MethodScore:
    median_error: float
    p95_error: float
    """Percentiles of |std / MC's std - 1|."""
    mean_error: float
    """The median of |mean - MC's mean| / MC's std."""
    equivalent_samples: int
    """With this many samples MC has the same median error. The audit's own masks are the most that it can show."""
    cost: float
    """Time per row on this machine, in plain passes."""
    within_tolerance: bool
    apart_error: float = 0
    """Where MC's std is about 0: the 95th percentile of |std - MC's std| / the output's usual std."""
    probability_error: float | None = None
    """For a classifier: the total variation between its mean probabilities and MC's, averaged over the rows."""


@dataclass(frozen=True)
class Recommendation:
    """Keywords for `compile`. `samples` is None for a single shot."""

    method: str
    samples: int | None = None

    def __str__(self) -> str:
        return self.method if self.samples is None else f"{self.method} with {self.samples:,} samples"


def score(moments: Predictions, truth: MonteCarlo, cost: float, probability_error: float | None) -> MethodScore:
    median, p95 = np.percentile(truth.std_errors(moments), [50, 95]).tolist()
    mean = float(np.median(truth.mean_errors(moments)))
    apart = 0.0 if truth.judged.all() else float(np.percentile(truth.errors_apart(moments), 95))
    limit = Tolerance.against(truth)
    within = (
        median <= limit.median_error
        and max(p95, apart) <= limit.p95_error
        and mean <= limit.mean_error
        and (probability_error or 0) <= limit.probability_error
    )
    samples = min((truth.one_sample_error / median) ** 2, truth.masks) if median else truth.masks
    return MethodScore(median, p95, mean, max(round(samples), 1), cost, within, apart, probability_error)


def total_variation(heads: list[SoftmaxHead], mean: Float64, true_mean: Float64) -> float:
    """The probability that is given to the wrong classes, averaged over the rows, in the worst head."""

    def misplaced(head: SoftmaxHead) -> float:
        ours, true = (values[:, head.start : head.start + head.width] for values in (mean, true_mean))
        if head.log:
            ours, true = np.exp(ours), np.exp(true)
        return float(np.abs(ours - true).sum(1).mean() / 2)

    return max(map(misplaced, heads))


def seconds_per_row(predictor: Predictor, rows: Rows, batch_rows: int) -> float:
    """The best of a few batches. Rows are repeated to fill one, so that Python's share of the time stays small."""
    batch = rows.take(np.arange(batch_rows) % len(rows))
    call = partial(predictor, batch.inputs, input_variance=batch.input_variance)
    return min(timeit.repeat(call, repeat=_TIMED_REPEATS, number=1)) / batch_rows


def recommend(scores: Mapping[str, MethodScore], truth: MonteCarlo) -> Recommendation:
    """The cheapest way to be within tolerance: a single shot, or MC with enough samples."""
    # Twice the samples that just reach the tolerance, because one seed can be unlucky.
    needed = 2 * (truth.one_sample_error / MEDIAN_TOLERANCE) ** 2
    samples = min(100 * (int(needed) // 100 + 1), MAX_SAMPLES)
    sampling_cost = scores["mc"].cost * samples / DEFAULT_SAMPLES if "mc" in scores else math.inf
    for method in reversed(SINGLE_SHOTS):  # cheapest first, with no need of a clock
        if method in scores and scores[method].within_tolerance:
            return Recommendation("mc", samples) if sampling_cost < scores[method].cost else Recommendation(method)
    return Recommendation("mc", samples)
