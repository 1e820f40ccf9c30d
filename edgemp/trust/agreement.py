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

_P95_OVER_MEDIAN = 2.9  # This is the ratio for the absolute value of a Gaussian error.
_CHANCE = 2  # A count of rows may be this many standard errors too high by chance.
_TIMED_REPEATS, _FEWEST_TIMED_ROWS = 5, 32


@dataclass(frozen=True)
class Tolerance:
    """These are the largest errors with which a method counts as agreeing."""

    median_error: float
    p95_error: float
    mean_error: float
    probability_error: float

    @classmethod
    def against(cls, baseline: MonteCarlo) -> "Tolerance":
        """Widen each limit by the Monte Carlo run's own error, which is no fault of the method."""
        sampling = baseline.one_sample_error / math.sqrt(baseline.masks)
        return cls(
            MEDIAN_TOLERANCE + sampling,
            P95_TOLERANCE + _P95_OVER_MEDIAN * sampling,
            MEAN_TOLERANCE + sampling,
            PROBABILITY_TOLERANCE + sampling,
        )


@dataclass(frozen=True)
class OutputScore:
    """One output's errors are defined as those of a `MethodScore` are."""

    output: int
    median_error: float
    p95_error: float
    mean_error: float
    apart_error: float
    within_tolerance: bool


@dataclass(frozen=True)
class MethodScore:
    """A method's errors against Monte Carlo (MC) are pooled over the rows and the outputs."""

    median_error: float
    p95_error: float
    """These two are percentiles of |std / MC's std - 1|."""
    mean_error: float
    """This is the median of |mean - MC's mean| / MC's std."""
    equivalent_samples: int
    """With this many samples MC has the same median error. The audit's own masks are the most that it can show."""
    cost: float
    """This is the time for a row on this machine, in plain passes."""
    within_tolerance: bool
    """The pooled errors are within tolerance, and so are those of each output by itself."""
    apart_error: float = 0
    """Where MC's std is about 0, this is the 95th percentile of |std - MC's std| / the output's usual std."""
    probability_error: float | None = None
    """For a classifier, this is the total variation between its mean probabilities and MC's, averaged over the rows."""
    outputs: tuple[OutputScore, ...] = ()

    @property
    def worst(self) -> OutputScore:
        """This output has the largest median error, among those that are outside tolerance if any is."""
        return max(self.outputs, key=lambda each: (not each.within_tolerance, each.median_error))


@dataclass(frozen=True)
class Recommendation:
    """These are keywords for `compile`. `samples` is None for a single shot."""

    method: str
    samples: int | None = None

    def __str__(self) -> str:
        return self.method if self.samples is None else f"{self.method} with {self.samples:,} samples"


def score(moments: Predictions, baseline: MonteCarlo, cost: float, probability_error: float | None) -> MethodScore:
    median, p95, mean, apart = _errors(moments, baseline)
    outputs = tuple(_score_output(output, moments, baseline) for output in range(moments.mean.shape[1]))
    limit = Tolerance.against(baseline)
    within = (
        median <= limit.median_error
        and max(p95, apart) <= limit.p95_error
        and mean <= limit.mean_error
        and (probability_error or 0) <= limit.probability_error
        and all(each.within_tolerance for each in outputs)
    )
    samples = min((baseline.one_sample_error / median) ** 2, baseline.masks) if median else baseline.masks
    return MethodScore(median, p95, mean, max(round(samples), 1), cost, within, apart, probability_error, outputs)


def _score_output(output: int, moments: Predictions, baseline: MonteCarlo) -> OutputScore:
    """One output has few rows, and one of many will be unlucky in them. So it must be outside beyond chance."""
    moments, baseline = moments.columns([output]), baseline.columns([output])
    limit, std_errors = Tolerance.against(baseline), baseline.std_errors(moments)
    is_outside = (
        _clearly_above(std_errors, 0.5, limit.median_error)
        or _clearly_above(np.append(std_errors, baseline.errors_apart(moments)), 0.95, limit.p95_error)
        or _clearly_above(baseline.mean_errors(moments), 0.5, limit.mean_error)
    )
    return OutputScore(output, *_errors(moments, baseline), within_tolerance=not is_outside)


def _clearly_above(errors: Float64, quantile: float, limit: float) -> bool:
    """Say whether more errors exceed the limit than chance would allow, if that quantile were at the limit."""
    expected = len(errors) * (1 - quantile)
    return bool(np.sum(errors > limit) > expected + _CHANCE * math.sqrt(expected * quantile))


def _errors(moments: Predictions, baseline: MonteCarlo) -> tuple[float, float, float, float]:
    """Return the median, 95th-percentile, mean and apart errors. Each is 0 where there are no entries to judge."""

    def percentile(errors: Float64, percent: int) -> float:
        return float(np.percentile(errors, percent)) if errors.size else 0.0

    std, mean, apart = baseline.std_errors(moments), baseline.mean_errors(moments), baseline.errors_apart(moments)
    return percentile(std, 50), percentile(std, 95), percentile(mean, 50), percentile(apart, 95)


def total_variation(heads: list[SoftmaxHead], mean: Float64, true_mean: Float64) -> float:
    """Return the probability that is given to the wrong classes, averaged over the rows, in the worst head."""

    def misplaced(head: SoftmaxHead) -> float:
        ours, true = (values[:, head.start : head.start + head.width] for values in (mean, true_mean))
        if head.log:
            ours, true = np.exp(ours), np.exp(true)
        return float(np.abs(ours - true).sum(1).mean() / 2)

    return max(map(misplaced, heads))


def seconds_per_row(predictor: Predictor, rows: Rows) -> float:
    """Time the best of a few batches. A few rows are repeated to fill one, so that Python takes little of the time."""
    batch = rows.take(np.arange(max(len(rows), _FEWEST_TIMED_ROWS)) % len(rows))
    call = partial(predictor.unchecked, batch.inputs, batch.input_variance, None)
    return min(timeit.repeat(call, repeat=_TIMED_REPEATS, number=1)) / len(batch)


def recommend(scores: Mapping[str, MethodScore], baseline: MonteCarlo) -> Recommendation:
    """Choose the cheapest way to be within tolerance: a single shot, or Monte Carlo with enough samples."""
    # This is twice the samples that just bring the slowest output within tolerance, because one seed can be unlucky.
    outputs = range(baseline.moments.mean.shape[1])
    slowest = max(baseline.columns([output]).one_sample_error for output in outputs)
    needed = 2 * (slowest / MEDIAN_TOLERANCE) ** 2
    samples = min(100 * (int(needed) // 100 + 1), MAX_SAMPLES)
    sampling_cost = scores["mc"].cost * samples / DEFAULT_SAMPLES if "mc" in scores else math.inf
    for method in reversed(SINGLE_SHOTS):  # The cheapest comes first, with no need of a clock.
        if method in scores and scores[method].within_tolerance:
            return Recommendation("mc", samples) if sampling_cost < scores[method].cost else Recommendation(method)
    return Recommendation("mc", samples)
