"""Plan the sums and products of rows, unit by unit, in fixed point."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from edgemp.compiler.plan.passes.fixed_point import rows as forms
from edgemp.compiler.plan.passes.fixed_point.rows import Fixed, each_row, held, narrowed, new_rows
from edgemp.compiler.plan.passes.rewriting import Rewriter
from edgemp.compiler.plan.steps import Place
from edgemp.rules.basic import units
from edgemp.rules.fitted import guard
from edgemp.rules.fixed_point import arithmetic
from edgemp.rules.fixed_point.arithmetic import NARROW_BITS


class Arithmetic:
    """It plans the integer form of one map. Each method returns None for operands that it cannot take."""

    def __init__(self, plan: Rewriter, result: Place) -> None:
        self._plan, self._result = plan, result

    def multiply_add(self, a: Any, b: Any, c: Any = None, power: int = 1) -> Fixed | None:
        """Plan a * b**power + c. Each may be a place, `b` a number, and `a` or `c` the result of another method."""
        plan = self._plan
        if isinstance(b, int | float):
            return self.multiply_add(self.scaled(a, b**power), None, c) if c else self.scaled(a, b**power)
        if power == 1 and (form := held(plan, a)) and form.is_narrow:
            a, b = b, a
        wide, added = self._wide(a), self._wide(c)
        if wide is None or (c and added is None) or (forms.is_constant(b) and b.rows > 1):
            return None
        narrow = factors = None
        if forms.is_constant(b):
            factors = forms.constant_factors(plan, f"{b.memory.name}_{power}", forms.values_of(b) ** power)
        elif b:
            narrow = _narrow(plan, b)
        rows = new_rows(plan, self._result)
        operands = wide.rows, narrow, factors, added and added.rows, rows
        each_row(plan, rows.rows, arithmetic.multiply_add, self._result.width, power if narrow else 1, *operands)
        lost_bits = max(wide.lost_bits + bool(b), added.lost_bits if added else 0) + bool(added)
        # Constant rows times one vector stay such a product when constant factors follow.
        product_of = None
        if narrow and forms.is_constant(narrow) and wide.rows.rows == 1 and not added and power == 1:
            product_of = narrow, wide
        elif factors and wide.product_of and not added:
            constant, vector = wide.product_of
            scaled = Arithmetic(plan, replace(self._result, rows=1)).multiply_add(vector, b, power=power)
            product_of = scaled and (constant, scaled)
        return Fixed(rows, lost_bits, product_of=product_of)

    def scaled(self, a: Any, factor: float, power: int = 1) -> Fixed | None:
        """Plan factor * a**power."""
        if (wide := self._wide(a)) is None:
            return None
        fraction, exponent = math.frexp(factor)
        rows = new_rows(self._plan, self._result)
        constant = round(fraction * 2**NARROW_BITS), exponent - NARROW_BITS
        source = wide.rows if power == 1 else narrowed(self._plan, a)
        each_row(self._plan, rows.rows, arithmetic.times_power, self._result.width, power, *constant, source, rows)
        return Fixed(rows, wide.lost_bits + 1)

    def dropout_noise(self, m: Place, v: Place | None, rate: float) -> Fixed | None:
        own = self.scaled(m, rate / (1 - rate), 2)
        if v is None:
            return own
        inherited = self.scaled(v, rate / (1 - rate))
        return inherited and self.multiply_add(own, None, inherited)

    def chain_rule(self, slope: Place, curvature: Place | None, own_slope: Place, own_curvature: Place) -> Fixed | None:
        first = self.multiply_add(own_curvature, slope)
        return first if first is None or curvature is None else self.multiply_add(curvature, own_slope, first, 2)

    def standardise(self, z: Place, centre: Place, scale: Place) -> Fixed | None:
        shift = forms.constant_rows(self._plan, f"{centre.memory.name}_negated", -forms.values_of(centre))
        return self.multiply_add(self.multiply_add(z, None, Fixed(shift)), scale)

    def _wide(self, value: Any) -> Fixed | None:
        if forms.is_constant(value):
            return Fixed(forms.constant_rows(self._plan, value.memory.name, forms.values_of(value)))
        form = value if isinstance(value, Fixed) else held(self._plan, value)
        return None if form is None or form.is_narrow else form


def _narrow(plan: Rewriter, place: Place) -> Place:
    form = held(plan, place)
    return form.rows if form and form.is_narrow else narrowed(plan, place)


INTEGER_FORMS: dict[object, Callable[..., Fixed | None]] = {
    units.plus: lambda fixed, a, b: fixed.multiply_add(a, None, b),
    units.times: lambda fixed, a, b: fixed.multiply_add(a, b),
    units.times_plus: lambda fixed, a, b, c: fixed.multiply_add(a, b, c),
    units.times_square: lambda fixed, a, b: fixed.multiply_add(a, b, power=2),
    units.activation_variance: lambda fixed, slope, v, residual: fixed.multiply_add(v, slope, residual, 2),
    units.dropout_noise: Arithmetic.dropout_noise,
    units.dropout_skew: lambda fixed, m, v, rate: None if v else fixed.scaled(m, (rate - 0.5) / (1 - rate)),
    units.chain_rule: Arithmetic.chain_rule,
    guard.standardise: Arithmetic.standardise,
}
"""Each of these float rules has an integer form."""
