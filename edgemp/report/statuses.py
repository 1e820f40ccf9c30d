"""Count the rows of a log that were flagged, and say why."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from edgemp.bundle import Bundle
from edgemp.status import Status
from edgemp.support.arrays import Float32
from edgemp.support.text import printable

_INPUTS_SHOWN = 5


class StatusTally:
    def __init__(self, bundle: Bundle) -> None:
        self.rows = 0
        self._bundle = bundle
        self._statuses: Counter[int] = Counter()
        self._outside = np.zeros(bundle.inputs, int)

    def add(self, rows: Float32, statuses: NDArray[np.int32]) -> None:
        self.rows += len(rows)
        self._statuses.update(statuses[statuses != 0].tolist())
        if self._bundle.input_range is not None:
            (low, high), flagged = self._bundle.input_range, rows[statuses & int(Status.INPUT_OUT_OF_RANGE) != 0]
            self._outside += ((flagged < low) | (flagged > high)).sum(axis=0)

    def summary(self) -> str:
        bits = {bit.name: sum(rows for status, rows in self._statuses.items() if status & bit) for bit in Status}
        causes = ", ".join(f"{rows:,} {name}" for name, rows in bits.items() if rows)
        text = f"{self._statuses.total():,} of {self.rows:,} rows were flagged{f': {causes}' if causes else ''}."
        names = self._bundle.input_names or [f"input {index}" for index in range(self._bundle.inputs)]
        outside = +Counter(dict(zip(names, self._outside.tolist(), strict=True)))
        worst = ", ".join(f"{name} ({rows:,})" for name, rows in outside.most_common(_INPUTS_SHOWN))
        return f"{text}\nMost often out of range: {printable(worst)}." if worst else text
