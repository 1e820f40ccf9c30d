"""Dropout that a model writes by hand, keeps between calls, or runs in train mode only."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgemp
from tests.importers.models import ROWS, Model, assert_same, layers, sites
from tests.importers.onnx.test_models import pytestmark  # noqa: F401

P = 0.25
EXPECTED = Model(Model.mlp)

SPELLINGS = {
    "bernoulli": lambda h: h * torch.bernoulli(torch.full_like(h, 1 - P)) / (1 - P),
    "threshold": lambda h: (torch.rand_like(h) > P).float() * h / (1 - P),
    "scaled_first": lambda h: h / (1 - P) * (torch.rand(h.shape) < 1 - P),
    "masked_fill": lambda h: h.masked_fill(torch.rand_like(h) < P, 0) / (1 - P),
    "where": lambda h: torch.where(torch.rand_like(h) >= P, h / (1 - P), torch.zeros_like(h)),
    "floor": lambda h: h * (torch.rand_like(h) + 1 - P).floor() / (1 - P),
    "dropout_on_ones": lambda h: h * F.dropout(torch.ones_like(h), P),
    "functional": lambda h: F.dropout(h, P),
    "one_for_all_rows": lambda h: h * (torch.rand(6) > P) / (1 - P),
    "in_place": lambda h: h.mul_(torch.empty_like(h).bernoulli_(1 - P).div_(1 - P)),
    "uniform": lambda h: h * (h.new_empty(h.shape).uniform_(-1, 1) > 2 * P - 1) / (1 - P),
    "distribution": lambda h: h * torch.distributions.Bernoulli(1 - P).sample(h.shape) / (1 - P),
    "binomial": lambda h: h * torch.distributions.Binomial(probs=1 - P).sample(h.shape) / (1 - P),
    "integers": lambda h: h * (torch.randint(4, h.shape) > 0) / (1 - P),
    "own_generator": lambda h, draws=torch.Generator(): h * (torch.rand(h.shape, generator=draws) > P) / (1 - P),  # noqa: B008
}


class ByHand(nn.Module):
    def __init__(self, in_training, in_evaluation=lambda h: h):
        super().__init__()
        self.in_training, self.in_evaluation = in_training, in_evaluation

    def forward(self, h):
        return self.in_training(h) if self.training else self.in_evaluation(h)


def dropping_with(layer):
    return Model(Model.mlp, drop=layer)


def assert_is_plain_dropout(bundle):
    assert (layers(bundle), list(sites(bundle).values())) == (["Dense", "tanh", "Dropout", "Dense"], [P])
    assert_same(bundle, EXPECTED)
    np.testing.assert_allclose(
        bundle.test_outputs, EXPECTED.eval()(torch.tensor(bundle.test_inputs)).detach(), atol=1e-6
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_always_on", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_plain_dropout(name, is_always_on):
    model = dropping_with(ByHand(*[SPELLINGS[name]] * (1 + is_always_on))).eval()
    assert_is_plain_dropout(edgemp.freeze(model, ROWS))
    assert not model.drop.training


@pytest.mark.parametrize("name", list(SPELLINGS)[:9])
def test_from_onnx(name, tmp_path):
    model, options = dropping_with(ByHand(SPELLINGS[name])), {"training": torch.onnx.TrainingMode.TRAINING}
    torch.onnx.export(model, (torch.tensor(ROWS[:3]),), tmp_path / "model.onnx", dynamo=False, **options)
    assert_is_plain_dropout(edgemp.freeze(tmp_path / "model.onnx"))


class Scriptable(nn.Module):
    def forward(self, h):
        return h * (torch.rand_like(h) > 0.25) / 0.75 if self.training else h


def test_from_torchscript():
    script = torch.jit.script(nn.Sequential(EXPECTED.fc1, nn.Tanh(), Scriptable(), EXPECTED.fc2))
    assert_is_plain_dropout(edgemp.freeze(script.eval(), ROWS))


def _unscaled(h):
    return h * (torch.rand_like(h) > P)


def test_a_mask_that_is_not_rescaled():
    expected = Model(lambda m, x: m.fc2((1 - P) * m.drop(m.fc1(x).tanh())))
    assert_same(edgemp.freeze(dropping_with(ByHand(_unscaled, lambda h: (1 - P) * h)), ROWS), expected)
    with pytest.warns(UserWarning, match="follows train mode"):
        assert_same(edgemp.freeze(dropping_with(ByHand(_unscaled)), ROWS), expected)
    with pytest.raises(edgemp.EdgempError, match="computes something else"):
        edgemp.freeze(dropping_with(ByHand(_unscaled, torch.relu)), ROWS)


class Normaliser(nn.Module):
    mean = 0

    def forward(self, x):
        if self.training:
            self.mean = x.mean(0)
        return x - self.mean


def test_only_what_hides_a_site_is_put_in_train_mode():
    def forward(m, x):
        hidden = m.fc1(m.normaliser(x)).tanh()
        return m.fc2(m.drop(hidden + torch.randn_like(hidden)) if m.training else hidden)

    with pytest.warns(UserWarning, match=r"Noise.*left out"):
        assert_same(edgemp.freeze(Model(forward, normaliser=Normaliser()), ROWS), EXPECTED)


class LazyDropout(nn.Module):
    mask = None

    def forward(self, h):
        if self.mask is None:
            self.mask = SPELLINGS["bernoulli"](torch.ones(6))
        return h * self.mask


class ClearedDropout(LazyDropout):
    def reset(self):
        self.mask = None


class Resampled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("noise", torch.ones(6))

    def resample(self):
        self.noise.bernoulli_(1 - P)

    def forward(self, h):
        return h * self.noise / (1 - P)


class ForParticles(LazyDropout):
    mask = torch.ones(len(ROWS), 6)

    def sample_new_mask(self, batch_size):
        self.mask = SPELLINGS["threshold"](torch.ones(batch_size, 6))


@pytest.mark.parametrize(
    ("kind", "was_called"), [(LazyDropout, False), (ClearedDropout, True), (Resampled, True), (ForParticles, True)]
)
def test_a_mask_that_is_kept_between_calls(kind, was_called):
    model = dropping_with(kind())
    before = model(torch.tensor(ROWS)) if was_called else None
    assert_is_plain_dropout(edgemp.freeze(model, ROWS))
    assert torch.equal(model(torch.tensor(ROWS)), before) if was_called else model.drop.mask is None


def test_a_mask_that_both_modes_draw_and_one_applies():
    def forward(m, x):
        mask = SPELLINGS["bernoulli"](torch.ones(6))
        return m.fc2(m.fc1(x).tanh() * (mask if m.training else 1))

    assert_is_plain_dropout(edgemp.freeze(Model(forward), ROWS))


class Pruned(Model):
    def reset_mask(self):
        self.mask.fill_(1)


def test_a_reset_that_draws_no_mask_is_left_alone():
    model = Pruned(lambda m, x: m.mlp(x * m.mask), mask=torch.tensor([1.0, 0, 1, 0]))
    assert_same(edgemp.freeze(model, ROWS), model)


def test_a_mask_that_is_never_drawn_again_is_refused():
    model = dropping_with(LazyDropout())
    model.drop.mask = torch.tensor([0, 2.0, 2, 2, 0, 2])
    with pytest.raises(edgemp.EdgempError, match=r"'drop'.*keeps a mask"):
        edgemp.freeze(model, ROWS, allow_deterministic=True)


def _twice(h):
    mask = torch.rand_like(h) > P
    return (h * mask).tanh() * mask


def _seeded(h):
    torch.manual_seed(1)
    return _unscaled(h)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda h: h * (torch.rand(len(h), 3) > P)[:, [0, 0, 0, 0, 1, 2]], "shares draws"),
        (_twice, "shares draws"),
        (lambda h: h * torch.bernoulli(torch.linspace(0.5, 0.9, 6)), "different rates"),
        (lambda h: h * torch.bernoulli(h.sigmoid()), "bernoulli.*no dropout mask"),
        (lambda h: h * (torch.randperm(6) > 1), "randperm.*no dropout mask"),
        (lambda h: h * (0.5 + torch.rand_like(h)), "rand_like.*no dropout mask"),
        (lambda h: h + (torch.rand_like(h) > P), "no dropout mask"),
        (lambda h: h.masked_fill(torch.rand_like(h) < P, -1), "no dropout mask"),
        (_seeded, "masks repeat"),
        (lambda h: F.dropout(2 * h, P), "computes something else"),
    ],
)
def test_what_is_no_independent_mask_is_refused(layer, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(dropping_with(ByHand(layer)), ROWS)


def _outside_inference_mode(m, x):
    with torch.inference_mode(False):
        return m.mlp(x.clone())


@pytest.mark.parametrize("inner", [_outside_inference_mode, lambda m, x: torch.vmap(m.mlp, randomness="different")(x)])
def test_dropout_that_pytorch_spells_out_before_it_is_seen(inner):
    model = Model(lambda m, x: m.last(inner(m, x)), last=nn.Dropout(0.5))
    bundle = edgemp.freeze(model, ROWS)
    assert sites(bundle) == {"drop": 0.25, "last": 0.5}
    assert_same(bundle, model)
