"""Mix cases: the ways in which a mask on the inputs can fall, or an ensemble's members."""

from edgemp.rules.language import Const, In, Out, fma, load, splat, store, vectors
from edgemp.rules.methods.sampling import add_outer


def case_mask(stride: int, rate: float, count: int, dropped: In, mask: Out) -> None:
    """`dropped` lists `count` units, or -1 for none."""
    for i in vectors(stride):
        store(mask, i, splat(1.0 / (1.0 - rate)))
    for slot in range(count):
        if dropped[slot] >= 0.0:
            mask[int(dropped[slot])] = 0.0


def mix_cases(
    cases: int,
    outputs: int,
    stride: int,
    weights: In,
    spread_weights: In,
    about_mean: Const[bool],
    means: In,
    full: Const[bool],
    mean: Out,
    spread: Out,
) -> None:
    """Average the cases' means, and add their scatter: about that average, or about the first case."""
    for i in vectors(stride):
        shift = splat(0.0)
        for each in range(1, cases):
            shift += (load(means, each * stride + i) - load(means, i)) * weights[each]
        store(mean, i, load(means, i) + shift)
    for each in range(cases):
        add_outer(outputs, spread_weights[each], means + each * stride, mean if about_mean else means, full, spread)


def absorb(count: int, share: float, weight: float, member: In, mean: Out, variance: Out | None) -> None:
    """Apply Welford's update, which loses no digits where the members agree."""
    for i in vectors(count):
        deviation = load(member, i) - load(mean, i)
        store(mean, i, fma(deviation, share, load(mean, i)))
        if variance is not None:
            store(variance, i, fma(deviation * weight, deviation, load(variance, i)))
