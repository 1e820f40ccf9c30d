"""What each warning sees of a simulated robot's troubles.

Usage: python -m benchmarks.detection [--robot NAME] [--seed N]. It needs gymnasium[mujoco], and keeps its logs and
networks in --cache.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.papers.training import train
from edgemp import Status

STEPS, ONSET, WINDOW = 200, 100, 50
TRAINING_RUNS, FITTING_RUNS, TRIAL_RUNS = 100, 40, 20
WIDTH, EPOCHS, BATCH, MEMBERS = 128, 40, 128, 3


@dataclass(frozen=True)
class Trouble:
    """From the step ONSET on."""

    other_gait: bool = False
    effort: float = 1
    damage: Callable[..., None] = lambda robot: None


def load_the_torso(robot):
    robot.body_mass[1] += 0.5 * robot.body_mass.sum()


def weaken_a_motor(robot):
    robot.actuator_gear[0] *= 0.5


TROUBLES = {
    "None": Trouble(),
    "A new gait": Trouble(other_gait=True),
    "Commands twice as large": Trouble(effort=2),
    "A load of half its mass": Trouble(damage=load_the_torso),
    "One motor at half strength": Trouble(damage=weaken_a_motor),
}


def simulate(name, seed, trouble, run):
    """Rows of the state, the command, and the state's change. Each motor follows a sine, with its gait's phase."""
    world = gymnasium.make(name).unwrapped
    motors, rng = world.action_space.shape[0], np.random.default_rng([seed, run])
    gaits = np.random.default_rng(seed).uniform(-np.pi, np.pi, (2, motors)) + rng.normal(0, 0.15, motors)
    turn, size = 2 * np.pi * rng.uniform(1.2, 2.4) * world.dt, rng.uniform(0.25, 0.5)
    state, rows, present = world.reset(seed=run)[0], [], Trouble()
    for step in range(STEPS):
        if step == ONSET:
            present = trouble
            trouble.damage(world.model)
        command = present.effort * size * np.sin(turn * step + gaits[int(present.other_gait)])
        command = np.clip(command + rng.normal(0, 0.04, motors), -1, 1)
        before, state = state, world.step(command)[0]
        rows.append([*before, *command, *(state - before)])
    return np.split(np.array(rows, np.float32), [-len(state)], axis=1)


class Study:
    def __init__(self, name, seed, cache):
        self.name, self.seed, self.cache = name, seed, cache / f"{name}-{seed}"
        self.cache.mkdir(parents=True, exist_ok=True)

    def logs(self, title, first, count):
        """Inputs and outputs, each of shape (count, STEPS, width)."""
        path = self.cache / f"{title} {first} {count}.npz"
        if not path.exists():
            runs = [simulate(self.name, self.seed, TROUBLES[title], first + run) for run in range(count)]
            np.savez(path, *zip(*runs, strict=True))
        return list(np.load(path).values())

    def frozen(self, rate, members):
        x, y = map(np.vstack, self.logs("None", 0, TRAINING_RUNS))
        networks = []
        for member in range(members):
            torch.manual_seed(member)
            hidden = [(nn.Linear(width, WIDTH), nn.SiLU(), nn.Dropout(rate)) for width in (x.shape[1], WIDTH)]
            networks.append(nn.Sequential(*hidden[0], *hidden[1], nn.Linear(WIDTH, y.shape[1])))
            standardised = ((values - values.mean(0)) / values.std(0) for values in (x, y))
            train(
                networks[-1], *standardised, epochs=EPOCHS, batch_rows=BATCH, cache=self.cache / f"{rate}-{member}.pt"
            )
        scalers = {"input_scaler": (x.mean(0), x.std(0)), "output_scaler": (y.mean(0), y.std(0))}
        return edgemp.freeze(networks, x, allow_deterministic=True, **scalers)

    def predictors(self, rate, members=1):
        """Calibrated without the guard, and after it."""
        bundle, (x, y) = self.frozen(rate, members), map(np.vstack, self.logs("None", 1_000, FITTING_RUNS))
        return [edgemp.compile(edgemp.calibrate(each, x, y)) for each in (bundle, edgemp.guard(bundle, x))]

    def trial(self, title):
        return self.logs(title, 2_000, FITTING_RUNS * 3 if title == "None" else TRIAL_RUNS)


def alarms(predictor, x, y):
    """The share of the rows after the onset with each bit, and of the runs whose monitor fires soon after it."""
    statuses, fired = [], []
    for inputs, measured in zip(x, y, strict=True):
        watch = predictor.monitor()
        mismatches = np.array([watch.update(*step) for step in zip(*predictor(inputs), measured, strict=True)])
        statuses.append((predictor.status(inputs) | mismatches)[ONSET:])
        fired.append(mismatches[ONSET : ONSET + WINDOW].any())
    bits = Status.INPUT_OUT_OF_RANGE, Status.UNFAMILIAR, Status.VARIANCE_HIGH, Status.MODEL_MISMATCH
    return [*(f"{100 * np.mean(np.array(statuses) & bit != 0):.2f}" for bit in bits), f"{100 * np.mean(fired):.0f}"]


def coverage(predictor, x, y):
    mean, variance = predictor(np.vstack(x[:, ONSET:]))
    return f"{100 * np.mean((np.vstack(y[:, ONSET:]) - mean) ** 2 <= 1.645**2 * variance):.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--robot", default="HalfCheetah-v5")
    parser.add_argument("--seed", type=int, default=0, help="picks the two gaits")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "edgemp-detection"))
    arguments = parser.parse_args()
    study = Study(arguments.robot, arguments.seed, arguments.cache)
    models = {
        "No dropout": study.predictors(0),
        "Dropout at 0.1": study.predictors(0.1),
        f"{MEMBERS} members without dropout": study.predictors(0, MEMBERS),
    }
    print_table(
        [
            "Trouble",
            "INPUT_OUT_OF_RANGE",
            "UNFAMILIAR",
            "VARIANCE_HIGH",
            "MODEL_MISMATCH",
            f"Runs within {WINDOW} steps",
        ],
        ([title, *alarms(models["No dropout"][1], *study.trial(title))] for title in TROUBLES),
    )
    trials = study.trial("None"), study.trial("A new gait")
    print_table(
        ["Coverage, %", "Familiar", "With the guard", "New gait", "With the guard"],
        ([name, *(coverage(each, *trial) for trial in trials for each in pair)] for name, pair in models.items()),
    )


if __name__ == "__main__":
    main()
