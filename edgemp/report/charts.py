"""The figures of the web pages. Users' names go in the captions, so that no font or math parser meets them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from edgemp.deployment.budget import Resource
from edgemp.deployment.candidates import Candidate
from edgemp.harness.device import INSTRUCTIONS
from edgemp.methods import DEFAULT_SAMPLES, METHODS
from edgemp.reference.monitor import levels
from edgemp.support.arrays import Float64
from edgemp.trust.coverage import gaussian_factor
from edgemp.trust.familiarity import distances, hidden_distances
from edgemp.trust.findings import output_size
from edgemp.trust.moments import RowNumbers
from edgemp.trust.results import AuditReport, Evidence
from edgemp.trust.screening import ScreenedLog

MOST_OUTPUTS = 12
_MOST_POINTS = 2_000
_COLOUR, _LIMIT_COLOUR = "#1f6feb", "#cf222e"
_REASON_COLOURS = {"idle": "0.75", "incident": "#bf8700", "glitch": "#cf222e", "missing": "#8250df", "stale": "0.5"}
_PRECISION_COLOURS = {"float32": "#1f6feb", "float16": "#8250df", "int8": "#bc4c00"}
_METHOD_MARKERS = {"skew": "o", "adjoint": "s", "diagonal": "^", "plain": "D"}


@dataclass(frozen=True)
class Chart:
    caption: str
    png_base64: str


def against_monte_carlo(evidence: Evidence) -> list[Chart]:
    if evidence.monte_carlo is None or evidence.monte_carlo.std.size < 2:
        return []
    charts = []
    stds = {name: moments.std for name, moments in evidence.methods.items() if METHODS[name].uncertain}
    top = max(std.max() for std in (evidence.monte_carlo.std, *stds.values())) or 1
    for name, std in stds.items():
        axes = _new_axes("Monte Carlo's std", "The method's std")
        _diagonal(axes, 1.05 * top)
        _scatter(axes, evidence.monte_carlo.std.ravel(), std.ravel())
        charts.append(_chart(f"{name}, {DEFAULT_SAMPLES} samples" if METHODS[name].sampled else name, axes))
    return charts


def calibration_curves(report: AuditReport, evidence: Evidence) -> list[Chart]:
    if report.classes and len(report.classes.reliability) > 1:
        axes = _new_axes("Confidence", "Accuracy")
        _diagonal(axes, 1)
        axes.plot(*np.transpose(report.classes.reliability), color=_COLOUR, marker="o", markersize=4, clip_on=False)
        return [_chart("The likeliest class", axes)]
    if evidence.residuals is None or report.nominal_coverage is None or report.rows < 2:
        return []
    nominal = np.linspace(0.01, 0.99, 50)
    observed = np.array([evidence.residuals.covered(gaussian_factor(share)) for share in nominal])
    charts = []
    for column, label in enumerate(evidence.outputs.labels[:MOST_OUTPUTS]):
        axes = _new_axes("Nominal coverage", "Observed coverage")
        _diagonal(axes, 1)
        axes.plot(nominal, observed[:, column], color=_COLOUR, clip_on=False)
        charts.append(_chart(label, axes))
    return charts


def std_against_size(report: AuditReport, evidence: Evidence) -> list[Chart]:
    """Draw the evidence for the findings about dropout's variance, if there are any."""
    if evidence.raw is None or not any(finding.kind.startswith("variance_") for finding in report.findings):
        return []
    sizes = output_size(evidence.outputs.bundle.network, evidence.raw.mean)
    charts = []
    for output in evidence.outputs.predicted[:MOST_OUTPUTS]:
        axes = _new_axes("The output's size", "Std")
        _scatter(axes, sizes[:, output], evidence.raw.std[:, output])
        axes.set_ylim(0, 1.05 * evidence.raw.std[:, output].max() or 1)
        charts.append(_chart(evidence.outputs.label(output), axes))
    return charts


