#!/bin/sh
# From a model and a ROS 2 bag to a guarded header, in ./guarded.
set -eu

# This writes the model, and a bag of a simulated pendulum. With your own files, start at the next command.
python "$(dirname "$0")/record.py"

edgemp inspect swings
edgemp deploy swing.onnx --inputs swings --columns /joint_states.position,/joint_states.velocity,/torque.data \
    --target host -o guarded
