"""A softmax over rows of sampled or fixed points. `live` is 1 in each real unit and 0 in the padding."""

from edgemp.rules.basic.elementary import exponential, logarithm
from edgemp.rules.language import Const, In, Lanes, Out, fma, load, minimum, reciprocal, splat, store, total, vectors


def row_maxima(rows: int, width: int, stride: int, logits: In, maxima: Out) -> None:
    for row in range(rows):
        own = logits + row * stride
        largest = own[0]
        for i in range(1, width):
            largest = own[i] if own[i] > largest else largest
        maxima[row] = largest


def relative_exp(logit: Lanes, largest: Lanes, live: Lanes) -> Lanes:
    return exponential(minimum(0.0, logit - largest)) * live


def probability(relative: Lanes, mass: Lanes) -> Lanes:
    return relative * reciprocal(mass)


def log_probability(logit: Lanes, largest: Lanes, mass: Lanes) -> Lanes:
    return logit - largest - fma(0.0, mass, logarithm(mass))  # The product lets a NaN through.


def softmax_slopes(
    outputs: int, points: int, stride: int, log: Const[bool], probabilities: In, live: In, after: In, before: Out
) -> None:
    """Add `after` times the softmax's Jacobian, averaged over the rows of `probabilities`."""
    weight = 1.0 / float(points)
    for output in range(outputs):
        slopes = after + output * stride
        for point in range(points):
            own = probabilities + point * stride
            level = weighted_dot(stride, slopes, live if log else own, live)
            for i in vectors(stride):
                part = load(slopes, i) - level * load(own, i) if log else (load(slopes, i) - level) * load(own, i)
                store(before, output * stride + i, fma(weight, part, load(before, output * stride + i)))


def weighted_dot(stride: int, left: In, right: In, weights: In) -> float:
    sums = splat(0.0)
    for i in vectors(stride):
        sums = fma(load(left, i) * load(weights, i), load(right, i), sums)
    return total(sums)
