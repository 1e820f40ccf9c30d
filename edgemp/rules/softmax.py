"""A final softmax, over rows of sampled or fixed points."""

from edgemp.rules.elementary import exponential, logarithm
from edgemp.rules.language import Const, In, Out, first_lane, fma, load, splat, store, vectors


def softmax(rows: int, width: int, stride: int, log: Const[bool], logits: In, scratch: Out, results: Out) -> None:
    """`scratch` comes cleared, and holds one padded row of the classes."""
    for row in range(rows):
        own = logits + row * stride
        largest = own[0]
        for i in range(1, width):
            largest = own[i] if own[i] > largest else largest
        for i in range(width):
            scratch[i] = own[i] - largest
        for i in vectors(width):
            store(scratch, i, exponential(load(scratch, i)))
        mass = 0.0
        for i in range(width):
            mass += scratch[i]
        if log:
            log_mass = first_lane(fma(0.0, mass, logarithm(splat(mass))))  # the product lets a NaN through
        for i in range(width):
            results[row * stride + i] = own[i] - largest - log_mass if log else scratch[i] / mass


def softmax_jacobian(
    rows: int, width: int, stride: int, log: Const[bool], probabilities: In, inputs: int, slopes_in: In, slopes_out: Out
) -> None:
    """Multiply `slopes_in` by the softmax's Jacobian, averaged over the rows of `probabilities`."""
    for output in range(width):
        for i in vectors(inputs):
            store(slopes_out, output * inputs + i, splat(0.0))
        for other in range(width):
            coupling = 0.0
            for row in range(rows):
                own = probabilities + row * stride
                coupling += own[other] if log else own[other] * own[output]
            for i in vectors(inputs):
                gap = load(slopes_in, output * inputs + i) - load(slopes_in, other * inputs + i)
                store(
                    slopes_out,
                    output * inputs + i,
                    fma(coupling / float(rows), gap, load(slopes_out, output * inputs + i)),
                )
