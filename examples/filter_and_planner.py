"""An extended Kalman filter and a planner on a learned model of the pendulum, each beside one with a constant noise.

The model gives the change in angle and speed over one period. The constant noise is the covariance of the same model's
errors on held-out runs, which is what one would otherwise put into a filter.
"""

import numpy as np
import torch
from pendulum import acceleration, train

import edgemp

PERIOD = 0.05  # s
GUST_STD = 0.02  # rad/s in one period
ENCODER_STD = 0.03  # rad
LOGGED_FORCE = 3.0  # N
WALL = 0.2  # rad
HORIZON = 12  # periods
ONE_SIDED_95 = 1.645  # standard deviations


def advance(states, forces, rng):
    angle, speed = states.T
    speed = speed + PERIOD * acceleration.py_func(angle, speed, forces) + rng.normal(0, GUST_STD, len(states))
    return np.c_[angle + PERIOD * speed, speed]


def runs(count, steps, rng, most_force=LOGGED_FORCE):
    """Return states (count, steps + 1, 2), and forces (count, steps, 1) that change every tenth period."""
    forces = rng.uniform(-most_force, most_force, (count, steps // 10)).repeat(10, axis=1)
    states = [rng.uniform(-0.4, 0.4, (count, 2))]
    for step in range(steps):
        states.append(advance(states[-1], forces[:, step], rng))
    return np.stack(states, axis=1), forces[..., None]


def logs(states, forces):
    inputs, changes = np.concatenate([states[:, :-1], forces], axis=2), np.diff(states, axis=1)
    return edgemp.Log(list(inputs)), edgemp.Log(list(changes))


def learn(rng):
    """Return the calibrated predictor, and the constant noise."""
    torch.manual_seed(0)
    x, y = (np.vstack(log.runs) for log in logs(*runs(40, 100, rng)))
    model = train((x - x.mean(0)) / x.std(0), (y - y.mean(0)) / y.std(0))
    bundle = edgemp.freeze(model, x, input_scaler=(x.mean(0), x.std(0)), output_scaler=(y.mean(0), y.std(0)))
    inputs, truth = logs(*runs(30, 100, rng))
    predictor = edgemp.compile(edgemp.calibrate(edgemp.guard(bundle, x), inputs, truth))
    errors = np.vstack(truth.runs) - predictor(np.vstack(inputs.runs))[0]
    return predictor, np.cov(errors.T)


def predict(predictor, mean, covariance, forces, constant_noise):
    """Take one step of many filters at once. Without a constant noise, each step has the model's own."""
    change, noise, jacobian = predictor.linearize(np.c_[mean, forces])
    slopes = np.eye(2) + jacobian[:, :, :2]
    added = noise if constant_noise is None else constant_noise
    return mean + change, slopes @ covariance @ slopes.swapaxes(1, 2) + added


def filtered(predictor, states, forces, constant_noise):
    """Estimate the speed from a noisy angle. Return its RMS error, and how often its 90% interval holds the truth."""
    rng, errors, variances = np.random.default_rng(1), [], []
    mean, covariance = states[:, 0], np.zeros((len(states), 2, 2))
    for step in range(forces.shape[1]):
        mean, covariance = predict(predictor, mean, covariance, forces[:, step], constant_noise)
        actual = states[:, step + 1]
        gain = covariance[:, :, 0] / (covariance[:, :1, 0] + ENCODER_STD**2)
        mean = mean + gain * (rng.normal(actual[:, :1], ENCODER_STD) - mean[:, :1])
        covariance = covariance - gain[:, :, None] * covariance[:, None, 0]
        errors.append(actual[:, 1] - mean[:, 1])
        variances.append(covariance[:, 1, 1])
    return np.sqrt(np.mean(np.square(errors))), np.mean(np.square(errors) < ONE_SIDED_95**2 * np.array(variances))


def highest_angles(predictor, start, plans, constant_noise):
    """Return the highest angle that each plan might reach, as three planners see it."""
    means, covariances, _ = predictor.rollout(start, plans, delta=True)
    mean, covariance, constant_variances = np.tile(start, (len(plans), 1)), np.zeros((len(plans), 2, 2)), []
    for step in range(HORIZON):
        mean, covariance = predict(predictor, mean, covariance, plans[:, step], constant_noise)
        constant_variances.append(covariance[:, 0, 0])
    variances = {
        "the mean alone": 0,
        "a constant noise": np.transpose(constant_variances),
        "rollout": covariances[..., 0, 0],
    }
    return {name: (means[..., 0] + ONE_SIDED_95 * np.sqrt(each)).max(axis=1) for name, each in variances.items()}


def plan(predictor, constant_noise, rng, trials=300):
    """Push as hard as seems safe towards a wall. Print how often the real pendulum then hits it."""
    plans = np.linspace(0, LOGGED_FORCE, 100)[:, None, None].repeat(HORIZON, axis=1)
    starts, chosen = rng.uniform([-0.35, 0], [-0.2, 0.4], (trials, 2)), {}
    for start in starts:
        for name, highest in highest_angles(predictor, start, plans, constant_noise).items():
            chosen.setdefault(name, []).append(plans[highest < WALL].max(initial=0))
    for name, forces in chosen.items():
        states, hit = starts, np.zeros(trials, bool)
        for _ in range(HORIZON):
            states = advance(states, np.array(forces), rng)
            hit |= states[:, 0] > WALL
        print(f"Planning with {name}: pushes with {np.mean(forces):.2f} N, hits the wall in {hit.mean():.0%} of trials")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    predictor, constant_noise = learn(rng)
    for where, most_force in {"Within the data": LOGGED_FORCE, "At three times the force": 3 * LOGGED_FORCE}.items():
        states, forces = runs(50, 100, rng, most_force)
        for name, noise in {"a constant noise": constant_noise, "the model's noise": None}.items():
            error, covered = filtered(predictor, states, forces, noise)
            print(f"{where}, filtering with {name}: speed off by {error:.3f} rad/s, {covered:.0%} in the 90% interval")
        flagged = predictor.status(logs(states, forces)[0]) != 0
        print(f"{where}, the status flags {flagged.mean():.0%} of the steps")
    plan(predictor, constant_noise, rng)
