"""Hold a network to the model that it came from."""

import numpy as np

from edgemp import reference
from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers import sites
from edgemp.support.arrays import Float32, Float64, as_float32

TEST_ROWS = 16
_CHECKED_ROWS = 32


def rows_to_check(typical: Float32) -> Float32:
    """Rows from all over `typical`, then draws around them, so that even one row of zeros exercises the network."""
    picks = np.linspace(0, len(typical) - 1, min(len(typical), TEST_ROWS)).round().astype(int)
    rows = typical[picks].astype(np.float64)
    spread = rows.std(0) if rows.std(0).any() else np.ones(rows.shape[1])
    centres = np.resize(rows, (_CHECKED_ROWS - len(rows), rows.shape[1]))
    draws = centres + spread * np.random.default_rng(0).normal(size=centres.shape)
    return as_float32(np.concatenate([rows, draws]), "inputs")


def finite_part(rows: Float32, outputs: Float64, typical_count: int) -> tuple[Float32, Float64]:
    """A draw may leave the range where the model is finite, but the typical rows that come first may not."""
    kept = np.flatnonzero(np.isfinite(as_float32(outputs, "The model's output")).all(1))
    if not np.isin(range(min(typical_count, TEST_ROWS)), kept).all():
        raise EdgempError("The model's output is not finite on its test inputs. Give typical rows as inputs.")
    return rows[kept], outputs[kept]


def with_dropout_off(network: Network, rows: Float64, outputs: Float64) -> Float64:
    """A model's own masks cannot be switched off. So its `outputs` are checked under them, and the network's serve."""
    if not sites.has_own_masks(network):
        return outputs
    finite = np.isfinite(outputs).all(1)
    if finite.any():
        check_agreement(sites.without_sites(network, as_drawn=True), rows[finite], outputs[finite])
    with np.errstate(all="ignore"):
        return reference.plain(sites.without_sites(network, as_drawn=False), rows)


def check_agreement(network: Network, rows: Float32 | Float64, expected: Float64) -> None:
    """Raise unless `network` gives the model's outputs, to within what float32 loses."""
    with np.errstate(all="ignore"):
        actual = reference.plain(network, rows)
        nudge = np.finfo(np.float32).eps * np.random.default_rng(0).normal(size=rows.shape)
        rounding = np.abs(reference.plain(network, rows * (1 + nudge)) - actual).max(0)
    allowed = 1e-3 * expected.std(0) + 1e-5 * np.abs(expected).max(0) + 32 * rounding + 1e-6
    wrong = ~(np.abs(actual - expected) <= allowed)
    if wrong.any():
        row, output = np.argwhere(wrong)[0]
        raise EdgempError(
            f"The captured network gives {actual[row, output]:.6g} for output {output} where the model gives"
            f" {expected[row, output]:.6g}. The model may keep a state between calls, or compute outside its"
            " tensors, as in NumPy. Make it a pure function of its input."
        )
