"""Place buffers in the workspace, so that those which are never needed together share memory."""

from itertools import count

from edgemp.compiler.language import ir
from edgemp.compiler.plan.steps import Branch, Call, Repeat, Step


def allocate(steps: list[Step]) -> dict[ir.Buffer, int]:
    """Give each buffer the lowest offset that is free for its whole life. The largest buffers are placed first."""
    lives = _lives(steps)
    offsets: dict[ir.Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -buffer.floats):
        first, last = lives[buffer]
        rivals = [other for other in offsets if lives[other][0] <= last and first <= lives[other][1]]
        offset = 0
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + buffer.floats <= offsets[other]:
                break
            offset = max(offset, offsets[other] + other.floats)
        offsets[buffer] = offset
    return {buffer: offsets[buffer] for buffer in lives}


def workspace_size(entries: list[ir.Function]) -> int:
    """Return the size in floats."""
    return max(offset + buffer.floats for entry in entries for buffer, offset in entry.offsets.items())


def _lives(steps: list[Step]) -> dict[ir.Buffer, tuple[int, int]]:
    """Find the first and last step at which each buffer matters."""
    lives: dict[ir.Buffer, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    clock = count()

    def visit(steps: list[Step]) -> None:
        for step in steps:
            now = next(clock)
            if isinstance(step, Repeat):
                visit(step.body)
                loops.append((now, next(clock)))
            elif isinstance(step, Branch):
                visit([step.condition] if isinstance(step.condition, Call) else [])
                visit(step.body + step.otherwise)
            else:
                for place in step.reads + step.writes:
                    if isinstance(buffer := place.memory, ir.Buffer):
                        lives[buffer] = lives.get(buffer, (now, now))[0], now

    visit(steps)
    for start, end in loops:  # What enters or leaves a loop must survive all of its rounds.
        for buffer, (first, last) in lives.items():
            if (start < first < end) != (start < last < end):
                lives[buffer] = min(first, start), max(last, end)
    return lives
