"""Join neighbouring maps and sums over the same units into one loop."""

from collections import Counter
from dataclasses import replace

from edgemp.compiler.language import ir
from edgemp.compiler.plan.steps import Fused, Map, Place, Step, Sum, actions, inside, places


def fuse(steps: list[Step]) -> list[Step]:
    readers = Counter(place.memory for action in actions(steps) for place in action.reads)

    def fused(steps: list[Step]) -> list[Step]:
        runs: list[Step | list[Map | Sum]] = []
        for step in steps:
            if not isinstance(step, Map | Sum):
                runs.append(inside(step, fused))
            elif runs and isinstance(runs[-1], list) and _can_join(runs[-1], step):
                runs[-1].append(step)
            else:
                runs.append([step])
        return [_loop(run, readers) if isinstance(run, list) else run for run in runs]

    return fused(steps)


def extent(part: Map | Sum) -> Place:
    """Return the rows and units that the loop runs over. A column gives its rows, or its units if it is alone."""
    operands = places(part.operands)
    units = next((place for place in operands if not place.is_column), None)
    if units is None:
        return operands[0]
    return replace(units, rows=max(place.width if place.is_column else place.rows for place in operands))


def _can_join(run: list[Map | Sum], part: Map | Sum) -> bool:
    """A part may read what the run maps only unit for unit, and what it sums not at all."""
    shapes = {(place.rows, place.stride, place.is_column) for place in map(extent, (run[0], part))}
    written = {place.memory for earlier in run for place in earlier.writes}
    mapped = [place for earlier in run if isinstance(earlier, Map) for place in earlier.writes]
    return len(shapes) == 1 and all(place in mapped or place.memory not in written for place in places(part.operands))


def _loop(parts: list[Map | Sum], readers: Counter[ir.Memory]) -> Fused:
    reads = [place for part in parts for place in part.reads]
    read_here = Counter(place.memory for place in reads)
    mapped = [place for part in parts if isinstance(part, Map) for place in part.writes]
    stored = [place for place in mapped if readers[place.memory] > read_here[place.memory]]
    summed = [part.column for part in parts if isinstance(part, Sum)]
    from_memory = [place for place in reads if place not in mapped]
    return Fused(parts, list(dict.fromkeys(from_memory)), list(dict.fromkeys(stored + summed)))
