"""Which rules serve which activation."""

from collections.abc import Callable
from dataclasses import dataclass

from edgemp.rules import constants as fitted
from edgemp.rules import piecewise, smooth, waves
from edgemp.rules.elementary import exponential
from edgemp.rules.language import Lanes
from edgemp.rules.smooth import Smooth


@dataclass(frozen=True)
class Curve:
    """An activation's two rules, and the arguments that follow their inputs."""

    value: Callable[..., Lanes]
    moments: Callable[..., piecewise.Moments]
    arguments: tuple[object, ...]
    label: str


_CLOSED_FORM: dict[str, tuple[Callable[..., Lanes], Callable[..., piecewise.Moments]]] = {
    "relu": (piecewise.relu, piecewise.relu_moments),
    "leaky_relu": (piecewise.leaky_relu, piecewise.leaky_relu_moments),
    "elu": (piecewise.elu, piecewise.elu_moments),
    "clip": (piecewise.clip, piecewise.clip_moments),
    "exp": (exponential, piecewise.exp_moments),
    "square": (piecewise.square, piecewise.square_moments),
    "wave": (waves.wave, waves.wave_moments),
}
_SPECIAL_CASES = {"abs": ("leaky_relu", -1.0), "sin": ("wave", 0), "cos": ("wave", 1)}

_SMOOTH = {
    "tanh": Smooth(smooth.tanh, fitted.TANH_NARROW, fitted.TANH_TERMS, (-1, 1)),
    "sigmoid": Smooth(smooth.sigmoid, fitted.SIGMOID_NARROW, fitted.SIGMOID_TERMS, (0, 1)),
    "softsign": Smooth(smooth.softsign, fitted.SOFTSIGN_NARROW, fitted.SOFTSIGN_TERMS, (-1, 1), fitted.EVEN_NODES),
    "silu": Smooth(smooth.silu, fitted.SILU_NARROW, fitted.SILU_TERMS),
    "softplus": Smooth(smooth.softplus, fitted.SOFTPLUS_NARROW, fitted.SOFTPLUS_TERMS),
    "gelu": Smooth(smooth.gelu, fitted.GELU_NARROW, fitted.GELU_TERMS),
    "gelu_tanh": Smooth(smooth.gelu_tanh, fitted.GELU_TANH_NARROW, fitted.GELU_TANH_TERMS),
}


def curve_of(kind: str, parameters: tuple[float, ...]) -> Curve:
    if kind in _SPECIAL_CASES:
        general, parameter = _SPECIAL_CASES[kind]
        return curve_of(general, (parameter,))
    if kind in _SMOOTH:
        return Curve(smooth.smooth, smooth.smooth_moments, (_SMOOTH[kind],), kind)
    return Curve(*_CLOSED_FORM[kind], parameters, kind)
