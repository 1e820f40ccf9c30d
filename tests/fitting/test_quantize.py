from dataclasses import replace

import numpy as np
import pytest

import edgemp
from edgemp import EdgempError, Status, reference
from edgemp.compiler.c.header import Header
from edgemp.compiler.instruction_sets import FIXED_POINT_IN_NUMBA
from edgemp.compiler.plan.steps import WIDEST_INTEGER_PRODUCT
from edgemp.fitting.quantization.layers import Quantizer
from edgemp.graph.layers import Dense, Input, QuantizedDense
from edgemp.harness import verify
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.report.devices import verification_json
from tests.networks import (
    Layers,
    activation,
    bundle_of,
    calibrated,
    dropout,
    every_formula,
    every_layer,
    in_int8,
    mlp,
    op,
)

ROWS = np.random.default_rng(3).normal(size=(400, 12)).astype(np.float32)
WIDTHS = (12, 40, 40, 3)


def moved(before, after, rows):
    """The means in stds, and the stds as a share of themselves, by their medians."""
    old, new = (reference.expected(bundle, rows, Method()) for bundle in (before, after))
    std = np.sqrt(old.variance)
    return np.median(np.abs(new.mean - old.mean) / std), np.median(np.abs(np.sqrt(new.variance) / std - 1))


def with_layers(bundle, change):
    network = bundle.network.rewritten(
        lambda old, node: change(bundle.network.every(Dense).index(old), node) if isinstance(old, Dense) else node
    )
    return replace(bundle, network=network)


@pytest.mark.parametrize("build", [lambda: mlp(WIDTHS, "tanh", input_rate=0.05), every_layer, every_formula])
def test_means_and_stds_hardly_move(build):
    bundle = build()
    quantizer = Quantizer(bundle.network, bundle.test_inputs)
    for in_float16, most in (([], 0.03), (quantizer.layers, 0.001)):
        small = replace(bundle, network=quantizer.network(in_float16))
        assert 0 < max(moved(bundle, small, bundle.test_inputs)) < most


def test_raw_readings_and_unlike_hidden_units_round_as_well_as_standard_ones():
    units, gains = np.logspace(-5, 5, 12), np.logspace(-3, 3, 40)

    def in_other_units(index, dense):
        if index == 0:
            return replace(dense, weight=dense.weight / units, bias=dense.bias - 50 * dense.weight.sum(1)).scaled(gains)
        return replace(dense, weight=dense.weight / gains) if index == 1 else dense.scaled(np.full(dense.width, 1e-7))

    standard, raw_rows = mlp(WIDTHS), (ROWS + 50) * units
    raw = with_layers(standard, in_other_units)
    usual = moved(standard, in_int8(standard, ROWS[32:]), ROWS[:32])
    assert max(moved(raw, in_int8(raw, raw_rows[32:]), raw_rows[:32])) < 2 * max(usual)


def test_an_input_that_never_moved_keeps_its_slope():
    bundle, still = mlp(WIDTHS), ROWS * (np.arange(12) != 4)
    small = in_int8(bundle, still)
    before, after = (reference.expected(each, ROWS[:8], Method()).jacobian[..., 4] for each in (bundle, small))
    np.testing.assert_allclose(after, before, atol=0.05 * np.abs(before).max())


def test_a_large_angle_that_is_only_picked_out_stays_exact():
    picked = Dense(sources=(Input(size=3),), weight=np.eye(3)[[2, 0]], bias=np.zeros(2))
    bundle, x = bundle_of(Layers().dense(activation(picked, "sin"), 2)), np.float32([0.3, 5, 1000.1])
    mean = edgemp.compile(in_int8(bundle), "plain")(x)[0]
    np.testing.assert_allclose(mean, reference.plain(bundle.network, x), atol=0.002)


