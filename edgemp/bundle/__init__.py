"""A frozen model with everything needed to run and check it, and its `.emp` file."""

from edgemp.bundle.calibration import CALIBRATED_METHODS, Calibration, MethodFit
from edgemp.bundle.contents import Bundle, load, require_bundle

__all__ = ["CALIBRATED_METHODS", "Bundle", "Calibration", "MethodFit", "load", "require_bundle"]
