"""Warn of inputs and variances unlike those that a step saw."""

from edgemp.rules.language import Const, In, Lanes, Out, is_finite
from edgemp.status import Status


def guard_inputs(status: int, width: int, low: In, high: In, x: In) -> int:
    for i in range(width):
        if x[i] < low[i] or x[i] > high[i]:
            status |= Status.INPUT_OUT_OF_RANGE
    return status


def guard_channels(status: int, channels: int, layout: In, low: In, high: In, x: In) -> int:
    """`layout` gives each channel's first input, its count of inputs, and the step between them."""
    for channel in range(channels):
        first = int(layout[3 * channel])
        step = int(layout[3 * channel + 2])
        for i in range(int(layout[3 * channel + 1])):
            if x[first + i * step] < low[channel] or x[first + i * step] > high[channel]:
                status |= Status.INPUT_OUT_OF_RANGE
    return status


def guard_variances(status: int, outputs: int, limits: In, step: int, spread: In) -> int:
    for i in range(outputs):
        if spread[i * step] > limits[i]:
            status |= Status.VARIANCE_HIGH
    return status


def standardise(z: Lanes, centre: Lanes, scale: Lanes) -> Lanes:
    return (z - centre) * scale


def cluster_distances(clusters: int, rank: int, projected: In, distances: Out) -> None:
    for cluster in range(clusters):
        squares = 0.0
        for i in range(rank):
            squares += projected[cluster * rank + i] * projected[cluster * rank + i]
        distances[cluster] = squares


def guard_distance(status: int, clusters: int, farthest: Const[float], limit: In, distances: In, distance: Out) -> int:
    nearest = float(farthest)
    for cluster in range(clusters):
        if is_finite(distances[cluster]) and distances[cluster] < nearest:
            nearest = distances[cluster]
    distance[0] = nearest
    if nearest > limit[0]:
        status |= Status.UNFAMILIAR
    return status
