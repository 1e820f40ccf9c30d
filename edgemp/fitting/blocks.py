"""Judge a log block by block. A block is a fiftieth of the rows, in their order.

Neighbouring rows are alike, so a fall is one event and not a hundred. Blocks count it that way.
"""

import numpy as np

from edgemp.support.arrays import Float32, Float64
from edgemp.trust.glitches import Mask
from edgemp.trust.screening import RowNumbers, ScreenedLog

FEWEST_ROWS_FOR_INCIDENTS = 2_000

_BLOCKS = 50
_USUAL_PERCENTILE, _INCIDENT_RATIO = 80, 10
_LONGEST_INCIDENT = 0.1  # What fills more of the log than this is one of its conditions.
_PIECES, _FEWEST_MEANS, _MOST_MEANS = 20, 6, 10
_DRIFT_RATIO, _JUMP_SHARE = 2, 0.95


def blocks(count: int) -> list[RowNumbers]:
    return np.array_split(np.arange(count), min(_BLOCKS, count))


def block_peaks(values: Float64) -> Float64:
    return np.array([values[block].max() for block in blocks(len(values))])


def usual_score(scores: Float64) -> float:
    return float(np.percentile(scores, _USUAL_PERCENTILE))


def stands_out(scores: Float64) -> Mask:
    """Mark the blocks whose score is far above the usual one."""
    return scores > _INCIDENT_RATIO * usual_score(scores)


def is_raised(scores: Float64) -> Mask:
    return scores > usual_score(scores)


def incident_rows(log: ScreenedLog, rows: RowNumbers, marked: Mask, raised: Mask) -> RowNumbers:
    """Return the log's rows that lie in the `marked` blocks of `rows`, with the idle ones among them.

    An incident's first or last few rows may lie in the next block, so a neighbour goes too if its score is `raised`.
    """
    if log.keep_all or len(rows) < FEWEST_ROWS_FOR_INCIDENTS:
        return rows[:0]
    parts, numbers = blocks(len(rows)), np.flatnonzero(marked)
    incidents = [rows[:0]]
    for neighbours in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if len(numbers) else []:
        first, last = neighbours[0], neighbours[-1]
        if rows[parts[last][-1]] - rows[parts[first][0]] >= _LONGEST_INCIDENT * len(log.inputs):
            continue
        first -= first > 0 and raised[first - 1]
        last += last + 1 < len(parts) and raised[last + 1]
        incidents.append(np.arange(rows[parts[first][0]], rows[parts[last][-1]] + 1))
    return np.intersect1d(np.concatenate(incidents), np.flatnonzero(log.usable))


def drifts(inputs: Float32) -> bool:
    """Say whether some input changes so slowly that the log may not have seen all that it does.

    Such an input differs more over a long lag than over a short one in most pieces of the log. A log of one steady
    condition after another does so only where it jumps.
    """
    if len(inputs) < _PIECES * _FEWEST_MEANS:
        return True
    means_in_a_piece = min(len(inputs) // _PIECES, _MOST_MEANS)
    # Means of a few rows show a drift that is buried in noise.
    groups = np.array_split(inputs, _PIECES * means_in_a_piece)
    pieces = np.array([group.mean(0, np.float64) for group in groups]).reshape(_PIECES, means_in_a_piece, -1)
    far, near = (np.square(pieces[:, lag:] - pieces[:, :-lag]) for lag in (means_in_a_piece // 2, 1))
    # A jump that falls within one mean makes two large differences.
    is_jump = np.sort(near, axis=1)[:, -2:].sum(1) > _JUMP_SHARE * near.sum(1)
    is_slow = (far.mean(1) > _DRIFT_RATIO * near.mean(1)) & ~is_jump
    return bool((is_slow.mean(0) > 0.5).any())
