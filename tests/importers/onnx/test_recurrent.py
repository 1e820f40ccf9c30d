"""ONNX's recurrent operators and paired states, against ONNX Runtime and PyTorch."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from typer.testing import CliRunner

import edgemp
from edgemp.cli import app
from edgemp.graph.layers import Recurrence
from tests.importers.models import ROWS, Model
from tests.importers.torch.test_state import RUN, WINDOWS, ByHand, Pair, assert_gives, frozen, stepped

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:::torch")


def one_node(kind, steps, states=(), defaults=False, **attributes):
    """A model whose output `y` is one operator's, and whose states go from `h` and `c` to `h_next` and `c_next`."""
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), 5 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    shapes = {"W": (directions, rows, 4), "R": (directions, rows, 5), "B": (directions, 2 * rows)}
    shapes |= dict.fromkeys(states if defaults else (), (1, 1, 5))
    draws = np.random.default_rng(0)
    weights = [numpy_helper.from_array(draws.uniform(-0.5, 0.5, shapes[n]).astype(np.float32), n) for n in shapes]
    results = ["y", *(f"{name}_next" for name in states)]
    node = helper.make_node(kind, ["x", "W", "R", "B", "", *states], results, hidden_size=5, **attributes)
    inputs = [(name, [1, 1, 5]) for name in states] + [("x", [steps, 1, 4])]
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results[::-1]]
    graph = helper.make_graph([node], "layer", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def test_freezing_an_lstm_again_gives_the_same_bundle():
    model = one_node("LSTM", 1, ("h", "c"))
    bundles = [edgemp.freeze(model, allow_deterministic=True) for _ in range(12)]
    assert len({bundle.sha256 for bundle in bundles}) == 1


def by_onnx_runtime(model, sequence):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], {"x": sequence[:, None]})[0]


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {}),
        ("LSTM", {"activations": ["HardSigmoid", "Relu", "Relu"], "activation_alpha": [0.3], "activation_beta": [0.5]}),
        ("RNN", {"activations": ["Relu"]}),
    ],
)
def test_each_operator_with_its_state_paired_and_over_whole_runs(kind, attributes):
    whole = one_node(kind, "steps", **attributes)
    expected = torch.tensor(by_onnx_runtime(whole, RUN))
    assert_gives(frozen(whole), expected)
    assert_gives(frozen(one_node(kind, 1, "hc" if kind == "LSTM" else "h", **attributes), None), expected)


def test_a_state_starts_from_its_default_value():
    expected = by_onnx_runtime(one_node("LSTM", "steps", "hc", defaults=True), RUN)
    assert_gives(frozen(one_node("LSTM", 1, "hc", defaults=True)), torch.tensor(expected))


@pytest.mark.parametrize(("direction", "steps"), [("reverse", 9), ("bidirectional", "steps")])
def test_windows_in_either_direction(direction, steps):
    model = one_node("GRU", steps, direction=direction)
    expected = np.stack([by_onnx_runtime(model, window) for window in WINDOWS])
    assert_gives(frozen(model, WINDOWS), torch.tensor(expected), WINDOWS)


def test_the_batch_may_come_first():
    """ONNX Runtime lacks this layout, so it is given the usual one."""
    model = one_node("LSTM", 1, layout=1)
    for axis, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 9), strict=False):
        axis.dim_value = size
    expected = np.stack([by_onnx_runtime(one_node("LSTM", 9), window) for window in WINDOWS])
    assert_gives(frozen(model, WINDOWS), torch.tensor(expected), WINDOWS)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (one_node("GRU", "steps", direction="bidirectional"), {}, "two-way"),
        (one_node("GRU", "steps"), {"inputs": None}, "any length"),
        (one_node("GRU", 1, "h", clip=1.0), {}, "a clip"),
        (one_node("RNN", 1, "h", activations=["Elu"]), {}, "activations"),
        (one_node("GRU", 1, "h"), {"state": {"h": "nothing"}}, "outputs are"),
        (one_node("GRU", 1, "h"), {"state": {"x": "y"}}, "Every input"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        frozen(model, **options)


def test_an_export_that_forgot_its_state_is_refused():
    with pytest.raises(edgemp.EdgempError, match="starts afresh"):
        frozen(one_node("GRU", 1))
    assert not frozen(one_node("GRU", 1), ROWS[:, None]).network.has_state


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_stack_as_each_exporter_writes_it(dynamo, tmp_path):
    model, zeros = Pair().eval(), (torch.zeros(2, 1, 6), torch.zeros(2, 1, 6))
    torch.onnx.export(model, (torch.zeros(1, 1, 4), zeros), tmp_path / "m.onnx", dynamo=dynamo)
    assert_gives(frozen(tmp_path / "m.onnx"), stepped(lambda x, state: model(x[None], state), zeros))


def test_an_exported_window_loops_over_one_copy_of_the_weights(tmp_path):
    model = Model(lambda m, x: m.fc2(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(4, 3, batch_first=True, bidirectional=True))
    torch.onnx.export(model, (torch.zeros(1, 9, 4),), tmp_path / "m.onnx", dynamo=False)
    bundle = frozen(tmp_path / "m.onnx", None)
    assert [loop.every_step for loop in bundle.network.every(Recurrence)] == [False, False]
    assert_gives(bundle, model(torch.tensor(WINDOWS)), WINDOWS)


def test_a_convolution_over_an_open_axis_takes_windows_and_not_single_steps(tmp_path):
    def exported(model):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {2: "steps"}}, "dynamo": False}
        torch.onnx.export(model, (torch.zeros(1, 4, 9),), tmp_path / "m.onnx", **options)
        return tmp_path / "m.onnx"

    causal, pointwise = nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(4, 2, 3)), nn.Conv1d(4, 2, 1)
    with pytest.raises(edgemp.EdgempError, match="meant for windows"):
        frozen(exported(causal))
    windows = WINDOWS.transpose(0, 2, 1)
    assert_gives(frozen(exported(causal), windows), causal(torch.tensor(windows)), windows)
    assert_gives(frozen(exported(pointwise)), pointwise(torch.tensor(RUN.T)).T)


def test_a_cell_by_hand_has_a_state_only_if_the_user_says_so(tmp_path):
    model, path, out = ByHand(), tmp_path / "m.onnx", tmp_path / "m.emp"
    names = {"input_names": ["old", "x"], "output_names": ["y", "new"]}
    torch.onnx.export(model, (torch.zeros(1, 5), torch.zeros(1, 4)), path, dynamo=False, **names)
    assert frozen(path, None).inputs == 9
    with pytest.raises(edgemp.EdgempError, match="state="):
        frozen(path, ROWS)
    command = ["freeze", str(path), "--state", "old=new", "--allow-deterministic", "-o", str(out)]
    assert CliRunner().invoke(app, command).exit_code == 0
    assert_gives(edgemp.load(out), stepped(lambda x, state: model(state, x), torch.zeros(1, 5)))
