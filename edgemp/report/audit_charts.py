"""The figures of the HTML report. Users' names go in the captions, so that no font or math parser meets them."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edgemp.methods import DEFAULT_SAMPLES, METHODS
from edgemp.reference.monitor import levels
from edgemp.support.arrays import Float64
from edgemp.trust.coverage import gaussian_factor
from edgemp.trust.familiarity import distances, hidden_vectors
from edgemp.trust.findings import output_size
from edgemp.trust.results import Evidence

MOST_OUTPUTS = 12
_MOST_POINTS = 2_000
_COLOUR = "#1f6feb"


@dataclass(frozen=True)
class Chart:
    caption: str
    png_base64: str


def against_monte_carlo(evidence: Evidence) -> list[Chart]:
    if evidence.monte_carlo is None:
        return []
    charts = []
    stds = {name: moments.std for name, moments in evidence.methods.items() if METHODS[name].uncertain}
    top = max(std.max() for std in (evidence.monte_carlo.std, *stds.values())) or 1
    for name, std in stds.items():
        axes = _new_axes("Monte Carlo's std", "The method's std")
        _diagonal(axes, 1.05 * top)
        _scatter(axes, evidence.monte_carlo.std.ravel(), std.ravel())
        charts.append(chart_of(f"{name}, {DEFAULT_SAMPLES} samples" if METHODS[name].sampled else name, axes))
    return charts


def calibration_curves(evidence: Evidence) -> list[Chart]:
    if evidence.residuals is None:
        return []
    nominal = np.linspace(0.01, 0.99, 50)
    observed = np.array([evidence.residuals.covered(gaussian_factor(share)) for share in nominal])
    charts = []
    for column, label in enumerate(evidence.outputs.labels[:MOST_OUTPUTS]):
        axes = _new_axes("Nominal coverage", "Observed coverage")
        _diagonal(axes, 1)
        axes.plot(nominal, observed[:, column], color=_COLOUR, clip_on=False)
        charts.append(chart_of(label, axes))
    return charts


def std_against_size(evidence: Evidence) -> list[Chart]:
    if evidence.raw is None:
        return []
    sizes = output_size(evidence.outputs.bundle.network, evidence.raw.mean)
    charts = []
    for output in evidence.outputs.predicted[:MOST_OUTPUTS]:
        axes = _new_axes("The output's size", "Std")
        _scatter(axes, sizes[:, output], evidence.raw.std[:, output])
        axes.set_ylim(0, 1.05 * evidence.raw.std[:, output].max() or 1)
        charts.append(chart_of(evidence.outputs.label(output), axes))
    return charts


def distances_along_the_rows(evidence: Evidence) -> list[Chart]:
    bundle, rows = evidence.outputs.bundle, evidence.inputs
    if bundle.guard is None or rows is None:
        return []
    inputs, hidden = bundle.guard.inputs, bundle.guard.hidden
    return [
        _along_the_rows("The inputs", "Distance", distances(inputs, rows), inputs.limit),
        _along_the_rows("The hidden layer", "Distance", distances(hidden, rows, hidden_vectors(bundle)), hidden.limit),
    ]


def monitor_along_the_rows(evidence: Evidence) -> list[Chart]:
    limit, residuals = evidence.monitor_limit, evidence.residuals
    if limit is None or residuals is None:
        return []
    return [_along_the_rows("The monitor", "Level", levels(residuals.errors, residuals.predicted.variance), limit)]


def _along_the_rows(subject: str, quantity: str, values: Float64, limit: float) -> Chart:
    axes, starts = _new_axes("Row", quantity, width=9.3), np.arange(0, len(values), -(-len(values) // _MOST_POINTS))
    peaks = np.maximum.reduceat(values, starts)  # so that no alarm falls between the points
    axes.plot(starts, peaks, color=_COLOUR, linewidth=0.8, marker="." if len(peaks) < 100 else "")
    axes.axhline(limit, color="#cf222e", linewidth=1, linestyle="--")
    if peaks.max() > 10 * limit:
        axes.set_yscale("symlog")
    axes.set_ylim(bottom=0)
    return chart_of(f"{subject}: {np.mean(values > limit):.1%} of the rows are above the limit", axes)


def _new_axes(x_label: str, y_label: str, width: float = 3.1) -> Axes:
    axes = Figure(figsize=(width, 2.9), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    return axes


def _diagonal(axes: Axes, top: float) -> None:
    axes.axline((0, 0), slope=1, color="0.6", linewidth=1, linestyle="--")
    axes.set(xlim=(0, top), ylim=(0, top))


def _scatter(axes: Axes, x: Float64, y: Float64) -> None:
    shown = np.random.default_rng(0).permutation(len(x))[:_MOST_POINTS]
    axes.scatter(x[shown], y[shown], s=7, color=_COLOUR, alpha=0.45, linewidths=0)


def chart_of(caption: str, axes: Axes) -> Chart:
    figure = axes.figure
    assert isinstance(figure, Figure)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return Chart(caption, base64.b64encode(image.getvalue()).decode())