def test_carrying_errors_helps_on_correlated_inputs_and_keeps_zeros():
    rows = ROWS[:, :3] @ np.random.default_rng(0).normal(size=(3, 12))
    layer = Layers().dense(Input(size=12), 200)
    layer = replace(layer, weight=layer.weight * (np.arange(200)[:, None] % 12 != np.arange(12)))
    bundle = bundle_of(layer)
    carried, plain = (Quantizer(bundle.network, given).network() for given in (rows, rows.mean(0)[None]))
    errors = [np.std(reference.plain(each, rows) - reference.plain(bundle.network, rows)) for each in (carried, plain)]
    assert errors[0] < 0.8 * errors[1]
    assert not carried.output.weight[layer.weight == 0].any()


@pytest.mark.parametrize(("to", "share"), [("int8", 0.3), ("float16", 0.55)])
def test_the_weights_are_small_in_the_bundle_and_in_flash(to, share, tmp_path):
    bundle = mlp((64, 200, 200, 4), rate=0, input_variance=np.full(64, 0.01))
    bundles = [bundle, in_int8(bundle) if to == "int8" else edgemp.quantize(bundle, to=to)]
    for index, each in enumerate(bundles):
        each.save(tmp_path / str(index))
    assert (tmp_path / "1").stat().st_size < share * (tmp_path / "0").stat().st_size
    assert edgemp.load(tmp_path / "1").sha256 == bundles[1].sha256
    flash = [Header(each, Method(), "scalar").weight_bytes for each in bundles]
    assert flash[1] < share * flash[0]


def small_difference(size):
    """Return a bundle and rows for which the results are a difference of this size between two large terms."""
    rng, rows = np.random.default_rng(0), np.float32(ROWS[:, :1] * [1, 1, 0] + ROWS[:, 1:2] * [0, 0, size])
    weight = rng.uniform(1, 2, (30, 1)) * [1, -1, 0] + rng.normal(size=(30, 3)) * [size, 0, 1]
    return bundle_of(Dense(name="fragile", sources=(Input(size=3),), weight=weight, bias=np.zeros(30))), rows


def test_a_layer_that_int8_cannot_hold_stays_in_float16_and_is_named():
    with pytest.warns(UserWarning, match="Int8 cannot hold .*'fragile'"):
        assert edgemp.quantize(*small_difference(0.1)).network.precision == "float16"


def test_a_model_that_float16_cannot_hold_is_refused():
    with pytest.raises(EdgempError, match="does not survive rounding"):
        edgemp.quantize(*small_difference(1e-4))


