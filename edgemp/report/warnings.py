"""What a bundle can warn of, for the terminal."""

from rich.text import Text

from edgemp.bundle import Bundle, Calibration
from edgemp.bundle.guard import Guard
from edgemp.methods import DEFAULT_METHOD

_ENOUGH_ROWS = 1_000


def guard_sentence(guard: Guard) -> str:
    return (
        f"Guarded on {guard.rows:,} rows: each input's range, and distances of up to {guard.inputs.limit:.3g} for the"
        f" inputs and {guard.hidden.limit:.3g} for a hidden layer of {len(guard.hidden.centre)} units"
    )


def guard_summary(bundle: Bundle) -> Text:
    """For a bundle that `guard` has just returned."""
    assert bundle.guard is not None
    cost = bundle.guard.inputs.projection.size + bundle.guard.hidden.projection.size
    lines = [
        f"{guard_sentence(bundle.guard)}.",
        "Beyond those, every method sets INPUT_OUT_OF_RANGE or UNFAMILIAR.",
        f"That adds {cost:,} multiply-adds to the network's {bundle.network.multiply_adds:,}.",
    ]
    if bundle.guard.rows < _ENOUGH_ROWS:
        lines.append("With so few rows the limits are wide. Thousands would make the guard sharper.")
    return Text("\n".join(lines))


def calibration_sentence(calibration: Calibration) -> str:
    sentence, fit = f"Calibrated for {100 * calibration.coverage:g}% coverage", calibration.fits.get(DEFAULT_METHOD)
    if fit and fit.distance_scale is not None:
        sentence += ", with a distance term" if fit.distance_scale.any() else ", where a distance term did not help"
    if fit and fit.monitor_limit is not None:
        sentence += f". The monitor's limit is {fit.monitor_limit:.3g}"
    return sentence
