"""Figures 3 and 4 of Verdoja and Kyrki (2021), with what `edgemp.audit` finds in each network."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.papers.training import train

ROWS = 32_000
MC_SAMPLES = 10_000
GRID = np.linspace(0, 1, 200)[:, None]


@dataclass(frozen=True)
class Panel:
    label: str
    shape: str
    rate: float
    last_bias: bool = False

    @property
    def title(self) -> str:
        return f"p = {self.rate}, {'with' if self.last_bias else 'no'} last bias"


FIGURES = {
    "notes-figure-3.png": [
        Panel("3b", "diamond", 0.2, last_bias=True),
        Panel("3c", "diamond", 0.2),
        Panel("3d", "diamond", 0.5),
    ],
    "notes-figure-4.png": [
        Panel("4c", "saw", 0.2),
        Panel("4d", "triangle", 0.2),
        Panel("4e", "saw", 0.5),
        Panel("4f", "triangle", 0.5),
    ],
}


def dataset(shape: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Three of the shapes in the authors' notebooks. The diamond is noise around a constant 0.5."""
    random = np.random.default_rng(0)
    x = random.random((ROWS, 1))
    tent = np.minimum(x, 1 - x)
    shapes = {"diamond": 0.5 + tent * random.uniform(-1, 1, x.shape), "saw": 2 * x % 1, "triangle": 2 * tent}
    return x, shapes[shape]


def trained_model(panel: Panel, epochs: int, cache: Path) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Linear(1, 10), nn.ReLU()),
        *(nn.Linear(10, 100), nn.ReLU(), nn.Dropout(panel.rate)),
        *(nn.Linear(100, 100), nn.ReLU(), nn.Dropout(panel.rate)),
        nn.Linear(100, 1, bias=panel.last_bias),
    )
    train(model, *dataset(panel.shape), epochs=epochs, batch_rows=128, cache=cache / f"{panel.label}-{epochs}.pt")
    return model


def draw(axes: Axes, panel: Panel, mean: NDArray[np.float32], std: NDArray[np.float32]) -> None:
    x, y = dataset(panel.shape)
    axes.plot(x[:1000], y[:1000], ".", color="0.65", markersize=1.5, zorder=0)
    for width in np.outer([1, 2, 3], std):
        axes.fill_between(GRID[:, 0], mean - width, mean + width, color="C0", alpha=0.22, linewidth=0)
    axes.plot(GRID, mean, color="C0", linewidth=1.2)
    axes.set_title(f"{panel.label}: {panel.title}", fontsize=10)


def audit_row(panel: Panel, bundle: edgemp.Bundle, std: NDArray[np.float32]) -> list[str]:
    report = edgemp.audit(bundle, GRID)
    skew = report.methods["skew"]
    return [
        panel.label,
        f"{panel.shape}, {panel.title}",
        f"{np.median(std):.2g}",
        f"{100 * skew.median_error:.1f} / {100 * skew.p95_error:.1f}",
        ", ".join(f"`{finding.kind}`" for finding in report.findings) or "none",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder for the trained weights")
    parser.add_argument("figures", type=Path, help="the folder for the figures")
    parser.add_argument("--epochs", type=int, default=100, help="the paper trains for 1000")
    arguments = parser.parse_args()

    rows = []
    arguments.figures.mkdir(parents=True, exist_ok=True)
    for file_name, panels in FIGURES.items():
        figure = Figure(figsize=(2.6 * len(panels), 2.5), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
            bundle = edgemp.freeze(trained_model(panel, arguments.epochs, arguments.cache), GRID)
            mean, variance = edgemp.compile(bundle, method="mc", samples=MC_SAMPLES)(GRID)
            std = np.sqrt(variance[:, 0])
            draw(axes, panel, mean[:, 0], std)
            rows.append(audit_row(panel, bundle, std))
        figure.savefig(arguments.figures / file_name, dpi=90)
    print_table(["Panel", "Network", "Median std", "`skew`'s error, %", "Findings"], rows)


if __name__ == "__main__":
    main()
