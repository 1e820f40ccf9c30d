#!/bin/sh
# From made-up accelerometer windows to a checked header for a Cortex-M4F, in ./chip.
set -eu

python "$(dirname "$0")/train.py"
edgemp deploy gestures.emp --inputs windows.npy --truth labels.npy --target cortex-m4f --method diagonal -o chip

# The five windows are a rest, a wave, a circle, a shake, and a drop that the model has never seen.
edgemp predict chip/gestures.emp trial.npy
edgemp verify chip/gestures.emp --inputs trial.npy --target cortex-m4f --method diagonal
