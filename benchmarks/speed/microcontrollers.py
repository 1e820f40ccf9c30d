"""Emulated instructions on 16-64-64-4. The peers give a plain pass only, and go through the same harness and flags."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import emlearn.net
import numpy as np

from benchmarks.markdown_table import print_table
from benchmarks.speed.networks import Contestant
from edgemp.emit.firmware import Model
from edgemp.emit.headers import as_model, header_for
from edgemp.emit.targets import find_target
from edgemp.harness.building import running
from edgemp.harness.timing import time_device
from edgemp.methods import Method

np.seterr(all="warn", under="ignore")  # importing emlearn makes every underflow an error

TARGETS = ("cortex-m4f", "cortex-m55", "aarch64")

ADAPTER = """
#define NET_INPUTS {inputs}
#define NET_OUTPUTS {outputs}
#define NET_SHA256 "{sha256}"
#define NET_METHOD "plain"
typedef struct {{ int unused; }} net_workspace;
static int net_predict(const float *x, float *mean, float *variance, net_workspace *work) {{ {call}; return 0; }}
"""


def adapted(net, source, call):
    bundle = net.bundle
    return Model(
        "net", source + ADAPTER.format(inputs=bundle.inputs, outputs=bundle.outputs, sha256=bundle.sha256, call=call)
    )


def with_emlearn(net):
    weights = [layer.weight.detach().numpy().T for layer in net.linears]
    biases = [layer.bias.detach().numpy() for layer in net.linears]
    source = emlearn.net.c_generate_net_loadable(["relu"] * (len(weights) - 1) + ["identity"], weights, biases, "peer")
    return adapted(net, source, "eml_net_regress(&peer, x, NET_INPUTS, mean, NET_OUTPUTS)")


def with_emx_onnx_cgen(net):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "peer.onnx").write_bytes(net.onnx())
        command = [sys.executable, "-m", "emx_onnx_cgen", "compile", "--model-name", "peer", "peer.onnx", "peer.c"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return adapted(net, Path(folder, "peer.c").read_text(), "peer((const void *)x, (void *)mean)")


def instructions(net, target, model, *, plain):
    with running(replace(target, flags=(*target.flags, f"-I{emlearn.includedir}")), model) as device:
        if plain:
            np.testing.assert_allclose(device.predict(net.rows[0]).mean, net.bundle.test_outputs[0], atol=1e-4)
        return f"{time_device(device, net.rows[:8]).max:,}"


def race():
    net, targets = Contestant((16, 64, 64, 4)), [find_target(name) for name in TARGETS]
    rows = []
    for name, model in {"emlearn": with_emlearn(net), "emx-onnx-cgen": with_emx_onnx_cgen(net)}.items():
        rows.append([f"{name}, plain", *(instructions(net, target, model, plain=True) for target in targets)])
    for method in map(Method, ("plain", "diagonal", "adjoint", "skew", "mc")):
        models = [(target, as_model(header_for(net.bundle, method, target))) for target in targets]
        rows.append([f"`{method.name}`", *(instructions(net, *each, plain=method.name == "plain") for each in models)])
    print_table(["Code", *(f"`{name}`" for name in TARGETS)], rows)
