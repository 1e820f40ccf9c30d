"""The tables and the plot of `edgemp demo`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.harness.device import NANOSECONDS
from edgemp.harness.timing import Timing
from edgemp.methods import DEFAULT_SAMPLES, METHODS
from edgemp.report.tables import duration, figures_table
from edgemp.status import Status
from edgemp.support.arrays import Float32, Float64
from edgemp.support.files import replacing

Prediction = tuple[Float32, Float32]
"""The means and the variances each have a row for each angle."""

_SINGLE_SHOT_COLOUR = "#1f6feb"
_MC_COLOUR = "#d9730d"


@dataclass(frozen=True)
class Curves:
    """These are the estimates of the pendulum's acceleration, angle by angle."""

    angles: Float64
    truth: Float64
    trained_up_to: float
    single_shot: Prediction
    sampled: Mapping[int, Prediction]
    """Monte Carlo's results are listed by its number of samples."""


@dataclass(frozen=True)
class Result:
    method: str
    refined: bool
    timing: Timing
    std_error: float

    @property
    def label(self) -> str:
        notes = {"diagonal": " (the paper's)", "mc": f", {DEFAULT_SAMPLES} samples", "plain": " (no uncertainty)"}
        return self.method + (", refined" if self.refined else notes.get(self.method, ""))


def summary(results: Sequence[Result], masks: int) -> RenderableType:
    sampling = next(result.timing.median for result in results if METHODS[result.method].sampled)
    table = figures_table("method", "time", "p99", "speed-up", "std error")
    for result in sorted(results, key=lambda result: list(METHODS).index(result.method)):
        table.add_row(
            result.label,
            duration(result.timing.median, NANOSECONDS),
            duration(result.timing.p99, NANOSECONDS),
            f"{sampling / max(result.timing.median, 1):.1f}x",
            f"{result.std_error:.1%}" if METHODS[result.method].uncertain else "-",
            style="bold" if result.refined else None,
        )
    legend = (
        "Time is the median of one call from Python. The speed-up is over compiled mc.\n"
        f"The std error is the median on new rows, against Monte Carlo with {masks:,} samples."
    )
    return Group(table, Text(legend, "dim"))


def lift_summary(angles: Float64, truth: Float64, predicted: Prediction, statuses: Sequence[Status]) -> RenderableType:
    mean, std = predicted[0][:, 0], _std(predicted)
    table = figures_table("angle", "true acceleration", "predicted", "std", "status")
    for *figures, status in zip(angles, truth, mean, std, statuses, strict=True):
        bits = "\n".join(str(bit.name) for bit in Status if bit in status)
        table.add_row(*(f"{figure:.2f}" for figure in figures), bits or "0", style="yellow" if status else None)
    is_flagged = np.array(statuses) != 0
    if not is_flagged.any():
        return Group(table, Text("The guard flagged none of these rows."))
    worst = (np.abs(truth - mean) / std)[is_flagged].max()
    conclusion = (
        f"The guard caught it from {angles[is_flagged][0]:g} rad on, where the model is off by up to {worst:.0f} stds."
        "\nA controller that reads the status can fall back on a safe action there."
    )
    return Group(table, Text(conclusion))


def save_plot(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle("A learned model of a pendulum: one pass beside Monte Carlo dropout")
    panels = figure.subplot_mosaic([["single shot", "mc"], ["std", "std"]])
    few, many = min(curves.sampled), max(curves.sampled)

    panels["mc"].sharey(panels["single shot"])
    _draw_band(panels["single shot"], curves, curves.single_shot, "Single shot: 1 pass", _SINGLE_SHOT_COLOUR)
    _draw_band(panels["mc"], curves, curves.sampled[many], f"Monte Carlo: {many:,} passes", _MC_COLOUR)
    panels["single shot"].set_ylabel("Acceleration (rad/s²)")

    stds = panels["std"]
    stds.plot(curves.angles, _std(curves.sampled[few]), color="0.5", linewidth=1, label=f"Monte Carlo, {few} passes")
    stds.plot(
        curves.angles,
        _std(curves.sampled[many]),
        color=_MC_COLOUR,
        linewidth=4,
        alpha=0.5,
        label=f"Monte Carlo, {many:,} passes",
    )
    stds.plot(curves.angles, _std(curves.single_shot), color=_SINGLE_SHOT_COLOUR, label="Single shot")
    stds.set(ylabel="Std (rad/s²)", ylim=(0, None))

    for axes in panels.values():
        _finish(axes, curves)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110, metadata={"Software": None})


def _std(prediction: Prediction) -> Float32:
    return np.sqrt(prediction[1][:, 0])


def _draw_band(axes: Axes, curves: Curves, prediction: Prediction, title: str, colour: str) -> None:
    mean, margin = prediction[0][:, 0], 2 * _std(prediction)
    axes.fill_between(curves.angles, mean - margin, mean + margin, color=colour, alpha=0.25, linewidth=0)
    axes.plot(curves.angles, mean, color=colour, label="Mean ± 2 std")
    axes.plot(curves.angles, curves.truth, color="black", linewidth=1, linestyle="--", label="The true pendulum")
    axes.set_title(title)


def _finish(axes: Axes, curves: Curves) -> None:
    first, last = curves.angles[[0, -1]]
    axes.axvspan(first, -curves.trained_up_to, color="0.93", zorder=0, label="No training data")
    axes.axvspan(curves.trained_up_to, last, color="0.93", zorder=0)
    axes.set(xlabel="Angle (rad)", xlim=(first, last))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
