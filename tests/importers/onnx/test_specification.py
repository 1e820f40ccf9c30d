"""The corners of the format: old opsets, functions and unusual tensors, against ONNX Runtime wherever it runs them."""

import importlib
import pkgutil
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import onnx.backend.test.case.node as backend_cases
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import edgemp
from edgemp import reference
from edgemp.importers.finishing import checks
from edgemp.importers.onnx import evaluation, files

ROWS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
CUBE = "(float[1, 2, 2] x) => (float[1, 2, 2] y) <float[2] c = {0.1, 0.2}>"
ROW = "(float[1, 4] x) => (float[1, 4] y)"
FUNCTIONS = """
<domain: "local", opset_import: ["": 18]>
Leak <slope: float = 0.3> (a) => (b) { h = Neg(a) b = LeakyRelu <alpha: float = @slope> (h) }
<domain: "local", opset_import: ["": 18, "local": 1]>
Twice <first: float = 0.7> (a) => (b) { h = local.Leak <slope: float = @first> (a) b = local.Leak(h) }
"""


def parsed(opset, signature, body, functions=""):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} g {signature} {{ {body} }} {functions}")


def plain(model, rows=ROWS):
    return reference.plain(edgemp.freeze(model, rows, allow_deterministic=True).network, rows)


def assert_same_as_onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    expected = [session.run(None, {"x": row.reshape(session.get_inputs()[0].shape)})[0].ravel() for row in ROWS]
    np.testing.assert_allclose(plain(model), expected, atol=1e-5)


@pytest.mark.parametrize("body", ["y = local.Leak(x)", "y = local.Leak <slope = 0.5> (x)", "y = local.Twice(x)"])
def test_a_functions_defaults_apply(body):
    assert_same_as_onnx_runtime(parsed(18, ROW, body, FUNCTIONS))


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("body", ["y = Softmax(x)", "y = LogSoftmax(x)", "y = Softmax <axis = 2> (x)"])
def test_softmax_spans_what_its_opset_says(body, opset):
    assert_same_as_onnx_runtime(parsed(opset, CUBE, body))


OLD_ALIGNMENTS = {
    "y = Add <broadcast = 1, axis = 1> (x, c)": ROWS + np.array([0.1, 0.1, 0.2, 0.2]),
    "y = Div <broadcast = 1, axis = 2> (x, c)": ROWS / [0.1, 0.2, 0.1, 0.2],
    "y = Mul <broadcast = 1> (x, c)": ROWS * [0.1, 0.2, 0.1, 0.2],
    "y = PRelu(x, c)": np.where(ROWS > 0, ROWS, ROWS * [0.1, 0.1, 0.2, 0.2]),
}


@pytest.mark.parametrize("body", OLD_ALIGNMENTS)
def test_opset_6_aligns_at_an_axis(body):
    np.testing.assert_allclose(plain(parsed(6, CUBE, body)), OLD_ALIGNMENTS[body], rtol=1e-5)


@pytest.mark.parametrize(
    ("owner", "name", "mistake", "model"),
    [
        (files, "inlined", onnx.inliner.inline_local_functions, parsed(18, ROW, "y = local.Leak(x)", FUNCTIONS)),
        (evaluation.Runner, "operand_shapes", lambda _, shapes: shapes, parsed(6, CUBE, "y = PRelu(x, c)")),
        (evaluation.Runner, "operand_shapes", lambda _, shapes: shapes, parsed(11, CUBE, "y = Softmax(x)")),
    ],
)
def test_the_check_does_not_share_the_importers_mistakes(owner, name, mistake, model, monkeypatch):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(edgemp.EdgempError, match="where the model gives"):
        plain(model)


@pytest.mark.parametrize("opset", [13, 18, 21])
@pytest.mark.parametrize(
    "weights",
    [
        "w = DequantizeLinear(q, step)",
        "w = DequantizeLinear <axis = 0> (q, steps, zeros)",
        "r = QuantizeLinear(f, steps, zeros) w = DequantizeLinear(r, steps, zeros)",
    ],
)
def test_quantised_weights_are_constants(weights, opset):
    constants = """<int8[2, 2] q = {-100, 3, 50, 127}, float[2, 2] f = {0.33, -1, 0.5, 0.77},
                    float step = {0.01}, float[2] steps = {0.01, 0.03}, int8[2] zeros = {-5, 9}>"""
    signature = f"(float[1, 2, 2] x) => (float[1, 2, 2] y) {constants}"
    assert_same_as_onnx_runtime(parsed(opset, signature, f"{weights} y = MatMul(x, w)"))


