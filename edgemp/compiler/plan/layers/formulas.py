"""Plan a formula term by term. The passes join the terms into one loop, and drop the slopes that nobody reads."""

from dataclasses import replace
from typing import NamedTuple

from edgemp.compiler.language.translate import signature
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.steps import Place
from edgemp.graph import draws
from edgemp.graph.layers import Formula
from edgemp.graph.operations import LIMITED, NUDGE, Term
from edgemp.rules.activations import curves
from edgemp.rules.activations.table import curve_of
from edgemp.rules.basic import boundary, units
from edgemp.rules.layers import operations
from edgemp.rules.layers.operations import OPERATIONS

MOMENTS = ["mean", "slopes", "curvatures", "residuals"]


class _Value(NamedTuple):
    place: Place
    slopes: dict[int, Place | float]
    """It has a slope in each source that it depends on."""
    outside: Place | None = None
    """This is 1 where the value comes from outside a domain."""


def evaluate(builder: PlanBuilder, formula: Formula, sources: list[Place]) -> tuple[Place, list[Place]]:
    """Plan the formula's value, and its slope in each source. A unit outside its domain sets the status."""
    values = [_Value(source, {index: 1.0}) for index, source in enumerate(sources)]
    for index, row in enumerate(formula.constants):
        values.append(_Value(builder.constant(f"{builder.label(formula)}_constant{index + 1}", row), {}))
    for term in formula.terms:
        values.append(_term(builder, term, [values[at] for at in term.operands]))
    value, slopes, outside = values[-1]
    results = [value, *(slopes.get(index, 0.0) for index in range(len(sources)))]
    # The padding may lie outside a domain, and a slope may be a mere number.
    live, limited = builder.filled("live", 1, formula.width), any(term.kind in LIMITED for term in formula.terms)
    value, *kept = (
        each if isinstance(each, Place) and not limited else builder.map("kept", operations.where, live, each, 0.0)
        for each in results
    )
    if outside and not formula.is_curve:
        builder.check(boundary.check_domain, outside.rows, outside.width, outside.stride, outside)
    return value, kept


def integrate(builder: PlanBuilder, curve: Formula, mean: Place, variance: Place | None) -> list[Place]:
    """Plan a curve's mean, slope, curvature and residual, or without a variance its value and slope."""
    mean = builder.map("nudged", units.plus, mean, -NUDGE)
    value, [slopes] = evaluate(builder, curve, [mean])
    if variance is None:
        return [value, slopes]
    points = builder.constant("curve_points", draws.CURVE_POINTS, pad=False)
    lift, first, second, power = (
        builder.zeros(role, value.width, value.rows) for role in ("lift", "first", "second", "power")
    )
    with builder.repeat("point", points.rows) as index:
        point = points.row(index)
        at = builder.map("at", curves.curve_point, mean, variance, replace(point, width=1, is_column=True))
        values, _ = evaluate(builder, curve, [at])
        builder.call(curves.add_point, values.size, point, values, value, lift, first, second, power)
    return builder.map_several(MOMENTS, curves.curve_moments, mean, variance, value, slopes, lift, first, second, power)


def _term(builder: PlanBuilder, term: Term, operands: list[_Value]) -> _Value:
    if term.kind == "where":
        return _chosen(builder, *operands)
    places, flags = [each.place for each in operands], [each.outside for each in operands]
    if rules := OPERATIONS.get(term.kind):
        value = builder.map("term", rules.value, *places)
        named = {"result": value, "a": places[0], "b": places[-1]}

        def mapped(role: str, rule: operations.Rule) -> Place:
            return builder.map(role, rule, *(named[name] for name in signature(rule).parameters))

        partials = [mapped("partial", each) if callable(each) else each for each in rules.slopes]
        flags.append(rules.outside and mapped("outside", rules.outside))
    else:
        activation = curve_of(term.kind, term.parameters)
        value = builder.map("term", activation.value, *places, *activation.arguments)
        partials = [builder.map_several(MOMENTS, activation.moments, *places, 0.0, *activation.arguments)[1]]
    slopes: dict[int, Place | float] = {}
    for operand, partial in zip(operands, partials, strict=True):
        for source, slope in operand.slopes.items() if partial else ():
            slopes[source] = _times_plus(builder, partial, slope, slopes.get(source, 0.0))
    return _Value(value, slopes, _either(builder, flags))


def _chosen(builder: PlanBuilder, condition: _Value, a: _Value, b: _Value) -> _Value:
    """Nothing of the side that is not chosen comes through, not even a NaN."""

    def choose(role: str, left: Place | float, right: Place | float) -> Place:
        return builder.map(role, operations.where, condition.place, left, right)

    slopes: dict[int, Place | float] = {
        source: choose("slopes", a.slopes.get(source, 0.0), b.slopes.get(source, 0.0)) for source in a.slopes | b.slopes
    }
    outside = (a.outside or b.outside) and choose("outside", a.outside or 0.0, b.outside or 0.0)
    return _Value(choose("chosen", a.place, b.place), slopes, _either(builder, [condition.outside, outside]))


def _times_plus(builder: PlanBuilder, a: Place | float, b: Place | float, c: Place | float) -> Place | float:
    if isinstance(a, Place) or isinstance(b, Place) or isinstance(c, Place):
        return builder.map("slopes", units.times_plus, a, b, c)
    return a * b + c


def _either(builder: PlanBuilder, flags: list[Place | None]) -> Place | None:
    result = None
    for flag in filter(None, flags):
        result = builder.map("outside", units.plus, result, flag) if result else flag
    return result
