"""From Python, against ONNX Runtime's plain pass and PyTorch's batched Monte Carlo."""

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.speed.networks import SHAPES, Contestant
from benchmarks.speed.stopwatch import from_python, microseconds, microseconds_after_a_pause
from edgemp.compiler.instruction_sets import host_instruction_set

BATCH = 1024


def onnx_runtime(net, batch, model=None, atol=1e-5):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, feed = onnxruntime.InferenceSession(model or net.onnx(batch), options), {"x": net.rows[:batch]}
    np.testing.assert_allclose(session.run(None, feed)[0][0], net.bundle.test_outputs[0], atol=atol)
    return partial(session.run, None, feed)


def onnx_runtime_in_int8(net):
    """Both of its ways: with the operands' ranges found on each call, and fitted beforehand."""
    feeds = ({"x": row[None]} for row in net.rows)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    # Without VNNI its sums of two products saturate, unless the weights have 7 bits.
    isa = host_instruction_set()
    saturates = isa.x86 and not any("vnni" in feature for feature in isa.features)
    with tempfile.TemporaryDirectory() as folder:
        source, dynamic, static = (Path(folder, f"{name}.onnx") for name in ("source", "dynamic", "static"))
        source.write_bytes(net.onnx())
        quantize_dynamic(source, dynamic, reduce_range=saturates)
        quantize_static(
            source, static, reader, QuantFormat.QOperator, activation_type=QuantType.QUInt8, reduce_range=saturates
        )
        return [onnx_runtime(net, 1, path.read_bytes(), atol=0.03) for path in (dynamic, static)]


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


def integers():
    def row(net):
        small = edgemp.quantize(net.bundle, net.rows)
        ours = [from_python(edgemp.compile(small, method), net.rows[0]) for method in ("diagonal", "skew")]
        diagonal, skew, floats, *quantised = microseconds(*ours, onnx_runtime(net, 1), *onnx_runtime_in_int8(net))
        times, ratios = (diagonal, skew, floats, min(quantised)), (floats / skew, min(quantised) / skew)
        return [net.name, *(f"{time:.2f}" for time in times), *(f"{ratio:.1f}" for ratio in ratios)]

    header = ["Network", "`diagonal`, µs", "`skew`, µs", "ORT float32, µs", "ORT int8, µs"]
    print_table([*header, "ORT float32 / `skew`", "ORT int8 / `skew`"], [row(Contestant(shape)) for shape in SHAPES])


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
