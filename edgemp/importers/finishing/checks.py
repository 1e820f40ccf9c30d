"""Hold a network to the model that it came from."""

import numpy as np

from edgemp import reference
from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers.building import sites
from edgemp.importers.runs import NOT_STEPPED
from edgemp.support.arrays import Float32, Float64, as_float32

TEST_ROWS = 16
TEST_STEPS = 32
"""With a state, the test rows are this many steps of one run."""
_CHECKED_STEPS = 256
_MENDS_NAN = "The model may replace a NaN that it makes itself, which a bundle never does. Move that step out of it."
_NOT_PURE = (
    "The model may compute outside its tensors, as in NumPy, or keep a state elsewhere than in its modules' own"
    " attributes. Make it a function of its input and of those."
)


def rows_to_check(typical: Float32, run: slice | None) -> tuple[Float32, int]:
    """Choose typical rows, and count them. Draws around them follow, so that even idle rows exercise the network.

    For a model with a state, the rows are the start of `run`.
    """
    picks = np.linspace(0, len(typical) - 1, min(len(typical), TEST_ROWS)).round().astype(int)
    rows = (typical[picks] if run is None else typical[run][:_CHECKED_STEPS]).astype(np.float64)
    spread = rows.std(0) if rows.std(0).any() else np.ones(rows.shape[1])
    centres = np.resize(rows, (max(TEST_STEPS - len(rows), TEST_ROWS), rows.shape[1]))
    draws = centres + spread * np.random.default_rng(0).normal(size=centres.shape)
    return as_float32(np.concatenate([rows, draws]), "inputs"), len(rows)


def finite_part(rows: Float32, outputs: Float64, typical_count: int, is_a_run: bool) -> tuple[Float32, Float64]:
    """A draw may leave the range where the model is finite, but the typical rows that come first may not."""
    kept = np.asarray(np.isfinite(as_float32(outputs, "The model's output")).all(1))
    if not kept[:typical_count].all():
        raise EdgempError(
            "The model's output is not finite on its test inputs. Give typical rows as inputs. If it masks"
            " actions with -inf, end it in a softmax, or mask with a finite number."
        )
    kept = np.logical_and.accumulate(kept) if is_a_run else kept
    return rows[kept], outputs[kept]


def with_dropout_off(network: Network, rows: Float64, outputs: Float64) -> Float64:
    """A model's own masks cannot be switched off. So its `outputs` are checked under them, and the network's serve."""
    if not sites.has_own_masks(network):
        return outputs
    finite = np.isfinite(outputs).all(1)
    finite = np.logical_and.accumulate(finite) if network.has_state else finite
    if finite.any():
        check_agreement(sites.without_sites(network, lambda site: site.drawn), rows[finite], outputs[finite])
    with np.errstate(all="ignore"):
        return reference.plain(sites.without_sites(network), rows)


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
        cause = _MENDS_NAN if np.isnan(actual[row, output]) else NOT_STEPPED if network.has_state else _NOT_PURE
        raise EdgempError(
            f"The captured network gives {actual[row, output]:.6g} for output {output} where the model gives"
            f" {expected[row, output]:.6g}. {cause}"
        )
