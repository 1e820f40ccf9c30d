"""What `calibrate` prints."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.bundle import Bundle, Calibration
from edgemp.methods import DEFAULT_METHOD
from edgemp.report.tables import Cells, as_table
from edgemp.report.trust import ACCURACY_TITLES, accuracy_figures, percent
from edgemp.report.warnings import calibration_sentence
from edgemp.trust.coverage import Accuracy
from edgemp.trust.outputs import Outputs


def calibration_summary(bundle: Bundle) -> RenderableType:
    """Describe the calibration that `calibrate` has just fitted."""
    calibration, outputs = bundle.calibration, Outputs.of(bundle)
    assert calibration is not None and calibration.held_out is not None
    faults = [Text(f"{fault} deploy will not ship this calibration.", "red") for fault in calibration.faults]
    if calibration.temperature is not None:
        return Group(_temperature_summary(calibration, calibration.held_out), *faults)
    method, fit = next(iter(calibration.fits.items()))  # This is the default method, unless the bundle refuses that.
    held_out = calibration.held_out
    columns = {
        "Variance scale": fit.variance_scale,
        "Noise variance": fit.noise_variance,
        "Distance scale": fit.distance_scale,
        "Conformal factor": fit.conformal_factor,
        "Variance limit": fit.variance_limit,
    }
    per_output = {title: values for title, values in columns.items() if values is not None}
    fitted = [
        [outputs.label(output), *(f"{values[output]:.3g}" for values in per_output.values())]
        for output in outputs.predicted
    ]
    scored = [
        [label, stage, *accuracy_figures(Accuracy(**held_out[stage][position]))]
        for position, label in enumerate(outputs.labels)
        for stage in ("before", "after")
    ]
    return Group(
        Text(f"Fitted for {method} (each method has its own fit):"),
        as_table(Cells(["Output", *per_output], fitted)),
        Text(f"{calibration_sentence(calibration)}."),
        Text(f"On {held_out['rows']:,} held-out rows, with {percent(calibration.coverage)} intervals:"),
        as_table(Cells(["Output", "", *ACCURACY_TITLES], scored)),
        *faults,
    )


def _temperature_summary(calibration: Calibration, held_out: Mapping[str, Any]) -> RenderableType:
    titles = {"accuracy": "Accuracy", "confidence": "Confidence", "calibration_error": "Calibration error"}
    rows = [
        [stage, *(f"{held_out[stage][key]:.1%}" for key in titles), f"{held_out[stage]['nll']:.3g}"]
        for stage in ("before", "after")
    ]
    return Group(
        Text(f"{calibration_sentence(calibration)}."),
        Text(f"On {held_out['rows']:,} held-out rows, with {DEFAULT_METHOD}:"),
        as_table(Cells(["", *titles.values(), "NLL"], rows)),
    )
