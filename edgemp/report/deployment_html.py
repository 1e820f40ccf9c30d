"""A deployment as one self-contained web page, around its audit."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from edgemp.deployment import Deployment
from edgemp.deployment.budget import Resource
from edgemp.harness.device import INSTRUCTIONS
from edgemp.report import deployment
from edgemp.report.audit_charts import Chart, chart_of
from edgemp.report.audit_html import audit_page

_COLOURS = {"float32": "#1f6feb", "float16": "#8250df", "int8": "#bc4c00"}
_MARKERS = {"skew": "o", "adjoint": "s", "diagonal": "^", "plain": "D"}


def deployment_page(result: Deployment, commands: Sequence[str]) -> str:
    findings = deployment.findings(result)
    return audit_page(
        *result.audit,
        "deploy.html.j2",
        result=result,
        answer=deployment.verdict(result),
        answer_colour="red" if not result.passed else "yellow" if findings else "green",
        checklist=list(deployment.checklist(result)),
        cautions=findings,
        notes=list(deployment.notes(result)),
        remedies=list(deployment.remedies(result)),
        candidates=deployment.candidate_cells(result),
        candidate_notes=list(deployment.candidate_notes(result)),
        plot=_error_against_cost(result),
        commands=commands,
    )


def _error_against_cost(result: Deployment) -> Chart | None:
    if (best := result.best) is None:
        return None
    unit = best.cost.measured.unit
    time, flash = Figure(figsize=(9, 3.4), layout="constrained").subplots(1, 2, sharey=True)
    panels: list[tuple[Resource, Axes, str]] = [
        ("deadline", time, f"Worst time, in {'emulated ' * (unit == INSTRUCTIONS)}{unit}"),
        ("flash", flash, "Flash, in bytes"),
    ]
    for resource, axes, label in panels:
        for each in result.candidates:
            colour, point = _COLOURS[each.precision], (each.cost.used[resource] or 0, each.errors.median)
            fill = colour if each.fits else "none"
            axes.plot(*point, _MARKERS[each.method], color=colour, markerfacecolor=fill, label=str(each), clip_on=False)
            if each is best:
                axes.plot(*point, "o", color="black", markerfacecolor="none", markersize=15, clip_on=False)
        if limit := best.cost.budget.limits[resource]:
            axes.axvline(limit, color="0.5", linewidth=1, linestyle="--")
        axes.set(xlabel=label, xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    time.set(ylabel="Median error", ylim=(0, 1.1 * max(each.errors.median for each in result.candidates) or 0.01))
    time.yaxis.set_major_formatter(PercentFormatter(1))
    flash.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False)
    return chart_of("Error against cost", time)
