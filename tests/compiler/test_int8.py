"""Int8 builds of each kind of network agree with the reference, in floats and in fixed point."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import edgemp
from edgemp import Status, reference
from edgemp.compiler.c.header import Header
from edgemp.compiler.instruction_sets import FIXED_POINT_IN_NUMBA
from edgemp.graph.dense import Weighted
from edgemp.graph.layers import Input, Recurrence
from edgemp.methods import Method
from edgemp.predictor import Predictor
from tests.compiler.test_agreement import assert_moments_agree
from tests.compiler.test_shared_weights import repeated
from tests.convolutional import image
from tests.networks import Layers, activation, bundle_of, dropout, every_integer_rule, guarded, in_int8, mlp
from tests.recurrent import Observer, drifting_run, stateful, windowed


def weight_types(network):
    own = {layer.values.dtype.name for layer in network.every(Weighted)}
    return own.union(*(weight_types(layer.cell) for layer in network.every(Recurrence)))


def test_fixed_point_neither_overflows_nor_underflows_for_inputs_of_any_size(build_header):
    """The build stops the process at a signed overflow, or at a shift that is out of range."""
    bundle = every_integer_rule()
    flags = "-O0", "-fsanitize=signed-integer-overflow,shift", "-fsanitize-undefined-trap-on-error"
    header = build_header(bundle, Method(), "soft_float", (*flags, "-DNET_PREDICT_ONLY"))
    x = np.float32(np.vstack([size * bundle.test_inputs for size in (0, 1e-30, 1e-3, 1, 30, 1e4, 1e12)]))
    mean, variance, _ = header.predict(x)
    assert_moments_agree(reference.expected(bundle, x, Method()), mean, variance)
    assert (variance > 0).all()
    unusable = np.float32([np.nan, -np.inf, 1e38])[:, None] * np.ones(bundle.inputs, np.float32)
    assert list(header.predict(unusable)[2]) == [Status.NOT_FINITE] * 3


@pytest.mark.parametrize(
    ("build", "instruction_set"),
    [(lambda: image(rows=6), "soft_float"), (lambda: windowed(Observer(nn.LSTM, head=0.1), 4), "scalar")],
    ids=["image", "window"],
)
def test_convolutions_and_cells_are_rounded_too(build, instruction_set, build_header):
    source = build()
    bundle, x = in_int8(source), source.test_inputs
    assert weight_types(bundle.network) == {"int8"}
    expected, unrounded = (reference.expected(each, x, Method()) for each in (bundle, source))
    assert np.median(np.abs(expected.mean - unrounded.mean) / unrounded.variance**0.5) < 0.05
    header = build_header(bundle, Method(), instruction_set, ("-O0", "-DNET_PREDICT_ONLY"))
    assert_moments_agree(expected, *header.predict(x)[:2])


def test_a_state_does_not_drift_in_fixed_point():
    source, run = stateful(Observer(head=0.1)), np.float32(drifting_run(2000))
    bundle = in_int8(source, run[:300])
    found = Predictor(bundle, Method("plain"), trial_on=FIXED_POINT_IN_NUMBA).unchecked(run, None, None)[0]
    right = reference.plain(source.network, run)
    assert np.std(found[-500:] - right[-500:]) < 0.03 * right.std(0).min()


def test_shared_weights_are_stored_once():
    rows = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    bundles = [in_int8(edgemp.freeze(repeated(times), rows), rows) for times in (2, 4)]
    twice, four_times = (Header(each, Method(), "scalar", predict_only=True).weight_bytes for each in bundles)
    assert four_times - twice < 64 * 64 / 4


def test_thin_factors_stand_for_the_squared_weights_and_are_saved(tmp_path):
    every_integer_rule().save(tmp_path / "net.emp")
    bundle = replace(edgemp.load(tmp_path / "net.emp"), refinement=None, guard=None, calibration=None)
    assert any("squares_in" in node.arrays for node in bundle.network.nodes)

    def without_factors(_, node):
        has_factors = "squares_in" in node.arrays
        return replace(node, squares_in=None, squares_out=None, square_scales=None) if has_factors else node

    exact = replace(bundle, network=bundle.network.rewritten(without_factors))
    found, right = (reference.expected(each, bundle.test_inputs, Method("diagonal")) for each in (bundle, exact))
    assert 0 < np.median(np.abs(np.sqrt(found.variance / right.variance) - 1)) < 0.02


def test_a_guard_sees_as_much_in_fixed_point_when_most_units_have_withered():
    """Weight decay leaves such units."""
    layers, sizes = Layers(), np.r_[np.ones(10), np.geomspace(1e-6, 1e-9, 22)]
    hidden = layers.dense(dropout(activation(layers.dense(Input(size=8), 32))), 32).scaled(sizes)
    output = layers.dense(dropout(activation(hidden)), 2)
    rows = np.random.default_rng(0).normal(size=(1500, 8)).astype(np.float32)
    bundle = edgemp.guard(in_int8(bundle_of(replace(output, weight=output.weight * sizes)), rows), rows)
    bundle, far = replace(bundle, guard=replace(bundle.guard, inputs=None)), 3 * rows[:200]
    found = Predictor(bundle, Method("plain"), trial_on=FIXED_POINT_IN_NUMBA).unchecked(far, None, None)[2]
    expected = reference.expected(bundle, far, Method("plain")).status
    assert np.mean(expected & Status.UNFAMILIAR > 0) > 0.1
    assert np.mean(found != expected) <= 0.01


def test_a_saved_guard_that_magnifies_small_units_keeps_them_in_floats(build_header):
    bundle = guarded(in_int8(mlp()))
    assert "multiply_fixed" in Header(bundle, Method(), "soft_float").text
    hidden = replace(bundle.guard.hidden, scale=np.geomspace(1, 1e3, len(bundle.guard.hidden.scale)))
    bundle = replace(bundle, guard=replace(bundle.guard, hidden=hidden))
    assert "multiply_fixed" not in Header(bundle, Method(), "soft_float").text
    found = build_header(bundle, Method(), "soft_float").predict(bundle.test_inputs)
    assert_moments_agree(reference.expected(bundle, bundle.test_inputs, Method()), *found[:2])
