"""Write `swings`, a ROS 2 bag of a simulated pendulum, and `swing.onnx`, a small model of its acceleration.

They stand in for your own recording and your own model.
"""

import numpy as np
import onnx
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from edgemp.demo import pendulum

STEP_NS = 10_000_000  # The joint is sampled at 100 Hz, and the torque changes at 25 Hz.
JOINT_STATE, FLOAT = "sensor_msgs/msg/JointState", "std_msgs/msg/Float64"

store = get_typestore(Stores.ROS2_HUMBLE)
rng = np.random.default_rng(0)
angle = speed = torque = 0.0


def joint_state(time):
    stamp = store.types["builtin_interfaces/msg/Time"](*divmod(time, 10**9))
    header = store.types["std_msgs/msg/Header"](stamp, frame_id="")
    return store.types[JOINT_STATE](header, ["pivot"], np.array([angle]), np.array([speed]), effort=np.array([]))


with Writer("swings", version=9, storage_plugin=StoragePlugin.MCAP) as bag:
    joints = bag.add_connection("/joint_states", JOINT_STATE, typestore=store)
    motor = bag.add_connection("/torque", FLOAT, typestore=store)
    for step in range(6_000):
        time = step * STEP_NS
        if step % 4 == 0:
            torque = rng.uniform(-2, 2)
            bag.write(motor, time, store.serialize_cdr(store.types[FLOAT](torque), FLOAT))
        bag.write(joints, time, store.serialize_cdr(joint_state(time), JOINT_STATE))
        speed += 0.01 * pendulum.acceleration(np.array([[angle, speed, torque]])).item()
        angle += 0.01 * speed

# The hidden layer is random and the last one is fitted by least squares, so no training library is needed.
inputs, accelerations = pendulum.log(4000, seed=0)
hidden = rng.normal(0, 0.4, (3, 48))
head = np.linalg.lstsq(np.tanh(inputs @ hidden), accelerations, rcond=1e-2)[0]
model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    swing (float[1, 3] x) => (float[1, 1] acceleration) {
        sums = MatMul(x, hidden)
        features = Tanh(sums)
        acceleration = MatMul(features, head)
    }
""")
for name, weights in {"hidden": hidden, "head": head}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), name))
onnx.save(model, "swing.onnx")
