"""LayerNorm, alone and between a dropout and an activation (the DroQ block).

`live` is 1 in each of the `width` real units and 0 in the padding.
"""

from edgemp.rules.language import In, Lanes, Out, fma, load, maximum, rsqrt, splat, store, total, vectors


def inner_product(stride: int, left: In, right: In) -> Lanes:
    sums = splat(0.0)
    for i in vectors(stride):
        sums = fma(load(left, i), load(right, i), sums)
    return splat(total(sums))


def normaliser(width: int, stride: int, epsilon: float, live: In, mean: In, variance: In | None) -> tuple[Lanes, Lanes]:
    """The units' centre, and the reciprocal of their expected spread."""
    share = 1.0 / float(width)
    centre = inner_product(stride, mean, live) * share
    squares = splat(0.0)
    for i in vectors(stride):
        deviation = (load(mean, i) - centre) * load(live, i)
        squares = fma(deviation, deviation, squares)
    spread = splat(total(squares) * share + epsilon)
    if variance is not None:
        spread = fma(inner_product(stride, variance, live), share * (1.0 - share), spread)
    return centre, fma(0.0, spread, rsqrt(spread))  # an overflow must give NaN, not 0


def layer_norm(
    width: int,
    stride: int,
    epsilon: float,
    live: In,
    gain: In,
    shift: In,
    mean_in: In,
    variance_in: In | None,
    mean_out: Out,
    normalised: Out,
    factors: Out,
) -> None:
    """The mean of the result. `normalised` is that before gain and shift; `factors` is gain over spread."""
    centre, per_spread = normaliser(width, stride, epsilon, live, mean_in, variance_in)
    for i in vectors(stride):
        unit = (load(mean_in, i) - centre) * per_spread * load(live, i)
        store(mean_out, i, fma(load(gain, i), unit, load(shift, i)))
        store(normalised, i, unit)
        store(factors, i, load(gain, i) * per_spread)


def layer_norm_variance(
    width: int, stride: int, live: In, normalised: In, factors: In, variance_in: In, variance_out: Out
) -> None:
    """To first order, with each unit's effect on the centre and on the spread."""
    share = 1.0 / float(width)
    for i in vectors(stride):
        store(variance_out, i, load(normalised, i) * load(variance_in, i))
    constant = inner_product(stride, variance_in, live)
    linear = 2.0 * inner_product(stride, variance_out, live)
    quadratic = inner_product(stride, variance_out, normalised)
    for i in vectors(stride):
        unit = load(normalised, i)
        own = load(variance_in, i) * (1.0 - 2.0 * share * fma(unit, unit, 1.0))
        variance = fma(fma(fma(quadratic, unit, linear), unit, constant), share * share, own)
        store(variance_out, i, maximum(0.0, variance) * load(factors, i) * load(factors, i))


def back_through_normaliser(outputs: int, width: int, stride: int, live: In, normalised: In, slopes: Out) -> None:
    """Take from each row what the centre and the spread cancel."""
    share = 1.0 / float(width)
    for row in range(outputs):
        own = slopes + row * stride
        level = inner_product(stride, own, live) * share
        trend = inner_product(stride, own, normalised) * share
        for i in vectors(stride):
            store(own, i, load(own, i) - fma(level, load(live, i), trend * load(normalised, i)))


def normalise_kept_and_dropped(
    width: int,
    stride: int,
    epsilon: float,
    rate: float,
    live: In,
    gain: In,
    shift: In,
    mean: In,
    variance: In,
    variance_after_dropout: In,
    kept_mean: Out,
    kept_variance: Out,
    dropped: Out,
    statistics: Out,
) -> None:
    """What the activation of a DroQ block sees when a unit is kept, and when it is dropped."""
    centre, per_spread = normaliser(width, stride, epsilon, live, mean, variance_after_dropout)
    store(statistics, 0, centre)
    store(statistics, stride, per_spread)
    for i in vectors(stride):
        factor = load(gain, i) * per_spread
        kept_factor = factor * (1.0 / (1.0 - rate))
        level = load(shift, i) - factor * centre
        store(dropped, i, level)
        store(kept_mean, i, fma(kept_factor, load(mean, i), level))
        store(kept_variance, i, kept_factor * kept_factor * load(variance, i))


def mix_kept_and_dropped(
    stride: int,
    rate: float,
    kept_mean: In,
    kept_variance: In,
    kept_residuals: In,
    dropped: In,
    mean: Out,
    variance: Out,
    jumps: Out,
    residuals: Out,
) -> None:
    """The moments after a DroQ block. `jumps` is what keeping a unit adds, and `residuals` what no slope explains."""
    for i in vectors(stride):
        jump = load(kept_mean, i) - load(dropped, i)
        explained = load(kept_variance, i) - load(kept_residuals, i)
        store(mean, i, fma(1.0 - rate, jump, load(dropped, i)))
        store(variance, i, (1.0 - rate) * fma(rate * jump, jump, load(kept_variance, i)))
        store(jumps, i, jump)
        store(residuals, i, (1.0 - rate) * fma(rate, explained, load(kept_residuals, i)))


def back_through_kept_and_dropped(
    width: int,
    stride: int,
    rate: float,
    live: In,
    gain: In,
    statistics: In,
    mean: In,
    variance: In,
    jumps: In,
    kept_slopes: In,
    kept_curvatures: In | None,
    dropped_slopes: In,
    slopes_in: In,
    curvatures_in: In | None,
    mask_slopes: Out,
    slopes_out: Out,
    curvatures_out: Out | None,
) -> None:
    """One output's row through a DroQ block. A unit acts directly, and through the centre and the spread."""
    rescale = 1.0 / (1.0 - rate)
    centre = load(statistics, 0)
    per_spread = load(statistics, stride)
    centre_sums = splat(0.0)
    spread_sums = splat(0.0)
    for i in vectors(stride):
        slope = load(slopes_in, i) * load(gain, i) * per_spread
        kept = slope * load(kept_slopes, i) * (1.0 - rate)
        both = fma(slope * rate, load(dropped_slopes, i), kept)
        centre_sums += both
        spread_sums += kept * load(mean, i) * rescale - both * centre
    by_centre = splat(-total(centre_sums) / float(width))
    by_spread = -0.5 * total(spread_sums) / float(width) * per_spread * per_spread
    for i in vectors(stride):
        slope = load(slopes_in, i)
        factor = load(gain, i) * per_spread
        value = load(mean, i) * rescale
        jump = load(jumps, i)
        square = fma(value, value - 2.0 * centre, load(variance, i) * (rescale * rescale))
        mask_slope = fma(slope, jump, fma(by_centre, value, by_spread * square))
        if curvatures_in is not None:
            mask_slope += load(curvatures_in, i) * jump * jump * (rate - 0.5)
        store(mask_slopes, i, mask_slope * load(live, i))
        indirect = fma(2.0 * by_spread, value - centre, by_centre) * load(live, i)
        store(slopes_out, i, fma(slope * factor, load(kept_slopes, i), indirect))
        if kept_curvatures is not None and curvatures_out is not None:
            store(curvatures_out, i, slope * factor * factor * load(kept_curvatures, i) * rescale)
