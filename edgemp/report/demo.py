"""The table and the plot that `edgemp demo` ends with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.harness import Benchmark
from edgemp.methods import DEFAULT_METHOD, METHODS
from edgemp.report.devices import duration, figures_table
from edgemp.support.arrays import Float32, Float64
from edgemp.support.files import replacing

Prediction = tuple[Float32, Float32]
"""Means and variances, one row for each angle."""

_SINGLE_SHOT_COLOUR = "#1f6feb"
_MC_COLOUR = "#d9730d"


@dataclass(frozen=True)
class Sweep:
    """What each estimator makes of the pendulum's acceleration, angle by angle."""

    angles: Float64
    truth: Float64
    trained_up_to: float
    single_shot: Prediction
    sampled: Mapping[int, Prediction]
    """Monte Carlo, by its number of samples."""


def summary(benchmark: Benchmark, std_errors: Mapping[str, float], masks: int) -> RenderableType:
    labels = {
        DEFAULT_METHOD: f"{DEFAULT_METHOD} (the default)",
        "diagonal": "diagonal (the paper's)",
        "mc": f"mc, {benchmark.samples} samples",
        "plain": "plain (no uncertainty)",
    }
    table = figures_table("method", "time", "p99", "speed-up", "std error")
    for method, measurement in benchmark.methods.items():
        table.add_row(
            labels.get(method, method),
            duration(measurement.timing.median, benchmark.unit),
            duration(measurement.timing.p99, benchmark.unit),
            f"{benchmark.speed_up(method):.1f}x",
            f"{std_errors[method]:.1%}" if METHODS[method].uncertain else "-",
            style="bold" if method == DEFAULT_METHOD else None,
        )
    legend = (
        "Time is the median of one call from Python. The speed-up is over compiled mc.\n"
        f"The std error is the median, against Monte Carlo with {masks:,} samples."
    )
    return Group(table, Text(legend, "dim"))


def save_plot(sweep: Sweep, path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    figure.suptitle("A learned model of a pendulum: one pass beside Monte Carlo dropout")
    panels = figure.subplot_mosaic([["single shot", "mc"], ["std", "std"]], height_ratios=[3, 2])
    few, many = min(sweep.sampled), max(sweep.sampled)

    panels["mc"].sharey(panels["single shot"])
    _draw_band(panels["single shot"], sweep, sweep.single_shot, "Single shot: 1 pass", _SINGLE_SHOT_COLOUR)
    _draw_band(panels["mc"], sweep, sweep.sampled[many], f"Monte Carlo: {many:,} passes", _MC_COLOUR)
    panels["single shot"].set_ylabel("Acceleration (rad/s²)")

    stds = panels["std"]
    stds.plot(sweep.angles, _std(sweep.sampled[few]), color="0.5", linewidth=1, label=f"Monte Carlo, {few} passes")
    stds.plot(
        sweep.angles,
        _std(sweep.sampled[many]),
        color=_MC_COLOUR,
        linewidth=4,
        alpha=0.5,
        label=f"Monte Carlo, {many:,} passes",
    )
    stds.plot(sweep.angles, _std(sweep.single_shot), color=_SINGLE_SHOT_COLOUR, label="Single shot")
    stds.set(ylabel="Std (rad/s²)", ylim=(0, None))

    for axes in panels.values():
        _finish(axes, sweep)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110, metadata={"Software": None})


def _std(prediction: Prediction) -> Float32:
    return np.sqrt(prediction[1][:, 0])


def _draw_band(axes: Axes, sweep: Sweep, prediction: Prediction, title: str, colour: str) -> None:
    mean, margin = prediction[0][:, 0], 2 * _std(prediction)
    axes.fill_between(sweep.angles, mean - margin, mean + margin, color=colour, alpha=0.25, linewidth=0)
    axes.plot(sweep.angles, mean, color=colour, label="Mean ± 2 std")
    axes.plot(sweep.angles, sweep.truth, color="black", linewidth=1, linestyle="--", label="The true pendulum")
    axes.set_title(title)


def _finish(axes: Axes, sweep: Sweep) -> None:
    first, last = sweep.angles[[0, -1]]
    axes.axvspan(first, -sweep.trained_up_to, color="0.93", zorder=0, label="No training data")
    axes.axvspan(sweep.trained_up_to, last, color="0.93", zorder=0)
    axes.set(xlabel="Angle (rad)", xlim=(first, last))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
