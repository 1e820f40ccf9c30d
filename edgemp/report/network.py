"""What `inspect` and `freeze` print about a bundle."""

from collections.abc import Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from edgemp.bundle import Bundle
from edgemp.graph.layers import Dropout, Node, traits_of
from edgemp.graph.network import Network
from edgemp.report.warnings import calibration_sentence, guard_sentence
from edgemp.support.text import printable


def bundle_summary(bundle: Bundle) -> Text:
    network = bundle.network
    sites = ", ".join(dict.fromkeys(f"{site.name} at {_rate(site)}" for site in network.every(Dropout)))
    lines = [
        f"{bundle.name}: {_counted(bundle.inputs, 'input')}, {_counted(bundle.outputs, 'output')},"
        f" {network.parameter_count:,} parameters, {network.multiply_adds:,} multiply-adds"
        + (f", {network.precision} weights" if network.precision != "float32" else ""),
        f"Dropout: {sites or 'none'}",
    ]
    if len(network.members) > 1:
        lines.append(f"Ensemble: {len(network.members)} members")
    return _text(lines)


def bundle_details(bundle: Bundle, is_saved: bool) -> RenderableType:
    """A model that was frozen only to be shown has no hash worth quoting."""
    lines = []
    if not bundle.network.is_random:
        lines.append("Declare the sites it was trained with as --dropout before:LAYER=RATE, or use sensor noise alone.")
    if bundle.input_names:
        lines.append(f"Inputs: {', '.join(bundle.input_names)}")
    if bundle.output_names:
        lines.append(f"Outputs: {', '.join(bundle.output_names)}")
    if bundle.input_variance is not None:
        lines.append(f"Sensor noise, as variances: {', '.join(f'{value:g}' for value in bundle.input_variance)}")
    if bundle.refinement is not None:
        lines.append(f"Refined: {', '.join(bundle.refinement.methods) or 'no method was corrected'}")
    if bundle.guard is not None:
        lines.append(guard_sentence(bundle))
    if bundle.calibration is not None:
        lines.append(calibration_sentence(bundle.calibration))
    if is_saved:
        lines.append(f"SHA-256: {bundle.sha256}")
    return Group(_layer_table(bundle.network), bundle_summary(bundle), _text(lines))


def layer_choices(names: Sequence[str]) -> Text:
    return _text([f"Layers for --output layer:NAME: {', '.join(names) or 'none'}"])


def _layer_table(network: Network) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("#", "name", "layer", "from", "shape", "parameters", "multiply-adds"):
        table.add_column(heading, justify="left" if heading in ("name", "layer") else "right")
    positions = {node: position for position, node in enumerate(network.nodes)}
    for node, position in positions.items():
        sources = [positions[source] for source in node.sources]
        parameters = sum(array.size for array in node.arrays.values())
        traits = traits_of(node)
        table.add_row(
            str(position),
            _text([node.name]),
            traits.description + _origin(node),
            "" if sources == [position - 1] else ", ".join(map(str, sources)),
            f"{node.source.width} -> {node.width}" if traits.multiply_adds else str(node.width),
            f"{parameters:,}" if parameters else "",
            f"{traits.multiply_adds:,}" if traits.multiply_adds else "",
            style="bold" if isinstance(node, Dropout) else None,
        )
    table.width = Console(width=10_000).measure(table).maximum  # Names are copied into flags, so must stay whole.
    return table


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _rate(site: Dropout) -> str:
    return f"{site.rate:g}{_origin(site)}"


def _origin(node: Node) -> str:
    return " (declared)" if isinstance(node, Dropout) and node.declared else ""


def _text(lines: Sequence[str]) -> Text:
    """Names come from files, so their control characters must not reach the terminal."""
    return Text("\n".join(printable(line) for line in lines))
