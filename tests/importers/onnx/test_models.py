"""ONNX from both of PyTorch's exporters, and written by hand as other exporters write it."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

import edgemp
from edgemp import reference
from tests.importers import models
from tests.importers.models import ROWS, Model, around, assert_same, layers, sites

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore::UserWarning:torch",
)


def export(model, path, opset, batch=3, dropout_on=True, **options):
    """Opsets from 18 up go through the newer exporter."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.train(dropout_on)
    if opset < 18:
        options |= {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
    arguments = (torch.tensor(ROWS[:batch]),)
    torch.onnx.export(model, arguments, path, opset_version=opset, dynamo=opset >= 18, verbose=False, **options)
    return path


@pytest.mark.parametrize("opset", [12, 17])
@pytest.mark.parametrize("name", models.ACTIVATIONS)
def test_a_layer_becomes_its_own_kind(name, opset, tmp_path):
    layer, kind = models.ACTIVATIONS[name]
    bundle = edgemp.freeze(export(around(layer), tmp_path / "model.onnx", opset))
    assert_same(bundle, around(layer))
    assert set(layers(bundle)) - {"Dense", "Dropout", "Scale", "Slice", "Concat"} == {kind} - {"Scale"}


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("name", models.STRUCTURES)
def test_structure(name, opset, tmp_path):
    model = models.STRUCTURES[name]()
    any_batch = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}} if opset == 17 else {}
    assert_same(edgemp.freeze(export(model, tmp_path / "model.onnx", opset, **any_batch)), model)


class Everything(nn.Module):
    """The newer exporter is slow, so one model carries every case."""

    def __init__(self):
        super().__init__()
        activations = [around(layer) for layer, _ in models.ACTIVATIONS.values()]
        self.parts = nn.ModuleList([*activations, *(build() for build in models.STRUCTURES.values())])

    def forward(self, x):
        results = [part(x) for part in self.parts]
        return tuple(head for result in results for head in (result if isinstance(result, tuple) else [result]))


def test_the_newer_exporter_and_its_sidecar(tmp_path):
    model = Everything()
    model.parts.append(nn.Sequential(nn.Linear(4, 300), nn.Dropout(0.1), nn.Linear(300, 2)))
    path = export(model, tmp_path / "model.onnx", 20)
    assert_same(edgemp.freeze(path), model)
    (tmp_path / "model.onnx.data").rename(tmp_path / "blob")
    with pytest.raises(edgemp.EdgempError, match=r"model\.onnx\.data, which is missing"):
        edgemp.freeze(path)
    (tmp_path / "model.onnx.data").symlink_to("blob")
    with pytest.raises(edgemp.EdgempError, match=r"model\.onnx\.data, which is a link"):
        edgemp.freeze(path)


def test_dropout_lost_in_eval_mode_can_be_declared(tmp_path):
    path = export(Model(Model.mlp), tmp_path / "model.onnx", 17, dropout_on=False)
    with pytest.raises(edgemp.EdgempError, match="dense layers are fc1, fc2"):
        edgemp.freeze(path)
    with pytest.warns(UserWarning, match="trained with"):
        assert_same(edgemp.freeze(path, dropout={"before:fc2": 0.25}), Model(Model.mlp))


def test_functional_dropout_is_lost_when_only_the_modules_train(tmp_path):
    model = Model(lambda m, x: m.fc2(F.dropout(m.fc1(x), 0.3, m.training)))
    with pytest.raises(edgemp.EdgempError, match="No dropout"):
        edgemp.freeze(export(model, tmp_path / "model.onnx", 17))


@pytest.mark.parametrize("dynamo", [True, False])
def test_the_manuals_export_keeps_every_site(dynamo, tmp_path):
    def forward(m, x):
        return m.fc2(F.dropout(m.norm(m.drop(m.fc1(x))), 0.3, m.training))

    model = Model(forward, norm=models.trained_batch_norm(6)).train()
    model.norm.eval()
    options = {"dynamo": dynamo, "training": torch.onnx.TrainingMode.PRESERVE}
    torch.onnx.export(model, (torch.tensor(ROWS),), tmp_path / "model.onnx", verbose=False, **options)
    assert_same(edgemp.freeze(tmp_path / "model.onnx", output=0), model)


