"""Plan activations and their moments in fixed point, where their float rules would be slow."""

from typing import Any

from edgemp.compiler.plan.passes.fixed_point.rows import Fixed, each_row, give_floats, held, new_rows
from edgemp.compiler.plan.passes.rewriting import Rewriter
from edgemp.compiler.plan.steps import Map, Place
from edgemp.rules.activations import piecewise
from edgemp.rules.activations.table import curve_of
from edgemp.rules.fixed_point import curves, relu, tables

_SMOOTH_ELU = (1.0,)  # Any other has a corner, which a grid cannot follow.


def expand(plan: Rewriter, step: Map) -> bool:
    """Plan the step if it is an activation that has an integer rule, and tell whether it was."""
    x, variance, *_ = *(held(plan, operand) for operand in step.operands), None
    if x is None or x.is_narrow:
        return False
    rows, width, kind = step.writes[0].rows, step.writes[0].width, _tabulated(step)
    results = [new_rows(plan, place) for place in step.writes]
    if step.rule is piecewise.relu:
        each_row(plan, rows, relu.fixed_relu, width, x.rows, results[0])
    elif kind and len(results) == 1:
        _curve(plan, kind, step.operands[1:], x.rows, results[0], step.writes[0])
    elif variance and step.rule is piecewise.relu_moments:
        tails = plan.storage.constant("normal_tails", tables.normal_tails(), element="int16")
        operands = _roots(plan), tails, x.rows, variance.rows
        each_row(plan, rows, relu.fixed_relu_moments, width, *operands, *_wanted(plan, step, results))
    elif variance and kind and (kind != "elu" or step.operands[2:] == _SMOOTH_ELU):
        grids = tables.moment_grids(kind, _parameters(kind, step.operands[2:]))
        values = new_rows(plan, step.writes[0])
        _curve(plan, kind, step.operands[2:], x.rows, values, step.writes[0])
        constants = *tables.SHAPES[kind], _roots(plan), plan.storage.constant(f"{kind}_grids", grids, element="int16")
        moments = x.rows, variance.rows, values, *_wanted(plan, step, results)
        each_row(plan, rows, curves.fixed_curve_moments, width, *constants, *moments)
    else:
        return False
    for place, result in zip(step.writes, results, strict=True):
        give_floats(plan, place, Fixed(result, x.lost_bits + 1))
    return True


def _tabulated(step: Map) -> str | None:
    """Name the curve whose value or moments the step computes, if that curve has tables."""
    if step.rule in (piecewise.elu, piecewise.elu_moments):
        return "elu"
    for kind in tables.SHAPES:
        own = curve_of(kind, ())
        if step.rule in (own.value, own.moments) and step.operands[-1:] == own.arguments:
            return kind
    return None


def _parameters(kind: str, arguments: Any) -> tuple[float, ...]:
    return arguments if kind == "elu" else ()


def _curve(plan: Rewriter, kind: str, arguments: object, x: Place, y: Place, like: Place) -> None:
    parameters = _parameters(kind, arguments)
    exponent, cubics = tables.cubics(kind, parameters)
    table = plan.storage.constant(f"{kind}_cubics", cubics, layout=parameters, element="int32")
    each_row(plan, like.rows, curves.fixed_curve, like.width, tables.SHAPES[kind].is_ramp, exponent, table, x, y)


def _roots(plan: Rewriter) -> Place:
    return plan.storage.constant("reciprocal_roots", tables.reciprocal_roots(), element="int16")


def _wanted(plan: Rewriter, step: Map, moments: list[Place]) -> tuple[Place | None, ...]:
    """Only `skew` reads the curvature."""
    mean, slope, curvature, residual = moments
    return mean, slope, curvature if step.writes[2].memory in plan.read else None, residual
