"""What a bundle can warn of, for the terminal."""

from rich.text import Text

from edgemp.bundle import Bundle, Calibration
from edgemp.fitting.guard_trial import MOVED_STDS
from edgemp.methods import DEFAULT_METHOD

_ENOUGH_ROWS = 1_000
_MOST_NAMED = 12


def guard_sentence(bundle: Bundle) -> str:
    guard = bundle.guard
    assert guard is not None
    hidden = f"{guard.hidden.limit:.3g} for a hidden layer of {len(guard.hidden.centre)} units"
    if bundle.network.has_state:
        hidden = f"{guard.hidden.limit:.3g} for the state, once it has settled for {guard.settling} steps"
    if guard.inputs is None:
        return f"Guarded on {guard.rows:,} rows: each channel's range, and a distance of up to {hidden}"
    return (
        f"Guarded on {guard.rows:,} rows: each input's range, and distances of up to {guard.inputs.limit:.3g} for the"
        f" inputs and {hidden}"
    )


def guard_summary(bundle: Bundle) -> Text:
    """Describe the guard that `guard` has just fitted."""
    assert bundle.guard is not None
    cost = sum(table.projection.size for table in (bundle.guard.inputs, bundle.guard.hidden) if table)
    lines = [
        f"{guard_sentence(bundle)}.",
        "Beyond those, every method sets INPUT_OUT_OF_RANGE or UNFAMILIAR.",
        f"That adds {cost:,} multiply-adds to the network's {bundle.network.multiply_adds:,}.",
        *trial_sentences(bundle),
    ]
    if bundle.guard.rows < _ENOUGH_ROWS:
        lines.append("With so few rows the limits are wide. Thousands would make the guard sharper.")
    faults = [(f"\n{fault} deploy will not ship this guard.", "red") for fault in bundle.guard.faults]
    return Text.assemble("\n".join(lines), *faults)


def trial_sentences(bundle: Bundle) -> list[str]:
    """Give the two rates from the guard's trial of itself, if it has had one."""
    if bundle.guard is None or not (trial := bundle.guard.held_out):
        return []
    kind = "input" if len(trial["found"]) == bundle.inputs else "channel"
    names = (kind == "input" and bundle.input_names) or [f"{kind} {number}" for number in range(len(trial["found"]))]
    missed = [f"{rate:.0%} for {name}" for name, rate in zip(names, trial["found"], strict=True) if rate < 1]
    rates = f"{', '.join(missed[:_MOST_NAMED])}, and 100% for the others" if missed else "100% for every input"
    if len(missed) > _MOST_NAMED or len(missed) == len(names):
        rates = f"{', '.join(missed[:_MOST_NAMED])}, and at least {min(trial['found']):.0%} for every input"
    return [
        f"Of {trial['rows']:,} rows, each held out in its turn, it flags {trial['false_alarms']:.2%}.",
        f"Of the rows with one input moved {MOVED_STDS} robust stds out, it flags {rates}.",
    ]


def calibration_sentence(calibration: Calibration) -> str:
    if calibration.temperature is not None:
        return f"Calibrated on class labels, with a temperature of {calibration.temperature:.3g}"
    sentence, fit = f"Calibrated for {100 * calibration.coverage:g}% coverage", calibration.fits.get(DEFAULT_METHOD)
    if fit and fit.distance_scale is not None:
        sentence += ", with a distance term" if fit.distance_scale.any() else ", where a distance term did not help"
    if fit and fit.monitor_limit is not None:
        sentence += f". The monitor's limit is {fit.monitor_limit:.3g}"
    return sentence
