"""Write what `edgemp inspect` says of a log."""

from collections.abc import Iterator, Sequence

from edgemp.logs.describing import Group
from edgemp.logs.formats import Field
from edgemp.support.text import printable


def log_contents(groups: Sequence[Group]) -> str:
    lines = [line for group in groups for line in _group_lines(group)]
    return "\n".join(map(printable, lines)) or "It holds no columns."


def _group_lines(group: Group) -> Iterator[str]:
    rate = f" at {group.rate:.4g} Hz" if group.rate else ""
    topic = f"{group.topic}: " if group.topic else ""
    rows = "1 row" if group.rows == 1 else f"{group.rows:,} rows"
    yield topic + rows + rate
    periods = dict(group.periods)
    for field in group.fields:
        note = field.fault
        if field.name in periods:
            note = f"rises by {periods[field.name]:.4g} a row: {1 / periods[field.name]:.4g} Hz, if it counts seconds"
        yield f"  {_spelled(field)}  ({note})" if note else f"  {_spelled(field)}"


def _spelled(field: Field) -> str:
    if not field.name:
        return f"{' x '.join(map(str, field.shape))} values without names"
    return field.name + "".join(
        f"[0..{length - 1}]" if length > 1 else "[0]" for length in field.shape if not field.fault
    )
