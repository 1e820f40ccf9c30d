"""Train a GRU that infers the pendulum's speed from its noisy angle and the force, and write observer.emp.

observer_loop.c runs it in a control loop.
"""

import numpy as np
import torch
from pendulum import acceleration
from torch import nn

import edgemp

PERIOD = 0.05  # s
ENCODER_STD = 0.02  # rad
LOGGED_FORCE = 3.0  # N
TRAINING_STEPS = 400


class Observer(nn.Module):
    """It takes whole runs and answers at every step, so edgemp turns the GRU's memory into a state."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 16, batch_first=True)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1))

    def forward(self, x):
        return self.head(self.gru(x)[0])


def runs(count, steps, rng):
    """Return each step's measured angle and the force that led to it, (count, steps, 2), and the true speed."""
    angle, speed, force = rng.uniform(-0.4, 0.4, (3, count))
    inputs, speeds = [], []
    for _ in range(steps):
        force = np.where(rng.random(count) < 0.2, rng.uniform(-LOGGED_FORCE, LOGGED_FORCE, count), force)
        speed = speed + PERIOD * acceleration.py_func(angle, speed, force)
        angle = angle + PERIOD * speed
        inputs.append(np.c_[rng.normal(angle, ENCODER_STD), force])
        speeds.append(speed[:, None])
    return np.stack(inputs, axis=1), np.stack(speeds, axis=1)


def train(rng):
    model = Observer()
    inputs, speeds = (torch.tensor(each).float() for each in runs(2000, 30, rng))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, TRAINING_STEPS)
    for batch in torch.randint(len(inputs), (TRAINING_STEPS, 32)):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(inputs[batch]), speeds[batch]).backward()
        optimiser.step()
        schedule.step()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = train(rng)
    # A Log keeps the runs apart, so that every step starts each of them from a fresh state.
    inputs, truth = (edgemp.Log(list(each)) for each in runs(20, 200, rng))
    bundle = edgemp.freeze(model, inputs, name="observer", input_names=["angle", "force"], output_names=["speed"])
    edgemp.calibrate(edgemp.guard(bundle, inputs), inputs, truth).save("observer.emp")
    print("Wrote observer.emp")