def writes_into_slices(m, x):
    outputs = m.mlp(x).clone()
    outputs[:, 1:] = outputs[:, 1:].tanh()
    outputs[:, 0] += x[:, 0]
    return outputs


@pytest.mark.parametrize("opset", [17, 20])
def test_in_place_writes(opset, tmp_path):
    model = Model(writes_into_slices)
    assert_same(edgemp.freeze(export(model, tmp_path / "model.onnx", opset)), model)


def test_batch_norm_exported_in_train_mode_uses_its_running_statistics(tmp_path):
    model, path = models.sequential(), tmp_path / "model.onnx"
    model[1].momentum = 0.0  # the exporter's own call must not move them
    mode = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(model, (torch.tensor(ROWS),), path, dynamo=False, **mode)
    assert_same(edgemp.freeze(path), model)


def written(body, opset=13, inputs="float[N, 4] x", outputs="float[N, K] y", dtype=np.float32):
    """A model from ONNX's text form, with the weights W (4, 4), b (4) and positive (4)."""
    model = onnx.parser.parse_model(
        f'<ir_version: 7, opset_import: ["": {opset}, "ai.onnx.ml": 1]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    rng = np.random.default_rng(0)
    weights = {"W": rng.normal(size=(4, 4)), "b": rng.normal(size=4), "positive": rng.uniform(1, 2, 4)}
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(dtype), name) for name, w in weights.items())
    return model


def plain(model, **options):
    bundle = edgemp.freeze(model, allow_deterministic=True, **options)
    return reference.plain(bundle.network, ROWS[:, : bundle.inputs])


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Gemm <alpha = 2.0, beta = -0.5> (x, W, b)", 13),
        ("t = Transpose(x) y = Gemm <transA = 1, transB = 1> (t, W)", 13),
        ("t = Transpose(x) h = MatMul(W, t) y = Transpose(h)", 13),
        ("h = Sub(b, x) n = Neg(h) d = Div(n, positive) y = Sum(d, x, b)", 13),
        ("a = Abs(x) one = Constant <value_float = 1.0> () d = Add(one, a) y = Div(x, d)", 13),
        ("y = Softsign(x)", 13),
        ("y = Clip <max = 0.3> (x)", 9),
        ('zero = Constant <value_float = 0.0> () y = Clip(x, "", zero)', 13),
        ("y = PRelu(x, b)", 13),
        ("y = BatchNormalization <momentum = 0.5> (x, b, b, b, positive)", 9),
        ("p, q = Split <axis = -1, split = [1, 3]> (x) y = Concat <axis = 1> (q, p)", 11),
        ("y = Slice <starts = [1], ends = [100], axes = [1]> (x)", 9),
        ("u = Unsqueeze <axes = [1]> (x) h = MatMul(u, W) y = Squeeze <axes = [1]> (h)", 11),
        ("s = Shape(x) z = ConstantOfShape(s) e = Expand(x, s) a = Add(z, e) c = Cast <to = 1> (a) y = Flatten(c)", 13),
        ("y = ai.onnx.ml.Scaler <offset = [1.0, 2.0, 3.0, 4.0], scale = [2.0, 2.0, 1.0, 3.0]> (x)", 13),
    ],
)
def test_against_onnx_runtime(body, opset):
    model = written(body, opset)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": ROWS})[0]
    np.testing.assert_allclose(plain(model), expected, atol=1e-5)


def test_opset_6_with_initializers_listed_as_inputs():
    body = """h = Gemm <broadcast = 1> (x, W, b)  s = Mul <broadcast = 1> (h, positive)
              n = BatchNormalization <is_test = 1> (s, b, b, b, positive)  r = LeakyRelu(n)
              y = Dropout <ratio = 0.2, is_test = 1> (r)"""
    old = written(body, 6, inputs="float[1, 4] x, float[4, 4] W, float[4] b")
    new = written(
        "h = Gemm(x, W, b) s = Mul(h, positive) n = BatchNormalization(s, b, b, b, positive) y = LeakyRelu(n)"
    )
    assert sites(edgemp.freeze(old)) == {"y": 0.2}
    np.testing.assert_array_equal(plain(old), plain(new))


