"""Score a bundle's methods, or those of a rounded copy, against one Monte Carlo run of the bundle."""

from dataclasses import replace

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.graph.structure import split_softmax
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float64
from edgemp.support.progress import Progress
from edgemp.trust.agreement import MethodScore, score, seconds_per_row, total_variation
from edgemp.trust.judging import as_judged
from edgemp.trust.moments import Predictions, Rows
from edgemp.trust.monte_carlo import MonteCarlo, affordable_rows

DEFAULT_MASKS = 10_000


class Yardstick:
    def __init__(self, bundle: Bundle, rows: Rows, masks: int, seed: int, progress: Progress) -> None:
        """Its bundles are uncalibrated."""
        self.rows, self._bundle = rows, bundle
        self._is_noisy = bundle.input_variance is not None or rows.input_variance is not None
        _, self._heads = split_softmax(bundle.network)
        self.truth = MonteCarlo.run(as_judged(bundle, self._is_noisy), rows, masks, seed, progress)
        # The findings are about the outputs themselves, and so are a classifier's probabilities.
        self.own_truth = MonteCarlo.run(bundle, rows, masks, seed, progress) if self._heads else self.truth

    def score(self, bundle: Bundle, method: Method) -> tuple[Predictions, MethodScore]:
        """The cost is still in seconds."""
        predictor, probability_error = Predictor(as_judged(bundle, self._is_noisy), method), None
        moments = self.rows.through(predictor)
        if bundle.network is not self._bundle.network:  # rounding moves the biases, to make up for the weights
            moments = replace(moments, mean=moments.mean + (self._offsets(bundle) - self._offsets(self._bundle)))
        if self._heads:
            predictor = Predictor(bundle, method)
            means = self.rows.through(predictor).mean, self.own_truth.moments.mean
            probability_error = total_variation(self._heads, *means)
        seconds = seconds_per_row(predictor, self.rows, affordable_rows(bundle, DEFAULT_MASKS))
        return moments, score(moments, self.truth, seconds, probability_error)

    def _offsets(self, bundle: Bundle) -> Float64:
        """What `as_judged` takes off the outputs."""
        whole, judged = split_softmax(bundle.network)[0], as_judged(bundle, self._is_noisy).network
        return reference.plain(whole, self.rows.inputs) - reference.plain(judged, self.rows.inputs)
