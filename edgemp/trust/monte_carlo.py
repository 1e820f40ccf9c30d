"""The large Monte Carlo run that every method is judged against."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgemp.bundle import Bundle
from edgemp.compiler.numba.probe import CORES
from edgemp.graph.layers import traits_of
from edgemp.graph.structure import noisy_nodes
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float64
from edgemp.support.progress import Progress
from edgemp.trust.moments import Predictions, Rows, resolution

BATCHES = 10
"""The masks are drawn in independent batches, whose scatter shows how quickly MC converges on this network."""

_MULTIPLY_ADD_BUDGET = 6e10
_FEWEST_ROWS = 32
_MOST_ROWS = 256
_STEPS_FOR_A_ROW = 4
_MASK_STEP, _MOST_MASKS = 2_000, 10_000
_NEGLIGIBLE = 0.02  # A std below this fraction of its output's usual std counts as 0.
_THREADS = min(CORES, 8)


def affordable(bundle: Bundle, masks: int | None, *, sensor_noise: bool) -> tuple[int, int]:
    """Return how many rows can be sampled in a few seconds, and with how many masks, unless those are given."""
    network = bundle.network
    # The layers ahead of the first noise run only once.
    multiply_adds = sum(traits_of(node).multiply_adds for node in noisy_nodes(network, sensor_noise))
    samples = _MULTIPLY_ADD_BUDGET / max(multiply_adds, 1)
    # Neighbouring steps are alike, and a state's variance takes many of them to build up.
    rows_needed = _STEPS_FOR_A_ROW if network.has_state else 1
    fewest, most = rows_needed * _FEWEST_ROWS, rows_needed * _MOST_ROWS
    masks = masks or int(np.clip(samples // fewest // _MASK_STEP * _MASK_STEP, _MASK_STEP, _MOST_MASKS))
    return int(np.clip(samples / masks, fewest, most)), masks


@dataclass(frozen=True, eq=False)
class MonteCarlo:
    batches: list[Predictions]
    batch_masks: int

    @classmethod
    def run(cls, bundle: Bundle, rows: Rows, masks: int, seed: int, progress: Progress) -> "MonteCarlo":
        """Use the seeds after `seed`, so that `mc` with `seed` itself is judged on masks that it has not seen."""
        batch_masks = -(-masks // BATCHES)
        batches = []
        for batch in range(BATCHES):
            progress("Sampling Monte Carlo", batch / BATCHES)
            predictor = Predictor(bundle, Method("mc", batch_masks, seed + 1 + batch), _THREADS)
            batches.append(rows.through(predictor))
        return cls(batches, batch_masks)

    def columns(self, outputs: list[int]) -> "MonteCarlo":
        return MonteCarlo([batch.columns(outputs) for batch in self.batches], self.batch_masks)

    @property
    def masks(self) -> int:
        return len(self.batches) * self.batch_masks

    @cached_property
    def moments(self) -> Predictions:
        # Each batch's variance is unbiased, so their mean is too.
        return Predictions(
            np.mean([batch.mean for batch in self.batches], axis=0),
            np.mean([batch.variance for batch in self.batches], axis=0),
        )

    @cached_property
    def usual_std(self) -> Float64:
        """For each output, this is the upper quartile of the stds that are not rounding error."""
        columns = zip(self.moments.std.T, resolution(self.moments.mean), strict=True)
        spreads = [std[std > floor] if std.max() > floor else floor / _NEGLIGIBLE for std, floor in columns]
        return np.array([np.quantile(spread, 0.75) for spread in spreads])

    @cached_property
    def judged(self) -> NDArray[np.bool_]:
        """This marks the entries that have enough spread for a ratio to mean something."""
        return self.moments.std > np.maximum(_NEGLIGIBLE * self.usual_std, resolution(self.moments.mean))

    def std_errors(self, moments: Predictions) -> Float64:
        """Return |std / MC's std - 1|, pooled over the judged entries."""
        return self._relative(moments.std - self.moments.std)

    def mean_errors(self, moments: Predictions) -> Float64:
        """Return |mean - MC's mean| / MC's std, pooled over the judged entries."""
        return self._relative(moments.mean - self.moments.mean)

    def errors_apart(self, moments: Predictions) -> Float64:
        """Return |std - MC's std| / the output's usual std, pooled over the other entries."""
        errors: Float64 = np.abs(moments.std - self.moments.std) / self.usual_std
        return errors[~self.judged]

    @cached_property
    def one_sample_error(self) -> float:
        """MC with n samples has a median error of about this, divided by the square root of n."""
        if not self.judged.any():
            return 0.0
        batch_error = np.median(np.concatenate([self.std_errors(batch) for batch in self.batches]))
        # A batch is part of the whole that it is compared with, which hides one batch's share of its scatter.
        return float(batch_error * np.sqrt(self.batch_masks / (1 - 1 / len(self.batches))))

    def _relative(self, difference: Float64) -> Float64:
        return np.abs(difference[self.judged]) / self.moments.std[self.judged]
