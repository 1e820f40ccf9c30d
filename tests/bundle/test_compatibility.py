"""Bundles that a release saved must open whole in every later one.

Never rewrite an `.emp` file in tests/fixtures: a new format adds its own. The JSON beside each holds the float64
reference's results, and may change only to correct a wrong one.
"""

import json
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import edgemp
from edgemp import reference
from edgemp.bundle import format, migration
from edgemp.graph import features, guarded_layer, operations
from edgemp.graph.activations import FUNCTIONS
from edgemp.graph.layers import Formula, Layer
from edgemp.methods import Method
from tests.bundle import forgery

FIXTURES = Path(__file__).parents[1] / "fixtures"
every_fixture = pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.emp")), ids=lambda path: path.stem)


def stored(path):
    document = json.loads(path.with_suffix(".json").read_text())
    return np.array(document["rows"], np.float32), document["methods"]


def test_the_format_spells_out_every_layer_activation_and_field():
    records = dict(format.LAYERS.values()) | format.PARTS | {edgemp.Bundle: format.BUNDLE}
    assert set(get_args(Layer)) - {Formula} <= set(records)
    assert set(format.OPERATIONS) == set(operations.FUNCTIONS)
    assert set(format.ACTIVATIONS) == set(FUNCTIONS)
    for kind, record in records.items():
        held = {field.name for field in fields(kind) if field.init or kind is edgemp.Bundle} - {"sources"}
        saved = {key.field or name for name, key in record.keys.items() if key.until == format.NEWEST_VERSION}
        assert held == saved, kind


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_version_has_a_fixture_with_all_that_it_brought(version):
    manifests = [forgery.parts(path)[0] for path in FIXTURES.glob(f"v{version}-*.emp")]
    records = [*(record for _, record in format.LAYERS.values()), *format.PARTS.values(), format.BUNDLE]
    words = {name for record in records for name, key in record.keys.items() if max(key.since, record.since) == version}
    words |= {operation for operation, (_, record) in format.LAYERS.items() if record.since == version}
    words |= {kind for kind, since in (format.ACTIVATIONS | format.OPERATIONS).items() if since == version}
    assert {manifest["version"] for manifest in manifests} == {version}
    assert words <= set(re.findall(r'"(\w+)"(?!: null)', json.dumps(manifests)))


@every_fixture
def test_it_opens_whole(path, tmp_path):
    edgemp.load(path).save(tmp_path / "again.emp")
    (manifest, values), (manifest_again, values_again) = forgery.parts(path), forgery.parts(tmp_path / "again.emp")
    assert manifest_again["version"] == format.NEWEST_VERSION
    first_hash = manifest["contents"].get("earlier_sha256") or manifest["sha256"]
    assert edgemp.load(path).sha256 == edgemp.load(tmp_path / "again.emp").sha256 == first_hash
    # Version 2 stored the input range twice, so only the distinct values are compared.
    np.testing.assert_array_equal(np.unique(values_again), np.unique(values))


@every_fixture
def test_a_changed_bundle_gets_a_new_hash(path):
    bundle = edgemp.load(path)
    assert replace(bundle, method="diagonal").sha256 != bundle.sha256


def test_saved_fits_read_what_they_were_fitted_to_whatever_a_new_fit_would_choose(monkeypatch):
    monkeypatch.setattr(guarded_layer, "chosen", lambda trunk: (0, 1))
    monkeypatch.setattr(features, "_chosen", lambda *_: features.Reads((), (), False))
    test_every_method_still_means_the_same(FIXTURES / "v2-steps.emp")


@every_fixture
def test_every_method_still_means_the_same(path):
    rows, methods = stored(path)
    for method, results in methods.items():
        expected = reference.expected(edgemp.load(path), rows, Method(method))
        if method == "plain":
            assert np.isinf(expected.variance).all()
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


def test_an_old_bundle_that_was_frozen_without_rows_is_known_by_its_draws():
    draws = np.float32(np.random.default_rng(0).normal(size=(16, 7)))
    unfitted = dict.fromkeys(["guard", "calibration", "refinement"])
    for rows, are_made_up in ((np.vstack([draws, draws + 1]), True), (draws[::-1], False)):
        assert migration.from_version_2(unfitted | {"test_inputs": rows})["made_up_rows"] == are_made_up
