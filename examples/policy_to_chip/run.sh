#!/bin/sh
# From an ONNX policy to an object file for a Cortex-M4F with 512 KB of flash and 128 KB of RAM, in ./chip.
# Usage: run.sh POLICY.onnx OBSERVATIONS.csv
set -eu
here=$(dirname "$0")

# Half of the memory is left for the rest of the firmware. At 168 MHz, 50 Hz leaves 3.4 million cycles for a step,
# and the emulator counts instructions, so ask for under half as many.
edgemp deploy "${1:?Give the policy}" --inputs "${2:?Give a log of its observations}" --name policy \
    --target cortex-m4f --flash 262144 --ram 65536 --deadline 1500000 -o chip

arm-none-eabi-gcc -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard -O2 -Ichip \
    -c "$here/control_step.c" -o chip/control_step.o
arm-none-eabi-size chip/control_step.o
