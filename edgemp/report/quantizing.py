"""What `quantize` prints."""

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.bundle import Bundle
from edgemp.fitting.quantization.errors import RoundingErrors
from edgemp.graph.layers import Recurrence
from edgemp.graph.network import Network
from edgemp.report.tables import figures_table
from edgemp.trust.screening import ScreenedLog


def quantizing_report(source: Bundle, small: Bundle, log: ScreenedLog) -> RenderableType:
    errors, table = RoundingErrors(source, log), figures_table("measure", "worst output", "error", "limit")
    for figure in errors.figures(small):
        table.add_row(figure.what, str(figure.output), f"{figure.error:.2%}", f"{figure.limit:.1%}")
    sizes = (
        f"Parameters take {_parameter_bytes(small.network):,} bytes with {small.network.precision} weights,"
        f" and took {_parameter_bytes(source.network):,}."
    )
    return Group(Text(sizes), table, Text(f"The compiled code was measured on {len(errors.rows):,} rows.", "dim"))


def _parameter_bytes(network: Network) -> int:
    cells = sum(_parameter_bytes(node.cell) for node in network.every(Recurrence))
    return cells + sum(array.nbytes for node in network.nodes for array in node.arrays.values())
