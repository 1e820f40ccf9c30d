"""Cut a product's results into tiles that fit the registers."""

from collections.abc import Callable

import numpy as np

from edgemp.support.arrays import Table

LOOP_INSTRUCTIONS = 3
ROUGH_FROM = 2**12
"""With fewer weights, slopes of 8 bits save little, and their errors do not average out."""

_MOST_ROWS = 6
_MOST_COLUMNS = 16


def runs(count: int, tile: int) -> list[tuple[int, int, int]]:
    """Cut `count` into whole tiles and a remainder: (start, size, repeats) for each."""
    repeats, rest = divmod(count, tile)
    return [(0, tile, repeats), (count - rest, rest, 1)] if rest else [(0, tile, repeats)]


def best_tile(
    rows: int, columns: int, fits: Callable[[int, int], bool], step_cost: Callable[[int, int], float]
) -> tuple[int, int]:
    """Return the height and width that cover the results at the least cost."""

    def cost(tile: tuple[int, int]) -> float:
        return sum(
            groups * panels * step_cost(height, width)
            for _, height, groups in runs(rows, tile[0])
            for _, width, panels in runs(columns, tile[1])
        )

    heights, widths = range(1, min(rows, _MOST_ROWS) + 1), range(1, min(columns, _MOST_COLUMNS) + 1)
    return min(((height, width) for height in heights for width in widths if fits(height, width)), key=cost)


def padded_to(values: Table, rows: int, columns: int) -> Table:
    """Pad a matrix with zeros, to whole multiples of these sizes."""
    return np.pad(values, [(0, -size % multiple) for size, multiple in zip(values.shape, (rows, columns), strict=True)])
