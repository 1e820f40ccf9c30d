"""Keep the rows of tables that belong together, such as inputs and truth, from being paired wrongly."""

from pathlib import Path

from edgemp.errors import EdgempError

Gaps = dict[int, int]
"""For each line that was skipped but may stand for a row: how many rows of data lie above it."""


class Pairing:
    """Give the same one to each of the tables as it is read."""

    def __init__(self) -> None:
        self._tables: list[tuple[Path, int, Gaps]] = []

    def add(self, path: Path, rows: int, gaps: Gaps) -> None:
        for other, other_rows, other_gaps in self._tables:
            unshared = ({*gaps.values()} ^ {*other_gaps.values()}) - {rows}
            if rows == other_rows and gaps and other_gaps and unshared:
                table, its_gaps = (path, gaps) if min(unshared) in gaps.values() else (other, other_gaps)
                line = next(line for line, above in its_gaps.items() if above == min(unshared))
                raise EdgempError(
                    f"it and {other} have empty or commented rows in different places, first at row {line} of {table},"
                    " so their rows may not belong together. Remove the same rows from both."
                )
        self._tables.append((path, rows, gaps))
