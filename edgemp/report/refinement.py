"""What `refine` changed, for the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.bundle import Bundle
from edgemp.report.tables import Cells, as_table


def refinement_summary(bundle: Bundle) -> RenderableType:
    assert bundle.refinement
    corrected, held_out = bundle.refinement.methods, bundle.refinement.held_out
    if not held_out["methods"]:
        return Text("No method was corrected.")
    rows = [
        [
            method,
            *(f"{errors[when]['median_error']:.1%} / {errors[when]['p95_error']:.1%}" for when in ("before", "after")),
            "corrected" if method in corrected else "left as it was",
        ]
        for method, errors in held_out["methods"].items()
    ]
    whose = "each member's" if len(bundle.network.members) > 1 else "the"
    heading = f"Error of {whose} std, median / 95th percentile, on {held_out['rows']:,} rows that were not fitted:"
    return Group(Text(heading), as_table(Cells(["Method", "Before", "After", ""], rows)))