def along_the_log(report: AuditReport, evidence: Evidence) -> list[Chart]:
    """Draw what the guard and the monitor make of each usable row, with a mark at each row that was set aside."""
    bundle, log = evidence.outputs.bundle, evidence.log
    usable = np.flatnonzero(log.usable)
    if len(usable) < 2:
        return []
    rows, charts = log.inputs[usable], []
    if guard := bundle.guard:
        if table := guard.inputs:
            charts.append(_along(log, usable, "The inputs' distance", distances(table, rows), table.limit))
        title = "The state's distance" if bundle.network.has_state else "The hidden layer's distance"
        charts.append(_along(log, usable, title, hidden_distances(bundle, log, usable), guard.hidden.limit))
    elif log.set_aside:
        in_stds = np.abs(rows - rows.mean(0)) / np.where(rows.std(0) > 0, rows.std(0), 1)
        charts.append(_along(log, usable, "The farthest input, in stds", in_stds.max(1).astype(np.float64), None))
    limit, residuals = bundle.monitor_limit(report.method), evidence.log_residuals
    if limit is not None and residuals is not None:
        runs = [np.searchsorted(usable, run) for run in log.by_run(usable)]
        level = np.concatenate([levels(residuals.errors[run], residuals.predicted.variance[run]) for run in runs])
        charts.append(_along(log, usable, "The monitor's level", level, limit))
    return charts


def error_against_cost(candidates: Sequence[Candidate], best: Candidate | None, quantity: str) -> Chart | None:
    if best is None or len(candidates) < 2:
        return None
    unit = best.cost.measured.unit
    time, flash = Figure(figsize=(9, 3.4), layout="constrained").subplots(1, 2, sharey=True)
    panels: list[tuple[Resource, Axes, str]] = [
        ("deadline", time, f"Worst time, in {'emulated ' * (unit == INSTRUCTIONS)}{unit}"),
        ("flash", flash, "Flash, in bytes"),
    ]
    for resource, axes, label in panels:
        for each in candidates:
            point = each.cost.used[resource] or 0, each.agreement.median
            colour, marker = _PRECISION_COLOURS[each.precision], _METHOD_MARKERS[each.method]
            fill = colour if each.fits else "none"
            axes.plot(*point, marker, color=colour, markerfacecolor=fill, label=str(each), clip_on=False)
            if each is best:
                axes.plot(*point, "o", color="black", markerfacecolor="none", markersize=15, clip_on=False)
        if limit := best.cost.budget.limits[resource]:
            axes.axvline(limit, color="0.5", linewidth=1, linestyle="--")
        axes.set(xlabel=label, xlim=(0, 1.05 * axes.get_xlim()[1]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    time.set(ylabel=f"{quantity}, median", ylim=(0, 1.1 * max(each.agreement.median for each in candidates) or 0.01))
    time.yaxis.set_major_formatter(PercentFormatter(1))
    flash.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False)
    return _chart("Error against cost", time)


def _along(log: ScreenedLog, rows: RowNumbers, caption: str, values: Float64, limit: float | None) -> Chart:
    axes = _new_axes("Row of the log, with its runs end to end" if len(log.source.starts) > 1 else "Row", "", 9.3, 2.2)
    starts = np.arange(0, len(values), -(-len(values) // _MOST_POINTS))
    peaks = np.maximum.reduceat(values, starts)  # No alarm may fall between the points.
    axes.plot(rows[starts], peaks, color=_COLOUR, linewidth=0.8, marker="." if len(peaks) < 100 else "")
    if limit is not None:
        axes.axhline(limit, color=_LIMIT_COLOUR, linewidth=1, linestyle="--")
        if peaks.max() > 10 * limit:
            axes.set_yscale("symlog")
    axes.set(xlim=(-0.005 * len(log.inputs), 1.005 * len(log.inputs)), ylim=(0, 1.15 * axes.get_ylim()[1]))
    for reason, colour in _REASON_COLOURS.items():
        marked = [each.rows for each in log.set_aside if each.reason == reason]
        if marked:
            width = -(-len(log.inputs) // _MOST_POINTS)
            places = np.unique(np.concatenate(marked) // width) * width
            axes.vlines(places, 0.93, 1, color=colour, transform=axes.get_xaxis_transform(), label=reason)
    if log.set_aside:
        axes.legend(title="Set aside", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return _chart(caption, axes)


def _new_axes(x_label: str, y_label: str, width: float = 3.1, height: float = 2.9) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    return axes


def _diagonal(axes: Axes, top: float) -> None:
    axes.axline((0, 0), slope=1, color="0.6", linewidth=1, linestyle="--")
    axes.set(xlim=(0, top), ylim=(0, top))


def _scatter(axes: Axes, x: Float64, y: Float64) -> None:
    shown = np.random.default_rng(0).permutation(len(x))[:_MOST_POINTS]
    axes.scatter(x[shown], y[shown], s=7, color=_COLOUR, alpha=0.45, linewidths=0)


def _chart(caption: str, axes: Axes) -> Chart:
    figure = axes.figure
    assert isinstance(figure, Figure)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return Chart(caption, base64.b64encode(image.getvalue()).decode())
