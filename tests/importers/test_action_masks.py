"""Policies rule actions out by giving their logits minus infinity, in several spellings."""

import numpy as np
import pytest
import torch
from torch.distributions import Categorical

import edgemp
from edgemp import reference
from tests.importers.models import ROWS, Model
from tests.importers.onnx.test_models import pytestmark  # noqa: F401

ALLOWED = np.tile([[0, 1, 1], [1, 0, 1], [1, 1, 1], [0, 0, 1]], (10, 1))
INPUTS = np.c_[ROWS, ALLOWED].astype(np.float32)
LOWEST = torch.finfo(torch.float32).min

SPELLINGS = {
    "masked_fill": lambda logits, allowed: logits.masked_fill(allowed == 0, -torch.inf),
    "where": lambda logits, allowed: torch.where(allowed > 0.5, logits, LOWEST),
    "added": lambda logits, allowed: logits + torch.where(allowed > 0.5, 0.0, -torch.inf),
    "logarithm": lambda logits, allowed: logits + allowed.log(),
    "clamped_logarithm": lambda logits, allowed: logits + allowed.log().clamp(min=LOWEST),
    "fixed": lambda logits, _: logits + torch.tensor([-torch.inf, 0, 0]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_masked_action_has_no_probability(spelling, tmp_path):
    model = Model(lambda m, x: SPELLINGS[spelling](m.mlp(x[:, :4]), x[:, 4:]).softmax(-1)).eval()
    expected = model(torch.tensor(INPUTS)).detach()
    torch.onnx.export(model, (torch.tensor(INPUTS[:1]),), tmp_path / "model.onnx", dynamo=False)
    for source in (model, tmp_path / "model.onnx"):
        bundle = edgemp.freeze(source, INPUTS, allow_deterministic=True)
        np.testing.assert_allclose(reference.plain(bundle.network, INPUTS), expected, atol=1e-6)


@pytest.mark.parametrize("spelling", ["where", "logarithm"])
def test_masked_actions_have_the_variance_of_sampling(spelling):
    model = Model(lambda m, x: Categorical(logits=SPELLINGS[spelling](m.mlp(x[:, :4]), x[:, 4:])))
    predictor = edgemp.compile(edgemp.freeze(model, INPUTS))
    mean, variance = predictor(INPUTS[:4])
    samples = model.train()(torch.tensor(INPUTS[:4]).repeat(4000, 1)).probs.detach().reshape(-1, 4, 3)
    np.testing.assert_allclose(mean, samples.mean(0), atol=0.005)
    np.testing.assert_allclose(variance**0.5, samples.std(0), rtol=0.12, atol=1e-6)
    assert not predictor.status(INPUTS).any()
