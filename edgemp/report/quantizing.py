"""What `quantize` prints."""

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.methods import Method
from edgemp.reference.movement import movement, output_movement
from edgemp.report.tables import figures_table
from edgemp.support.arrays import Float32

_ROWS = 128


def quantizing_report(source: Bundle, rounded: Bundle, inputs: Float32) -> RenderableType:
    rows = inputs[:: -(-len(inputs) // _ROWS)]
    before, after = (reference.expected(bundle, rows, Method()) for bundle in (source, rounded))
    std = np.sqrt(before.variance)
    table = figures_table("moved", "median", "max")
    for what, moved in (
        ("means, of their spread over the rows", output_movement(before.mean, after.mean)),
        ("means, of their std", movement(before.mean, after.mean, std)),
        ("stds, of themselves", movement(std, np.sqrt(after.variance), std)),
    ):
        if moved:
            table.add_row(what, f"{moved.median:.2%}", f"{moved.max:.2%}")
    sizes = [
        sum(array.nbytes for node in each.network.nodes for array in node.arrays.values()) for each in (source, rounded)
    ]
    title = f"Parameters take {sizes[1]:,} bytes with {rounded.network.precision} weights, and took {sizes[0]:,}."
    return Group(Text(title), table, Text(f"On {len(rows):,} rows, with the method {Method().name}.", "dim"))
