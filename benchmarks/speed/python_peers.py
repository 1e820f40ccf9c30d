"""From Python, against ONNX Runtime's plain pass and PyTorch's batched Monte Carlo."""

from functools import partial

import numpy as np
import onnxruntime
import torch

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.speed.networks import SHAPES, Contestant
from benchmarks.speed.stopwatch import from_python, microseconds, microseconds_after_a_pause

BATCH = 1024


def onnx_runtime(net, batch):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, feed = onnxruntime.InferenceSession(net.onnx(batch), options), {"x": net.rows[:batch]}
    np.testing.assert_allclose(session.run(None, feed)[0][0], net.bundle.test_outputs[0], atol=1e-5)
    return partial(session.run, None, feed)


def pytorch_mc(net):
    model, samples = net.model.train(), torch.tensor(net.rows[:1]).expand(30, -1)
    return lambda: torch.var_mean(model(samples), 0)


def single_rows():
    def row(net):
        ours = [from_python(edgemp.compile(net.bundle, method), net.rows[0]) for method in ("diagonal", "skew")]
        peers = onnx_runtime(net, 1), pytorch_mc(net)
        with torch.inference_mode():
            diagonal, skew, runtime, mc = times = microseconds(*ours, *peers)
        ratios = runtime / diagonal, runtime / skew, mc / skew
        return [net.name, *(f"{time:.2f}" for time in times), *(f"{ratio:.1f}" for ratio in ratios)]

    header = ["Network", "`diagonal`, µs", "`skew`, µs", "ORT, µs", "PyTorch MC, µs"]
    header += ["ORT / `diagonal`", "ORT / `skew`", "MC / `skew`"]
    print_table(header, [row(Contestant(shape)) for shape in SHAPES])


def batches():
    def row(net):
        ours = [partial(edgemp.compile(net.bundle, "diagonal", threads=n), net.rows[:BATCH]) for n in (1, 2)]
        one, two, runtime = times = microseconds(*ours, onnx_runtime(net, BATCH), round_seconds=0.04) / BATCH
        ratios = one / runtime, one / two, np.divide(*microseconds_after_a_pause(*ours))
        return [net.name, *(f"{time:.3f}" for time in times), *(f"{ratio:.2f}" for ratio in ratios)]

    header = [
        "Network",
        "`diagonal`, µs a row",
        "On two threads",
        "ORT, µs a row",
        "`diagonal` / ORT",
        "One / two threads",
        "The same, after a pause",
    ]
    print_table(header, [row(Contestant(shape)) for shape in SHAPES])
