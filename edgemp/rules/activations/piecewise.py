"""Activations whose moments under a normal input have a closed form."""

from edgemp.rules.activations.constants import TAIL_CUTOFF, TAIL_MEAN, TAIL_SQUARE
from edgemp.rules.basic.elementary import TINY, exp_minus_one, exponential, mills_ratio, normal_density, polynomial
from edgemp.rules.language import Const, Lanes, absolute, fma, maximum, minimum, rsqrt, select, splat

Moments = tuple[Lanes, Lanes, Lanes, Lanes]
"""These are E f(z), the slope E f'(z), the curvature E f''(z) and the residual Var f(z) - slope^2 v.

z is normal, with the mean m and the variance v.
"""

_OFF_THE_CORNER = 1e-17  # This puts m = v = 0 beyond the cutoff, where a unit is simply dead.
_ELU_SERIES_VARIANCE = 0.005


def tail_moment(t: Lanes, coefficients: Const[tuple[float, ...]]) -> Lanes:
    """Return a moment of max(z - t, 0). Its eighth root is nearly a polynomial, which saves an exponential."""
    root = (TAIL_CUTOFF - t) * polynomial(t, coefficients)
    return square(square(square(root)))


def relu(x: Lanes) -> Lanes:
    return maximum(0.0, x)


def relu_moments(m: Lanes, v: Lanes) -> Moments:
    """Work from the side of 0 that holds less of the input, so that nothing cancels in float32."""
    per_std = rsqrt(v + TINY)
    t = minimum((absolute(m) + _OFF_THE_CORNER) * per_std, TAIL_CUTOFF)
    first = tail_moment(t, TAIL_MEAN)
    second = tail_moment(t, TAIL_SQUARE)
    tail = fma(t, first, second)
    mean = fma(v * per_std, first, 0.5 * (m + absolute(m)))
    slope = select(m > 0.0, 1.0 - tail, tail)
    curvature = fma(t, tail, first) * per_std
    residual = v * fma(-tail, tail, fma(-first, first, second))
    return mean, slope, curvature, residual


def leaky_relu(x: Lanes, leak: Lanes) -> Lanes:
    return select(x > 0.0, x, leak * x)


def leaky_relu_moments(m: Lanes, v: Lanes, leak: Lanes) -> Moments:
    mean, slope, curvature, residual = relu_moments(m, v)
    bend = 1.0 - leak
    return fma(leak, m - mean, mean), fma(bend, slope, leak), bend * curvature, bend * bend * residual


def square(x: Lanes) -> Lanes:
    return x * x


def square_moments(m: Lanes, v: Lanes) -> Moments:
    return fma(m, m, v), 2.0 * m, splat(2.0), 2.0 * v * v


def clip(x: Lanes, low: Const[float], high: Const[float]) -> Lanes:
    return minimum(high, maximum(low, x))


def clip_moments(m: Lanes, v: Lanes, low: Const[float], high: Const[float]) -> Moments:
    """Use two ReLUs, mirrored so that m lies below the middle and the far one stays a small correction."""
    mirrored = m > low / 2 + high / 2
    nearer = select(mirrored, high - m, m - low)
    farther = select(mirrored, low - m, m - high)
    near_mean, near_slope, near_curvature, near_residual = relu_moments(nearer, v)
    far_mean, far_slope, far_curvature, far_residual = relu_moments(farther, v)
    near_excess = near_mean - relu(nearer)
    shared = (1.0 - near_slope) * far_slope * v - (near_excess + relu(-nearer)) * far_mean
    sign = select(mirrored, -1.0, 1.0)
    mean = fma(sign, near_excess - far_mean, clip(m, low, high))
    residual = maximum(0.0, near_residual + far_residual - 2.0 * shared)
    return mean, near_slope - far_slope, sign * (near_curvature - far_curvature), residual


def exp_moments(m: Lanes, v: Lanes) -> Moments:
    mean = exponential(fma(0.5, v, m))
    return mean, mean, mean, mean * mean * maximum(0.0, exp_minus_one(v) - v)


def elu(x: Lanes, alpha: Const[float]) -> Lanes:
    return select(x > 0.0, x, alpha * exp_minus_one(minimum(0.0, x)))


def exp_below_zero(log_mean: Lanes, distance: Lanes, density: Lanes) -> Lanes:
    """Return E[exp(k z); z < 0], from log E exp(k z), m/s + k s and the density at m/s, without overflow."""
    small_side = density * mills_ratio(absolute(distance))
    return select(distance > 0.0, small_side, exponential(log_mean) - small_side)


def elu_moments(m: Lanes, v: Lanes, alpha: Const[float]) -> Moments:
    """ELU is ReLU plus alpha times a dip, expm1(min(z, 0))."""
    ramp_mean, ramp_slope, ramp_curvature, ramp_residual = relu_moments(m, v)
    per_std = rsqrt(v + TINY)
    s = v * per_std
    t = minimum((absolute(m) + _OFF_THE_CORNER) * per_std, 15.0)
    u = select(m > 0.0, t, -t)
    density = normal_density(t)
    tail = density * mills_ratio(t)
    first = exp_below_zero(fma(0.5, v, m), u + s, density)
    second = exp_below_zero(2.0 * (m + v), fma(2.0, s, u), density)
    dip = first - select(m > 0.0, tail, 1.0 - tail)
    level = select(m > 0.0, dip, first + tail)
    dip_variance = second + tail - select(m > 0.0, 2.0 * first, 0.0) - level * level
    dip_slope = alpha * first
    curvature = fma(1 - alpha, ramp_curvature, dip_slope)
    shared = fma(alpha * dip, ramp_mean, dip_slope * ramp_slope * v)
    closed_form = ramp_residual + alpha**2 * dip_variance - dip_slope * dip_slope * v - 2.0 * shared
    # The closed form cancels for a narrow input, where the corner and the curvature are all that matter.
    bend = curvature * v
    corner = ramp_curvature * v
    series = fma(0.5 * bend, bend, (1 - alpha) ** 2 * fma(-0.5 * corner, corner, ramp_residual))
    residual = maximum(0.0, select(v < _ELU_SERIES_VARIANCE, series, closed_form))
    return fma(alpha, dip, ramp_mean), ramp_slope + dip_slope, curvature, residual
