"""Compare predictions with what was then measured."""

from edgemp.rules.language import Const, In, Out, is_finite
from edgemp.status import Status


def update_monitor(
    status: int,
    count: int,
    predicted: In | None,
    memory: Const[float],
    greatest: Const[float],
    limit: In,
    excess: Out,
    mean: In,
    variance: In,
    measured: In,
) -> int:
    """`excess` is the level less 1, so that zero is fresh. `predicted` lists the outputs, if some are heads."""
    surprise = 0.0
    for i in range(count):
        output = i if predicted is None else int(predicted[i])
        spread = variance[output]
        if is_finite(mean[output]) and is_finite(measured[i]) and is_finite(spread) and spread >= 0.0:
            error = measured[i] - mean[output]
            square = error * error
            surprise += square / spread if is_finite(square) and square < greatest * spread else greatest
        else:
            status |= Status.NOT_FINITE
    if status == 0:
        excess[0] += (surprise / float(count) - 1.0 - excess[0]) / memory
        if excess[0] + 1.0 > limit[0]:
            status |= Status.MODEL_MISMATCH
    return status
