"""Which rules serve which activation."""

from collections.abc import Callable
from dataclasses import dataclass

from edgemp.rules.activations import constants as fitted
from edgemp.rules.activations import piecewise, smooth, waves
from edgemp.rules.activations.smooth_moments import Smooth, smooth_moments, smooth_value
from edgemp.rules.basic.elementary import exponential
from edgemp.rules.language import Lanes


@dataclass(frozen=True)
class Curve:
    """It holds an activation's two rules, and the arguments that follow their inputs."""

    value: Callable[..., Lanes]
    moments: Callable[..., piecewise.Moments]
    arguments: tuple[object, ...]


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
    "tanh": Smooth(smooth.tanh, smooth.tanh_slope, *fitted.TANH, limits=(-1, 1), rate=2),
    "sigmoid": Smooth(smooth.sigmoid, smooth.sigmoid_slope, *fitted.SIGMOID, limits=(0, 1)),
    "softsign": Smooth(smooth.softsign, smooth.softsign_slope, *fitted.SOFTSIGN, limits=(-1, 1), rate=0),
    "silu": Smooth(smooth.silu, smooth.silu_slope, *fitted.SILU),
    "softplus": Smooth(smooth.softplus, smooth.softplus_slope, *fitted.SOFTPLUS),
    "mish": Smooth(smooth.mish, smooth.mish_slope, *fitted.MISH),
    "gelu": Smooth(smooth.gelu, smooth.gelu_slope, *fitted.GELU, rate=0),
    "gelu_tanh": Smooth(smooth.gelu_tanh, smooth.gelu_tanh_slope, *fitted.GELU_TANH, rate=0),
}


def curve_of(kind: str, parameters: tuple[float, ...]) -> Curve:
    if kind in _SPECIAL_CASES:
        general, parameter = _SPECIAL_CASES[kind]
        return curve_of(general, (parameter,))
    if kind in _SMOOTH:
        return Curve(smooth_value, smooth_moments, (_SMOOTH[kind],))
    return Curve(*_CLOSED_FORM[kind], parameters)
