"""Train one small network with Adam on the mean squared error, once."""

import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn


def train(
    model: nn.Module,
    inputs: NDArray[np.float64],
    targets: NDArray[np.float64],
    *,
    epochs: int,
    batch_rows: int,
    cache: Path,
) -> None:
    """Leave `model` trained. Its weights are kept in the file `cache`, and taken from there if it exists."""
    if cache.exists():
        model.load_state_dict(torch.load(cache, weights_only=True))
        return
    print(f"Training {cache.stem}", file=sys.stderr)
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay to denormal numbers, which are slow
    x, y = torch.tensor(inputs, dtype=torch.float32), torch.tensor(targets, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(batch_rows):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
    cache.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), cache)
