"""Move and combine rows of floats."""

from edgemp.rules.language import In, Out, fma, load, splat, store, vectors


def clear(count: int, target: Out) -> None:
    for i in vectors(count):
        store(target, i, splat(0.0))


def copy(rows: int, width: int, source: In, source_stride: int, target: Out, target_stride: int) -> None:
    for row in range(rows):
        for i in range(width):
            target[row * target_stride + i] = source[row * source_stride + i]


def multiply(rows: int, inner: int, left: In, left_stride: int, right: In, stride: int, target: Out) -> None:
    """Compute left @ right, for small matrices that are both known only at run time."""
    for row in range(rows):
        for i in vectors(stride):
            sums = splat(0.0)
            for j in range(inner):
                sums = fma(left[row * left_stride + j], load(right, j * stride + i), sums)
            store(target, row * stride + i, sums)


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
