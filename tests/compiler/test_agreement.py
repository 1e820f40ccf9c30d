"""Numba, C and the reference agree on seeded random graphs."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import edgemp
from edgemp import reference
from edgemp.compiler import instruction_sets
from edgemp.graph.layers import Softmax
from edgemp.methods import METHODS, Method
from tests.networks import (
    bundle_of,
    calibrated,
    ensemble,
    every_formula,
    every_layer,
    guarded,
    in_int8,
    mlp,
    random_graph,
    refined,
)

PORTABLE_SETS = ["scalar", "helium", "neon", "vector128", "soft_float"]


def sensor_noise(width):
    factor = 0.05 * np.random.default_rng(2).normal(size=(width, width))
    return np.float32(factor @ factor.T)


def assert_moments_agree(expected, mean, variance):
    np.testing.assert_array_less(np.abs(mean - expected.mean), expected.mean_tolerance + 1e-30)
    if np.isposinf(expected.variance).all():  # `plain` knows no variance.
        assert np.isposinf(variance).all()
    else:
        np.testing.assert_array_less(np.abs(variance**0.5 - expected.variance**0.5), expected.std_tolerance + 1e-30)


def assert_linearization_agrees(expected, mean, covariance, jacobian):
    variance = np.diagonal(covariance, 0, 1, 2)
    assert_moments_agree(expected, mean, variance)
    np.testing.assert_allclose(jacobian, expected.jacobian, atol=0.005 * np.abs(expected.jacobian).max() + 1e-6)
    if np.isposinf(variance).all():
        return
    size = variance.max(1)[:, None, None] + 1e-9
    np.testing.assert_allclose(covariance / size, expected.covariance / size, atol=0.01)
    assert np.array_equal(covariance, covariance.swapaxes(1, 2))
    assert np.linalg.eigvalsh(covariance.astype(float) / size).min() > -1e-6


def assert_all_agree(bundle, method, header):
    x, noise = np.vstack([bundle.test_inputs, 3 * bundle.test_inputs]), sensor_noise(bundle.inputs)
    predictor = edgemp.compile(bundle, method.name, samples=method.samples, seed=method.seed)
    clean, noisy = reference.expected(bundle, x, method), reference.expected(bundle, x, method, noise)
    assert_moments_agree(clean, *predictor(x))
    assert_moments_agree(clean, *header.predict(x)[:2])
    assert np.array_equal(header.predict(x)[2], clean.status)
    assert np.array_equal(predictor.status(x), clean.status)
    for expected, given in ((clean, None), (noisy, noise)):
        assert_linearization_agrees(expected, *predictor.linearize(x, input_covariance=given))
        assert_linearization_agrees(expected, *header.linearize(x, given)[:3])
    assert header.library.selftest() == 0


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, build_header):
    bundle, method = random_graph(seed), Method([*METHODS, "skew", "skew"][seed % 7], samples=7 + seed, seed=seed)
    if seed % 7 in (1, 3, 4) or seed in (0, 9):
        bundle = edgemp.quantize(bundle, to="float16") if seed in (3, 4, 11) else in_int8(bundle)
    if seed % 4 == 1:
        bundle = replace(bundle, input_variance=np.linspace(0.01, 0.02, bundle.inputs))
    if seed % 5 < 3:
        bundle = refined(bundle)
    if seed % 3 != 1:
        bundle = guarded(bundle)
    if seed % 3 == 2:
        bundle = calibrated(bundle, variance_heads=[(0, bundle.outputs - 1)][: bundle.outputs - 1], monitor_limit=2.5)
    # Each set meets refined and unrefined graphs. The host's is optimised, so that it takes its fused multiply-adds.
    sets = [instruction_sets.host_instruction_set().name, *PORTABLE_SETS]
    chosen = seed % len(sets)
    flags = ("-O1", "-march=native") if chosen < 2 else ("-O0",)
    assert_all_agree(bundle, method, build_header(bundle, method, sets[chosen], flags))


@pytest.mark.parametrize(("method", "instruction_set"), [("diagonal", "neon"), ("mc", "scalar")])
def test_an_ensemble_of_unlike_members(method, instruction_set, build_header):
    bundle = ensemble(mlp((5, 9, 3)), mlp((5, 7, 3), rate=0, seed=1), mlp((5, 9, 3), seed=2))
    bundle = calibrated(guarded(refined(bundle)))
    assert_all_agree(bundle, Method(method), build_header(bundle, Method(method), instruction_set))


def test_wide_classifiers_of_unlike_widths_make_an_ensemble():
    bundle = ensemble(*(bundle_of(Softmax(sources=(mlp((3, width, 70)).network.output,))) for width in (4, 6)))
    x = bundle.test_inputs
    assert_moments_agree(reference.expected(bundle, x, Method()), *edgemp.compile(bundle)(x))


@pytest.mark.parametrize(("outputs", "instruction_set"), [(11, "scalar"), (5, "helium")])
def test_a_covariance_that_its_tiles_do_not_divide_has_each_term_once(outputs, instruction_set, build_header):
    bundle = mlp((6, outputs), input_rate=0.2)
    x, weight = bundle.test_inputs, bundle.network.output.weight
    covariance = build_header(bundle, Method("adjoint"), instruction_set).linearize(x)[1]
    np.testing.assert_allclose(covariance, np.einsum("ik,nk,jk->nij", weight, x**2 / 4, weight), atol=1e-5)


@pytest.mark.parametrize("build", [every_layer, every_formula])
def test_every_layer(build, build_header):
    bundle = refined(build())
    assert_all_agree(bundle, Method(), build_header(bundle, Method()))


@pytest.mark.parametrize("lanes_from", ["avx512", "neon"])
def test_numba_with_another_cpus_vector_width(lanes_from, build_header, monkeypatch):
    """LLVM splits or joins the vectors to suit this CPU, so the tiling and padding are those of the other."""
    other = replace(instruction_sets.INSTRUCTION_SETS[lanes_from], x86=False)
    monkeypatch.setattr("edgemp.predictor.calls.host_instruction_set", lambda: other)
    bundle = mlp((7, 210, 50, 35), input_rate=0.05)
    assert_all_agree(bundle, Method(), build_header(bundle, Method()))


@pytest.mark.parametrize("instruction_set", ["scalar", "host"])
@pytest.mark.parametrize("compiler", [["gcc"], [sys.executable, "-m", "ziglang", "cc"]], ids=["gcc", "current clang"])
def test_fast_math_changes_neither_results_nor_the_fail_safe(build_header, compiler, instruction_set):
    chosen = instruction_sets.host_instruction_set().name if instruction_set == "host" else instruction_set
    bundle = every_layer() if (compiler, instruction_set) == (["gcc"], "scalar") else mlp((6, 9, 9, 2), "silu")
    header = build_header(bundle, Method(), chosen, flags=("-O2", "-ffast-math"), compiler=compiler)
    assert header.library.selftest() == 0
    rows = [[np.nan] * 6, [0] * 5 + [np.inf], [3e38] * 6]
    (mean, variance, status), (_, covariance, jacobian, linear_status) = header.predict(rows), header.linearize(rows)
    assert {*status, *linear_status} == {edgemp.Status.NOT_FINITE}
    assert np.isnan(mean).all() and np.isnan(jacobian).all()
    assert np.isposinf(variance).all() and np.isposinf(covariance[:, 0, 0]).all()
