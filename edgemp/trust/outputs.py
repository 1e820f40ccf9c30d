"""Which outputs predict a true value, and which are variance heads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.support.arrays import Float64, as_float32, as_rows
from edgemp.tables.columns import by_name

VarianceOutput = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class Outputs:
    bundle: Bundle
    variance_heads: tuple[tuple[int, int], ...]
    """Pairs (output, head)."""

    @classmethod
    def of(cls, bundle: Bundle) -> "Outputs":
        return cls(bundle, bundle.calibration.variance_heads if bundle.calibration else ())

    @classmethod
    def with_heads(cls, bundle: Bundle, variance_output: VarianceOutput) -> "Outputs":
        """Pair the heads, in the order given, with the other outputs, in theirs."""
        if variance_output is None:
            return cls(bundle, ())
        keys = np.atleast_1d(np.array(variance_output, dtype=object))
        heads = [_position(bundle, key) for key in keys]
        others = [output for output in range(bundle.outputs) if output not in heads]
        if heads and (len(others) != len(heads) or len(set(heads)) != len(heads)):
            raise EdgempError(
                f"variance_output names {len(heads)} of the {bundle.outputs} outputs,"
                " but each of the others needs one variance head of its own. Name them in the others' order."
            )
        return cls(bundle, tuple(zip(others, heads, strict=False)))

    @property
    def predicted(self) -> list[int]:
        """Every output but the variance heads."""
        heads = {head for _, head in self.variance_heads}
        return [output for output in range(self.bundle.outputs) if output not in heads]

    @property
    def names(self) -> list[str] | None:
        return self.labels if self.bundle.output_names else None

    @property
    def labels(self) -> list[str]:
        return [self.label(output) for output in self.predicted]

    def label(self, output: int) -> str:
        return self.bundle.output_names[output] if self.bundle.output_names else f"output {output}"

    def select(self, truth: Any, rows: int) -> Float64:
        """The true values of the predicted outputs. A variance head's column may be there or not."""
        table = as_float32(by_name(truth, self.names, "truth"), "truth")
        if table.ndim == 2 and table.shape[1] == self.bundle.outputs:
            table = table[:, self.predicted]
        table = as_rows(table, len(self.predicted), "truth")
        if len(table) != rows:
            raise EdgempError(f"truth has {len(table):,} rows and inputs has {rows:,}. Give one for each input row.")
        return table.astype(np.float64)


def _position(bundle: Bundle, key: object) -> int:
    names = bundle.output_names or ()
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, str) and re.fullmatch(r"-?\d{1,9}", key):  # as the command line gives it
        key = int(key)
    if isinstance(key, Integral) and not isinstance(key, bool) and -bundle.outputs <= int(key) < bundle.outputs:
        return int(key) % bundle.outputs
    choices = f"a position from 0 to {bundle.outputs - 1}" + (f" or a name from {list(names)}" if names else "")
    raise EdgempError(f"variance_output is {key!r}, which is not an output. Give {choices}.")
