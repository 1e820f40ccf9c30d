"""Arithmetic on rows of whole numbers that share one exponent.

A row holds its exponent, then the sum of its values, and then the values. A wide row's values have up to 31 bits. A
narrow row's have 15, so that two of them can be multiplied, and only a narrow row's sum is filled in. No range is
fitted, so nothing is clipped.
"""

from edgemp.rules.language import Const, In, Int32In, Int32Out, Out, apart, float_bits, float_from_bits, inline

EXPONENT, SUM, HEAD = 0, 1, 2
NARROW_BITS = 15
NOT_FINITE = 2**20
"""A row with a value that is not finite gets this exponent, which no later step brings back into range."""

_ALL_ZEROS = 200  # A row of zeros has its exponent lowered by this, so that it costs no bits in a sum.
_MASS_SHIFT = 11  # The widest row can then be summed.
_HALVINGS = (16, 8, 4, 2, 1)


def bit_length(x: int) -> int:
    """x must not be negative."""
    length = 0
    for bits in _HALVINGS:
        if x >> bits != 0:
            x = x >> bits
            length += bits
    return length + x


def shift_count(count: int) -> int:
    return 0 if count < 0 else 31 if count > 31 else count


def larger(a: int, b: int) -> int:
    return a if a > b else b


def smaller(a: int, b: int) -> int:
    return a if a < b else b


@inline
def high_product(wide: int, narrow: int) -> int:
    """Return the product over 2**16, without the long multiplication that small cores lack."""
    return (wide >> 16) * narrow + (((wide & 0xFFFF) * narrow) >> 16)


@inline
def rounded_shift(x: int, count: int) -> int:
    """Small cores would take longer to load a half than to shift twice."""
    return ((x >> (count - 1)) + 1) >> 1


@apart
def from_floats(width: int, x: In, row: Int32Out) -> None:
    """Shift each float's digits to the exponent of the largest, which then has 30 bits.

    A float is its 24 digits times 2**(field - 150), and the digits go up by 6 bits, which gives the 156.
    The lowest bit is set, so that no value vanishes.
    """
    largest = 0
    for i in range(width):
        largest = larger(largest, float_bits(x[i]) & 0x7F800000)
    largest = largest >> 23
    if largest == 255:  # Such a row keeps no digits, since a NaN's sign could make a variance negative.
        largest = NOT_FINITE
    row[EXPONENT] = largest - 156
    for i in range(width):
        bits = float_bits(x[i])
        exponent = (bits >> 23) & 255
        digits = ((bits & 0x7FFFFF) | 0x800000) << 6
        size = 0 if exponent == 0 else (digits >> shift_count(largest - exponent)) | 1
        row[HEAD + i] = -size if bits < 0 else size


@apart
def to_float(value: int, exponent: int) -> float:
    """Build the float nearest to value * 2**exponent. The digits' leading 1 carries into the exponent's field."""
    size = -value if value < 0 else value
    length = bit_length(size)
    field = exponent + length + 125
    bits = 0
    if exponent > NOT_FINITE // 4:
        bits = 0x7FC00000
    elif size != 0 and field > 253:
        bits = 0x7F800000
    elif size != 0 and field >= 0:
        bits = (field << 23) + ((((size << (31 - length)) >> 6) + 1) >> 1)
    return float_from_bits(bits | ((value >> 31) << 31))


def to_floats(width: int, row: Int32In, y: Out) -> None:
    for i in range(width):
        y[i] = to_float(row[HEAD + i], row[EXPONENT])


def sum_to_float(row: Int32In, y: Out) -> None:
    y[0] = to_float(row[SUM], row[EXPONENT])


@apart
def narrow(width: int, bits: int, by_mass: Const[bool], upwards: Const[bool], wide: Int32In, row: Int32Out) -> None:
    """Round a row so that its largest value has `bits` bits or, `by_mass`, so that the sum of its sizes has.

    Variances are rounded `upwards`, so that none is lost beside a far larger one. Other values may be negative, and
    x ^ (x >> 31) gives their size to within 1.
    """
    size = 0
    for i in range(width):
        value = wide[HEAD + i]
        if not upwards:
            value ^= value >> 31
        if by_mass:
            size += (value + (2**_MASS_SHIFT - 1)) >> _MASS_SHIFT
        else:
            size |= value
    shift = bit_length(size) + (_MASS_SHIFT if by_mass else 0) - bits
    row[EXPONENT] = wide[EXPONENT] + shift - (_ALL_ZEROS if size == 0 else 0)
    total = 0
    if shift > 0:
        rounding = (1 << shift) - 1 if upwards else 1 << (shift - 1)
        for i in range(width):
            value = (wide[HEAD + i] + rounding) >> shift
            row[HEAD + i] = value
            total += value
    else:
        for i in range(width):
            value = wide[HEAD + i] << -shift
            row[HEAD + i] = value
            total += value
    row[SUM] = total


