"""Table 1 of Brach, Sick and Dürr (2020), from the networks that uci_train.py left in the cache.

`accuracy` gives RMSE and NLL, `time` the run times, and `coverage` the effect of `edgemp.calibrate`.
"""

import argparse
import sys
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.papers.uci_data import FOLDERS, read_dataset

METHODS = ("mc", "diagonal", "skew")
MC_SAMPLES = 10_000
GAUSSIAN_90 = 1.645
LARGEST_SETS = ("Kin8nm", "Naval", "Power", "Protein", "Wine")

# The paper's mean and standard error, for MC and then for its single shot.
PUBLISHED_RMSE = {
    "Boston": ((3.14, 0.20), (3.10, 0.20)),
    "Concrete": ((5.46, 0.12), (5.40, 0.12)),
    "Energy": ((1.65, 0.05), (1.61, 0.05)),
    "Kin8nm": ((0.08, 0.00), (0.08, 0.00)),
    "Naval": ((0.00, 0.00), (0.00, 0.00)),
    "Power": ((4.05, 0.04), (4.04, 0.04)),
    "Protein": ((4.42, 0.03), (4.41, 0.02)),
    "Wine": ((0.63, 0.01), (0.63, 0.01)),
    "Yacht": ((2.93, 0.22), (2.91, 0.26)),
}
PUBLISHED_NLL = {
    "Boston": ((2.57, 0.07), (2.56, 0.08)),
    "Concrete": ((3.12, 0.02), (3.13, 0.03)),
    "Energy": ((1.95, 0.04), (2.01, 0.04)),
    "Kin8nm": ((-1.10, 0.01), (-1.11, 0.01)),
    "Naval": ((-4.36, 0.01), (-3.60, 0.01)),
    "Power": ((2.82, 0.01), (2.84, 0.01)),
    "Protein": ((2.90, 0.00), (2.91, 0.00)),
    "Wine": ((0.95, 0.01), (0.95, 0.01)),
    "Yacht": ((2.35, 0.07), (2.11, 0.07)),
}
PUBLISHED_SECONDS = {
    "Boston": (2.51, 0.04),
    "Concrete": (3.37, 0.04),
    "Energy": (2.84, 0.04),
    "Kin8nm": (7.37, 0.04),
    "Naval": (9.69, 0.04),
    "Power": (6.85, 0.04),
    "Protein": (31.38, 0.05),
    "Wine": (4.78, 0.04),
    "Yacht": (2.01, 0.04),
}
PUBLISHED_ROUNDING = 0.005


@dataclass(frozen=True)
class Split:
    """One trained network and its test rows."""

    bundle: edgemp.Bundle
    inputs: NDArray[np.float32]
    targets: NDArray[np.float64]
    noise_variance: float
    mixture_nll: float

    def predictor(self, method: str) -> "edgemp.Predictor":
        return edgemp.compile(self.bundle, method=method, samples=MC_SAMPLES)


def read_splits(data: Path, cache: Path, name: str) -> Iterator[Split]:
    print(f"Evaluating {name}", file=sys.stderr)
    dataset = read_dataset(data, name)
    saved = dict(np.load(cache / f"{name}.npz"))
    for number, rows in enumerate(dataset.test_rows):
        trained = {key: values[number] for key, values in saved.items()}
        rate, mean, scale = float(trained["rate"]), trained["mean"], trained["scale"]
        model = nn.Sequential(
            *(nn.Dropout(rate), linear(trained["hidden_weight"], trained["hidden_bias"]), nn.ReLU()),
            *(nn.Dropout(rate), linear(trained["output_weight"], trained["output_bias"])),
        )
        inputs = dataset.inputs[rows].astype(np.float32)
        bundle = edgemp.freeze(
            model, inputs, input_scaler=(mean[:-1], scale[:-1]), output_scaler=(mean[-1:], scale[-1:])
        )
        yield Split(bundle, inputs, dataset.targets[rows, None], 1 / trained["precision"], trained["mixture_nll"])


def linear(weight: NDArray[np.float32], bias: NDArray[np.float32]) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer


def gaussian_nll(errors: NDArray[np.float64], variance: NDArray[np.float32]) -> float:
    return float(np.mean(errors**2 / variance + np.log(2 * np.pi * variance)) / 2)


def cell(values: ArrayLike, published: tuple[float, float] | None = None, decimals: int = 2) -> str:
    """Mean ± standard error over the splits; starred if over two standard errors of the difference from the paper."""
    mean, error = np.mean(values), np.std(values, ddof=1) / np.sqrt(np.size(values))
    differs = published and abs(mean - published[0]) > 2 * np.hypot(error, published[1]) + PUBLISHED_ROUNDING
    return f"{mean:.{decimals}f} ± {error:.{decimals}f}{' *' if differs else ''}"


