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
_SAMPLES_IN_ALL = 5_000_000
_SAMPLES_FOR_THE_RATE = 1_000_000


@dataclass(frozen=True)
class Noise:
    """These numbers are each a function of one uniform draw. Any use but as a mask raises `refusal`."""

    draws: Positions
    """For each number, this says which of the model's draws decides it."""
    sample: Callable[[Positions, Float64], Float64]
    """It gives the numbers at some positions (n), for each of a column of draws (samples, 1)."""
    refusal: EdgempError

    def __getitem__(self, picked: Positions) -> "Noise":
        return Noise(self.draws[picked], lambda positions, u: self.sample(picked[positions], u), self.refusal)

    def as_mask(self, taken: list[Positions]) -> tuple[float, Float64, int | None]:
        """Return the rate, each unit's value when it is kept, and the number of channels if these share their draws.

        `taken` holds the draws of earlier masks, and gains these.
        """
        draws = np.unique(self.draws)
        is_by_channel = np.array_equal(self.draws, np.resize(self.draws[: len(draws)], len(self.draws)))
        if len(self.draws) % len(draws) or not is_by_channel or any(np.isin(draws, each).any() for each in taken):
            raise Unsupported(
                "its mask shares draws with another layer, or between units that are no channel, which has other"
                " mathematics. Draw a mask for each layer, with a draw for each unit or for each channel."
            )
        units = np.arange(len(self.draws))
        samples = self._evenly(units, int(np.clip(_SAMPLES_IN_ALL // len(units), 16, _SAMPLES_OF_EACH)))
        kept = samples[np.abs(samples).argmax(0), units]
        some = units[:: 1 + len(units) * _SAMPLES_OF_EACH // _SAMPLES_IN_ALL]  # A wide mask is sampled finely in part.
        for values, their_kept in ((samples, kept), (self._evenly(some, _SAMPLES_OF_EACH), kept[some])):
            if not ((values == 0) | (values == their_kept)).all():
                raise self.refusal
            if np.ptp((values == 0).sum(0)):
                raise Unsupported("its mask drops units at different rates. Give each rate a dropout of its own.")
        taken.append(draws)
        rate = float((self._evenly(units[:1], _SAMPLES_FOR_THE_RATE) == 0).mean())
        return rate, kept, len(draws) if len(draws) < len(units) else None

    def _evenly(self, units: Positions, count: int) -> Float64:
        """Evenly spread draws give the distribution without sampling error."""
        with np.errstate(all="ignore"):
            return self.sample(units, (np.arange(count)[:, None] + 0.5) / count)


def uniform(draws: Positions, refusal: EdgempError) -> Noise:
    return Noise(draws, lambda positions, u: np.broadcast_to(u, (len(u), len(positions))), refusal)


def combined(function: Callable[..., Any], operands: list[Noise | Float64]) -> Noise:
    """Apply a unit-wise function to noise and constants."""
    first, *others = (operand for operand in operands if isinstance(operand, Noise))
    if any((other.draws != first.draws).any() for other in others):
        raise first.refusal

    def sample(positions: Positions, u: Float64) -> Float64:
        values = (each.sample(positions, u) if isinstance(each, Noise) else each[positions] for each in operands)
        return np.asarray(function(*values), np.float64)

    return Noise(first.draws, sample, first.refusal)
