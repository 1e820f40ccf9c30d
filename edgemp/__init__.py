"""Give a trained network an uncertainty estimate that is cheap enough for a control loop.

The names in `__all__` are the public interface. Submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from edgemp.bundle import Bundle, load
from edgemp.errors import EdgempError
from edgemp.status import Status

__all__ = [
    "Bundle",
    "EdgempError",
    "Log",
    "Predictor",
    "Status",
    "audit",
    "calibrate",
    "compile",
    "emit_c",
    "freeze",
    "guard",
    "load",
    "quantize",
    "refine",
]

# These are imported on first use, so that a robot that only predicts loads nothing but NumPy and Numba.
_HOMES = {
    "Log": "logs",
    "Predictor": "predictor",
    "compile": "predictor",
    "emit_c": "emit",
    "freeze": "importers",
    "audit": "trust",
    "refine": "fitting.refining",
    "guard": "fitting.guarding",
    "calibrate": "fitting.calibrating",
    "quantize": "fitting.quantizing",
}

if TYPE_CHECKING:
    from edgemp.emit import emit_c
    from edgemp.fitting.calibrating import calibrate
    from edgemp.fitting.guarding import guard
    from edgemp.fitting.quantizing import quantize
    from edgemp.fitting.refining import refine
    from edgemp.importers import freeze
    from edgemp.logs import Log
    from edgemp.predictor import Predictor, compile
    from edgemp.trust import audit
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'edgemp' has no attribute {name!r}")
        return getattr(import_module(f"edgemp.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
