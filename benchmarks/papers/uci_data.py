"""The nine UCI regression sets, laid out as in github.com/yaringal/DropoutUncertaintyExps."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FOLDERS = {
    "Boston": "bostonHousing",
    "Concrete": "concrete",
    "Energy": "energy",
    "Kin8nm": "kin8nm",
    "Naval": "naval-propulsion-plant",
    "Power": "power-plant",
    "Protein": "protein-tertiary-structure",
    "Wine": "wine-quality-red",
    "Yacht": "yacht",
}


@dataclass(frozen=True)
class Dataset:
    """One set with its standard splits, which are row numbers of shape (splits, rows)."""

    inputs: NDArray[np.float64]
    targets: NDArray[np.float64]
    train_rows: NDArray[np.int64]
    test_rows: NDArray[np.int64]
    hidden_units: int
    epochs: int
    rates: NDArray[np.float64]
    precisions: NDArray[np.float64]


def read_dataset(root: Path, name: str) -> Dataset:
    folder = root / FOLDERS[name] / "data"

    def numbers(stem: str) -> NDArray[np.float64]:
        return np.loadtxt(folder / f"{stem}.txt")

    def integers(stem: str) -> NDArray[np.int64]:
        return numbers(stem).astype(np.int64)

    table = numbers("data")
    splits = range(int(integers("n_splits")))
    return Dataset(
        inputs=table[:, integers("index_features")],
        targets=table[:, int(integers("index_target"))],
        train_rows=np.stack([integers(f"index_train_{split}") for split in splits]),
        test_rows=np.stack([integers(f"index_test_{split}") for split in splits]),
        hidden_units=int(integers("n_hidden")),
        epochs=int(integers("n_epochs")),
        rates=numbers("dropout_rates"),
        precisions=numbers("tau_values"),
    )
