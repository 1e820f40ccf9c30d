"""Write the two files that docs/tutorial.md starts from: a trained model, and a log of a simulated pendulum."""

import shutil

import numpy as np

from edgemp.demo import SHIPPED_MODEL, pendulum

PERIOD = 0.02  # s
STEPS, RESTING_STEPS = 12_000, 2_000
SENSOR_STDS = 0.002, 0.01, 0, 0.2  # These are for the angle, the speed, the torque and the acceleration.

rng = np.random.default_rng(0)
angle = speed = torque = 0.0
rows = []
for step in range(STEPS):
    if step >= RESTING_STEPS and step % 10 == 0:
        torque = rng.uniform(-2, 2)
    acceleration = pendulum.acceleration(np.array([[angle, speed, torque]])).item()
    rows.append([step * PERIOD, *rng.normal([angle, speed, torque, acceleration], SENSOR_STDS)])
    speed += PERIOD * acceleration
    angle += PERIOD * speed

log = np.array(rows)
log[7_000, 2] = 65535  # The speed sensor misses one reading.
np.savetxt("log.csv", log, "%.5g", ",", header="time,angle,speed,torque,acceleration", comments="")
shutil.copy(SHIPPED_MODEL, "pendulum.onnx")
