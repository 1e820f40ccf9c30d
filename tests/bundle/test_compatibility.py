"""Bundles that a release saved must open whole in every later one.

Never rewrite an `.emp` file in tests/fixtures: a new format adds its own. The JSON beside each holds the float64
reference's results, and may change only to correct a wrong one.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import edgemp
from edgemp import reference
from edgemp.bundle.archive import FORMAT_VERSION
from edgemp.graph.activations import FUNCTIONS
from edgemp.graph.layers import Activation, Node
from edgemp.methods import Method
from tests.bundle import forgery

FIXTURES = Path(__file__).parents[1] / "fixtures"
every_fixture = pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.emp")), ids=lambda path: path.stem)


def stored(path):
    document = json.loads(path.with_suffix(".json").read_text())
    return np.array(document["rows"], np.float32), document["methods"]


def test_the_current_format_has_a_fixture_with_everything():
    bundle = edgemp.load(FIXTURES / f"v{FORMAT_VERSION}-complete.emp")
    kinds = {kind for kind in Node.__subclasses__() if kind.__module__ == Node.__module__}  # importers add their own
    assert {type(node) for node in bundle.network.nodes} == kinds
    assert {node.kind for node in bundle.network.every(Activation)} == set(FUNCTIONS)
    assert all(value is not None for value in [*vars(bundle).values(), *vars(bundle.calibration).values()])


@every_fixture
def test_it_opens_whole(path, tmp_path):
    edgemp.load(path).save(tmp_path / "again.emp")
    (manifest, values), (manifest_again, values_again) = forgery.parts(path), forgery.parts(tmp_path / "again.emp")
    assert manifest_again == manifest
    np.testing.assert_array_equal(values_again, values)


@every_fixture
def test_every_method_still_means_the_same(path):
    rows, methods = stored(path)
    for method, results in methods.items():
        expected = reference.expected(edgemp.load(path), rows, Method(method))
        for name, values in results.items():
            np.testing.assert_allclose(getattr(expected, name), values, rtol=1e-5, err_msg=f"{method} {name}")


@every_fixture
def test_it_predicts_the_stored_values(path):
    rows, methods = stored(path)
    predictor = edgemp.compile(edgemp.load(path), "skew")
    mean, variance = predictor(rows)
    np.testing.assert_allclose(mean, methods["skew"]["mean"], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(variance, methods["skew"]["variance"], rtol=5e-3)
    assert predictor.status(rows).tolist() == methods["skew"]["status"]
