"""Make a spread predictive."""

from edgemp.rules.basic.elementary import TINY
from edgemp.rules.language import Const, In, Lanes, Out, rsqrt


def separate_sensors(outputs: int, full: Const[bool], quiet: In, spread: Out, sensors: Out) -> None:
    """Leave dropout's part in `spread`. `sensors` holds J S J.T, and gains the variance that this misses."""
    step = outputs + 1 if full else 1
    for i in range(outputs):
        added = spread[i * step] - quiet[i * step]
        sensors[i * step] = sensors[i * step] if sensors[i * step] > added else added
    for i in range(outputs * outputs if full else outputs):
        spread[i] = quiet[i]


def calibrate(outputs: int, full: Const[bool], std_scales: In, noise: In, spread: Out) -> None:
    """Scale dropout's part of the spread, and add the observation noise."""
    for row in range(outputs):
        if full:
            for column in range(outputs):
                spread[row * outputs + column] *= std_scales[row] * std_scales[column]
            spread[row * outputs + row] += noise[row]
        else:
            spread[row] = spread[row] * (std_scales[row] * std_scales[row]) + noise[row]


def add_sensors(size: int, sensors: In, spread: Out) -> None:
    for i in range(size):
        spread[i] += sensors[i]


def add_variance_head(scale: In, head: In, variance: Out) -> None:
    if head[0] > 0.0:
        variance[0] += scale[0] * head[0]


def add_startup(rows: int, outputs: int, table: In, age: In, step: int, spread: Out) -> None:
    """Add the table's row r while the state's age is between the squares of r and of r + 1."""
    for row in range(rows):
        if age[0] >= float(row * row) and age[0] < float((row + 1) * (row + 1)):
            for i in range(outputs):
                spread[i * step] += table[row * outputs + i]


def std_of(variance: Lanes) -> Lanes:
    return variance * rsqrt(variance + TINY)


def correlate(outputs: int, matrix: In, stds: In, covariance: Out) -> None:
    """Set the covariance to D M D. Its diagonal is scaled and not rebuilt from the stds, so that it stays exact."""
    for row in range(outputs):
        covariance[row * outputs + row] *= matrix[row * outputs + row]
        for column in range(row):
            entry = matrix[row * outputs + column] * stds[row] * stds[column]
            covariance[row * outputs + column] = entry
            covariance[column * outputs + row] = entry


def add_distance(outputs: int, scales: In, distance: In, step: int, spread: Out) -> None:
    for i in range(outputs):
        spread[i * step] += scales[i] * distance[0]
