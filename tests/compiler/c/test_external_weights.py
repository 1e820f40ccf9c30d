"""Firmware that is built once, and is given its weights at run time."""

import ctypes
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from edgemp import Status, reference
from edgemp.compiler.c.header import Header
from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.graph.layers import Activation, Dense
from edgemp.methods import Method
from tests import networks
from tests.compiler.c.support import M4F, STRICT, run
from tests.networks import calibrated, every_layer

METHOD = Method("diagonal")
mlp = partial(networks.mlp, kind="leaky_relu")
FIRST, RETRAINED = calibrated(mlp()), calibrated(mlp(seed=1, name="second try", rows=2), variance_limit=1e5)


def header_of(bundle, method=METHOD, instruction_set=None, name=None):
    return Header(bundle, method, instruction_set or host_instruction_set().name, name, external_weights=True)


def block(bundle, method=METHOD):
    return np.frombuffer(header_of(bundle, method).weights(), np.uint8).copy()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("external")
    for name, text in zip(("net.h", "net.c"), header_of(FIRST).library(), strict=True):
        (folder / name).write_text(text)
    run(folder, "gcc", "-std=c99", *STRICT, "-shared", "-fPIC", "net.c", "-o", "net.so", "-lm")
    loaded = ctypes.CDLL(folder / "net.so")
    loaded.net_sha256.restype, loaded.net_conformal_factors.restype = ctypes.c_char_p, ctypes.POINTER(ctypes.c_float)
    return loaded


@pytest.fixture
def work():
    return np.zeros(10_000).ctypes


def bind(library, work, weights):
    return library.net_bind(work, weights.ctypes, ctypes.c_size_t(len(weights)))


def predict(library, work, rows):
    mean, variance = np.zeros((2, len(rows), 3), np.float32)
    return library.net_predict_batch(len(rows), rows.ctypes, mean.ctypes, variance.ctypes, None, work), mean, variance


def assert_fails_safe(library, work):
    status, mean, variance = predict(library, work, np.zeros((13, 5), np.float32))
    assert status == Status.NOT_FINITE and np.isnan(mean).all() and np.isposinf(variance).all()
    covariance, jacobian = np.ones((3, 3), np.float32), np.ones((3, 5), np.float32)
    results = mean.ctypes, covariance.ctypes, jacobian.ctypes
    assert library.net_linearize(FIRST.test_inputs.ctypes, None, *results, work) == Status.NOT_FINITE
    assert np.array_equal(covariance, np.diag([np.inf] * 3)) and np.isnan(jacobian).all()
    assert library.net_selftest(work) and not library.net_sha256(work) and not library.net_conformal_factors(work)


def test_a_retrained_model_runs_and_tests_itself(library, work):
    rows, weights = np.tile(FIRST.test_inputs, (2, 1)), np.append(block(RETRAINED), np.uint8([255] * 9))
    assert bind(library, work, weights) == 0 == library.net_selftest(work)
    expected, (status, mean, variance) = reference.expected(RETRAINED, rows, METHOD), predict(library, work, rows)
    assert status == 0
    np.testing.assert_allclose(mean, expected.mean, atol=1e-3)
    np.testing.assert_allclose(variance, expected.variance, rtol=0.01)
    assert library.net_sha256(work).decode() == RETRAINED.sha256
    assert library.net_conformal_factors(work)[:3] == pytest.approx([1.6] * 3)
    weights[20] ^= 1
    assert library.net_selftest(work) == 1


def test_a_zeroed_workspace_fails_safe(library, work):
    assert_fails_safe(library, work)


def test_any_damage_is_refused_and_unbinds(library, work):
    weights = block(FIRST)
    for at in range(len(weights)):
        weights[at] ^= 0x80
        assert bind(library, work, weights) == (2 if 4 <= at < 12 else 3)
        weights[at] ^= 0x80
    misaligned = np.append(np.uint8(0), weights)[1:]
    assert [bind(library, work, each) for each in (weights, weights[:-1], weights[:3], misaligned)] == [0, 3, 1, 1]
    assert library.net_bind(work, None, ctypes.c_size_t(len(weights))) == 1
    assert_fails_safe(library, work)


@pytest.mark.parametrize(
    ("bundle", "method"),
    [
        (calibrated(mlp((5, 12, 10, 3))), METHOD),
        (calibrated(mlp(rate=0.2)), METHOD),
        (calibrated(mlp(kind="relu")), METHOD),
        (calibrated(mlp(), variance_heads=[(0, 1)]), METHOD),
        (mlp(), METHOD),
        (FIRST, Method("adjoint")),
        (replace(FIRST, input_names=tuple("abcde")), METHOD),
    ],
    ids=["width", "rate", "activation", "variance head", "steps", "method", "names"],
)
def test_weights_for_other_code_are_refused(library, work, bundle, method):
    assert bind(library, work, block(bundle, method)) == 2


@pytest.mark.parametrize(("field", "names"), [("input_names", "abcde"), ("output_names", "xyz")])
def test_the_layout_holds_the_order_of_the_names(field, names):
    def layout(bundle, order):
        return block(replace(bundle, **{field: tuple(order)}))[4:12].tolist()

    assert layout(FIRST, names) == layout(RETRAINED, names) != layout(RETRAINED, names[::-1])


def test_no_value_shapes_the_code():
    def blanked(_, node):
        if isinstance(node, Activation) and node.kind == "leaky_relu":
            return replace(node, parameters=(0.37,))
        return replace(node, bias=0 * node.bias, weight=np.sign(node.weight)) if isinstance(node, Dense) else node

    other = replace(every_layer(seed=1), network=every_layer(seed=1).network.rewritten(blanked))
    assert header_of(every_layer(), Method(), "scalar").text == header_of(other, Method(), "scalar").text


@pytest.mark.parametrize("instruction_set", ["scalar", "soft_float"])
def test_two_trainings_in_int8_share_their_code(instruction_set):
    bundles = [networks.guarded(networks.in_int8(mlp((5, 64, 64, 3), seed=seed))) for seed in (0, 1)]
    assert len({header_of(each, Method(), instruction_set).text for each in bundles}) == 1


def test_it_compiles_for_a_microcontroller(tmp_path):
    header = header_of(mlp((8, 16, 16, 2)), METHOD, "generic")
    (tmp_path / "net.c").write_text(
        header.text + "net_workspace work;\nint test(void) { return net_selftest(&work); }\n"
    )
    run(tmp_path, *M4F, "-c", "net.c")
    _, data, bss = run(tmp_path, "arm-none-eabi-size", "net.o").splitlines()[1].split()[:3]
    assert (int(data), int(bss)) == (0, header.workspace_bytes)
