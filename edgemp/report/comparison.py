"""What `edgemp compare` prints."""

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.report.tables import Cells, as_table
from edgemp.support.text import printable
from edgemp.trust.comparing import Comparison, OutputChange

_FAULTS_SHOWN = 5


def comparison_summary(comparison: Comparison) -> RenderableType:
    changes = Cells(
        ("Output", "Mean moved (RMS)", "Of its spread", "At most", "Std, new / old (5 to 95%)"),
        [(printable(label), *_change_cells(change)) for label, change in comparison.outputs.items()],
    )
    statuses = Cells(
        ("Rows with status", "Old", "New", "Both"),
        [(name, f"{rows.old:,}", f"{rows.new:,}", f"{rows.both:,}") for name, rows in comparison.statuses.items()],
    )
    scores = Cells(
        ("Against the truth", "Lower is better", "Old", "New"),
        [(printable(each.output), each.measure, f"{each.old:.3g}", f"{each.new:.3g}") for each in comparison.scores],
    )
    sentences = [*comparison.set_aside, f"Compared on {comparison.rows:,} rows.", *comparison.differences]
    return Group(
        *(Text(printable(sentence)) for sentence in sentences),
        *(as_table(cells) for cells in (changes, statuses, scores) if cells.rows),
        _verdict(comparison),
    )


def _change_cells(change: OutputChange) -> list[str]:
    figures = [
        ("{:.3g}", change.mean_change),
        ("{:.1%}", change.relative_mean_change),
        ("{:.3g}", change.largest_mean_change),
        ("{0[1]:.3g} ({0[0]:.3g} to {0[2]:.3g})", change.std_ratio),
    ]
    return ["-" if value is None else form.format(value) for form, value in figures]


def _verdict(comparison: Comparison) -> Text:
    if comparison.faults:
        rest = len(comparison.faults[_FAULTS_SHOWN:])
        sentences = comparison.faults[:_FAULTS_SHOWN] + [f"There are {rest} more such faults."] * bool(rest)
        return Text(printable(" ".join(["FAILED: the new bundle is clearly worse.", *sentences])), "red")
    if comparison.scores:
        return Text("PASSED: the new bundle is not clearly worse than the old one.", "green")
    return Text("Give --truth to learn whether the new bundle is worse.")