@apart
def multiply_add(
    width: int,
    power: Const[int],
    a: Int32In,
    b: Int32In | None,
    factors: Int32In | None,
    c: Int32In | None,
    y: Int32Out,
) -> None:
    """y = a * b**power * factors + c. Only `b` is narrow, and any but `a` may be left out.

    Constant factors can differ greatly in size, so each has a shift of its own in its low byte.
    """
    exponent = a[EXPONENT]
    if b is not None:
        exponent += 16 + power * b[EXPONENT] + (power - 1) * NARROW_BITS
    if factors is not None:
        exponent += 16 + factors[EXPONENT]
    if c is not None:
        common = larger(exponent, c[EXPONENT]) + 1
        shift = shift_count(common - exponent)
        c_shift = shift_count(common - c[EXPONENT])
        exponent = common
    y[EXPONENT] = exponent
    for i in range(HEAD, HEAD + width):
        value = a[i]
        if b is not None:
            other = b[i] if power == 1 else (b[i] * b[i]) >> NARROW_BITS
            value = high_product(value, other)
        if factors is not None:
            factor = factors[i]
            value = high_product(value, factor >> 8) >> (factor & 255)
        y[i] = value if c is None else (value >> shift) + (c[i] >> c_shift)


@apart
def narrow_product(width: int, bits: int, a: Int32In, b: Int32In, y: Int32Out) -> None:
    """Multiply two narrow rows into a third, whose values have at most `bits` bits."""
    shift = 2 * NARROW_BITS - bits
    y[EXPONENT] = a[EXPONENT] + b[EXPONENT] + shift
    total = 0
    for i in range(HEAD, HEAD + width):
        value = rounded_shift(a[i] * b[i], shift)
        y[i] = value
        total += value
    y[SUM] = total


@apart
def times_power(width: int, power: Const[int], digits: int, exponent: int, a: Int32In, y: Int32Out) -> None:
    """y = digits * 2**exponent * a**power, for a wide row in the first power or a narrow one in the second."""
    y[EXPONENT] = power * a[EXPONENT] + exponent + (16 if power == 1 else NARROW_BITS)
    for i in range(HEAD, HEAD + width):
        value = a[i]
        y[i] = high_product(value, digits) if power == 1 else ((value * digits) >> NARROW_BITS) * value


@apart
def gather_noise(width: int, shift: int, is_squared: Const[bool], slopes: Int32In, noise: Int32In, y: Out) -> None:
    """Sum slope**2 * noise, for narrow noise. The slopes are wide, or else narrow and squared already.

    Each term loses `shift` bits, so that the sum fits.
    """
    exponent = slopes[EXPONENT]
    if not is_squared:
        size = 0
        for i in range(HEAD, HEAD + width):
            size |= slopes[i] ^ (slopes[i] >> 31)
        excess = larger(bit_length(size) - NARROW_BITS, 0)
        exponent = 2 * (exponent + excess) + NARROW_BITS
    total = width >> 1  # This makes up for the bits that are cut off, and keeps a small sum above 0.
    for i in range(HEAD, HEAD + width):
        square = slopes[i]
        if not is_squared:
            square = square >> excess
            square = rounded_shift(square * square, NARROW_BITS)
        total += (square * noise[i]) >> shift
    y[0] = to_float(total, exponent + noise[EXPONENT] + shift)


@apart
def fixed_cluster_distances(clusters: int, rank: int, bits: int, projected: Int32In, distances: Out) -> None:
    """Each cluster's values are cut to `bits` bits of their own, so that a far cluster costs a near one nothing."""
    for cluster in range(clusters):
        own = projected + (HEAD + cluster * rank)
        size = 0
        for i in range(rank):
            size |= own[i] ^ (own[i] >> 31)
        shift = larger(bit_length(size) - bits, 1)
        total = 0
        for i in range(rank):
            value = rounded_shift(own[i], shift)
            total += value * value
        distances[cluster] = to_float(total, 2 * (projected[EXPONENT] + shift))


def deliver_sums(count: int, adds: Const[bool], sums: In, target: Out) -> None:
    for i in range(count):
        target[i] = target[i] + sums[i] if adds else sums[i]
