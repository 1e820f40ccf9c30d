"""Recurrent and convolutional networks, against ONNX Runtime's plain pass and in emulated instructions."""

import io
from functools import partial

import numpy as np
import onnxruntime
import torch
from torch import nn

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.speed.stopwatch import from_python, microseconds
from edgemp.harness.benchmark import measure
from edgemp.methods import Method


class Recurrent(nn.Module):
    """It takes one step. Its dropout lies in the head, or else ahead of the cell, so that it reaches the state."""

    def __init__(self, cell, inputs, hidden, head, outputs, noisy_state=False):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(0.1 * noisy_state))
        self.rnn = cell(hidden, hidden)
        self.head = nn.Sequential(nn.Linear(hidden, head), nn.ReLU(), nn.Dropout(0.1), nn.Linear(head, outputs))

    def forward(self, x, state=None):
        y, state = self.rnn(self.encoder(x), state)
        return self.head(y), state


def gesture_network(rate):
    layers = []
    for inputs, outputs in ((3, 16), (16, 24)):
        layers += [nn.Conv1d(inputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2), nn.Dropout(rate)]
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 5))


def camera_network():
    layers = [nn.Conv2d(1, 32, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(2)]
    for inputs, outputs in ((32, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, 1, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), nn.LazyLinear(2))


# Each network comes with the shape of one input.
LSTM, GRU, NOISY_GRU = "LSTM of 256", "GRU of 16", "GRU of 32, dropout ahead"
GESTURES, NOISY_GESTURES, CAMERA = "Gestures", "Gestures, dropout between", "Camera"
NETWORKS = {
    LSTM: (partial(Recurrent, nn.LSTM, 60, 256, 128, 16), (60,)),
    GRU: (partial(Recurrent, nn.GRU, 22, 16, 16, 4), (22,)),
    NOISY_GRU: (partial(Recurrent, nn.GRU, 4, 32, 32, 3, noisy_state=True), (4,)),
    GESTURES: (partial(gesture_network, 0), (3, 32)),
    NOISY_GESTURES: (partial(gesture_network, 0.2), (3, 32)),
    CAMERA: (camera_network, (1, 200, 200)),
}


def frozen(name, shape=None, int8=False):
    """Return the model, its rows and its bundle. A state that noise reaches is refined, as it would be deployed."""
    torch.manual_seed(0)
    build, usual_shape = NETWORKS[name]
    model, rows = build().eval(), torch.randn(2 if name == CAMERA else 2000, *(shape or usual_shape))
    model(rows[:1])  # This gives the lazy layers their sizes.
    bundle = edgemp.freeze(model, rows, name="net")
    bundle = edgemp.quantize(bundle, rows) if int8 else bundle
    return model, rows, edgemp.refine(bundle, rows) if name == NOISY_GRU else bundle


def onnx_runtime(model, row, expected):
    arguments = (row,)
    if isinstance(model, Recurrent):
        zeros = torch.zeros(1, 1, model.rnn.hidden_size)
        arguments = (row[None], (zeros, zeros.clone()) if isinstance(model.rnn, nn.LSTM) else zeros)
    exported = io.BytesIO()
    torch.onnx.export(model, arguments, exported, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    signal, *states = session.get_inputs()
    feed = {signal.name: arguments[0].numpy()} | {each.name: np.zeros(each.shape, np.float32) for each in states}
    np.testing.assert_allclose(session.run(None, feed)[0].ravel(), expected, atol=1e-4)
    return partial(session.run, None, feed)


def one_call(bundle, method, row):
    predictor, x = edgemp.compile(bundle, method), row.numpy().ravel()
    if not bundle.network.has_state:
        return from_python(predictor, x)
    return partial(predictor.step_into, x, *np.zeros((2, bundle.outputs), np.float32), predictor.new_state())


def from_python_table():
    def row(name):
        model, rows, bundle = frozen(name)
        ours = [one_call(bundle, method, rows[0]) for method in ("plain", "skew")]
        plain, skew, runtime = times = microseconds(*ours, onnx_runtime(model, rows[:1], bundle.test_outputs[0]))
        return [name, *(f"{time:,.1f}" for time in times), f"{runtime / plain:.1f}", f"{runtime / skew:.1f}"]

    print_table(
        ["Network", "`plain`, µs", "`skew`, µs", "ORT, µs", "ORT / `plain`", "ORT / `skew`"], map(row, NETWORKS)
    )


def microcontroller_table():
    table = []
    for name in (GRU, NOISY_GRU, GESTURES, NOISY_GESTURES):
        bundle, small = (frozen(name, int8=int8)[2] for int8 in (False, True))
        builds = [(bundle, "cortex-m4f"), (small, "cortex-m4f")] + [(small, "cortex-m0")] * (name == GRU)
        for build, target in builds:
            plain, skew = (measure(build, target, Method(each), predict_only=True) for each in ("plain", "skew"))
            figures = build.network.multiply_adds, plain.timing.max, skew.timing.max, skew.memory.ram
            table.append([name, f"`{target}`, {build.network.precision}", *(f"{each:,}" for each in figures)])
    print_table(["Network", "Build", "Multiply-adds", "`plain`", "`skew`", "RAM of `skew`, bytes"], table)


def length_table():
    """Time and memory should grow in line with the number of positions."""
    lengths, calls, sizes = (32, 320, 3200), [], []
    for length in lengths:
        _, rows, bundle = frozen(NOISY_GESTURES, (3, length))
        calls.append(one_call(bundle, "skew", rows[0]))
        sizes.append(measure(bundle, "host", Method("skew"), predict_only=True).memory.ram)
    figures = zip(lengths, microseconds(*calls), sizes, strict=True)
    print_table(
        ["Positions", "`skew`, µs a position", "RAM, bytes a position"],
        [[f"{length:,}", f"{time / length:.2f}", f"{size / length:,.0f}"] for length, time, size in figures],
    )
