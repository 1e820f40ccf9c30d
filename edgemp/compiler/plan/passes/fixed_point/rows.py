"""Places that hold rows in fixed point, and the steps that convert to and from them."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from edgemp.compiler.language import ir, operators
from edgemp.compiler.language.translate import Rule
from edgemp.compiler.plan.passes.rewriting import Rewriter
from edgemp.compiler.plan.steps import Place
from edgemp.rules.fixed_point import arithmetic
from edgemp.rules.fixed_point.arithmetic import EXPONENT, HEAD, NARROW_BITS
from edgemp.support.arrays import Table

Rounding = Literal["nearest", "upwards"]

_WIDE_BITS = 30
_LOWEST_EXPONENT = -400


class Fixed(NamedTuple):
    """This holds the values of a place of floats as whole numbers."""

    rows: Place
    lost_bits: int = 0
    """Each step leaves room for its largest result, so a long chain of them loses precision."""
    is_narrow: bool = False
    product_of: "tuple[Place, Fixed] | None" = None
    """It may be constant narrow rows times one vector. Narrowing that vector is then far less work."""


def held(plan: Rewriter, value: object) -> Fixed | None:
    """Return a place's values in fixed point, if integer steps have found them."""
    return plan.forms.get((value, Fixed)) if isinstance(value, Place) else None


def hold(plan: Rewriter, place: Place, form: Fixed) -> None:
    plan.forms[place, Fixed] = form


def new_rows(plan: Rewriter, like: Place) -> Place:
    return plan.storage.buffer(f"{like.memory.role}_fixed", HEAD + like.width, like.rows, "int32")


def each_row(plan: Rewriter, rows: int, rule: Rule, *arguments: object) -> None:
    """Call a rule on each row of its places. A single row stands for any number, and a column gives one value."""

    def at_row(value: object, row: int) -> object:
        if not isinstance(value, Place) or rows == 1:
            return value
        if value.is_column:
            return value + row
        return value.row(row) if value.rows > 1 else value

    with plan.repeat("fixed_row", rows) as row:
        plan.call(rule, *(at_row(value, row) for value in arguments))


def give_floats(plan: Rewriter, place: Place, form: Fixed) -> None:
    """Hold a new place in both forms. Pruning removes whichever is not read."""
    hold(plan, place, form)
    each_row(plan, place.rows, arithmetic.to_floats, place.width, form.rows, place)


def narrowed(
    plan: Rewriter, place: Place, rounding: Rounding = "nearest", bits: int = NARROW_BITS, by_mass: bool = False
) -> Place:
    """Return a place's values as narrow rows, from whichever form they are held in. `arithmetic.narrow` says more."""

    def from_floats() -> Place:
        rows = new_rows(plan, place)
        each_row(plan, place.rows, arithmetic.from_floats, place.width, place, rows)
        return rows

    def narrow() -> Place:
        rows = new_rows(plan, place)
        if form and form.product_of and rounding == "nearest" and not by_mass:
            constant, vector = form.product_of
            factors = new_rows(plan, replace(place, rows=1))
            plan.call(arithmetic.narrow, place.width, NARROW_BITS, False, False, vector.rows, factors)
            each_row(plan, place.rows, arithmetic.narrow_product, place.width, bits, constant, factors, rows)
        else:
            wide = form.rows if form else plan.derived(place, "from floats", from_floats)
            each_row(plan, place.rows, arithmetic.narrow, place.width, bits, by_mass, rounding == "upwards", wide, rows)
        return rows

    form = held(plan, place)
    return plan.derived(place, (rounding, bits, by_mass), narrow)


def is_constant(value: object) -> bool:
    return isinstance(value, Place) and isinstance(value.memory, ir.Constant) and value.start is operators.ZERO


def values_of(constant: Place) -> Table:
    assert isinstance(constant.memory, ir.Constant)
    return constant.memory.values.reshape(constant.rows, -1)[:, : constant.width].astype(np.float64)


def constant_rows(plan: Rewriter, name: str, values: Table, *, is_narrow: bool = False) -> Place:
    """Store rows in fixed point among the weights."""
    peaks = np.abs(values).max(1, keepdims=True)
    exponents = np.where(peaks > 0, np.frexp(peaks)[1] - (NARROW_BITS if is_narrow else _WIDE_BITS), _LOWEST_EXPONENT)
    digits = np.trunc(np.ldexp(values, -exponents))
    table = np.hstack([exponents, np.zeros_like(exponents), digits])
    return plan.storage.constant(f"{name}_fixed", table, element="int16" if is_narrow else "int32")


def squared_constant(plan: Rewriter, rows: Place) -> Place:
    table = values_of(rows)
    values = np.ldexp(table[:, HEAD:], table[:, [EXPONENT]].astype(int))
    return constant_rows(plan, f"{rows.memory.name}_squared", values**2, is_narrow=True)


def constant_factors(plan: Rewriter, name: str, values: Table) -> Place:
    """Each has its own shift, as `multiply_add` reads them."""
    fractions, exponents = np.frexp(values.ravel())
    largest = exponents[fractions != 0].max(initial=_LOWEST_EXPONENT)
    digits = np.rint(np.ldexp(fractions, NARROW_BITS))
    words = 256 * digits + np.clip(largest - exponents, 0, 31)
    return plan.storage.constant(f"{name}_factors", np.r_[largest - NARROW_BITS, 0, words], element="int32")
