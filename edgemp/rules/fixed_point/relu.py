"""These rules compute ReLU and its moments on rows of whole numbers, laid out as `arithmetic` describes."""

from edgemp.rules.fixed_point.arithmetic import EXPONENT, HEAD, high_product, larger, shift_count
from edgemp.rules.language import Int16In, Int32In, Int32Out, apart

FIRST_ROOT = 128
"""The table of reciprocal roots covers the whole numbers from this one to four times as much."""
TAILS_PER_STD, FARTHEST_TAIL = 64, 5

_DISTANCE_BITS = 18  # A std has at most 15, so a longer distance from the corner is beyond the table.
_HALVINGS = (8, 4, 2, 1)


@apart
def fixed_relu(width: int, x: Int32In, y: Int32Out) -> None:
    y[EXPONENT] = x[EXPONENT]
    for i in range(HEAD, HEAD + width):
        value = x[i]
        y[i] = value - (value & (value >> 31))  # This is max(value, 0) without a branch.


@apart
def fixed_relu_moments(
    width: int,
    roots: Int16In,
    tails: Int16In,
    m: Int32In,
    v: Int32In,
    mean: Int32Out,
    slope: Int32Out,
    curvature: Int32Out | None,
    residual: Int32Out,
) -> None:
    """`tails` has four numbers for each distance t = |m| / std, in units of 2**-16.

    They are P(z > t), E max(z - t, 0), the density at t, and the root of the residual over the std.
    """
    odd = v[EXPONENT] & 1
    std_exponent = (v[EXPONENT] + 2 - odd) >> 1
    common = larger(m[EXPONENT] + 1, std_exponent - 15)
    m_shift = shift_count(common - m[EXPONENT])
    excess_shift = common - (std_exponent - 16)
    exponent_gap = m[EXPONENT] - std_exponent
    mean[EXPONENT] = common
    slope[EXPONENT] = -30
    residual[EXPONENT] = v[EXPONENT]
    if curvature is not None:
        curvature[EXPONENT] = -30 - std_exponent
    for i in range(HEAD, HEAD + width):
        # The variance is shifted up by an even count, until its root has 15 bits.
        variance = larger(v[i] >> (2 - odd), 1)
        doublings = 0
        for bits in _HALVINGS:
            if variance >> (30 - 2 * bits) == 0:
                variance = variance << (2 * bits)
                doublings += bits
        per_std = roots[(variance >> 21) - FIRST_ROOT]
        # The mean's distance from the corner is brought to the std's exponent, and divided by the std.
        distance = -m[i] if m[i] < 0 else m[i]
        shift = exponent_gap + doublings
        if shift < 0:
            distance = distance >> shift_count(-shift)
        elif distance != 0:
            distance = distance << shift if distance >> shift_count(_DISTANCE_BITS - shift) == 0 else 2**_DISTANCE_BITS
        t = (distance >> 3) * per_std if distance >> _DISTANCE_BITS == 0 else 2**30  # One std is 2**26.
        is_beyond = t >= FARTHEST_TAIL << 26 or v[i] <= 0
        if is_beyond:  # The last entry is read all the same, so that the time hardly depends on the input.
            t = (FARTHEST_TAIL << 26) - 1
        # The table is read at the nearest entry, and followed from there along its slopes.
        entry = tails + ((t >> 20) << 2)
        offset = ((t >> 10) & 1023) - 512
        tail = entry[0] - ((entry[2] * offset) >> 16)
        excess = entry[1] - ((tail * offset) >> 16)
        std = ((variance >> 15) * per_std) >> 14
        # The mean is relu(m) + std * excess, the slope is P(x > 0), and the curvature is the density over the std.
        mean[i] = (larger(m[i], 0) >> m_shift) + ((std * excess) >> shift_count(excess_shift + doublings))
        slope[i] = (2**16 - tail if m[i] > 0 else tail) << 14
        root = 0 if is_beyond else entry[3]
        partial = high_product(v[i], root)
        residual[i] = high_product(partial, root)
        if curvature is not None:
            curvature[i] = (entry[2] * per_std) >> (15 - doublings)
