"""Say which outputs predict a true value, and which are variance heads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.graph.layers import Softmax
from edgemp.graph.structure import split_softmax
from edgemp.logs import Columns, Log, paired
from edgemp.support.arrays import Float64, Table

VarianceOutput = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class Outputs:
    bundle: Bundle
    variance_heads: tuple[tuple[int, int], ...]
    """Each pair is an output and the head that holds its variance."""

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
        """These are all the outputs but the variance heads."""
        heads = {head for _, head in self.variance_heads}
        return [output for output in range(self.bundle.outputs) if output not in heads]

    @property
    def names(self) -> list[str] | None:
        return self.labels if self.bundle.output_names else None

    @property
    def labels(self) -> list[str]:
        return [self.label(output) for output in self.predicted]

    @property
    def truth_columns(self) -> list[Columns]:
        """List the forms in which a truth is read. A variance head may have a column, and labels are one column."""
        forms = [Columns(self.names, len(self.predicted))]
        if self.variance_heads:
            forms.append(Columns(self.bundle.output_names, self.bundle.outputs))
        elif self.bundle.outputs > 1:
            forms.append(Columns(None, 1))
        return forms

    @property
    def is_classifier(self) -> bool:
        """A classifier's outputs are one whole softmax."""
        ends = [member.output for member in self.bundle.network.members]
        return self.bundle.outputs > 1 and all(isinstance(end, Softmax) for end in ends)

    def takes_labels(self, truth: Table) -> bool:
        """Say whether a table of true values holds one class label in each row."""
        return self.is_classifier and not self.variance_heads and truth.shape[1] == 1

    def probabilities(self, means: Float64) -> Float64:
        """Return a classifier's means as probabilities, also if it gives their logarithms."""
        return np.exp(means) if split_softmax(self.bundle.network)[1][0].log else means

    def paired(self, inputs: Log, truth: Any) -> tuple[Log, Log]:
        """Pair the inputs with their truth, which loses any columns of variance heads."""
        inputs, table = paired(inputs, truth, self.truth_columns)
        if table.rows.shape[1] < len(self.predicted) and not self.is_classifier:
            raise EdgempError(
                f"The truth has one column, but rows of {self.bundle.outputs} values are needed."
                " If it holds class labels, end the model with a softmax, so that its outputs are probabilities."
            )
        if self.variance_heads and table.rows.shape[1] == self.bundle.outputs:
            table = Log.of(table.source, table.table.with_columns(self.predicted, self.names))
        return inputs, table

    def label(self, output: int) -> str:
        return self.bundle.output_names[output] if self.bundle.output_names else f"output {output}"


def _position(bundle: Bundle, key: object) -> int:
    names = bundle.output_names or ()
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, str) and re.fullmatch(r"-?\d{1,9}", key):  # The command line gives a position as text.
        key = int(key)
    if isinstance(key, Integral) and not isinstance(key, bool) and -bundle.outputs <= int(key) < bundle.outputs:
        return int(key) % bundle.outputs
    choices = f"a position from 0 to {bundle.outputs - 1}" + (f" or a name from {list(names)}" if names else "")
    raise EdgempError(f"variance_output is {key!r}, which is not an output. Give {choices}.")
