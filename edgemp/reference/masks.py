"""The masks that the compiled `mc` draws. They are known in advance, and so is whether they drop anything."""

import math
import warnings

import numpy as np
from numpy.typing import NDArray

from edgemp.graph import draws
from edgemp.graph.layers import Dropout
from edgemp.graph.network import Network
from edgemp.methods import MAX_SAMPLES, Method

_DROPS_OF_EACH_UNIT = 10
"""With this many drops, a unit's part of the std is known to about a sixth."""
_DRAWS_AT_ONCE = 2**16


def dropped(network: Network, site: Dropout, seed: int, samples: NDArray[np.int64], salt: int = 0) -> NDArray[np.bool_]:
    """For each of the numbered `samples`, say whether each unit is dropped."""
    uniform = hashed(counters(seed, network.every(Dropout).index(site), samples, site.masks, salt)) >> 8
    return np.tile(uniform < round(site.rate * 2**24), site.width // site.masks)


def counters(seed: int, stream: int, samples: NDArray[np.int64], width: int, salt: int = 0) -> NDArray[np.uint32]:
    start = draws.stream_key(seed, stream) + (salt << 16)
    return (start + samples[:, None] * width + np.arange(width)).astype(np.uint32)


def hashed(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(multiplier)
    return bits


def warn_of_idle_dropout(network: Network, method: Method, stacklevel: int) -> None:
    """`stacklevel` is as the caller would give it to `warnings.warn`."""
    members = zip(network.members, method.shared_among(len(network.members)), strict=True)
    sites = [(member, site, own) for member, own in members for site in member.every(Dropout) if own.traits.sampled]
    if not (idle := [site for member, site, own in sites if not _ever_drops(member, site, own)]):
        return
    rate = min(site.rate for site in idle)
    enough = math.ceil(round(_DROPS_OF_EACH_UNIT / rate, 2)) * len(network.members)
    remedy = f"Use {enough:,} samples or more" if enough <= MAX_SAMPLES else "No number of samples is enough"
    where = "any dropout site" if len(idle) == len(sites) else f"{len(idle)} of {len(sites)} dropout sites"
    warnings.warn(
        f"The {method.samples:,} samples of {method.name} drop nothing at {where}, at a rate of {rate:g}, so the "
        f"variance is too small or 0. {remedy}; a single shot such as skew needs none.",
        stacklevel=stacklevel + 1,
    )


def _ever_drops(network: Network, site: Dropout, method: Method) -> bool:
    step = _DRAWS_AT_ONCE // site.width + 1
    chunks = (np.arange(start, min(start + step, method.samples)) for start in range(0, method.samples, step))
    return any(dropped(network, site, method.seed, samples).any() for samples in chunks)
