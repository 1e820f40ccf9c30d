"""What `refine` changed, for the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.bundle import Bundle
from edgemp.report.trust import Cells, as_table


def refinement_summary(bundle: Bundle) -> RenderableType:
    assert bundle.refinement
    corrections, held_out = bundle.refinement.corrections, bundle.refinement.held_out
    if not held_out["methods"]:
        return Text("No method was corrected.")
    rows = [
        [
            method,
            *(f"{errors[when]['median_error']:.1%} / {errors[when]['p95_error']:.1%}" for when in ("before", "after")),
            "corrected" if method in corrections else "left as it was",
        ]
        for method, errors in held_out["methods"].items()
    ]
    heading = (
        f"The std's error, median / 95th percentile, on {held_out['rows']:,} rows that were not fitted,"
        f" against {held_out['masks']:,} masks:"
    )
    return Group(Text(heading), as_table(Cells(["Method", "Before", "After", ""], rows)))
