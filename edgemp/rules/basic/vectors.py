"""Move and combine rows of floats."""

from edgemp.rules.language import Const, In, Out, fma, load, splat, store, unrolled, vectors

_ROWS_AT_ONCE = 6


def clear(count: int, target: Out) -> None:
    for i in vectors(count):
        store(target, i, splat(0.0))


def copy(rows: int, width: int, source: In, source_stride: int, target: Out, target_stride: int) -> None:
    for row in range(rows):
        for i in range(width):
            target[row * target_stride + i] = source[row * source_stride + i]


def multiply(
    rows: Const[int], inner: Const[int], left: In, left_stride: Const[int], right: In, stride: Const[int], target: Out
) -> None:
    """Compute left @ right, for small matrices that are both known only at run time."""
    tile = min(rows, _ROWS_AT_ONCE)
    for band in range((rows + tile - 1) // tile):
        # The last band steps back over its neighbour, so that every band is whole.
        top = band * tile if (band + 1) * tile <= rows else rows - tile
        for i in vectors(stride):
            sums = [splat(0.0) for _ in unrolled(tile)]
            for j in range(inner):
                shared = load(right, j * stride + i)
                sums = [fma(left[(top + row) * left_stride + j], shared, sums[row]) for row in unrolled(tile)]
            for row in unrolled(tile):
                store(target, (top + row) * stride + i, sums[row])


def add_weighted(count: int, weight: In, source: In, target: Out) -> None:
    for i in vectors(count):
        store(target, i, load(target, i) + load(source, i) * weight[0])


def differs(width: int, values: In, usual: In | None) -> bool:
    """None stands for zeros."""
    found = False
    for i in range(width):
        if values[i] != (0.0 if usual is None else usual[i]):
            found = True
    return found
