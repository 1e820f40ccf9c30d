"""Figure 2 of Brach, Sick and Dürr (2020): MC dropout and the single shot on a one-dimensional toy."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.papers.training import train

TRAINING_RANGE = (-3, 19)
GRID = np.linspace(-10, 22, 200)[:, None]
MC_SAMPLES = 10_000
STYLES = {"plain": "k:", "mc": "C0-", "diagonal": "C1--", "skew": "C3--"}


def dataset() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The function in the authors' notebook: a ramp, with a noisy sine wave on it from 0 up."""
    x = np.linspace(*TRAINING_RANGE, 1024)[:, None]
    wave = 3 * np.sin(x / 3) + np.random.default_rng(0).normal(0, 0.1, x.shape)
    return x, 0.1 * x + 1 + np.where(x > 0, wave, 0)


def trained_model(cache: Path) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential()
    for inputs in (1, 256, 256):
        model.extend([nn.Linear(inputs, 256), nn.ReLU(), nn.Dropout(0.3)])
    model.append(nn.Linear(256, 1))
    train(model, *dataset(), epochs=500, batch_rows=128, cache=cache / "toy.pt")
    return model


def draw(bundle: edgemp.Bundle) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    means, spreads = figure.subplots(2, sharex=True)
    means.plot(*dataset(), ".", color="0.75", markersize=2, label="data")
    for method, style in STYLES.items():
        mean, variance = edgemp.compile(bundle, method=method, samples=MC_SAMPLES)(GRID)
        means.plot(GRID, mean, style, label=method)
        if method != "plain":
            spreads.plot(GRID, 2 * np.sqrt(variance), style, label=method)
    for axes, label in ((means, "mean"), (spreads, "2 std")):
        axes.axvspan(*TRAINING_RANGE, color="0.95", zorder=0)
        axes.set_ylabel(label)
        axes.legend()
    spreads.set(xlabel="x (the training range is shaded)", ylim=(0, None))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder for the trained weights")
    parser.add_argument("figures", type=Path, help="the folder for the figure")
    arguments = parser.parse_args()

    bundle = edgemp.freeze(trained_model(arguments.cache), GRID)
    arguments.figures.mkdir(parents=True, exist_ok=True)
    draw(bundle).savefig(arguments.figures / "toy.png", dpi=90)
    rows = [
        [f"`{name}`", f"{100 * score.median_error:.1f} / {100 * score.p95_error:.1f}", f"{score.mean_error:.3f}"]
        for name, score in edgemp.audit(bundle, GRID).methods.items()
    ]
    print_table(["Method", "Error of the std, %", "Error of the mean, in stds"], rows)


if __name__ == "__main__":
    main()