def test_an_input_that_the_model_ignores_takes_no_bits():
    bundle = with_layers(
        mlp(WIDTHS), lambda index, dense: dense if index else replace(dense, weight=dense.weight * (np.arange(12) > 0))
    )
    log = np.c_[100.0 * np.arange(len(ROWS)), ROWS[:, 1:]]
    later = np.float32(log[:32] + 1e9 * np.eye(12)[0])
    expected = reference.expected(bundle, later, Method())
    mean, variance = edgemp.compile(in_int8(bundle, log))(later)
    assert np.median(np.abs(mean - expected.mean) / expected.variance**0.5) < 0.03
    np.testing.assert_allclose(variance, expected.variance, rtol=0.1)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_sensors_of_very_different_noise_both_keep_their_variance(is_frozen):
    """Two joints have a small network each. They share their inputs, but for a loud one that only the first reads."""

    def apart(index, dense):
        is_first, reads_first = (np.arange(size) < size // 2 for size in dense.weight.shape)
        is_read = is_first[:, None] | (np.arange(4) != 1) if len(reads_first) == 4 else is_first[:, None] == reads_first
        return replace(dense, weight=dense.weight * is_read)

    bundle = with_layers(mlp((4, 16, 2), "tanh", rate=0, input_variance=[1e-9, 1e-2, 1e-9, 1e-9]), apart)
    with pytest.warns(UserWarning, match="kept in float16"):
        small = edgemp.quantize(bundle if is_frozen else replace(bundle, input_variance=None), ROWS[:, :4])
    expected = reference.expected(bundle, ROWS[:32, :4], Method("diagonal"))
    _, variance = Predictor(small, Method("diagonal"))(ROWS[:32, :4], input_variance=bundle.input_variance)
    np.testing.assert_allclose(variance, expected.variance, rtol=0.1)


@pytest.mark.parametrize(
    ("bundle", "arguments", "cause"),
    [
        (mlp(), {"to": "int4"}, "int8 or float16, not to 'int4'"),
        (mlp(), {"inputs": ROWS}, "rows of 5 values"),
        (mlp(), {"inputs": [[np.nan] * 5]}, "input column 0 is nan"),
        (mlp(), {"inputs": np.ones((50, 5))}, "rows that differ"),
        (mlp(made_up_rows=True), {}, "needs typical inputs"),
        (mlp(kind="exp"), {"inputs": [[1e4] * 5, [-1e4] * 5]}, "infinite or undefined"),
        (in_int8(mlp()), {}, "int8 already"),
        (calibrated(mlp()), {}, "order of the steps is quantize, refine"),
    ],
)
def test_refusals(bundle, arguments, cause):
    with pytest.raises(EdgempError, match=cause):
        edgemp.quantize(bundle, **arguments)


@pytest.mark.parametrize("width", [WIDEST_INTEGER_PRODUCT, WIDEST_INTEGER_PRODUCT + 1])
@pytest.mark.parametrize("instruction_set", [None, FIXED_POINT_IN_NUMBA], ids=["host", "fixed point"])
def test_no_sum_overflows_when_every_term_is_the_largest(width, instruction_set):
    def extreme(source, outputs):
        values = np.full((outputs, source.width), 127, np.int8)
        return QuantizedDense(
            sources=(source,), values=values, scales=np.full(outputs, 1 / 127), bias=np.zeros(outputs)
        )

    hidden = dropout(activation(extreme(dropout(extreme(Input(size=1), width)), 9), "leaky_relu"))
    wide = dropout(activation(extreme(hidden, width), "leaky_relu"))
    bundle, x = bundle_of(extreme(wide, 2)), np.float32([[1], [-1e6], [1e-12], [0]])
    predictor, expected = Predictor(bundle, Method(), 1, instruction_set), reference.expected(bundle, x, Method())
    mean, variance = predictor(x)
    np.testing.assert_allclose(mean, expected.mean, rtol=2e-3, atol=1e-20)
    np.testing.assert_allclose(variance, expected.variance, rtol=0.03, atol=1e-20)
    assert list(predictor.status([[np.nan], [np.inf], [3e38], [1e20]])) == [Status.NOT_FINITE] * 4


def test_a_variance_is_not_lost_beside_a_far_larger_one():
    layer = QuantizedDense(sources=(Input(size=2),), values=np.eye(2, dtype=np.int8), scales=[1, 1], bias=[0, 0])
    bundle = bundle_of(layer, input_variance=[1, 1e-9])
    assert 1e-9 <= edgemp.compile(bundle, "diagonal")([0, 0])[1][1] < 1e-4


def test_verify_tells_the_source_model_apart_from_the_reference():
    bundle = mlp((12, 140, 130, 3))
    found = verification_json(verify(in_int8(bundle), methods=["plain", "skew"]))
    assert found["passed"]
    assert 1e-4 < found["source_distance"]["median"] < found["source_distance"]["max"] < 0.1
    assert "4.0% of itself" in found["tolerances"]


@pytest.mark.parametrize("seed", range(4))
def test_a_weighted_sum_of_squares_stays_positive(seed):
    weight = np.random.default_rng(seed).uniform(0.1, 1, (1, 12))
    total = Dense(sources=(activation(Input(size=12), "square"),), weight=weight, bias=np.zeros(1))
    small = in_int8(bundle_of(op("sqrt", total)), ROWS)
    assert reference.plain(small.network, np.zeros((1, 12))) == 0
