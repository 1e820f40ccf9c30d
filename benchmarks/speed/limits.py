"""edgemp against itself: other activations, Monte Carlo, awkward inputs, and larger networks."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.speed.networks import SHAPES, Contestant
from benchmarks.speed.stopwatch import compiled_microseconds, from_python, microseconds, outputs_for

MIDDLE = (16, 128, 128, 6)

COMPILE = """
import json, pathlib, re, sys, time, edgemp
bundle, compile = edgemp.load(sys.argv[1]), edgemp.compile
start = time.perf_counter()
compile(bundle)
seconds = time.perf_counter() - start
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(json.dumps([seconds, int(peak) / 1024]))
"""


def activations():
    """Inputs 30 times as large make the activations' inputs wide, which is the longer path."""
    nets = {kind.__name__: Contestant(MIDDLE, kind) for kind in (nn.ReLU, nn.ELU, nn.SiLU, nn.Tanh, nn.GELU)}
    for net in nets.values():
        with torch.no_grad():
            net.linears[1].weight *= 4  # lets a bounded activation's noise grow wide too
        net.bundle = edgemp.freeze(net.model, net.rows)
    columns = []
    for method, size in itertools.product(("diagonal", "skew"), (0.1, 30)):
        times = compiled_microseconds(
            [(edgemp.compile(net.bundle, method), size * net.rows[0]) for net in nets.values()]
        )
        columns.append([f"{time / times[0]:.2f}" for time in times])
    header = ["Time / ReLU's", "`diagonal`", "`diagonal`, wide", "`skew`", "`skew`, wide"]
    print_table(header, list(zip(nets, *columns, strict=True))[1:])


def monte_carlo():
    def row(net):
        predictors = [edgemp.compile(net.bundle, method) for method in ("plain", "diagonal", "adjoint", "skew", "mc")]
        plain, *others = compiled_microseconds([(predictor, net.rows[0]) for predictor in predictors], calls=50)
        return [net.name, f"{plain:.3f}", *(f"{time / plain:.1f}" for time in others)]

    header = ["Network", "`plain`, µs", "`diagonal`", "`adjoint`", "`skew`", "`mc`, 30 samples"]
    print_table(header, [row(Contestant(shape)) for shape in SHAPES])


def worst_case(calls=1_000_000):
    net = Contestant(MIDDLE)
    predictor, x = edgemp.compile(net.bundle), net.rows[0]
    predict_into, (mean, variance), clock = predictor.predict_into, outputs_for(predictor, x), time.perf_counter_ns
    durations = np.ones(calls)
    for call in range(calls):
        start = clock()
        predict_into(x, mean, variance)
        durations[call] = clock() - start
    repeats = itertools.repeat(None, calls)
    tracemalloc.start()
    for _ in repeats:
        predict_into(x, mean, variance)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    figures = [f"{value / 1000:.2f}" for value in np.percentile(durations, [50, 99, 99.9, 100])]
    print_table(["Median, µs", "p99", "p99.9", "Maximum", "Peak bytes allocated"], [[*figures, str(peak)]])

    for layer in net.linears:
        nn.init.zeros_(layer.bias)  # so that the input's size carries through every layer
    unbiased = edgemp.compile(edgemp.freeze(net.model, net.rows))
    inputs = {"Zeros": 0 * x, "Tiny variances (inputs of 1e-19)": 1e-19 * x, "Denormal inputs": 1e-40 * x}
    usual, *awkward = microseconds(*(from_python(unbiased, row) for row in (x, *inputs.values())))
    print_table(
        ["Input", "Time / a usual input's"], [[a, f"{b / usual:.2f}"] for a, b in zip(inputs, awkward, strict=True)]
    )


def growth():
    def row(net, folder):
        net.bundle.save(path := Path(folder, f"{net.name}.emp"))
        environment = os.environ | {"EDGEMP_CACHE_DIR": folder}
        command = [sys.executable, "-c", COMPILE, path]
        (cold, memory), (cached, _) = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
        weights = net.bundle.network.multiply_adds
        times = microseconds(*(from_python(edgemp.compile(net.bundle, m), net.rows[0]) for m in ("diagonal", "skew")))
        per_weight = [f"{1000 * time / weights:.3f}" for time in times]
        return [net.name, f"{weights:,}", f"{cold:.2f}", f"{cached:.2f}", f"{memory:.0f}", *per_weight]

    header = ["Network", "Weights", "First compile, s", "From the cache, s", "Peak MB"]
    header += ["`diagonal`, ns a weight", "`skew`, ns a weight"]
    with tempfile.TemporaryDirectory() as folder:
        shapes = MIDDLE, SHAPES[-1], (48, 928, 464, 232, 12), (48, 1728, 864, 432, 12)
        print_table(header, [row(Contestant(shape), folder) for shape in shapes])
