"""Small hand-written models, and ways to reach them, for tests of the harness itself."""

import re
import subprocess
import textwrap
from contextlib import contextmanager

import pytest

from edgemp.emit.firmware import IMAGE, Model
from edgemp.emit.targets import find_target
from edgemp.graph.layers import Dense
from edgemp.harness.building import is_ready
from edgemp.harness.processes import child
from tests.toolchains import unavailable

EMULATED = ["cortex-m0", "cortex-m4f", "cortex-m7", "cortex-m33", "cortex-m55", "rv32imc", "rv32imafc", "aarch64"]

emulated_targets = pytest.mark.parametrize("name", EMULATED)


def ready_target(name):
    target = find_target(name)
    if not is_ready(target):
        unavailable(" ".join(target.packages))
    return target


def toy_model(body="", declarations=""):
    """Two inputs and two outputs: the mean is x, bit for bit, and the variance is 1. `body` runs first."""
    text = f"""
        #include <stdint.h>
        #include <string.h>
        #define TOY_INPUTS 2
        #define TOY_OUTPUTS 2
        #define TOY_SHA256 "toy"
        #define TOY_METHOD "plain"
        typedef struct {{ float unused[3]; }} toy_workspace;
        {declarations}
        static int toy_predict(const float *x, float *mean, float *variance, toy_workspace *work) {{
            (void)work;
            {body}
            memcpy(mean, x, 2 * sizeof *x);
            variance[0] = variance[1] = 1;
            return 0;
        }}
        #define toy_selftest(work) 0
        static inline int toy_linearize(const float *x, const float *noise, float *mean, float *covariance,
                                        float *jacobian, toy_workspace *work) {{
            for (int i = 0; i < 4; ++i) covariance[i] = jacobian[i] = noise ? noise[i] : 0;
            return toy_predict(x, mean, covariance, work);
        }}
    """
    return Model("toy", textwrap.dedent(text))


@contextmanager
def board_on_pty(target, folder):
    """Run the image in `folder` under QEMU, and yield the `--target` that reaches its serial port."""
    command = [word.replace("{image}", IMAGE).replace("stdio", "pty") for word in target.run]
    with child(["stdbuf", "-oL", *command], folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as qemu:
        yield "serial:" + re.search(r"/dev/pts/\d+", qemu.stdout.readline().decode())[0]


def alter_one_weight(header, bundle):
    """Scale by 1.05 the first layer's largest weight into the unit that the test inputs excite most."""
    first = bundle.network.every(Dense)[0]
    weights = first.weight[(bundle.test_inputs[:4] @ first.weight.T + first.bias).mean(axis=0).argmax()]
    weight = float(max(weights, key=abs))
    literals = re.finditer(r"-?(?:0x[\da-f.]+p[-+]?\d+|\d+\.\d*(?:e[-+]?\d+)?)(?=f)", header)
    for literal in literals:
        value = float.fromhex(literal[0]) if "x" in literal[0] else float(literal[0])
        if value == pytest.approx(weight, rel=1e-6):
            return f"{header[: literal.start()]}{1.05 * value:.9e}{header[literal.end() :]}"
    raise AssertionError(f"the header does not spell {weight}")
