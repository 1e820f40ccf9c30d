"""Move units about in feature maps, and convolve each channel by itself."""

from dataclasses import dataclass

from edgemp.rules.language import Const, In, Out, apart, fma, inline, lane_count, load, splat, store, unrolled, vectors

_VECTORS_AT_ONCE = 8


@dataclass(frozen=True)
class Positions:
    """This is a grid of positions in a feature map, with the distances between them in units."""

    lines: int
    line_step: int
    columns: int
    column_step: int


@dataclass(frozen=True)
class Patches:
    """At each position, a convolution reads a grid of `runs`, each of `length` neighbouring units."""

    corners: Positions
    runs: Positions
    length: int
    rows: int
    """This many patches are moved at once, each to or from a row of its own."""
    stride: int


def move(length: Const[int], adds: Const[bool], source: In, target: Out) -> None:
    """Copy or add exactly `length` units, since what follows them belongs to another position."""
    turn = _VECTORS_AT_ONCE * lane_count()
    if length >= turn:
        for i in range(length // turn):
            move_vectors(_VECTORS_AT_ONCE, adds, source, target, i * turn)
    move_vectors(length % turn // lane_count(), adds, source, target, length - length % turn)
    for at in unrolled(length)[length - length % lane_count() :]:
        target[at] = target[at] + source[at] if adds else source[at]


@inline
def move_vectors(count: int, adds: bool, source: In, target: Out, start: int) -> None:
    for j in unrolled(count):
        if adds:
            store(
                target,
                start + j * lane_count(),
                load(target, start + j * lane_count()) + load(source, start + j * lane_count()),
            )
        else:
            store(target, start + j * lane_count(), load(source, start + j * lane_count()))


def offset_of(grid: Const[Positions], position: int) -> int:
    """Whole numbers have no division here, so the line is found in floats, which is exact for any allowed width."""
    if grid.lines == 1:
        offset = position * grid.column_step
    else:
        column = position % grid.columns
        line = int(float(position - column) * (1 / grid.columns) + 0.5)
        offset = line * grid.line_step + column * grid.column_step
    return offset


@apart
def gather_patches(patches: Const[Patches], first: int, feature_map: In, rows: Out) -> None:
    """Copy the patches from position `first` on into rows. Rows beyond the last position repeat it."""
    last = patches.corners.lines * patches.corners.columns - 1
    for row in range(patches.rows):
        patch = feature_map + offset_of(patches.corners, first + row if first + row < last else last)
        target = rows + row * patches.stride
        if patches.runs.lines * patches.runs.columns * patches.length < patches.stride:
            store(target, patches.stride - lane_count(), splat(0.0))
        for i in range(patches.runs.lines):
            for j in range(patches.runs.columns):
                run = patch + (i * patches.runs.line_step + j * patches.runs.column_step)
                move(patches.length, False, run, target + (i * patches.runs.columns + j) * patches.length)


@apart
def scatter_patches(patches: Const[Patches], adds: Const[bool], first: int, rows: In, feature_map: Out) -> None:
    """Copy or add rows to the patches from position `first` on. Rows beyond the last position are left out."""
    for row in range(patches.rows):
        if first + row < patches.corners.lines * patches.corners.columns:
            patch = feature_map + offset_of(patches.corners, first + row)
            source = rows + row * patches.stride
            for i in range(patches.runs.lines):
                for j in range(patches.runs.columns):
                    run = patch + (i * patches.runs.line_step + j * patches.runs.column_step)
                    move(patches.length, adds, source + (i * patches.runs.columns + j) * patches.length, run)


@dataclass(frozen=True)
class Depthwise:
    """These are a few taps of a convolution that keeps its channels apart. The channels fill whole vectors."""

    corners: Positions
    taps: tuple[int, ...]
    """Each tap lies this far from the corner of its patch."""
    channels: int


@apart
def convolve_channels(
    layer: Const[Depthwise], squared: Const[bool], adds: Const[bool], weights: In, x: In, y: Out
) -> None:
    """Each channel's weights, or their squares, stay in registers for a whole line."""
    for line in range(layer.corners.lines):
        for channel in vectors(layer.channels):
            held = [load(weights, tap * layer.channels + channel) for tap in unrolled(len(layer.taps))]
            if squared:
                held = [weight * weight for weight in held]
            for column in range(layer.corners.columns):
                patch = x + (line * layer.corners.line_step + column * layer.corners.column_step + channel)
                at = (line * layer.corners.columns + column) * layer.channels + channel
                sums = load(y, at) if adds else splat(0.0)
                for tap in unrolled(len(layer.taps)):
                    sums = fma(held[tap], load(patch, layer.taps[tap]), sums)
                store(y, at, sums)


@apart
def convolve_channels_back(layer: Const[Depthwise], squared: Const[bool], weights: In, after: In, before: Out) -> None:
    for line in range(layer.corners.lines):
        for channel in vectors(layer.channels):
            held = [load(weights, tap * layer.channels + channel) for tap in unrolled(len(layer.taps))]
            if squared:
                held = [weight * weight for weight in held]
            for column in range(layer.corners.columns):
                patch = before + (line * layer.corners.line_step + column * layer.corners.column_step + channel)
                slope = load(after, (line * layer.corners.columns + column) * layer.channels + channel)
                for tap in unrolled(len(layer.taps)):
                    store(patch, layer.taps[tap], fma(held[tap], slope, load(patch, layer.taps[tap])))


def gather_runs(
    lines: int, columns: int, length: Const[int], back: Const[bool], down: In, across: In, source: In, target: Out
) -> None:
    """Copy the run that starts at each sum of two offsets, unless one is negative. On the way `back`, add to it."""
    for line in range(lines):
        line_start = int(down[line])
        for column in range(columns):
            start = int(across[column])
            if line_start >= 0 and start >= 0:
                if back:
                    move(length, True, source + (line * columns + column) * length, target + (line_start + start))
                else:
                    move(length, False, source + (line_start + start), target + (line * columns + column) * length)


def fill(rows: int, start: int, stride: int, value: float, target: Out) -> None:
    """Set each row to `value` from `start` on, which is a whole number of vectors."""
    for row in range(rows):
        for i in vectors(stride - start):
            store(target, row * stride + start + i, splat(value))


def sum_positions(positions: int, channels: int, values: In, factors: In | None, sums: Out) -> None:
    """Add each unit, times its factor, to its channel's sum."""
    for position in range(positions):
        for channel in range(channels):
            at = position * channels + channel
            sums[channel] += values[at] if factors is None else values[at] * factors[at]
