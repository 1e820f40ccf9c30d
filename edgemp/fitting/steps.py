"""What every fitted step has in common, and the order in which the steps run."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.methods import DEFAULT_METHOD
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.screening import ScreenedLog

_FIELDS: dict[str, str | None] = {
    "quantize": None,
    "refine": "refinement",
    "guard": "guard",
    "calibrate": "calibration",
}
"""Each step keeps its fit in a field of the bundle, except `quantize`, which changes the network itself."""

STEPS = tuple(_FIELDS)
"""Each step is fitted to what the earlier ones left, so none may come after a later one."""


class Fitted(NamedTuple):
    bundle: Bundle
    log: ScreenedLog
    """This is the log that the step was given, with any further rows that it set aside."""


class Step(Protocol):
    """A step holds its options, and nothing of a bundle or a log."""

    @property
    def name(self) -> str: ...

    @property
    def reads_truth(self) -> bool: ...

    def fit(self, bundle: Bundle, log: ScreenedLog, progress: Progress) -> Fitted: ...


def run_step(step: Step, bundle: Bundle, log: ScreenedLog, progress: Progress = no_progress) -> Fitted:
    """Fit a step in its turn. It replaces its own earlier fit, and voids any method that `deploy` chose."""
    return step.fit(_ready_for(step.name, bundle), log if step.reads_truth else log.without_truth(), progress)


def run_and_warn(step: Step, bundle: Bundle, log: ScreenedLog) -> Bundle:
    """Run a step for one of the public functions, which have only a warning to say what they set aside."""
    fitted = run_step(step, bundle, log)
    if any(each.reason != "idle" for each in fitted.log.set_aside):
        warnings.warn("\n".join(fitted.log.sentences()), stacklevel=3)
    return fitted.bundle


def steps_left(bundle: Bundle) -> tuple[str, ...]:
    """List the steps that come after the last one that the bundle has been through."""
    done = _steps_done(bundle)
    return STEPS[STEPS.index(done[-1]) + 1 :] if done else STEPS


def _steps_done(bundle: Bundle) -> list[str]:
    is_quantized = bundle.network.precision != "float32"
    return [name for name, field in _FIELDS.items() if (getattr(bundle, field) if field else is_quantized)]


def _ready_for(name: str, bundle: Bundle) -> Bundle:
    if later := [each for each in _steps_done(bundle) if STEPS.index(each) > STEPS.index(name)]:
        raise EdgempError(
            f"The bundle has been through {' and '.join(later)}, whose fit {name} would void."
            f" The order of the steps is {', '.join(STEPS)}. Start from the bundle as it was before {later[0]}."
        )
    field = _FIELDS[name]
    cleared: dict[str, Any] = {field: None} if field else {}
    return replace(bundle, method=DEFAULT_METHOD, **cleared)
