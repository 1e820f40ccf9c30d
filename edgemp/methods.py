"""The ways to estimate the moments of a network's output."""

import math
from dataclasses import dataclass
from numbers import Integral

from edgemp.errors import EdgempError


@dataclass(frozen=True, kw_only=True)
class Traits:
    """These say what a method does, so that other code need not know the methods by name."""

    uncertain: bool = True
    """It gives a variance. Otherwise dropout is off, and sensor noise is ignored."""
    sampled: bool = False
    """It draws masks, instead of propagating moments."""
    correlated: bool = False
    """A backward sweep restores the correlation between units."""
    skewed: bool = False
    """That sweep also follows curvature, and the masks of a dropout on only a few inputs are enumerated."""

    @property
    def single_shot(self) -> bool:
        return self.uncertain and not self.sampled


METHODS = {
    "skew": Traits(correlated=True, skewed=True),
    "adjoint": Traits(correlated=True),
    "diagonal": Traits(),
    "mc": Traits(sampled=True),
    "plain": Traits(uncertain=False),
}
"""The single-shot methods are listed from the most thorough down, and each does all the work of the next."""

SINGLE_SHOTS = tuple(name for name, traits in METHODS.items() if traits.single_shot)
DEFAULT_METHOD = "skew"
DEFAULT_SAMPLES = 30
MAX_SAMPLES = 1_000_000


@dataclass(frozen=True)
class Method:
    """This is a method with its settings. Only a sampled method reads `samples` and `seed`."""

    name: str = DEFAULT_METHOD
    samples: int = DEFAULT_SAMPLES
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in METHODS:
            raise EdgempError(f"There is no method {self.name!r}. Choose from {', '.join(METHODS)}.")
        if not isinstance(self.samples, Integral) or not 2 <= self.samples <= MAX_SAMPLES:
            raise EdgempError(f"samples must be a whole number from 2 to {MAX_SAMPLES:,}, not {self.samples!r}.")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise EdgempError(f"seed must be a whole number from 0 up, not {self.seed!r}.")

    @property
    def traits(self) -> Traits:
        return METHODS[self.name]

    def shared_among(self, members: int) -> list["Method"]:
        """Give each member of an ensemble its own seed, and an equal part of the samples, rounded up."""
        samples = max(math.ceil(self.samples / members), 2)
        return [Method(self.name, samples, self.seed * members + index) for index in range(members)]
