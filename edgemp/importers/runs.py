"""Models that take a whole run and answer at every step. They can be stepped if time enters only their layers."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.graph.structure import downstream
from edgemp.importers.building.sites import Site
from edgemp.importers.building.wiring import Value, Wiring
from edgemp.importers.capture import Examples
from edgemp.importers.refusals import refusal
from edgemp.support.arrays import Float64

OnRun = Callable[[Float64], Mapping[str, Float64]]
"""It gives the model's outputs for one run of rows."""

PROBE_STEPS = 7
AS_WINDOWS = "If it is meant for windows, give inputs of shape (n, steps, features)."
NOT_STEPPED = (
    "To be stepped, a model may reach other steps only through its state, and not by a mean, a convolution or a norm"
    " over time. Its first step must be like the others, from a state that is constant: to treat it apart, count the"
    f" steps in a floating-point tensor and choose with torch.where. {AS_WINDOWS}"
)


def held_masks() -> EdgempError:
    return refusal(
        "the model",
        "it makes its own dropout masks or drops whole channels, so a mask may last for many steps, which has other"
        f" mathematics. Use plain dropout, such as nn.Dropout or Keras's Dropout layer. {AS_WINDOWS}",
    )


def check_direction(wiring: Wiring) -> None:
    if wiring.carries_backward:
        reason = "a two-way or backward recurrent layer needs the steps that are yet to come, so it cannot be stepped."
        raise refusal("the model", f"{reason} {AS_WINDOWS}")


def check_steppable(network: Network, wiring: Wiring) -> None:
    """One recorded step shows neither the direction of a layer, nor for how long a model holds its own masks."""
    if network.has_state:
        check_direction(wiring)
    masks = [site for site in network.every(Site) if site.drawn is not None]
    if masks and network.has_state and (wiring.takes_runs or downstream(network, masks) & set(network.states)):
        raise held_masks()


def check_whole_run(steps: Sequence[Mapping[str, Float64]], whole: Mapping[str, Float64]) -> None:
    """A model with a state may also take a run in one call, as it did in training. The two must then agree."""
    for name, expected in whole.items():
        answers = [step[name] for step in steps]
        grown = [axis for axis, size in enumerate(answers[0].shape) if expected.shape[axis : axis + 1] > (size,)]
        actual = np.concatenate(answers, grown[0]) if grown else answers[-1]
        room = 1e-3 * np.nanmax(np.abs(expected), initial=0)
        if actual.shape == expected.shape and not np.allclose(actual, expected, rtol=0, atol=room, equal_nan=True):
            raise refusal(
                f"the output {name!r}", f"it differs between a run and that run's single steps. {NOT_STEPPED}"
            )


def rows_near(row: Float64, count: int = PROBE_STEPS) -> Float64:
    """The row itself may be all zeros, which moves no state."""
    rows: Float64 = row + np.random.default_rng(0).normal(size=(count, len(row))) * (0.1 * np.abs(row) + 0.1)
    return rows


def check_export(steps: int, width: int, examples: Examples | None) -> None:
    """Check a file with no state, whose layers take so many steps. An export loses a state that is kept in buffers."""
    if examples and examples.are_windows:
        return
    if steps == 1:
        raise EdgempError(
            "The recurrent layer takes one step and starts afresh at every call, since no output holds the next value"
            " of an input. Export its state as inputs and outputs, or pair them with state= (--state). If it is meant"
            " to have no state, give inputs as windows of shape (n, 1, features)."
        )
    if examples and examples.rows.shape[1] * steps == width:
        raise EdgempError(
            f"The model was made for sequences of exactly {steps} steps, but inputs holds single steps. To step it,"
            f" leave the number of steps open, or give it its state as inputs and outputs. {AS_WINDOWS}"
        )


def needs_inputs() -> EdgempError:
    return EdgempError(
        "The model takes sequences of any length. Give typical inputs: rows (n, features) to step it with a state,"
        " or (n, steps, features) for windows."
    )


def stepped_outputs(
    on_run: OnRun, row: Float64, wiring: Wiring, outputs: Mapping[str, Value], were_chosen: bool
) -> list[str]:
    """Name the outputs that have an answer at every step. The layers' last states may be returned beside them."""
    axes = _time_axes(on_run, row)
    last_states = np.concatenate([np.zeros(0), *(last.units for _, last in wiring.layer_states)])
    stepped = [name for name, axis in axes.items() if axis is not None]
    for name in (name for name in axes if name not in stepped):
        if were_chosen or not stepped or not np.isin(outputs[name].units, last_states).all():
            remedy = f"Choose among {stepped} with output= (--output)." if stepped else AS_WINDOWS
            raise refusal(
                f"the output {name!r}",
                "it has one answer for a whole sequence, as from a mean over time or from the last step, so it cannot"
                f" be stepped. {remedy}",
            )
    return stepped


def by_step(on_run: OnRun, rows: Float64) -> Float64:
    """Give the model one run, and return a row of outputs for each step."""
    axes, outputs = _time_axes(on_run, rows[0]), on_run(rows)
    return np.hstack([np.moveaxis(outputs[name], axis or 0, 0).reshape(len(rows), -1) for name, axis in axes.items()])


def _time_axes(on_run: OnRun, row: Float64) -> dict[str, int | None]:
    """Find the axis of each output that grows with the run."""
    short, long = (on_run(np.tile(row, (steps, 1))) for steps in (PROBE_STEPS, 2 * PROBE_STEPS))
    axes = {}
    for name, output in short.items():
        sizes = enumerate(zip(output.shape, long[name].shape, strict=True))
        axes[name] = next((axis for axis, (before, after) in sizes if after == 2 * before), None)
    return axes
