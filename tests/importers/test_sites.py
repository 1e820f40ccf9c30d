"""Dropout is never lost or invented."""

import numpy as np
import pytest
from torch import nn

import edgemp
from edgemp.graph.layers import Dropout
from tests.importers import models
from tests.importers.models import ROWS, Model, assert_same, sites

DECLARED = "only if it was trained with"


def without_dropout():
    return Model(Model.mlp, drop=nn.Identity())


@pytest.mark.parametrize("model", [without_dropout(), Model(Model.mlp, drop=nn.Dropout(0))])
def test_no_dropout_is_refused_with_the_ways_on(model):
    with pytest.raises(edgemp.EdgempError, match=r"(?s)Export again.*before:fc2=0.2.*--allow-deterministic"):
        edgemp.freeze(model, ROWS)
    assert sites(edgemp.freeze(model, ROWS, allow_deterministic=True)) == {}


def test_frozen_sensor_noise_is_a_way_on():
    with pytest.warns(UserWarning, match="sensor noise alone"):
        bundle = edgemp.freeze(without_dropout(), ROWS, input_variance=0.25)
    assert bundle.input_variance.tolist() == [0.25] * 4
    with pytest.raises(edgemp.EdgempError, match="No dropout"):
        edgemp.freeze(without_dropout(), ROWS, input_variance=np.zeros(4))


@pytest.mark.parametrize(
    ("site", "forward"),
    [
        ("before:fc2", Model.mlp),
        ("after:tanh", Model.mlp),
        ("after:fc1", lambda m, x: m.fc2(m.drop(m.fc1(x)).tanh())),
        ("before:fc1", lambda m, x: m.fc2(m.fc1(m.drop(x)).tanh())),
    ],
)
def test_a_declared_site_lands_on_the_side_asked_for(site, forward):
    with pytest.warns(UserWarning, match=DECLARED):
        bundle = edgemp.freeze(without_dropout(), ROWS, dropout={site: 0.25})
    assert_same(bundle, Model(forward))
    assert [(node.name, node.declared) for node in bundle.network.every(Dropout)] == [(site, True)]


@pytest.mark.parametrize(("site", "position"), [("after:0", 1), ("before:1", 1), ("after:1", 2)])
def test_a_site_beside_batch_norm_stays_outside_it(site, position):
    model = nn.Sequential(nn.Linear(4, 6, bias=False), models.trained_batch_norm(6), nn.Linear(6, 2))
    with pytest.warns(UserWarning, match=DECLARED):
        bundle = edgemp.freeze(model, ROWS, dropout={site: 0.25})
    assert_same(bundle, model.insert(position, nn.Dropout(0.25)))


@pytest.mark.parametrize("site", ["after:1", "before:2"])
@pytest.mark.parametrize("activation", [nn.SELU(), nn.Softplus(beta=2), nn.LogSigmoid()])
def test_a_site_between_a_scaled_activation_and_batch_norm(activation, site):
    model = nn.Sequential(nn.Linear(4, 6), activation, models.trained_batch_norm(6), nn.Linear(6, 2))
    with pytest.warns(UserWarning, match=DECLARED):
        bundle = edgemp.freeze(model, ROWS, dropout={site: 0.25})
    assert_same(bundle, model.insert(2, nn.Dropout(0.25)))


def test_uses_are_numbered_by_call_and_not_by_output():
    model = Model(lambda m, x: (m.drop(x), m.mlp(x))[::-1])
    with pytest.warns(UserWarning, match="exactly zero: 0, 1, 2"):
        bundle = edgemp.freeze(model, ROWS, dropout={"drop#2": 0})
    assert [site.source for site in bundle.network.every(Dropout)] == [bundle.network.input]


def test_rates_are_changed_and_switched_off():
    bundle = edgemp.freeze(models.sequential(), ROWS, dropout={"3": 0.5})
    assert [(node.rate, node.declared) for node in bundle.network.every(Dropout)] == [(0.5, True), (0.1, False)]
    assert sites(edgemp.freeze(models.sequential(), ROWS, dropout={"3": 0})) == {"6": 0.1}
    assert sites(edgemp.freeze(Model(Model.mlp, drop=nn.Dropout(0)), ROWS, dropout={"drop": 0.1})) == {"drop": 0.1}


def test_a_shared_module_is_named_whole_or_by_use():
    model = models.STRUCTURES["shared_dropout"]()
    assert sites(edgemp.freeze(model, ROWS, dropout={"drop": 0.1})) == {"drop#1": 0.1, "drop#2": 0.1}
    assert sites(edgemp.freeze(model, ROWS, dropout={"drop#2": 0.1})) == {"drop#1": 0.25, "drop#2": 0.1}


@pytest.mark.parametrize(
    ("dropout", "message"),
    [
        ({"fc2": 0.1}, "no dropout site 'fc2'. Its sites: drop.*fc1, tanh, fc2"),
        ({"before:fc9": 0.1}, "no dropout site"),
        ({"before:fc2": 0.1}, "already dropout.*'drop'"),
        ({"drop": 1}, "from 0 to below 1"),
        ({"drop": float("nan")}, "from 0 to below 1"),
        ({"drop": "0.1"}, "from 0 to below 1"),
        (0.1, "map sites to rates"),
    ],
)
def test_bad_declarations(dropout, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(Model(Model.mlp), ROWS, dropout=dropout)


def test_one_place_cannot_be_declared_from_both_sides():
    with pytest.raises(edgemp.EdgempError, match="same place"):
        edgemp.freeze(without_dropout(), ROWS, dropout={"after:tanh": 0.1, "before:fc2": 0.1})


@pytest.mark.parametrize("options", [{}, {"output_scaler": (1, 2)}])
def test_an_output_that_no_dropout_reaches_is_named(options):
    model = Model(lambda m, x: (m.mlp(x), x[:, 0]))
    with pytest.warns(UserWarning, match="exactly zero: echo"):
        edgemp.freeze(model, ROWS, output_names=["a", "b", "c", "echo"], **options)
