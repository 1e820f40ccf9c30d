"""The ways to estimate the moments of a network's output."""

from dataclasses import dataclass
from numbers import Integral

from edgemp.errors import EdgempError

METHODS = ("skew", "adjoint", "diagonal", "mc", "plain")
DEFAULT_METHOD = "skew"
DEFAULT_SAMPLES = 30
MAX_SAMPLES = 1_000_000


@dataclass(frozen=True)
class Method:
    """A method and its settings. Only `mc` reads `samples` and `seed`."""

    name: str = DEFAULT_METHOD
    samples: int = DEFAULT_SAMPLES
    seed: int = 0

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise EdgempError(f"There is no method {self.name!r}. Choose from {', '.join(METHODS)}.")
        if not isinstance(self.samples, Integral) or not 2 <= self.samples <= MAX_SAMPLES:
            raise EdgempError(f"samples must be a whole number from 2 to {MAX_SAMPLES:,}, not {self.samples!r}.")
        if not isinstance(self.seed, Integral) or self.seed < 0:
            raise EdgempError(f"seed must be a whole number from 0 up, not {self.seed!r}.")
