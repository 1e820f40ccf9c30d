"""Make a spread predictive."""

from edgemp.rules.language import Const, In, Out


def separate_sensors(outputs: int, full: Const[bool], quiet: In, spread: Out, sensors: Out) -> None:
    """Leave dropout's share in `spread`. `sensors` holds J S J.T, and gains the variance that this misses."""
    step = outputs + 1 if full else 1
    for i in range(outputs):
        added = spread[i * step] - quiet[i * step]
        sensors[i * step] = sensors[i * step] if sensors[i * step] > added else added
    for i in range(outputs * outputs if full else outputs):
        spread[i] = quiet[i]


def calibrate(outputs: int, full: Const[bool], std_scales: In, noise: In, sensors: In | None, spread: Out) -> None:
    """Scale dropout's share of the spread, and add the observation noise and the sensors' share."""
    for row in range(outputs):
        if full:
            for column in range(outputs):
                spread[row * outputs + column] *= std_scales[row] * std_scales[column]
            spread[row * outputs + row] += noise[row]
        else:
            spread[row] = spread[row] * (std_scales[row] * std_scales[row]) + noise[row]
    if sensors is not None:
        for i in range(outputs * outputs if full else outputs):
            spread[i] += sensors[i]


def add_variance_head(head: In, variance: Out) -> None:
    if head[0] > 0.0:
        variance[0] += head[0]


def add_distance(outputs: int, scales: In, distance: In, step: int, spread: Out) -> None:
    for i in range(outputs):
        spread[i * step] += scales[i] * distance[0]
