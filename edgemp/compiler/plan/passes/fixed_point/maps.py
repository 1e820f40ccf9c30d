"""Choose the integer form of each map and sum whose operands are held in fixed point."""

from dataclasses import replace
from typing import Any

from edgemp.compiler.language.translate import Rule
from edgemp.compiler.plan.passes.fixed_point import activations
from edgemp.compiler.plan.passes.fixed_point import rows as forms
from edgemp.compiler.plan.passes.fixed_point.arithmetic import INTEGER_FORMS, Arithmetic
from edgemp.compiler.plan.passes.fixed_point.rows import Fixed, each_row, held, narrowed
from edgemp.compiler.plan.passes.rewriting import Rewriter
from edgemp.compiler.plan.steps import Call, Map, Place, Sum, places
from edgemp.rules.activations import piecewise
from edgemp.rules.basic import units
from edgemp.rules.fitted import correction, guard
from edgemp.rules.fixed_point import arithmetic, rough

_MOST_LOST_BITS = 8
_ROUGH: dict[Rule, Rule] = {
    correction.per_noise: rough.rough_per_noise,
    correction.bend: rough.rough_bend,
    correction.add_share: rough.rough_add_share,
    correction.std_factor: rough.rough_std_factor,
}


def expand_map(plan: Rewriter, step: Map) -> None:
    """The float rule stays beside a cheap integer one, since floats keep values of any size."""
    if step.rule is units.times and all(map(forms.is_constant, step.operands)):
        _hold_weight_rows(plan, step)
    elif _is_all_fixed(plan, step.operands):
        if step.rule in (piecewise.leaky_relu, piecewise.leaky_relu_moments) and isinstance(step.operands[-1], float):
            _leaky_relu(plan, step, step.operands[-1])
            return
        if activations.expand(plan, step):
            return
        integer_form = INTEGER_FORMS.get(step.rule)
        if form := integer_form and integer_form(Arithmetic(plan, step.writes[0]), *step.operands):
            forms.hold(plan, step.writes[0], form)
    plan.steps.append(replace(step, rule=_ROUGH.get(step.rule, step.rule)))


def _hold_weight_rows(plan: Rewriter, step: Map) -> None:
    """A last layer's slopes are its int8 weights times a column of scales, so they are worked out in advance."""
    weights, scales = places(step.operands)
    if weights.memory.element == "int8" and scales.is_column:
        values = forms.values_of(weights) * forms.values_of(scales).T
        rows = forms.constant_rows(plan, weights.memory.name, values, is_narrow=True)
        forms.hold(plan, step.writes[0], Fixed(rows, is_narrow=True))


def _leaky_relu(plan: Rewriter, step: Map, leak: float) -> None:
    """It is a mixture of ReLU and its input."""
    x, bend = step.operands[0], 1 - leak
    like, has_moments = step.writes[0], len(step.writes) > 1
    leaked, *of_relu = (plan.storage.buffer("relu", like.width, like.rows) for _ in range(len(step.writes) + 1))
    plan.read.update(own.memory for own, result in zip(of_relu, step.writes, strict=True) if result.memory in plan.read)
    expand_map(plan, Map(piecewise.relu_moments if has_moments else piecewise.relu, step.operands[:-1], of_relu))
    expand_map(plan, Map(units.times, (x, leak), [leaked]))
    expand_map(plan, Map(units.times_plus, (of_relu[0], bend, leaked), step.writes[:1]))
    if has_moments:
        leaks = plan.storage.filled("leak", leak, like.width)
        expand_map(plan, Map(units.times_plus, (of_relu[1], bend, leaks), step.writes[1:2]))
        expand_map(plan, Map(units.times, (of_relu[2], bend), step.writes[2:3]))
        expand_map(plan, Map(units.times, (of_relu[3], bend**2), step.writes[3:]))


def expand_sum(plan: Rewriter, step: Sum) -> None:
    first, second, *_ = *step.operands, None
    if not isinstance(first, Place) or not (form := held(plan, first)):
        plan.steps.append(step)
    elif step.rule is units.add_product and second == 1.0 and not step.adds:
        each_row(plan, first.rows, arithmetic.sum_to_float, narrowed(plan, first, "upwards"), step.column)
    elif step.rule is units.add_noise and isinstance(second, Place) and held(plan, second) and second.rows == 1:
        noise = narrowed(plan, second, "upwards")
        sums = plan.derived(first, noise, lambda: _gathered(plan, first, form, noise))
        plan.call(arithmetic.deliver_sums, first.rows, step.adds, sums, step.column)
    else:
        plan.steps.append(step)


def expand_call(plan: Rewriter, step: Call) -> None:
    """Of the rules that have their own loops, only the guard's distances have an integer form."""
    given: Any = step.arguments
    if step.rule is guard.cluster_distances and (form := held(plan, given["projected"])):
        sizes = given["clusters"], given["rank"], (31 - given["rank"].bit_length()) // 2
        plan.call(arithmetic.fixed_cluster_distances, *sizes, form.rows, given["distances"])
    else:
        plan.steps.append(step)


def _gathered(plan: Rewriter, slopes: Place, form: Fixed, noise: Place) -> Place:
    sums, shift = replace(plan.storage.buffer("sums", slopes.rows), is_column=True), (slopes.width - 1).bit_length()
    rows = forms.squared_constant(plan, form.rows) if form.is_narrow else form.rows
    each_row(plan, slopes.rows, arithmetic.gather_noise, slopes.width, shift, form.is_narrow, rows, noise, sums)
    return sums


def _is_all_fixed(plan: Rewriter, operands: tuple[object, ...]) -> bool:
    computed = [held(plan, place) for place in places(operands) if not forms.is_constant(place)]
    is_whole = all(not place.is_column and place.size == place.memory.size for place in places(operands))
    return is_whole and bool(computed) and all(form and form.lost_bits <= _MOST_LOST_BITS for form in computed)
