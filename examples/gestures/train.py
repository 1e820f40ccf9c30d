"""Train a gesture classifier on made-up accelerometer windows, and write it with a labelled log."""

import numpy as np
import torch
from torch import nn

import edgemp

GESTURES = ["rest", "wave", "circle", "shake"]
WINDOW = 32
TRAINING_STEPS = 300


def windows(motions, rng):
    """Make up a window of three axes, in g, for each motion. A drop is one that the model is never shown."""
    phase = np.arange(WINDOW) * rng.uniform(0.2, 0.35, (len(motions), 1)) + rng.uniform(0, 6.3, (len(motions), 1))
    still = np.zeros_like(phase)
    shapes = {
        "rest": [still, still, still],
        "wave": [np.sin(phase), still, 0.3 * np.sin(2 * phase)],
        "circle": [np.sin(phase), np.cos(phase), still],
        "shake": [0.3 * np.sin(3 * phase), still, np.sin(3 * phase)],
        "drop": [still, still, np.where(np.arange(WINDOW) == 24, 9, -1.0 * (np.arange(WINDOW) < 24)) + still],
    }
    motion = np.array([[axis[row] for axis in shapes[name]] for row, name in enumerate(motions)])
    strength = rng.uniform(0.3, 1.2, (len(motions), 1, 1))
    return np.float32(strength * motion + [[0], [0], [1]] + rng.normal(0, 0.35, motion.shape))


def labelled_windows(count, rng):
    labels = rng.integers(len(GESTURES), size=count)
    return windows([GESTURES[label] for label in labels], rng), labels


def train(rng):
    model = nn.Sequential(
        *(nn.Conv1d(3, 8, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(8, 16, 5, padding=2), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()),
        *(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, len(GESTURES))),
    )
    inputs, labels = map(torch.tensor, labelled_windows(4000, rng))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in torch.randint(len(inputs), (TRAINING_STEPS, 48)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimiser.step()
    return nn.Sequential(model, nn.Softmax(-1))


torch.manual_seed(0)
rng = np.random.default_rng(0)
model = train(rng)
inputs, labels = labelled_windows(2000, rng)
edgemp.freeze(model, inputs, name="gestures", output_names=GESTURES).save("gestures.emp")
np.save("windows.npy", inputs)
np.save("labels.npy", labels)
np.save("trial.npy", windows([*GESTURES, "drop"], rng))
