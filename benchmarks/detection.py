"""What each warning sees of a simulated robot's troubles.

Usage: python -m benchmarks.detection [--robot NAME] [--seed N]. It needs gymnasium[mujoco], and keeps its logs and
networks in --cache.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.papers.training import train
from edgemp import Status
from edgemp.trust.familiarity import distances, hidden_vectors

STEPS, ONSET, WINDOW = 200, 100, 50
TRAINING_RUNS, FITTING_RUNS, TRIAL_RUNS = 100, 40, 20
WIDTH, EPOCHS, BATCH, MEMBERS = 128, 40, 128, 3
FITTING_LOGS, NEIGHBOURS = 5, 5


@dataclass(frozen=True)
class Trouble:
    """A trouble starts at the step ONSET, and lasts to the end of the run."""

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
    """Return a run's states and commands, and the states' changes. Each motor follows a sine, in its gait's phase."""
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
        """Return inputs and outputs, each of shape (count, STEPS, width)."""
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
        """Return one predictor that is calibrated without the guard, and one that is calibrated after it."""
        bundle = self.frozen(rate, members)
        x, y = (edgemp.Log(list(runs)) for runs in self.fitting_log(0))
        return [edgemp.compile(edgemp.calibrate(each, x, y)) for each in (bundle, edgemp.guard(bundle, x))]

    def fitting_log(self, number):
        return self.logs("None", 1_000 + number * FITTING_RUNS, FITTING_RUNS)

    def trial(self, title):
        return self.logs(title, 2_000, FITTING_RUNS * 3 if title == "None" else TRIAL_RUNS)


def alarms(predictor, x, y):
    """Give the percentage of the rows after the onset with each bit, and of the runs whose monitor soon fires."""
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


def guard_detector(bundle, runs):
    """A detector is a function from rows to scores, which flags a score above 1, and the count of its numbers."""
    guarded = edgemp.guard(bundle, edgemp.Log(list(runs)))
    guard, (low, high) = guarded.guard, guarded.input_range
    hidden = hidden_vectors(guarded, guard.hidden.layer)

    def score(x):
        of_range = (np.abs(2 * x - low - high) / (high - low)).max(1) ** 2
        of_inputs, of_hidden = distances(guard.inputs, x), distances(guard.hidden, hidden(x))
        return np.max([of_range, of_inputs / guard.inputs.limit, of_hidden / guard.hidden.limit], axis=0)

    return score, guard.inputs.projection.size + guard.hidden.projection.size


def nearest_neighbours(rows):
    model = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(rows)
    return lambda x: model.kneighbors(x)[0].mean(1)


def local_outlier_factor(rows):
    model = LocalOutlierFactor(novelty=True).fit(rows)
    return lambda x: -model.score_samples(x)


def peer_detector(fit, runs):
    """A peer reads standardised inputs. Its limit is the 99.9th percentile over runs that were left out in turn."""
    centre, spread = runs.mean((0, 1)), runs.std((0, 1))
    scaled, fold = (runs - centre) / spread, np.arange(len(runs)) % 5
    unseen = [fit(np.vstack(scaled[fold != each]))(np.vstack(scaled[fold == each])) for each in range(5)]
    # The guard sets a fall aside, so the peers take the median of the folds, which one fall does not move.
    limit, score = np.median(np.percentile(unseen, 99.9, axis=1)), fit(np.vstack(scaled))
    return lambda x: score((x - centre) / spread) / limit, runs.size


def detection_figures(study, detector):
    """Fit the detector to several logs, and give the median and the range of each percentage."""
    healthy, new_gait = np.vstack(study.trial("None")[0]), np.vstack(study.trial("A new gait")[0][:, ONSET:])
    figures = []
    for number in range(FITTING_LOGS):
        score, size = detector(study.fitting_log(number)[0])
        usual, strange = score(healthy), score(new_gait)
        figures.append([np.mean(usual > 1), np.mean(strange > 1), np.mean(strange > np.percentile(usual, 99))])
    columns = zip(100 * np.transpose(figures), (2, 1, 1), strict=True)
    cells = [f"{np.median(each):.{n}f} ({each.min():.{n}f} to {each.max():.{n}f})" for each, n in columns]
    return [*cells, f"{size:,}"]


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
    detectors = {
        "The guard": partial(guard_detector, study.frozen(0, 1)),
        f"{NEIGHBOURS} nearest neighbours": partial(peer_detector, nearest_neighbours),
        "LocalOutlierFactor": partial(peer_detector, local_outlier_factor),
    }
    print_table(
        ["Detector", "False alarms", "New gait found", "Found at 1% false alarms", "Numbers stored"],
        ([name, *detection_figures(study, detector)] for name, detector in detectors.items()),
    )


if __name__ == "__main__":
    main()