def published_cells(figures: tuple[tuple[float, float], ...]) -> list[str]:
    return [f"{mean:.2f} ± {error:.2f}" for mean, error in figures]


def print_accuracy(sets: dict[str, Iterator[Split]]) -> None:
    rmse_rows, nll_rows = [], []
    for name, splits in sets.items():
        rmse, nll = ({method: [] for method in METHODS} for _ in range(2))
        mixture = []
        for split in splits:
            mixture.append(split.mixture_nll)
            for method in METHODS:
                mean, variance = split.predictor(method)(split.inputs)
                rmse[method].append(np.sqrt(np.mean((split.targets - mean) ** 2)))
                nll[method].append(gaussian_nll(split.targets - mean, variance + split.noise_variance))
        decimals = 4 if np.mean(rmse["mc"]) < 0.1 else 2
        ours = [cell(rmse[method], PUBLISHED_RMSE[name][method != "mc"], decimals) for method in METHODS]
        rmse_rows.append([name, *published_cells(PUBLISHED_RMSE[name]), *ours])
        sampled, single_shot = PUBLISHED_NLL[name]
        ours = [
            cell(mixture, sampled),
            cell(nll["mc"]),
            cell(nll["diagonal"], single_shot),
            cell(nll["skew"], single_shot),
        ]
        nll_rows.append([name, *published_cells(PUBLISHED_NLL[name]), *ours])
    print_table(["RMSE", "Paper: MC", "Paper: single shot", "`mc`", "`diagonal`", "`skew`"], rmse_rows)
    print_table(["NLL", "Paper: MC", "Paper: single shot", "MC, eq. 8", "`mc`", "`diagonal`", "`skew`"], nll_rows)


def print_times(sets: dict[str, Iterator[Split]]) -> None:
    rows = []
    for name, splits in sets.items():
        split = next(splits)
        ours = [seconds(split, method) for method in METHODS]
        milliseconds = [f"{1000 * value:,.0f}" for value in PUBLISHED_SECONDS[name]]
        milliseconds += [f"{1000 * ours[0]:,.0f}", *(f"{1000 * value:.3f}" for value in ours[1:])]
        rows.append([name, f"{len(split.inputs):,}", *milliseconds])
    print_table(["Run time, ms", "Rows", "Paper: MC", "Paper: single shot", "`mc`", "`diagonal`", "`skew`"], rows)


def seconds(split: Split, method: str) -> float:
    predictor = split.predictor(method)
    return float(
        np.median(timeit.repeat(lambda: predictor(split.inputs), number=1, repeat=3 if method == "mc" else 101))
    )


def print_coverage(sets: dict[str, Iterator[Split]]) -> None:
    rows = []
    for name, splits in sets.items():
        figures = np.array([calibrated_figures(split) for split in splits])
        rows.append([name, *(cell(100 * column, decimals=1) for column in figures.T)])
    print_table(["Coverage, %", "Raw", "With 1/τ", "Calibrated, ±1.645 std", "Conformal", "Guard set"], rows)


def calibrated_figures(split: Split) -> list[float]:
    """Calibrate on half of the test rows, and count on the other half."""
    calibrated = edgemp.calibrate(split.bundle, split.inputs[::2], split.targets[::2])
    inputs, targets = split.inputs[1::2], split.targets[1::2]
    mean, raw = split.predictor("skew")(inputs)
    predictor = edgemp.compile(calibrated)
    _, predictive = predictor(inputs)
    half_widths = [GAUSSIAN_90 * np.sqrt(variance) for variance in (raw, raw + split.noise_variance, predictive)]
    half_widths.append(calibrated.calibration.fits["skew"].conformal_factor * np.sqrt(predictive))
    covered = [np.mean(np.abs(targets - mean) <= half_width) for half_width in half_widths]
    return [*covered, np.mean(predictor.status(inputs) != 0)]


def main() -> None:
    tables = {"accuracy": print_accuracy, "time": print_times, "coverage": print_coverage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path, help="the UCI_Datasets folder")
    parser.add_argument("cache", type=Path, help="the folder with the trained weights")
    parser.add_argument("--sets", nargs="+", choices=FOLDERS, help="by default all; for coverage, the five largest")
    arguments = parser.parse_args()
    names = arguments.sets or (LARGEST_SETS if arguments.table == "coverage" else FOLDERS)
    tables[arguments.table]({name: read_splits(arguments.data, arguments.cache, name) for name in names})


if __name__ == "__main__":
    main()
