"""Inner layers, distributions and parts of a softmax as outputs."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

import edgemp
from tests.importers.models import ROWS, Model, assert_same, layers
from tests.importers.onnx.test_models import export, pytestmark  # noqa: F401

LOGITS = Model(Model.mlp)


@pytest.mark.parametrize(
    "end", [lambda y: y.argmax(1), torch.relu_, lambda y: int(y[0].argmax()), lambda y: y.detach().numpy()]
)
def test_an_inner_layer_whatever_follows_it(end):
    assert_same(edgemp.freeze(Model(lambda m, x: end(m.mlp(x))), ROWS, output="layer:fc2"), LOGITS)


def test_a_block_and_an_operation_beside_a_named_output():
    def forward(m, x):
        return {"action": m.block(x).tanh().tanh().clamp(-0.1, 0.1), "layer:block": m.drop(x)}

    model = Model(forward, block=nn.Sequential(LOGITS))
    expected = Model(lambda m, x: (m.mlp(x).tanh(), m.mlp(x), m.drop(x)))
    assert_same(edgemp.freeze(model, ROWS, output=["layer:tanh#1", "layer:block.0", "layer:block"]), expected)


@pytest.mark.parametrize("form", ["script", "program", "onnx"])
def test_an_inner_layer_of_a_saved_model(form, tmp_path):
    model, example = Model(lambda m, x: m.mlp(x).argmax(1)).train(), (torch.tensor(ROWS[:2]),)
    saved = {
        "script": lambda: torch.jit.trace(model, example, check_trace=False),
        "program": lambda: torch.export.export(model, example),
        "onnx": lambda: export(model, tmp_path / "model.onnx", 17),
    }[form]()
    assert_same(edgemp.freeze(saved, ROWS, output="layer:fc2"), LOGITS)
    with pytest.raises(edgemp.EdgempError, match=r"no such layer. It has: .*fc1.*fc2") as refusal:
        edgemp.freeze(saved, ROWS, output="layer:fc3")
    (hidden,) = (name for name in refusal.value.layers if "tanh" in name.lower())
    bundle = edgemp.freeze(saved, ROWS, output=f"layer:{hidden}", allow_deterministic=True)
    assert_same(bundle, Model(lambda m, x: m.fc1(x).tanh()))


def _by_hand(y):
    powers = (y - y.max(1, keepdim=True).values).exp()
    return powers / powers.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("end", "output", "expected"),
    [
        (lambda y: Categorical(logits=y), None, lambda y: y.softmax(1)),
        (lambda y: Categorical(logits=y).probs, None, lambda y: y.softmax(1)),
        (lambda y: Categorical(y.softmax(1)), None, lambda y: y.softmax(1)),
        (lambda y: Categorical(logits=y), "logits", lambda y: y.log_softmax(1)),
        (lambda y: (Categorical(logits=y), y[:, 0]), "0.probs", lambda y: y.softmax(1)),
        (lambda y: y.log_softmax(1).exp(), None, lambda y: y.softmax(1)),
        (_by_hand, None, lambda y: y.softmax(1)),
        (lambda y: y.softmax(1)[:, 1], None, lambda y: y.softmax(1)[:, 1]),
        (lambda y: y.softmax(1)[:, [2, 0]], None, lambda y: y.softmax(1)[:, [2, 0]]),
    ],
)
def test_probabilities_are_one_softmax(end, output, expected):
    bundle = edgemp.freeze(Model(lambda m, x: end(m.mlp(x))), ROWS, output=output)
    assert_same(bundle, Model(lambda m, x: expected(m.mlp(x))))
    assert [kind for kind in layers(bundle)[4:] if kind not in ("Slice", "Concat")] == ["Softmax"]


def test_other_distributions():
    assert_same(edgemp.freeze(Model(lambda m, x: Normal(m.mlp(x), 1)), ROWS), LOGITS)
    assert_same(edgemp.freeze(Model(lambda m, x: (Normal(x, 1), m.mlp(x))), ROWS), LOGITS)
    squashed = Model(lambda m, x: TransformedDistribution(Normal(m.mlp(x), 1), TanhTransform()))
    with pytest.raises(edgemp.EdgempError, match="TransformedDistribution, which has no mean"):
        edgemp.freeze(squashed, ROWS)
    assert_same(edgemp.freeze(squashed, ROWS, output="layer:fc2"), LOGITS)
