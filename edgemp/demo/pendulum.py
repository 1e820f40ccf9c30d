"""A simulated pendulum with a motor at its pivot, and a log of its motion."""

import numpy as np

from edgemp.support.arrays import Float64

INPUT_NAMES = ("angle", "speed", "torque")
OUTPUT_NAMES = ("acceleration",)
LOGGED_LIMITS = (2.5, 4.0, 2.0)
"""Each input ranges this far on either side of zero, in rad, rad/s and N m."""

_GRAVITY = 9.81  # The pendulum is a mass of 1 kg on an arm of 1 m.
_VISCOUS_FRICTION = 0.3
_DRY_FRICTION = 0.5
_SENSOR_STD = 0.2


def acceleration(rows: Float64) -> Float64:
    angle, speed, torque = np.hsplit(rows, 3)
    friction = _VISCOUS_FRICTION * speed + _DRY_FRICTION * np.tanh(2 * speed)
    return np.asarray(torque - friction - _GRAVITY * np.sin(angle))


def log(rows: int, seed: int) -> tuple[Float64, Float64]:
    """Draw random inputs, and the accelerations that a noisy sensor would measure there."""
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(-1, 1, (rows, len(INPUT_NAMES))) * LOGGED_LIMITS
    return inputs, rng.normal(acceleration(inputs), _SENSOR_STD)


def held_still(angles: Float64) -> Float64:
    """Return the inputs of a pendulum that is held at each angle with its motor off."""
    return np.column_stack([angles, np.zeros((len(angles), 2))])
