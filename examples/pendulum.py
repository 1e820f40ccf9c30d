"""A simulated pendulum, pushed by a horizontal force at its tip. Run this file to learn it and write pendulum.emp.

The force has less leverage as the arm rises, and above the horizontal it acts the other way. The logs never get there.
"""

import numpy as np
import torch
from numba import njit
from torch import nn

import edgemp

MAX_FORCE = 12.0  # N, on 1 kg at 1 m
LOGGED_ANGLE = 1.0  # rad
LOGGED_SPEED = 4.0  # rad/s
SENSOR_STD = 0.3  # rad/s²
TRAINING_STEPS = 2000


@njit
def acceleration(angle, speed, force):
    return force * np.cos(angle) - 9.81 * np.sin(angle) - 1.5 * speed


def log(rows, rng):
    """Rows of angle, speed and force, and the acceleration that a noisy sensor measured for each."""
    inputs = rng.uniform(-1, 1, (rows, 3)) * [LOGGED_ANGLE, LOGGED_SPEED, MAX_FORCE]
    return inputs, rng.normal(acceleration.py_func(*inputs.T), SENSOR_STD)[:, None]


def train(inputs, targets):
    inputs, targets = torch.tensor(inputs).float(), torch.tensor(targets).float()
    hidden = nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.05)
    model = nn.Sequential(*hidden, nn.Linear(64, targets.shape[1]))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, TRAINING_STEPS)
    for batch in torch.randint(len(inputs), (TRAINING_STEPS, 128)):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
        optimiser.step()
        schedule.step()
    return model


def learn(seed=0):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    inputs, targets = log(4000, rng)
    model = train((inputs - inputs.mean(0)) / inputs.std(0), (targets - targets.mean(0)) / targets.std(0))
    bundle = edgemp.freeze(
        model,
        inputs,
        name="pendulum",
        input_scaler=(inputs.mean(0), inputs.std(0)),
        output_scaler=(targets.mean(0), targets.std(0)),
        input_names=["angle", "speed", "force"],
        output_names=["acceleration"],
    )
    # The guard needs only inputs. Calibrating, on rows that the model has not seen, also gives it a monitor.
    return edgemp.calibrate(edgemp.guard(bundle, inputs), *log(1000, rng))


if __name__ == "__main__":
    learn().save("pendulum.emp")
    print("Wrote pendulum.emp")
