"""Freezing `nn.Module`s."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import edgemp
from edgemp import reference
from edgemp.graph.layers import LayerNorm
from tests.importers import models
from tests.importers.models import ROWS, Model, around, assert_same, layers, masked_bundle, masked_model, sites


@pytest.mark.parametrize("name", models.ACTIVATIONS)
def test_a_layer_becomes_its_own_kind(name):
    layer, kind = models.ACTIVATIONS[name]
    bundle = edgemp.freeze(around(layer), ROWS)
    assert_same(bundle, around(layer))
    assert set(layers(bundle)) - {"Dense", "Dropout", "Scale", "Slice", "Concat"} == {kind} - {"Scale"}


@pytest.mark.parametrize("name", models.STRUCTURES)
def test_structure(name):
    model = models.STRUCTURES[name]()
    assert_same(edgemp.freeze(model, ROWS), model)


def _writes_through_views(m, x):
    scaled = x.clone()
    scaled[:, :2] *= 3
    scaled[:, 3] = 0.5
    result = torch.zeros(len(x), 5)
    result[:, 1:4] = m.mlp(scaled)
    result[:, [0, 4]] = m.drop(x[:, :2])
    return result.tanh_()


def _checks_its_input(m, x):
    assert torch.isfinite(x).all() and not x.isnan().any()
    return m.mlp(x.unsqueeze(0) if x.dim() == 1 else x)


class AlwaysOn(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p, True)


def _variance_layer_norm(x):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-4)


HABITS = {
    "in_place_writes": lambda: Model(_writes_through_views),
    "asserts": lambda: Model(_checks_its_input),
    "in_place_dropout": lambda: Model(Model.mlp, drop=nn.Dropout(0.3, inplace=True)),
    "always_on": lambda: Model(Model.mlp, drop=AlwaysOn(0.3)),
    "functional": lambda: Model(lambda m, x: m.fc2(F.dropout(m.fc1(x), 0.4, training=m.training))),
    "functional_off": lambda: Model(lambda m, x: m.fc2(F.dropout(m.fc1(x), 0.4, training=False))),
    "beside_its_dropout": lambda: Model(lambda m, x: torch.cat([m.drop(x), m.drop(2 * x) + x], 1)),
    "weight_norm": lambda: Model(Model.mlp, fc2=parametrizations.weight_norm(nn.Linear(6, 3))),
    "spectral_norm": lambda: Model(Model.mlp, fc2=parametrizations.spectral_norm(nn.Linear(6, 3))),
    "old_weight_norm": lambda: Model(Model.mlp, fc2=nn.utils.weight_norm(nn.Linear(6, 3))),
    "old_spectral_norm": lambda: Model(Model.mlp, fc2=nn.utils.spectral_norm(nn.Linear(6, 3))),
    "casts": lambda: Model(lambda m, x: m.mlp(x.double().sub(1).float().contiguous().detach()).to("cpu")),
    "einsum": lambda: Model(lambda m, x: m.drop(torch.einsum("bi,oi->bo", x, m.fc1.weight))),
    "addmm": lambda: Model(lambda m, x: m.drop(torch.addmm(m.fc1.bias, x, m.fc1.weight.T, beta=2, alpha=3))),
    "averaged_members": lambda: Model(lambda m, x: torch.stack([m.mlp(x), m.mlp(-x)]).mean(0)),
    "masked": lambda: around(lambda x: x.masked_fill(torch.arange(6) > 3, 2.0)),
    "log_sigmoid": lambda: around(nn.LogSigmoid()),
    "prelu_per_unit": lambda: around(lambda x: F.prelu(x, torch.linspace(0, 1, 6))),
    "layer_norm_by_variance": lambda: around(_variance_layer_norm),
    "reversed": lambda: Model(lambda m, x: m.drop(torch.cat([m.fc1(x), m.fc1(x)], 1).tanh().flip(1))),
    "one_layer_on_each_half": lambda: Model(
        lambda m, x: m.drop(m.shared(x.view(-1, 2, 2)).flatten(1)), shared=nn.Linear(2, 3)
    ),
    "dict_output": lambda: Model(lambda m, x: {"action": m.mlp(x), "value": m.drop(x)[:, 0]}),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("name", HABITS)
def test_habit(name):
    model = HABITS[name]()
    assert_same(edgemp.freeze(model, ROWS), model)


def test_layer_norm_keeps_its_gain_and_shift_in_one_node():
    layer = nn.LayerNorm(6)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    bundle = edgemp.freeze(around(layer), ROWS)
    assert_same(bundle, around(layer))
    np.testing.assert_array_equal(bundle.network.every(LayerNorm)[0].gain, layer.weight.detach())


def test_multiples_of_one_vector_are_one_random_variable():
    def forward(m, x):
        hidden = m.drop(m.fc1(x))
        return 2 * hidden - hidden

    assert layers(edgemp.freeze(Model(forward), ROWS)) == ["Dense", "Dropout"]


def test_train_mode_gives_the_same_bundle_and_the_model_is_unchanged():
    model = models.sequential().train()
    model[6].eval()
    state, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    random_state = torch.get_rng_state()
    bundle = edgemp.freeze(model, ROWS)

    assert [module.training for module in model] == [True] * 6 + [False, True]
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert all(old is new and new.requires_grad for old, new in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(random_state, torch.get_rng_state())
    model(torch.tensor(ROWS)).sum().backward()
    assert bundle.sha256 == edgemp.freeze(models.sequential().eval(), ROWS).sha256


def test_a_running_normaliser_does_not_learn():
    def forward(m, x):
        if m.training:
            m.mean += x.mean(0)
            m.count = m.count + len(x)
        return m.mlp(x - m.mean)

    model = Model(forward, mean=torch.ones(4), count=0)
    bundle = edgemp.freeze(model, ROWS)
    assert (model.mean.tolist(), model.count) == ([1] * 4, 0)
    assert_same(bundle, model)


def test_the_bundle_repeats_to_the_byte_and_holds_the_models_own_outputs(tmp_path):
    for name in "ab":
        edgemp.freeze(models.sequential(), ROWS).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    bundle = edgemp.load(tmp_path / "a")
    expected = models.sequential().eval()(torch.tensor(bundle.test_inputs)).detach()
    np.testing.assert_allclose(bundle.test_outputs, expected, atol=1e-6)


def test_one_row_of_zeros_still_gives_varied_test_inputs():
    assert edgemp.freeze(models.sequential(), np.zeros((1, 4))).test_inputs.std(0).min() > 0.3


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_precisions_are_converted(dtype):
    model = models.sequential().to(dtype)
    bundle = edgemp.freeze(model, ROWS)
    assert model[0].weight.dtype == dtype
    assert_same(bundle, model.float())


def test_a_model_that_moves_its_input_to_another_device_runs_on_the_cpu():
    assert_same(edgemp.freeze(Model(lambda m, x: m.mlp(x.to("meta").half())), ROWS), Model(Model.mlp))


def test_inputs_may_be_left_out_only_where_the_width_is_certain():
    assert edgemp.freeze(models.sequential()).inputs == 4
    with pytest.raises(edgemp.EdgempError, match="Give typical rows"):
        edgemp.freeze(Model(lambda m, x: m.mlp(x[:, :4])))


def test_a_vector_is_a_column_for_a_model_of_one_input():
    assert edgemp.freeze(nn.Sequential(nn.Linear(1, 3), nn.Dropout()), np.linspace(0, 1, 9)).inputs == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.mlp(torch.stack([x[1], x[0], 2 * x[2], x[3]])),
        lambda m, x: m.drop(m.fc1.weight @ x),
        lambda m, x: m.mlp(x.view(1, 4)),
    ],
)
def test_a_model_that_takes_one_row(forward):
    model = Model(forward).eval()
    expected = [model(row).detach().ravel() for row in torch.tensor(ROWS)]
    np.testing.assert_allclose(reference.plain(edgemp.freeze(model, ROWS).network, ROWS), expected, atol=1e-6)


class Critic(Model):
    def forward(self, observation, action):
        return self.function(self, observation, action)


@pytest.mark.parametrize(
    "inputs", [(ROWS[:, :3], ROWS[:, 3:]), {"observation": ROWS[:, :3], "action": ROWS[:, 3:]}, ROWS]
)
def test_several_inputs_are_concatenated_in_order(inputs):
    model = Critic(lambda m, observation, action: m.mlp(torch.cat([observation, action], 1)))
    expected = masked_model(model, ROWS[:, :3], ROWS[:, 3:])
    np.testing.assert_allclose(masked_bundle(edgemp.freeze(model, inputs)), expected, atol=1e-6)


def test_an_unclear_division_of_the_row_is_not_guessed():
    model = Critic(lambda m, observation, action: m.mlp(torch.cat([observation, 2 * action], 1)))
    with pytest.raises(edgemp.EdgempError, match="tuple of arrays"):
        edgemp.freeze(model, ROWS)


def test_a_history_of_observations_is_flattened():
    model = Model(lambda m, x: m.mlp((x - m.mean).flatten(1)), mean=torch.tensor([1.0, -2.0]))
    bundle = edgemp.freeze(model, ROWS.reshape(-1, 2, 2))
    np.testing.assert_allclose(masked_bundle(bundle), masked_model(model, ROWS.reshape(-1, 2, 2)), atol=1e-6)


def test_a_dict_argument_and_a_constant_head_as_in_skrl():
    model = Model(lambda m, x: (m.mlp(x["states"]), m.log_std, {}), log_std=nn.Parameter(torch.arange(5.0)))
    with pytest.warns(UserWarning, match="exactly zero: 3, 4, 5, 6, 7"):
        bundle = edgemp.freeze(model, {"states": ROWS})
    np.testing.assert_array_equal(masked_bundle(bundle)[0, 3:], range(5))


def test_tensordicts_in_and_out():
    expected = Model(Model.mlp)
    given = TensorDict({"joints": {"angle": ROWS[:, :3]}, "command": ROWS[:, 3:]}, batch_size=[len(ROWS)])
    nested = Model(lambda m, x: m.mlp(torch.cat([x["joints", "angle"], x.get("command")], -1)))
    assert_same(edgemp.freeze(nested, given), expected)
    for inputs in (ROWS, {"observation": ROWS}, TensorDict({"observation": ROWS}, batch_size=[len(ROWS)])):
        assert_same(edgemp.freeze(TensorDictModule(expected, ["observation"], ["action"]), inputs), expected)


def test_sparse_weights():
    model = Model(Model.mlp)
    model.fc2.weight = nn.Parameter(model.fc2.weight.detach().to_sparse())
    assert_same(edgemp.freeze(model, ROWS), Model(Model.mlp))
    assert model.fc2.weight.is_sparse


def test_branches_that_the_chosen_output_does_not_need_may_hold_anything():
    Step = namedtuple("Step", ["action", "mean", "log_probability"])

    def act(m, x):
        distribution = torch.distributions.Normal(m.mlp(x), m.drop(x)[:, :3].exp())
        action = distribution.sample()
        return Step(action, distribution.mean, distribution.log_prob(action).sum(1))

    assert_same(edgemp.freeze(Model(act), ROWS, output="mean"), Model(Model.mlp))
    with pytest.raises(edgemp.EdgempError, match=r"draws random numbers.*\['mean'\] can be frozen"):
        edgemp.freeze(Model(act), ROWS)
    with pytest.raises(edgemp.EdgempError, match=r"\['action', 'mean', 'log_probability'\]"):
        edgemp.freeze(Model(act), ROWS, output="mode")
    with pytest.raises(ValueError, match="scale"):  # PyTorch's validation is back on
        torch.distributions.Normal(0.0, -1.0)


def test_outputs_come_in_the_order_asked_for():
    model = models.STRUCTURES["two_heads"]()
    swapped = masked_bundle(edgemp.freeze(model, ROWS, output=["1", "0"]))
    np.testing.assert_allclose(swapped, np.roll(masked_model(model, ROWS), 3, axis=1), atol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_and_a_scripted_part():
    model = models.sequential()
    assert_same(edgemp.freeze(torch.compile(model, backend="eager"), ROWS), model)
    outer = nn.Sequential(torch.jit.script(models.sequential()), nn.Identity()).train()
    bundle = edgemp.freeze(outer, ROWS)
    assert list(sites(bundle).values()) == [0.2, 0.1]
    assert getattr(outer[0], "1").num_batches_tracked == 0
    assert outer[0].training and all(weight.requires_grad for weight in outer.parameters())
    assert_same(bundle, model)


class Policy(Model):
    def __init__(self):
        super().__init__(None)

    def forward(self):
        raise NotImplementedError

    def act(self, observation, role=""):
        return self.mlp(observation["state"])


def test_a_method_in_place_of_forward():
    assert_same(edgemp.freeze(Policy().act, {"state": ROWS}), Model(Model.mlp))
    assert sites(edgemp.freeze(Policy().mlp)) == {"drop": 0.25}


def test_a_factory_may_return_a_method_whose_module_takes_the_weights(tmp_path):
    trained = Model(Model.mlp)
    trained.fc2.weight.data *= 2
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "make.py").write_text("from tests.importers.models import Model\nbuild = lambda: Model(None).mlp")
    assert_same(edgemp.freeze(f"{tmp_path}/make.py:build", ROWS, weights=tmp_path / "weights.pt"), trained)


@pytest.mark.parametrize("forward", [Policy.forward, nn.Module.forward])
@pytest.mark.parametrize("inputs", [ROWS, {"state": ROWS}])
def test_without_a_forward_the_methods_are_named(forward, inputs):
    with pytest.raises(edgemp.EdgempError, match=r"no usable forward.*'act', 'mlp'"):
        edgemp.freeze(type("Agent", (Policy,), {"forward": forward})(), inputs)


def test_inputs_in_one_tuple():
    model = Model(lambda m, pair: m.mlp(torch.cat(pair, 1)))
    assert_same(edgemp.freeze(model, (ROWS[:, :3], ROWS[:, 3:])), Model(Model.mlp))
