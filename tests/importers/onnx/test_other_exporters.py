"""Operations that PyTorch's exporters seldom write, held to ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node

import edgemp
from edgemp import reference

DRAWS = np.random.default_rng(0)


def assert_as_onnx_runtime(nodes, shape, opset=18, **constants):
    """The graph goes from `x`, of this shape, to `y`."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, s) for name, s in (("x", shape), ("y", None)))
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    tensors = [numpy_helper.from_array(a.astype("f" if a.dtype.kind == "f" else "q"), n) for n, a in arrays.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(helper.make_graph(nodes, "g", [x], [y], tensors), opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    rows = DRAWS.normal(size=(6, np.prod(shape))).round(1).astype(np.float32)
    expected = [session.run(None, {"x": row.reshape(shape)})[0].ravel() for row in rows]
    bundle = edgemp.freeze(model, rows, allow_deterministic=True)
    np.testing.assert_allclose(reference.plain(bundle.network, rows), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("equation", "shape", "weights"),
    [
        ("...i,io->...o", [1, 2, 3], [(3, 4)]),
        ("bi,io", [1, 3], [(3, 4)]),
        ("...ij,...jk", [1, 2, 2, 3], [(1, 2, 3, 4)]),
        ("bij,jk->bk", [1, 2, 3], [(3, 4)]),
        ("bii->bi", [1, 3, 3], []),
        ("bi,ij,jk->bk", [1, 3], [(3, 4), (4, 2)]),
    ],
)
def test_einsum(equation, shape, weights):
    constants = {f"w{at}": DRAWS.normal(size=size) for at, size in enumerate(weights)}
    assert_as_onnx_runtime([make_node("Einsum", ["x", *constants], ["y"], equation=equation)], shape, **constants)


def test_group_normalization():
    node = make_node("GroupNormalization", ["x", "gain", "shift"], ["y"], num_groups=2)
    assert_as_onnx_runtime([node], [1, 4, 3], 21, gain=DRAWS.normal(size=4), shift=DRAWS.normal(size=4))


def test_softshrink_with_a_product_by_zero():
    lines = "Abs x a", "Greater a half b", "Sign x c", "Mul c half d", "Sub x d e", "Mul x zero f", "Where b e f y"
    nodes = [make_node(kind, names[:-1], names[-1:]) for kind, *names in map(str.split, lines)]
    assert_as_onnx_runtime(nodes, [1, 12], half=0.5, zero=0.0)


@pytest.mark.parametrize(
    ("kind", "attributes", "constants"),
    [
        ("Normalizer", {"norm": "L1"}, {}),
        ("Normalizer", {"norm": "L2"}, {}),
        ("Imputer", {"imputed_value_floats": [5.0], "replaced_value_float": np.nan}, {}),
        ("Imputer", {"imputed_value_floats": np.arange(12.0).tolist(), "replaced_value_float": 0.5}, {}),
        ("Binarizer", {"threshold": 0.25}, {}),
        ("ArrayFeatureExtractor", {}, {"columns": [3, 0, 7]}),
    ],
)
def test_the_operations_of_scikit_learn(kind, attributes, constants):
    node = make_node(kind, ["x", *constants], ["y"], domain="ai.onnx.ml", **attributes)
    assert_as_onnx_runtime([node], [1, 12], **constants)


def test_a_zip_map_stands_for_its_probabilities():
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 2])
    labelled = make_node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_strings=["walk", "run"])
    graph = helper.make_graph([make_node("Softmax", ["x"], ["p"]), labelled], "g", [x], [onnx.ValueInfoProto(name="y")])
    bundle = edgemp.freeze(helper.make_model(graph), allow_deterministic=True)
    np.testing.assert_allclose(reference.plain(bundle.network, [[0, np.log(3)]]), [[0.25, 0.75]])


def test_an_input_whose_first_axis_is_no_batch():
    assert_as_onnx_runtime([make_node("ReduceSum", ["x", "axes"], ["y"])], [2, 1, 3], axes=[0])


def test_a_table_is_matched_to_inputs_that_are_named_columns(tmp_path):
    a, b, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, 1]) for name in "aby")
    model = helper.make_model(helper.make_graph([make_node("Sub", ["a", "b"], ["y"])], "g", [a, b], [y]))
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(16, 3)), columns=["b", "spare", "A"])
    frame.to_csv(tmp_path / "log.csv", index=False)
    for table in (frame, tmp_path / "log.csv", edgemp.Log.read(tmp_path / "log.csv")):
        bundle = edgemp.freeze(model, table, allow_deterministic=True)
        assert bundle.input_names == ("a", "b")
        np.testing.assert_allclose(bundle.test_outputs[:, 0], frame.A - frame.b, atol=1e-6)
    with pytest.raises(edgemp.EdgempError, match="in the order"):
        edgemp.freeze(model, frame, input_names=["b", "a"], allow_deterministic=True)
    assert edgemp.freeze(model, frame[["b", "A"]].add_prefix("x"), allow_deterministic=True).input_names == ("xb", "xA")


def test_text_labels_are_refused_by_name():
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 2])
    nodes = [make_node("ArgMax", ["x"], ["at"], axis=1), make_node("Gather", ["classes", "at"], ["y"])]
    classes = helper.make_tensor("classes", onnx.TensorProto.STRING, [2], [b"walk", b"run"])
    with pytest.raises(edgemp.EdgempError, match="Cannot freeze"):
        edgemp.freeze(helper.make_model(helper.make_graph(nodes, "g", [x], [onnx.ValueInfoProto(name="y")], [classes])))
