"""Random tensors that a model draws itself, and whether one of them is a dropout mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.importers.refusals import Unsupported
from edgemp.support.arrays import Float64

Positions = NDArray[np.int64]

_SAMPLES_OF_EACH = 1_000
_SAMPLES_FOR_THE_RATE = 1_000_000


@dataclass(frozen=True)
class Noise:
    """Numbers that are each a function of one uniform draw. Any use but as a mask raises `refusal`."""

    draws: Positions
    """For each number, which of the model's draws decides it."""
    sample: Callable[[Positions, Float64], Float64]
    """The numbers at these positions (n), for each of a column of draws (samples, 1)."""
    refusal: EdgempError

    def __getitem__(self, picked: Positions) -> "Noise":
        return Noise(self.draws[picked], lambda positions, u: self.sample(picked[positions], u), self.refusal)

    def as_mask(self, taken: set[int]) -> tuple[float, Float64]:
        """The rate, and each unit's value when kept. `taken` holds the draws of earlier masks, and gains these."""
        samples = self._evenly(len(self.draws), _SAMPLES_OF_EACH)
        kept = samples[np.abs(samples).argmax(0), np.arange(len(self.draws))]
        if not ((samples == 0) | (samples == kept)).all():
            raise self.refusal
        if np.ptp((samples == 0).sum(0)):
            raise Unsupported("its mask drops units at different rates. Give each rate a dropout of its own.")
        draws = set(self.draws.tolist())
        if len(draws) < len(self.draws) or draws & taken:
            raise Unsupported(
                "its mask shares draws between units or with another layer, which has other mathematics."
                " Draw a mask of the activations' whole shape for each layer."
            )
        taken |= draws
        return float((self._evenly(1, _SAMPLES_FOR_THE_RATE) == 0).mean()), kept

    def _evenly(self, units: int, count: int) -> Float64:
        """Evenly spread draws give the distribution without sampling error."""
        with np.errstate(all="ignore"):
            return self.sample(np.arange(units), (np.arange(count)[:, None] + 0.5) / count)


def uniform(draws: Positions, refusal: EdgempError) -> Noise:
    return Noise(draws, lambda positions, u: np.broadcast_to(u, (len(u), len(positions))), refusal)


def combined(function: Callable[..., Any], operands: list[Noise | Float64]) -> Noise:
    """A unit-wise function of noise and constants."""
    first, *others = (operand for operand in operands if isinstance(operand, Noise))
    if any((other.draws != first.draws).any() for other in others):
        raise first.refusal

    def sample(positions: Positions, u: Float64) -> Float64:
        values = (each.sample(positions, u) if isinstance(each, Noise) else each[positions] for each in operands)
        return np.asarray(function(*values), np.float64)

    return Noise(first.draws, sample, first.refusal)
