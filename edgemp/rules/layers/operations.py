"""The operations that formulas are made of: each one's value, its slopes, and its domain.

The rule for a slope or a domain takes what it names of the operands `a` and `b`, and their `result`. Outside its domain
a value may be anything, since a flag is kept beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from edgemp.graph.operations import STEEPEST_AT
from edgemp.rules.basic import elementary, units
from edgemp.rules.basic.elementary import TINY, exponential, floor, logarithm
from edgemp.rules.language import Lanes, absolute, as_bits, fma, from_bits, maximum, minimum, reciprocal, rsqrt, select

Rule = Callable[..., Lanes]


@dataclass(frozen=True)
class OperationRules:
    value: Rule
    slopes: tuple[Rule | float, ...]
    """There is a slope in each operand. A jump counts as flat."""
    outside: Rule | None = None
    """This gives 1 for operands outside the domain, and otherwise 0."""


def larger(a: Lanes, b: Lanes) -> Lanes:
    return fma(0.0, a, maximum(a, b))  # The product lets a NaN through.


def smaller(a: Lanes, b: Lanes) -> Lanes:
    return fma(0.0, a, minimum(a, b))


def exceeds(a: Lanes, b: Lanes) -> Lanes:
    return select(a > b, 1.0, 0.0)


def equal(a: Lanes, b: Lanes | float) -> Lanes:
    return select(absolute(a - b) > 0.0, 0.0, 1.0)


def where(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return select(absolute(condition) > 0.0, a, b)


def sign(x: Lanes) -> Lanes:
    return select(x > 0.0, 1.0, select(x < 0.0, -1.0, x))


def nearest_even(x: Lanes) -> Lanes:
    below = floor(x)
    odd = fma(-2.0, floor(0.5 * below), below)
    return below + select(x - below > 0.5, 1.0, select(x - below < 0.5, 0.0, odd))


def remainder(a: Lanes, b: Lanes) -> Lanes:
    """The divisor is split in two, so that its products with a quotient of up to 4,096 are exact."""
    size = absolute(b)
    high = from_bits(as_bits(size) & 0xFFFFF000)
    x = select(b < 0.0, -a, a)
    quotient = floor(x * reciprocal(size))
    rest = fma(-quotient, size - high, fma(-quotient, high, x))
    rest = select(rest < 0.0, rest + size, select(rest < size, rest, rest - size))
    rest = minimum(size, maximum(0.0, rest))
    return select(b < 0.0, -rest, rest)


def inverse(a: Lanes) -> Lanes:
    return reciprocal(a)


def root(x: Lanes) -> Lanes:
    return x * rsqrt(maximum(TINY, x))


def log(x: Lanes) -> Lanes:
    return fma(0.0, x, logarithm(x))  # An overflow must not pass for a number.


def log1p(x: Lanes) -> Lanes:
    return select(absolute(x) < 0.5, elementary.log_one_plus(x), log(1.0 + x))


def power(a: Lanes, b: Lanes) -> Lanes:
    return select(a > 0.0, exponential(b * log(a)), equal(b, 0.0) + a)


def first_operand(a: Lanes) -> Lanes:
    return a


def second_operand(b: Lanes) -> Lanes:
    return b


def first_chosen(result: Lanes, b: Lanes) -> Lanes:
    return 1.0 - equal(result, b)


def second_chosen(result: Lanes, b: Lanes) -> Lanes:
    return equal(result, b)


def expm1_slope(a: Lanes) -> Lanes:
    return exponential(a)


def inverse_slope(result: Lanes) -> Lanes:
    return -result * result


def root_slope(a: Lanes) -> Lanes:
    return 0.5 * rsqrt(maximum(STEEPEST_AT, a))


def log1p_slope(a: Lanes) -> Lanes:
    return reciprocal(1.0 + a)


def base_slope(a: Lanes, b: Lanes) -> Lanes:
    return b * exponential((b - 1.0) * logarithm(maximum(STEEPEST_AT, a)))


def exponent_slope(result: Lanes, a: Lanes) -> Lanes:
    return result * logarithm(maximum(STEEPEST_AT, a))


def divisor_slope(result: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return nearest_even((result - a) * reciprocal(b))


def rise_slope(a: Lanes, b: Lanes) -> Lanes:
    return b * reciprocal(fma(a, a, fma(b, b, STEEPEST_AT)))


def run_slope(a: Lanes, b: Lanes) -> Lanes:
    return -rise_slope(b, a)


def is_zero(a: Lanes) -> Lanes:
    return equal(a, 0.0)


def is_negative(a: Lanes) -> Lanes:
    return select(a < 0.0, 1.0, 0.0)


def outside_log(a: Lanes) -> Lanes:
    return select(a > 0.0, 0.0, 1.0)


def outside_log1p(a: Lanes) -> Lanes:
    return select(a > -1.0, 0.0, 1.0)


def outside_power(a: Lanes, b: Lanes) -> Lanes:
    return select(a > 0.0, 0.0, is_negative(minimum(a, b)))


def outside_remainder(b: Lanes) -> Lanes:
    return is_zero(b)


OPERATIONS = {
    "add": OperationRules(units.plus, (1.0, 1.0)),
    "multiply": OperationRules(units.times, (second_operand, first_operand)),
    "maximum": OperationRules(larger, (first_chosen, second_chosen)),
    "minimum": OperationRules(smaller, (first_chosen, second_chosen)),
    "expm1": OperationRules(elementary.exp_minus_one, (expm1_slope,)),
    "reciprocal": OperationRules(inverse, (inverse_slope,), is_zero),
    "sqrt": OperationRules(root, (root_slope,), is_negative),
    "log": OperationRules(log, (inverse,), outside_log),
    "log1p": OperationRules(log1p, (log1p_slope,), outside_log1p),
    "power": OperationRules(power, (base_slope, exponent_slope), outside_power),
    "sign": OperationRules(sign, (0.0,)),
    "floor": OperationRules(floor, (0.0,)),
    "round": OperationRules(nearest_even, (0.0,)),
    "remainder": OperationRules(remainder, (1.0, divisor_slope), outside_remainder),
    "atan2": OperationRules(elementary.angle, (rise_slope, run_slope)),
    "greater": OperationRules(exceeds, (0.0, 0.0)),
    "equal": OperationRules(equal, (0.0, 0.0)),
    "where": OperationRules(where, ()),  # It chooses among slopes and flags as it does among values.
}
