"""A simulated pendulum with a motor at its pivot, and a log of its motion."""

import numpy as np

from edgemp.support.arrays import Float64

INPUT_NAMES = ("angle", "speed", "torque")
OUTPUT_NAMES = ("acceleration",)
LOGGED_LIMITS = (2.5, 4.0, 2.0)
"""How far each input ranges either side of zero: rad, rad/s and N m."""

_GRAVITY = 9.81  # for 1 kg at 1 m
_VISCOUS_FRICTION = 0.3
_DRY_FRICTION = 0.5
_SENSOR_STD = 0.2


def acceleration(rows: Float64) -> Float64:
    angle, speed, torque = np.hsplit(rows, 3)
    friction = _VISCOUS_FRICTION * speed + _DRY_FRICTION * np.tanh(2 * speed)
    return np.asarray(torque - friction - _GRAVITY * np.sin(angle))


def log(rows: int, seed: int) -> tuple[Float64, Float64]:
    """Inputs, and the accelerations that a noisy sensor measured."""
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(-1, 1, (rows, len(INPUT_NAMES))) * LOGGED_LIMITS
    return inputs, rng.normal(acceleration(inputs), _SENSOR_STD)


def angle_sweep() -> Float64:
    """Inputs at rest with the motor off, over a full turn: further than the log goes."""
    rows = np.zeros((200, len(INPUT_NAMES)))
    rows[:, 0] = np.linspace(-np.pi, np.pi, len(rows))
    return rows
