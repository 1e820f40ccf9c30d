"""Train the networks of Table 1 in Brach, Sick and Dürr (2020), for uci_table.py to evaluate.

On each split, every pair of dropout rate and precision is trained on the first 80% of the
training rows. The pair with the best NLL on the rest is then trained on all of them.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.papers.uci_data import FOLDERS, Dataset, read_dataset
from benchmarks.papers.uci_networks import Networks

EPOCH_MULTIPLIER = 10
SEARCH_SHARE = 0.8
VALIDATION_SAMPLES = 500
TEST_SAMPLES = 10_000


class Standardized:
    """A dataset in the units of each split's training rows."""

    def __init__(self, dataset: Dataset, train_rows: NDArray[np.int64]) -> None:
        self.table = np.column_stack([dataset.inputs, dataset.targets])
        seen = self.table[train_rows]
        self.mean = seen.mean(axis=1)
        self.scale = np.where(np.ptp(seen, axis=1) > 0, seen.std(axis=1), 1)

    def select(self, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """The inputs and the targets, shaped as Networks takes them."""
        values = (self.table[rows] - self.mean[:, None]) / self.scale[:, None]
        columns = torch.tensor(values, dtype=torch.float32).mT[:, None].contiguous()
        return columns[..., :-1, :], columns[..., -1:, :]


def train_and_score(
    dataset: Dataset,
    train_rows: NDArray[np.int64],
    scored_rows: NDArray[np.int64],
    rates: Tensor,
    precisions: Tensor,
    samples: int,
) -> tuple[Networks, Standardized, Tensor]:
    """The trained networks, their units, and their NLL on `scored_rows` in the data's units."""
    data = Standardized(dataset, train_rows)
    networks = Networks(len(train_rows), dataset.inputs.shape[1], dataset.hidden_units, rates)
    networks.fit(*data.select(train_rows), precisions, EPOCH_MULTIPLIER * dataset.epochs)
    target_scale = torch.tensor(data.scale[:, -1:], dtype=torch.float32)
    noise = 1 / (precisions * target_scale**2)
    nll = networks.mixture_nll(*data.select(scored_rows), noise, samples) + target_scale.log()
    return networks, data, nll


def search_grid(dataset: Dataset) -> tuple[Tensor, Tensor]:
    """Each split's best rate and precision, of shape (splits, 1)."""
    grid = torch.cartesian_prod(torch.tensor(dataset.rates), torch.tensor(dataset.precisions))
    rates, precisions = grid.float().T
    cut = int(SEARCH_SHARE * dataset.train_rows.shape[1])
    fitted, held_out = dataset.train_rows[:, :cut], dataset.train_rows[:, cut:]
    _, _, nll = train_and_score(dataset, fitted, held_out, rates[None], precisions[None], VALIDATION_SAMPLES)
    best = nll.argmin(dim=1, keepdim=True)
    return rates[best], precisions[best]


def train(dataset: Dataset, destination: Path) -> None:
    torch.manual_seed(0)
    rates, precisions = search_grid(dataset)
    networks, data, nll = train_and_score(
        dataset, dataset.train_rows, dataset.test_rows, rates, precisions, TEST_SAMPLES
    )
    np.savez(
        destination,
        rate=rates[:, 0],
        precision=precisions[:, 0],
        mixture_nll=nll[:, 0],
        mean=data.mean,
        scale=data.scale,
        hidden_weight=networks.hidden_weight[:, 0],
        hidden_bias=networks.hidden_bias[:, 0, :, 0],
        output_weight=networks.output_weight[:, 0],
        output_bias=networks.output_bias[:, 0, :, 0],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the UCI_Datasets folder")
    parser.add_argument("cache", type=Path, help="the folder for the trained weights")
    parser.add_argument("--sets", nargs="+", choices=FOLDERS, default=list(FOLDERS))
    arguments = parser.parse_args()

    # Weight decay drives dead units to denormal numbers, which are slow.
    torch.set_flush_denormal(True)
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for name in arguments.sets:
        destination = arguments.cache / f"{name}.npz"
        if not destination.exists():
            print(f"Training {name}", file=sys.stderr)
            train(read_dataset(arguments.data, name), destination)


if __name__ == "__main__":
    main()
