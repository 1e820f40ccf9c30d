"""Shapes whose variance is hard to follow are either right, by PyTorch's own dropout, or refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgemp
from edgemp import reference
from edgemp.methods import Method
from tests.importers.models import ROWS, Model


def ending_in(head, width, rate=0.2, gain=1):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Dropout(rate), nn.Linear(64, width))
    body[-1].weight.data *= gain
    return Model(lambda m, x: m.head(m.body(x)), body=body, head=head)


def sampled_stds(model, rows):
    torch.manual_seed(0)
    with torch.no_grad():
        return model.train()(torch.tensor(rows).repeat(8000, 1)).reshape(8000, len(rows), -1).std(0).numpy()


@pytest.mark.parametrize(
    ("head", "gain", "limits"),
    [
        (lambda y: y.tanh().exp(), 4, (0.03, 0.12)),
        (lambda y: (3 * y.sigmoid()).exp(), 4, (0.03, 0.12)),
        (nn.LayerNorm(4), 1, (0.07, 0.4)),
        (lambda y: 3 * F.layer_norm(y, (4,)) + 1, 1, (0.07, 0.4)),
    ],
)
def test_a_chain_of_activations_or_a_final_norm_agrees_with_sampling(head, gain, limits):
    model, rows = ending_in(head, 4, gain=gain), ROWS[:12]
    variance = edgemp.compile(edgemp.freeze(model, rows))(rows)[1]
    errors = np.abs(variance**0.5 / sampled_stds(model, rows) - 1)
    np.testing.assert_array_less(np.percentile(errors, [50, 95]), limits)


def norm_chain(depth, rate):
    torch.manual_seed(1)
    steps = [nn.Linear(12, 12) for _ in range(depth)]

    def head(y):
        for step in steps:
            y = step(F.normalize(y, dim=-1))
        return y

    return ending_in(head, 12, rate)


def stochastic_depth(rate):
    def forward(m, x):
        branch = 8 * m.fc1(x) * torch.bernoulli(torch.full((len(x), 1), 1 - rate)) / (1 - rate)
        return m.fc2((branch - 3 * m.fc1(x.flip(1))).tanh())

    return Model(forward)


def largest_of_many():
    """Every position has the same mean, so the noise alone picks the winner."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Dropout(0.3), nn.Conv1d(4, 8, 3), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(8, 2))
    return Model(lambda m, x: m.body(x.tanh()[..., None].expand(-1, -1, 100)), body=body)


def channels_ahead_of_their_norm():
    head = nn.Unflatten(1, (2, 20)), nn.Dropout1d(0.3), nn.InstanceNorm1d(2), nn.Flatten(), nn.Linear(40, 2)
    return ending_in(nn.Sequential(*head), 40, rate=0)


def channels_ahead_of_a_loop():
    torch.manual_seed(0)
    rnn = nn.RNN(2, 4, batch_first=True)
    rnn.weight_ih_l0.data *= 8
    return Model(lambda m, x: m.rnn(m.d(m.fc1(x).view(-1, 2, 3)).mT)[1][0], rnn=rnn, d=nn.Dropout1d(0.1))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: norm_chain(6, 0.5), "6 small norms"),
        (lambda: stochastic_depth(0.2), "a whole layer"),
        (lambda: ending_in(lambda y: y.prod(-1, keepdim=True), 8), "chain of products"),
        (largest_of_many, "largest of many"),
        (channels_ahead_of_their_norm, "norm behind a feature map"),
        (channels_ahead_of_a_loop, "whole channels"),
    ],
)
def test_a_weak_case_that_is_far_off_is_refused(model, cause):
    with pytest.raises(edgemp.EdgempError, match=f"% off in the median, because .*{cause}.*deploy") as refusal:
        edgemp.freeze(model(), ROWS)
    variance = reference.expected(refusal.value.bundle, ROWS[:16], Method()).variance
    assert np.median(np.abs(variance**0.5 / sampled_stds(model(), ROWS[:16]) - 1)) > 0.08


def test_a_weak_case_that_is_right_is_accepted():
    model = norm_chain(2, 0.05)
    variance = reference.expected(edgemp.freeze(model, ROWS), ROWS[:8], Method()).variance
    assert np.median(np.abs(variance**0.5 / sampled_stds(model, ROWS[:8]) - 1)) < 0.08


@pytest.mark.parametrize("head", [lambda y: F.layer_norm(y, (4,)).tanh(), lambda y: (10 * y.tanh()).softmax(-1)])
def test_a_squash_next_to_a_final_norm_or_softmax_is_measured(head):
    model, rows = ending_in(head, 4, gain=4), ROWS[:12]
    with pytest.raises(edgemp.EdgempError, match="off in the median") as refusal:
        edgemp.freeze(model, rows)
    variance = reference.expected(refusal.value.bundle, rows, Method()).variance
    assert np.median(np.abs(variance**0.5 / sampled_stds(model, rows) - 1)) > 0.15
