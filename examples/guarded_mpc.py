"""A sampling MPC holds the pendulum at an angle, with the learned model inside a compiled loop.

Then the arm is lifted far outside the training data, and let go. Run pendulum.py first.
"""

import matplotlib.pyplot as plt
import numpy as np
from numba import njit
from pendulum import LOGGED_ANGLE, MAX_FORCE, acceleration

import edgemp

PERIOD = 0.02  # s
HORIZON = 12  # periods
CANDIDATES = 64
TARGET = 0.4  # rad
SAFE_FORCE = 0.0  # with the drive off, gravity and friction bring the arm down
STEPS, GRABBED, RELEASED = 400, 100, 150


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


def simulate(predictor, guarded, lifted_to=2.6):
    """The angle and the force at each step, and whether the controller fell back."""
    rng, workspace = np.random.default_rng(0), predictor.new_workspace()
    angle, speed, history = 0.0, 0.0, []
    for step in range(STEPS):
        forces = rng.uniform(-MAX_FORCE, MAX_FORCE, CANDIDATES)
        force, trusted = plan(predictor.kernel, predictor.weights, workspace, angle, speed, forces, guarded)
        history.append((angle, force, not trusted))
        if GRABBED <= step < RELEASED:
            angle, speed = angle + (lifted_to - angle) / (RELEASED - step), 0.0
        else:
            speed += PERIOD * acceleration(angle, speed, force)
            angle += PERIOD * speed
    return np.array(history).T


def plot(runs, path):
    time = PERIOD * np.arange(STEPS)
    figure, panels = plt.subplots(2, 2, figsize=(9, 4.5), sharex=True, sharey="row", layout="constrained")
    for (above, below), (title, (angle, force, fell_back)) in zip(panels.T, runs.items(), strict=True):
        above.axhspan(-LOGGED_ANGLE, LOGGED_ANGLE, color="0.92", label="Training data")
        above.axhline(TARGET, color="black", linestyle=":", label="Target")
        above.plot(time, angle)
        above.plot(time[GRABBED:RELEASED], angle[GRABBED:RELEASED], color="black", linewidth=3, label="Lifted")
        above.set(title=title, ylabel="Angle (rad)")
        below.plot(time, force)
        below.fill_between(time, -MAX_FORCE, MAX_FORCE, where=fell_back, color="gold", alpha=0.4, label="Guard tripped")
        below.set(xlabel="Time (s)", ylabel="Force (N)")
    above.legend(frameon=False)
    below.legend(frameon=False)
    for axes in panels.flat:
        axes.label_outer()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    predictor = edgemp.compile(edgemp.load("pendulum.emp"))
    runs = {"Without the guard": simulate(predictor, False), "With the guard": simulate(predictor, True)}
    for title, (angle, _, fell_back) in runs.items():
        print(f"{title}: ends at {angle[-1]:.2f} rad for a target of {TARGET}, after {fell_back.sum():.0f} fallbacks")
    plot(runs, "guarded_mpc.png")
    print("Wrote guarded_mpc.png")