@pytest.mark.parametrize("places", [[1, 6, 15], [[0, 1], [1, 2], [3, 3]]])
@pytest.mark.parametrize("is_node", [False, True])
def test_sparse_weights(places, is_node):
    values = numpy_helper.from_array(np.float32([2, -3, 4]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(places), "places"), [4, 4])
    model = parsed(13, ROW, "y = MatMul(x, w)")
    if is_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    assert_same_as_onnx_runtime(model)


def test_bfloat16_weights():
    model = parsed(13, "(bfloat16[1, 4] x) => (bfloat16[1, 4] y)", "y = Mul(x, w)")
    bits = np.array([0x3FC0, 0xC000, 0x3E80, 0x42C8], "<u2").tobytes()
    model.graph.initializer.append(TensorProto(name="w", data_type=TensorProto.BFLOAT16, dims=[4], raw_data=bits))
    np.testing.assert_allclose(plain(model), ROWS * [1.5, -2, 0.25, 100], rtol=1e-6)


def test_a_scalar_input_alone_and_beside_a_batch():
    alone = parsed(13, "(float t) => (float[2] y) <float[2] c = {1, 3}>", "y = Mul(t, c)")
    np.testing.assert_allclose(plain(alone, ROWS[:, :1]), ROWS[:, :1] * [1, 3], rtol=1e-6)
    beside = parsed(13, "(float t, float[N, 3] x) => (float[N, 3] y)", "y = Add(x, t)")
    np.testing.assert_allclose(plain(beside), ROWS[:, 1:] + ROWS[:, :1], rtol=1e-6)


def backend_tests():
    """Importing a module makes its cases. Those left out take most of the time, and have nothing of an MLP."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(backend_cases.__path__):
            if not re.search("pool|attention|image|grid|resize|loss", module.name):
                importlib.import_module(f"{backend_cases.__name__}.{module.name}")
    for case in backend_cases._NodeTestCases:
        if re.search("training|expanded", case.name):  # a model is frozen in eval mode; the others repeat a case
            continue
        inputs, outputs = case.data_sets[0]
        are_arrays = all(isinstance(array, np.ndarray | np.generic) for array in (*inputs, *outputs))
        if are_arrays and inputs and inputs[0].dtype == np.float32 and inputs[0].size:
            yield case.name, as_a_network(case.model, inputs), inputs[0].reshape(1, -1), outputs


def as_a_network(model, inputs):
    """The first input comes from one row, the others become weights, and each output becomes a row."""
    graph = model.graph
    first, *others = (value.name for value in graph.input)
    weights = dict(zip(others, inputs[1:], strict=True))
    weights |= {"as given": np.int64(inputs[0].shape), "as a row": np.int64([1, -1])}
    nodes = [helper.make_node("Reshape", ["the row", "as given"], [first]), *graph.node]
    nodes += [helper.make_node("Reshape", [value.name, "as a row"], [f"{value.name} row"]) for value in graph.output]
    network = helper.make_graph(
        nodes,
        graph.name,
        [helper.make_tensor_value_info("the row", TensorProto.FLOAT, [1, inputs[0].size])],
        [helper.make_empty_tensor_value_info(f"{value.name} row") for value in graph.output],
        [*graph.initializer, *(numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())],
    )
    return helper.make_model(network, opset_imports=model.opset_import)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_of_onnxs_backend_tests_passes_or_is_refused(monkeypatch):
    monkeypatch.setattr(checks, "rows_to_check", lambda rows, _: (rows, 1))  # for speed: each case has its own answer
    verdicts = {}
    for name, model, row, outputs in backend_tests():
        try:
            actual = plain(model, row)[0]
        except edgemp.EdgempError as refusal:
            verdicts[name] = "wrong" if re.search("where the model gives|as written", str(refusal)) else "refused"
            continue
        expected = np.concatenate([output.ravel() for output in outputs]).astype(float)
        verdicts[name] = "passed" if np.allclose(actual, expected, rtol=1e-3, atol=1e-5) else "wrong"
    assert [name for name, verdict in verdicts.items() if verdict == "wrong"] == []
    assert Counter(verdicts.values())["passed"] >= 150
