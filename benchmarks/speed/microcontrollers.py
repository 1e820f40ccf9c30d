"""Emulated instructions. The peers give a plain pass only, and go through the same harness and flags."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import emlearn.net
import numpy as np
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.speed.networks import Contestant
from edgemp.emit.firmware import Model
from edgemp.emit.headers import as_model, header_for
from edgemp.emit.targets import find_target
from edgemp.harness.building import DoesNotFitError, running
from edgemp.harness.timing import time_device
from edgemp.importers.finishing.ensembles import joined
from edgemp.methods import Method

np.seterr(all="warn", under="ignore")  # importing emlearn makes every underflow an error

TARGETS = ("cortex-m0", "cortex-m4f", "cortex-m55", "aarch64")
INTEGER_TARGETS = ("cortex-m0", "rv32imc", "cortex-m4f", "cortex-m55")

ADAPTER = """
#define NET_INPUTS {inputs}
#define NET_OUTPUTS {outputs}
#define NET_SHA256 "{sha256}"
#define NET_METHOD "plain"
#define net_selftest(work) 0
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


def instructions(net, target, model, atol=None):
    """The worst of eight rows. With `atol`, the plain pass is first held to PyTorch's."""
    try:
        with running(replace(target, flags=(*target.flags, f"-I{emlearn.includedir}")), model) as device:
            if atol:
                np.testing.assert_allclose(device.predict(net.rows[0]).mean, net.bundle.test_outputs[0], atol=atol)
            return f"{time_device(device, net.rows[:8]).max:,}"
    except DoesNotFitError:
        return "Does not fit"


def ours(net, bundle, method, targets):
    atol = {"float32": 1e-4, "int8": 1e-2}[bundle.network.precision] if method == "plain" else None
    return [instructions(net, each, as_model(header_for(bundle, Method(method), each)), atol) for each in targets]


def race():
    net, targets = Contestant((16, 64, 64, 4)), [find_target(name) for name in TARGETS]
    rows = []
    for name, model in {"emlearn": with_emlearn(net), "emx-onnx-cgen": with_emx_onnx_cgen(net)}.items():
        rows.append([f"{name}, plain", *(instructions(net, target, model, 1e-4) for target in targets)])
    for suffix, bundle in {"": net.bundle, ", int8": edgemp.quantize(net.bundle, net.rows)}.items():
        for method in ("plain", "diagonal", "adjoint", "skew", "mc"):
            rows.append([f"`{method}`{suffix}", *ours(net, bundle, method, targets)])
        rows.append([f"`diagonal`{suffix}, refined", *ours(net, edgemp.refine(bundle, net.rows), "diagonal", targets)])
    print_table(["Code", *(f"`{name}`" for name in TARGETS)], rows)


def integers():
    """Count the networks for which CMSIS-NN's counts are known, and the smooth activations of real policies."""
    targets, rows = [find_target(name) for name in INTEGER_TARGETS], []
    small, large = (16, 64, 64, 4), (48, 512, 256, 128, 12)
    for shape, activation in ((small, nn.ReLU), (small, nn.SiLU), ((48, 256, 128, 12), nn.ELU), (large, nn.ReLU)):
        net = Contestant(shape, activation)
        bundle = edgemp.refine(edgemp.quantize(net.bundle, net.rows), net.rows)
        for method in ("plain", "diagonal", "adjoint"):
            code = f"`{method}`" + ("" if method == "plain" else ", refined")
            rows.append([f"{net.name}, {activation.__name__}", code, *ours(net, bundle, method, targets)])
    print_table(["Network", "Code, in int8", *(f"`{name}`" for name in INTEGER_TARGETS)], rows)


def additions():
    """What the later steps add to `diagonal` on the Cortex-M4F."""
    net, target = Contestant((23, 128, 128, 17), nn.SiLU), [find_target("cortex-m4f")]
    bundles = {
        "Frozen": net.bundle,
        "Refined": edgemp.refine(net.bundle, net.rows),
        "Guarded": edgemp.guard(net.bundle, net.rows),
        "An ensemble of three": replace(net.bundle, network=joined([net.bundle.network] * 3)),
    }
    print_table(
        ["Bundle", "Instructions"], [[name, *ours(net, each, "diagonal", target)] for name, each in bundles.items()]
    )
