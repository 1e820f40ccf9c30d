"""Ensembles as people write them. The truth is the mixture: pick a member, and then its masks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgemp
from edgemp import EdgempError, reference
from edgemp.graph.layers import Dropout
from edgemp.importers.finishing.ensembles import joined
from edgemp.methods import Method
from tests.importers.models import ROWS, WIDTH
from tests.importers.onnx.test_models import export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")

COUNT, HIDDEN, RATE = 5, 6, 0.25  # five members are as many as the rows of the batch that finds the batch axis
X = torch.tensor(ROWS[:8])


def member(seed, rate=RATE, outputs=2, inputs=WIDTH):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Dropout(rate), nn.Linear(HIDDEN, outputs)).eval()


MEMBERS = [member(seed) for seed in range(COUNT)]


def mixture(members, x=X):
    """In closed form, because each member is linear in its mask."""
    with torch.no_grad():
        means = torch.stack([each(x) for each in members])
        own = [(each[3].weight * each[:2](x)[:, None], each[2].p / (1 - each[2].p)) for each in members]
    deviations = means - means.mean(0)
    covariance = sum(odds * a @ a.mT for a, odds in own) + torch.einsum("mni,mnj->nij", deviations, deviations)
    return means.mean(0).numpy(), covariance.numpy() / len(members)


class Together(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function, self.members, self.drop = forward, nn.ModuleList(MEMBERS), nn.Dropout(RATE)
        for name, at in (("1", 0), ("2", 3)):
            setattr(self, f"w{name}", nn.Parameter(torch.stack([each[at].weight.T for each in MEMBERS])))
            setattr(self, f"b{name}", nn.Parameter(torch.stack([each[at].bias[None] for each in MEMBERS])))

    def forward(self, x):
        return self.function(self, x)


def stacked(dim):
    return lambda self, x: torch.stack([each(x) for each in self.members], dim)


def batched(product):
    def forward(self, x):
        hidden = product(x.expand(COUNT, *x.shape), self.w1, self.b1)
        return product(self.drop(torch.tanh(hidden)), self.w2, self.b2)

    return forward


SPELLINGS = {
    "stack": stacked(0),
    "stack after the batch": stacked(1),
    "bmm": batched(lambda h, w, b: torch.bmm(h, w) + b),
    "baddbmm": batched(lambda h, w, b: torch.baddbmm(b, h, w)),
    "matmul": batched(lambda h, w, b: h @ w + b),
    "einsum": batched(lambda h, w, b: torch.einsum("ebi,eio->ebo", h, w) + b),
    "split outputs": lambda self, x: SPELLINGS["matmul"](self, x).chunk(2, -1),
}


def assert_is_the_mixture(bundle, members=MEMBERS):
    found, (mean, covariance) = reference.expected(bundle, X, Method()), mixture(members)
    np.testing.assert_allclose(found.mean, mean, atol=1e-5)
    np.testing.assert_allclose(found.covariance, covariance, atol=1e-5)
    assert bundle.network.multiply_adds == len(members) * HIDDEN * (WIDTH + 2)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_model_with_an_axis_of_members(spelling):
    assert_is_the_mixture(edgemp.freeze(Together(SPELLINGS[spelling]), ROWS, ensemble=True))


def test_members_under_vmap_with_a_template_that_has_no_weights():
    weights, _ = torch.func.stack_module_state(MEMBERS)

    def forward(self, x):
        run = torch.vmap(lambda own: torch.func.functional_call(self.template, own, x), randomness="different")
        return run(weights)

    model = Together(forward)
    model.template = member(0).to("meta")
    assert_is_the_mixture(edgemp.freeze(model, ROWS, ensemble=True))


@pytest.mark.parametrize(("spelling", "batch"), [("stack", 1), ("baddbmm", COUNT), ("einsum", 3), ("split outputs", 2)])
def test_the_same_in_onnx(spelling, batch, tmp_path):
    path = export(Together(SPELLINGS[spelling]), tmp_path / "a.onnx", 17, batch)
    for each in MEMBERS:
        each.eval()
    assert_is_the_mixture(edgemp.freeze(path, ROWS, ensemble=True))


def test_a_list_may_mix_formats_and_rates(tmp_path):
    members = [member(0), member(1, rate=0), member(2, rate=0.5)]
    edgemp.freeze([export(member(0), tmp_path / "a.onnx", 17), *members[1:]], ROWS).save(tmp_path / "a.emp")
    assert_is_the_mixture(edgemp.load(tmp_path / "a.emp"), members)
    assert_is_the_mixture(edgemp.freeze(nn.ModuleList(members)), members)


def test_one_model_with_a_file_of_weights_for_each_member(tmp_path):
    for number, each in enumerate(MEMBERS):
        torch.save(each.state_dict(), tmp_path / f"{number}.pt")
    assert_is_the_mixture(edgemp.freeze(member(9), weights=sorted(tmp_path.iterdir())))


def test_compiled_without_dropout_it_gives_the_members_spread_and_their_mean_jacobian():
    members = [member(seed, rate=0) for seed in range(3)]
    bundle = edgemp.freeze(members, ROWS, output_scaler=(1000, 2))
    (mean, covariance), found = mixture(members), edgemp.compile(bundle).linearize(X)
    jacobian = torch.autograd.functional.jacobian(lambda x: sum(each(x) for each in members) / 3, X[0])
    np.testing.assert_allclose(found[0], 1000 + 2 * mean, rtol=1e-6)
    np.testing.assert_allclose(found[1], 4 * covariance, atol=5e-4)
    np.testing.assert_allclose(found[2][0], 2 * jacobian, atol=1e-3)
    plain = reference.expected(bundle, X, Method("plain"))
    np.testing.assert_allclose(plain.mean, 1000 + 2 * mean, rtol=1e-6)
    assert np.isinf(plain.variance).all()


def test_few_samples_give_an_unbiased_covariance():
    """Two for each member, whose sampled means scatter more than the true ones."""
    members = [member(0), member(0), member(0)]
    bundles = [edgemp.freeze(each, ROWS) for each in members]
    bundle = replace(bundles[0], network=joined([each.network for each in bundles]))
    found = [reference.expected(bundle, X[:1], Method("mc", 6, seed)).variance[0] for seed in range(150)]
    np.testing.assert_allclose(np.mean(found, 0), np.diag(mixture(members)[1][0]), rtol=0.15)


def test_heads_on_one_trunk_keep_its_dropout_and_their_own_softmax():
    def forward(self, x):
        return F.softmax(self.heads(self.members[0][:3](x)).view(-1, 3, 4), -1)

    model = Together(forward)
    model.heads = nn.Linear(HIDDEN, 12)
    bundle = edgemp.freeze(model.eval(), ROWS, ensemble=True)
    assert [len(each.every(Dropout)) for each in bundle.network.members] == [1, 1, 1]
    np.testing.assert_allclose(reference.plain(bundle.network, X), model(X).mean(1).detach(), atol=1e-6)
    np.testing.assert_allclose(reference.expected(bundle, X, Method()).mean.sum(1), 1)


@pytest.mark.parametrize("rate", [0, 0.1])
def test_the_same_member_twice_is_refused(rate):
    with pytest.raises(edgemp.EdgempError, match=r"Members 0 and 2.*same outputs"):
        edgemp.freeze([member(0, rate=rate), member(1, rate=rate), member(0, rate=rate)], ROWS)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ([], {}, "empty"),
        ([member(0), member(1, outputs=3)], {}, "Member 1 .* 3 outputs, but member 0 has 4 and 2"),
        ([member(0), member(1, inputs=3)], {}, "Member 1 .* takes 3"),
        ([member(0), member(1)], {"weights": "a.pt"}, "2 models and 1 files"),
        (member(0, outputs=1), {"ensemble": True}, "leading axis of two or more"),
        (Together(stacked(-1)), {"ensemble": True}, "along the last axis"),
        (Together(lambda self, x: [each(x) for each in self.members]), {"ensemble": True}, "the separate outputs"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(EdgempError, match=message):
        edgemp.freeze(model, ROWS, **options)


def test_members_that_loop_over_a_window_stay_whole():
    class Windows(nn.Module):
        def __init__(self):
            super().__init__()
            self.loops = nn.ModuleList(nn.GRU(2, 4, batch_first=True) for _ in range(3))
            self.heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

        def forward(self, x):
            return torch.stack([head(loop(x)[0][:, -1]) for loop, head in zip(self.loops, self.heads, strict=True)])

    torch.manual_seed(0)
    model, windows = Windows(), torch.randn(8, 6, 2)
    bundle = edgemp.freeze(model, windows, ensemble=True)
    found = [reference.plain(each, windows.flatten(1).numpy()) for each in bundle.network.members]
    assert np.allclose(found, model(windows).detach(), atol=1e-5)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_copy_in_half_precision_is_the_same_member(half):
    with pytest.raises(EdgempError, match="Members 0 and 2"):
        edgemp.freeze([member(0), member(1), member(0).to(half)], ROWS)
