"""Table 1 of Verdoja and Kyrki (2021): dropout's variance follows the rate, and ignores the data's spread."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.papers.training import train

UNITS = 500
ROWS = 3200
TARGET_MEAN = 10
MC_SAMPLES = 1_000_000

# By (dropout rate, the data's standard deviation): the paper's experimental w and Var[f].
PUBLISHED = {(0.2, 1): (0.025, 0.058), (0.2, 10): (0.026, 0.076), (0.5, 1): (0.040, 0.214), (0.5, 10): (0.040, 0.249)}


def theory(rate: float, target_mean: float) -> tuple[float, float]:
    """Equations 5 and 6."""
    weight = target_mean / (UNITS * (1 - rate) + rate)
    return weight, weight**2 * UNITS * rate * (1 - rate)


def experiment(rate: float, data_std: float, cache: Path) -> list[str]:
    torch.manual_seed(0)
    # Inputs of 1 - p cancel PyTorch's 1 / (1 - p), which leaves the paper's f = sum of d w.
    inputs = np.full((ROWS, UNITS), 1 - rate)
    targets = np.random.default_rng(0).normal(TARGET_MEAN, data_std, (ROWS, 1))
    layer = nn.Linear(UNITS, 1, bias=False)
    model = nn.Sequential(nn.Dropout(rate), layer)
    train(model, inputs, targets, epochs=600, batch_rows=64, cache=cache / f"linear-{rate}-{data_std}.pt")

    bundle = edgemp.freeze(model, inputs[:1])
    _, sampled = edgemp.compile(bundle, method="mc", samples=MC_SAMPLES)(inputs[0])
    _, single_shot = edgemp.compile(bundle)(inputs[0])
    weight, variance = theory(rate, TARGET_MEAN)
    published_weight, published_variance = PUBLISHED[rate, data_std]
    weights = layer.weight.detach()
    figures = (weight, published_weight, weights.mean(), weights.std())
    figures += (variance, published_variance, sampled[0], single_shot[0])
    return [str(rate), str(data_std), *(f"{figure:.3f}" for figure in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder for the trained weights")
    cache = parser.parse_args().cache
    header = ["p", "Data's std", "w: theory", "paper", "ours", "std of w", "Var: theory", "paper", "`mc`", "`skew`"]
    print_table(header, [experiment(rate, data_std, cache) for rate, data_std in PUBLISHED])


if __name__ == "__main__":
    main()
