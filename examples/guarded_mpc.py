"""A sampling MPC holds the pendulum at an angle, with the learned model inside a compiled loop.

Then the arm is lifted far outside the training data and let go, which the guard sees. Or the motor weakens, which
changes no input, so that only the monitor sees it. Run pendulum.py first.
"""

import matplotlib.pyplot as plt
import numpy as np
from numba import njit
from pendulum import LOGGED_ANGLE, MAX_FORCE, SENSOR_STD, acceleration

import edgemp

PERIOD = 0.02  # s
HORIZON = 12  # periods
CANDIDATES = 64
TARGET = 0.4  # rad
SAFE_FORCE = 0.0  # with the drive off, gravity and friction bring the arm down
STEPS, FAULT, RELEASED = 400, 100, 150


@njit
def plan(kernel, weights, workspace, angle_now, speed_now, forces, guarded):
    """The best of `forces`, each held over the horizon, and whether the model could be trusted with any."""
    x, mean, variance = np.empty(3, np.float32), np.empty(1, np.float32), np.empty(1, np.float32)
    best_force, best_cost = SAFE_FORCE, np.inf
    for force in forces:
        angle, speed, cost = angle_now, speed_now, 0.0
        for _ in range(HORIZON):
            x[0], x[1], x[2] = angle, speed, force
            status = kernel(weights, workspace, x, mean, variance)
            if guarded and status != 0:
                cost = np.inf
                break
            speed += PERIOD * mean[0]
            angle += PERIOD * speed
            cost += (angle - TARGET) ** 2 + 0.01 * (speed**2 + PERIOD**2 * variance[0])
        if cost < best_cost:
            best_force, best_cost = force, cost
    return best_force, best_cost < np.inf


def simulate(predictor, guarded, lifted_to=None, strength=1.0):
    """The angle and the force at each step, whether the guard tripped, and whether the monitor has."""
    rng, workspace, watch = np.random.default_rng(0), predictor.new_workspace(), predictor.monitor()
    angle, speed, mismatch, history = 0.0, 0.0, False, []
    for step in range(STEPS):
        forces = rng.uniform(-MAX_FORCE, MAX_FORCE, CANDIDATES)
        force, trusted = plan(predictor.kernel, predictor.weights, workspace, angle, speed, forces, guarded)
        force = SAFE_FORCE if mismatch else force
        history.append((angle, force, not trusted, mismatch))
        if lifted_to and FAULT <= step < RELEASED:
            angle, speed = angle + (lifted_to - angle) / (RELEASED - step), 0.0
            continue
        actual = acceleration(angle, speed, force * (strength if step >= FAULT else 1))
        if guarded and abs(angle) < LOGGED_ANGLE:  # beyond its data the model is expected to be wrong
            status = watch.update(*predictor([angle, speed, force]), rng.normal(actual, SENSOR_STD))
            mismatch |= status == edgemp.Status.MODEL_MISMATCH  # it is kept: with the drive off, the model fits again
        speed += PERIOD * actual
        angle += PERIOD * speed
    return np.array(history).T


def plot(runs, path):
    time = PERIOD * np.arange(STEPS)
    figure, panels = plt.subplots(2, len(runs), figsize=(11, 4.5), sharex=True, sharey="row", layout="constrained")
    for (above, below), (title, (angle, force, *alarms)) in zip(panels.T, runs.items(), strict=True):
        above.axhspan(-LOGGED_ANGLE, LOGGED_ANGLE, color="0.92", label="Training data")
        above.axhline(TARGET, color="black", linestyle=":", label="Target")
        above.axvline(time[FAULT], color="black", linewidth=1, label="The fault")
        above.plot(time, angle)
        above.set(title=title, ylabel="Angle (rad)")
        below.plot(time, force)
        for tripped, colour, name in zip(alarms, ("gold", "tomato"), ("Guard", "Monitor"), strict=True):
            below.fill_between(time, -MAX_FORCE, MAX_FORCE, where=tripped, color=colour, alpha=0.4, label=name)
        below.set(xlabel="Time (s)", ylabel="Force (N)")
    above.legend(frameon=False)
    below.legend(title="Tripped")
    for axes in panels.flat:
        axes.label_outer()
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    predictor = edgemp.compile(edgemp.load("pendulum.emp"))
    runs = {
        "Lifted, without the guard": simulate(predictor, False, lifted_to=2.6),
        "Lifted, with the guard": simulate(predictor, True, lifted_to=2.6),
        "A motor at half strength": simulate(predictor, True, strength=0.5),
    }
    for title, (angle, _, by_guard, by_monitor) in runs.items():
        stops = f"the guard stopped {by_guard.sum():.0f} steps and the monitor {by_monitor.sum():.0f}"
        print(f"{title}: ends at {angle[-1]:.2f} rad for a target of {TARGET}; {stops}")
    plot(runs, "guarded_mpc.png")
    print("Wrote guarded_mpc.png")
