import pickle
from dataclasses import replace

import numpy as np
import pytest

import edgemp
from edgemp import EdgempError, reference
from edgemp.graph.layers import MAX_NODES, Input
from edgemp.methods import Method
from tests import networks
from tests.bundle import forgery


def test_a_loaded_bundle_is_the_one_that_was_saved(bundle, saved):
    loaded = edgemp.load(saved)
    assert (loaded.name, loaded.input_names, loaded.output_names) == ("net", tuple("abcdef"), tuple("vwxyz"))
    before, after = (reference.expected(each, bundle.test_inputs, Method()) for each in (bundle, loaded))
    np.testing.assert_array_equal(after.mean, before.mean)
    np.testing.assert_array_equal(after.covariance, before.covariance)


@pytest.mark.parametrize("name", ['a "quoted"\nname */ <script>', "角度", "\udcff"])
def test_any_name_survives(bundle, saved, name):
    replace(bundle, name=name).save(saved)
    assert edgemp.load(saved).name == name


def test_the_deepest_network_saves_and_pickles(saved):
    node = Input(size=1)
    for _ in range(MAX_NODES - 1):
        node = networks.activation(node)
    deep = networks.bundle_of(node)
    deep.save(saved)
    assert edgemp.load(saved).sha256 == pickle.loads(pickle.dumps(deep)).sha256 == deep.sha256


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"name": ""}, "name must be text"),
        ({"input_names": list("abc")}, "6 different names"),
        ({"output_names": list("vvxyz")}, "5 different names"),
        ({"input_variance": [-1] * 6}, "negative"),
        ({"input_variance": [1]}, "shape"),
        ({"test_inputs": np.zeros((257, 6))}, "at most 256"),
        ({"test_outputs": np.full((8, 5), np.nan)}, "not finite"),
        ({"calibration": networks.calibrated(networks.mlp()).calibration}, "does not fit"),
    ],
)
def test_parts_that_do_not_fit_are_refused(bundle, change, reason):
    with pytest.raises(EdgempError, match=reason):
        replace(bundle, **change)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused_despite_a_right_hash(bundle, saved, value):
    manifest, values = forgery.parts(saved)
    values[values == bundle.network.nodes[2].weight[0, 0]] = value
    with pytest.raises(EdgempError, match=r"weight of Dense.*not finite"):
        edgemp.load(forgery.write(saved, manifest, values))


@pytest.mark.parametrize(
    ("operation", "change", "reason"),
    [
        ("dropout", {"rate": 1}, "rate is 1"),
        ("dropout", {"operation": "attention"}, "attention"),
        ("dropout", {"sources": [3]}, "not a valid bundle"),  # itself
        ("dropout", {"sources": [-1]}, "not a valid bundle"),
        ("activation", {"kind": "abort()"}, "no activation"),
        ("slice", {"start": True}, "not inside"),
        ("slice", {"\x1b[2J" * 1_000: 0}, "has no key"),
    ],
)
def test_an_impossible_layer_is_refused_despite_a_right_hash(saved, operation, change, reason):
    manifest, values = forgery.parts(saved)
    forgery.first_node(manifest, operation).update(change)
    with pytest.raises(EdgempError, match=reason) as refusal:
        edgemp.load(forgery.write(saved, manifest, values))
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 1_000
