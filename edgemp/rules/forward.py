"""The forward sweep through activations and dropout. Outputs that are None are not worked out."""

from edgemp.rules.activations import Curve
from edgemp.rules.elementary import TINY
from edgemp.rules.language import Const, In, Out, fma, load, reciprocal, store, vectors


def activate(count: int, curve: Const[Curve], x: In, y: Out) -> None:
    for i in vectors(count):
        store(y, i, curve.value(load(x, i), *curve.arguments))


def activate_moments(
    count: int,
    curve: Const[Curve],
    mean_in: In,
    variance_in: In,
    mean_out: Out,
    variance_out: Out,
    slopes: Out | None,
    curvatures: Out | None,
    residuals: Out | None,
) -> None:
    """The moments of an activation whose input is taken to be normal."""
    for i in vectors(count):
        v = load(variance_in, i)
        mean, slope, curvature, residual = curve.moments(load(mean_in, i), v, *curve.arguments)
        store(mean_out, i, mean)
        store(variance_out, i, fma(slope * slope, v, residual))
        if slopes is not None:
            store(slopes, i, slope)
        if curvatures is not None:
            store(curvatures, i, curvature)
        if residuals is not None:
            store(residuals, i, residual)


def dropout_moments(
    count: int,
    rate: Const[float],
    mean: In,
    variance_in: In | None,
    variance_out: Out,
    noise: Out | None,
    skews: Out | None,
) -> None:
    """Dropout leaves the mean alone and adds noise. A skew turns the output's curvature into a slope in that noise."""
    for i in vectors(count):
        m = load(mean, i)
        power = m * m
        if variance_in is not None:
            v = load(variance_in, i)
            power += v
        added = rate / (1 - rate) * power
        store(variance_out, i, added if variance_in is None else v + added)
        if noise is not None:
            store(noise, i, added)
        if skews is not None:
            skew = (rate - 0.5) / (1 - rate) * m
            if variance_in is not None:
                skew *= fma(2.0 * v, reciprocal(power + TINY), 1.0)
            store(skews, i, skew)
