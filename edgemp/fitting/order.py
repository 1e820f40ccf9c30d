"""The order of the steps. Each is fitted to what the earlier ones left, so none may come after a later one."""

from dataclasses import replace
from typing import Any, Literal, get_args

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.trust.moments import require_bundle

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
