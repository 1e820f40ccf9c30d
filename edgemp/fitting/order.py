"""The order of the steps. Each is fitted to what the earlier ones left, so none may come after a later one."""

from dataclasses import replace
from typing import Any, Literal, get_args

from edgemp.bundle import Bundle, require_bundle
from edgemp.errors import EdgempError

Step = Literal["quantize", "refine", "guard", "calibrate"]
STEPS: tuple[Step, ...] = get_args(Step)

_FITS: dict[Step, str] = {"refine": "refinement", "guard": "guard", "calibrate": "calibration"}
"""The bundle's field for each step that can be repeated."""


def ready_for(step: Step, bundle: Bundle) -> Bundle:
    """The bundle that `step` starts from: without the step's own earlier fit, which it replaces."""
    require_bundle(bundle)
    done = [each for each, field in _FITS.items() if getattr(bundle, field, None) is not None]
    if later := [each for each in done if STEPS.index(each) > STEPS.index(step)]:
        raise EdgempError(
            f"The bundle has been through {' and '.join(later)}, whose fit {step} would void."
            f" The order of the steps is {', '.join(STEPS)}. Start from the bundle as it was before {later[0]}."
        )
    earlier_fit: dict[str, Any] = {_FITS[step]: None} if step in done else {}
    return replace(bundle, **earlier_fit)


def steps_left(bundle: Bundle) -> tuple[Step, ...]:
    """Those after the last that the bundle has been through."""
    done = [bundle.network.precision != "float32", *(getattr(bundle, field) is not None for field in _FITS.values())]
    return tuple(step for at, step in enumerate(STEPS) if not any(done[at:]))