def test_matmul_and_add_are_one_layer_and_a_normaliser_is_two():
    model = written("c = Sub(x, b) n = Div(c, positive) h = MatMul(n, W) a = Add(b, h) y = Dropout(a)")
    bundle = edgemp.freeze(model)
    assert (layers(bundle), sites(bundle)) == (["Scale", "Scale", "Dense", "Dropout"], {"y": 0.5})


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("float16", np.float16)])
def test_other_precisions_are_converted(name, dtype):
    model = written("y = Gemm(x, W, b)", inputs=f"{name}[N, 4] x", outputs=f"{name}[N, 4] y", dtype=dtype)
    weight, bias = (numpy_helper.to_array(tensor).astype(float) for tensor in model.graph.initializer[:2])
    np.testing.assert_allclose(plain(model), ROWS @ weight + bias, atol=1e-6)


def test_several_inputs_and_outputs_and_a_state_that_passes_through():
    model = written(
        "x = Concat <axis = 1> (obs, act) y = Tanh(x) unused = Hardmax(x) state_out = Identity(state)",
        inputs="float[N, 3] obs, float[N] state, float[N, 1] act",
        outputs="float[N, 4] y, float[N, 4] unused, float[N] state_out",
    )
    np.testing.assert_allclose(plain(model, output="y"), np.tanh(ROWS), atol=1e-6)
    del model.graph.output[1]
    with pytest.warns(UserWarning, match="state_out"):
        np.testing.assert_allclose(plain(model), np.tanh(ROWS), atol=1e-6)


@pytest.mark.parametrize("inputs", ["float[4] x", "float[N, M] x", "float[1, 1, 4] x", "float[] x", "float x"])
def test_other_input_shapes(inputs):
    model = written("y = MatMul(x, W)", inputs=inputs)
    np.testing.assert_array_equal(plain(model, inputs=ROWS), plain(written("y = MatMul(x, W)")))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("h = Hardmax(x) y = Gemm(h, W, b)", "Hardmax node 'h'.*not among"),
        ("y = ConvTranspose(x, W)", "ConvTranspose node 'y'.*transposed"),
        ("n = RandomNormalLike(b) y = Add(x, n)", "RandomNormalLike.*random"),
        ("d = Dropout(W) y = MatMul(x, d)", "dropout on weights"),
        ("m = ReduceMean <axes = [0]> (x) y = Sub(x, m)", "mixes the rows"),
        ("c = Cast <to = 7> (x) y = Cast <to = 1> (c)", "whole numbers"),
        ("i = NonZero(x) n = Size(i) c = Cast <to = 1> (n) y = Add(x, c)", "NonZero node 'i'.*size"),
        ("h, mask = Dropout(x) y = Cast <to = 1> (mask)", "Dropout node"),
        ("y = com.microsoft.FusedGemm(x, W, b)", "extension from 'com.microsoft'"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "already quantised"),
        ("y = com.microsoft.DynamicQuantizeMatMul(x, W, b)", "already quantised"),
        ("y = Gemm(x, absent)", "cannot be evaluated"),
        ("z = Relu(x)", "do not depend on any input"),
    ],
)
def test_refusal(body, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        plain(written(body))


@pytest.mark.parametrize(
    "damage", [(b"Dropout", b"Drop\xffut"), (b"positive", b"\x1b[2Jtive"), (b"\x08\x04\x08\x04", b"\x08\x04\x08\x05")]
)
def test_a_damaged_file(damage, tmp_path):
    (tmp_path / "model.onnx").write_bytes(written("y = Dropout(x)").SerializeToString().replace(*damage))
    with pytest.raises(edgemp.EdgempError, match="damaged"):
        edgemp.freeze(tmp_path / "model.onnx")


def test_the_wrong_width_and_the_wrong_output_are_named():
    with pytest.raises(edgemp.EdgempError, match="rows of 3 values, but the model takes 4"):
        edgemp.freeze(written("y = Dropout(x)"), ROWS[:, :3])
    with pytest.raises(edgemp.EdgempError, match=r"outputs are \['y'\]"):
        edgemp.freeze(written("y = Dropout(x)"), output="actions")


def test_onnx_needs_no_pytorch(tmp_path):
    onnx.save(written("y = Dropout(x)"), tmp_path / "model.onnx")
    (tmp_path / "model.pt").touch()
    script = """import sys; sys.modules["torch"] = None
import edgemp
print(edgemp.freeze("model.onnx").inputs)
edgemp.freeze("model.pt")"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "4\n"
    assert "EdgempError: Only ONNX files are read without PyTorch" in result.stderr
