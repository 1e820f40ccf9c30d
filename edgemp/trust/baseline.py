"""Score a bundle's methods, or those of a quantised copy, against one Monte Carlo run of the bundle."""

from dataclasses import replace

import numpy as np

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
from edgemp.trust.monte_carlo import MonteCarlo


class MonteCarloBaseline:
    """This samples a bundle at length. Calibrations are left out, since they change the variance on purpose."""

    def __init__(self, bundle: Bundle, rows: Rows, masks: int, seed: int, progress: Progress) -> None:
        self.rows = rows
        self._bundle = bundle = replace(bundle, calibration=None)
        self._has_sensor_noise = bundle.input_variance is not None or rows.input_variance is not None
        _, self._heads = split_softmax(bundle.network)
        self.monte_carlo = MonteCarlo.run(as_judged(bundle, self._has_sensor_noise), rows, masks, seed, progress)
        """This is the run that stds are compared with. For a classifier it is of the logits."""
        of_outputs = MonteCarlo.run(bundle, rows, masks, seed, progress) if self._heads else self.monte_carlo
        self.output_moments = of_outputs.moments
        """For a classifier these are of the probabilities."""

    def score(self, bundle: Bundle, method: Method) -> tuple[Predictions, MethodScore]:
        """Run the compiled method on the baseline's rows, and score it. The score's cost is in seconds."""
        bundle = replace(bundle, calibration=None)
        predictor = Predictor(as_judged(bundle, self._has_sensor_noise), method)
        moments = self.rows.through(predictor)
        if not method.traits.uncertain:  # Giving no std counts as being 100% off.
            moments = replace(moments, variance=np.zeros_like(moments.mean))
        if bundle.network is not self._bundle.network:  # Quantising moves the biases, to make up for the weights.
            moved = self._offsets(bundle) - self._offsets(self._bundle)
            moments = replace(moments, mean=moments.mean + moved)
        probability_error = None
        if self._heads:
            predictor = Predictor(bundle, method)
            probabilities = self.rows.through(predictor).mean
            probability_error = total_variation(self._heads, probabilities, self.output_moments.mean)
        seconds = seconds_per_row(predictor, self.rows)
        return moments, score(moments, self.monte_carlo, seconds, probability_error)

    def _offsets(self, bundle: Bundle) -> Float64:
        """Return what `as_judged` takes off the outputs."""
        whole, _ = split_softmax(bundle.network)
        judged = as_judged(bundle, self._has_sensor_noise).network
        inputs, starts = self.rows.inputs, self.rows.starts
        return reference.plain(whole, inputs, starts) - reference.plain(judged, inputs, starts)
