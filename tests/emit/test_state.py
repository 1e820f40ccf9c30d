"""Each way to deliver C, for a model with a state."""

import ctypes
import re

import numpy as np
import pytest

from edgemp import Status, reference
from edgemp.compiler.c.header import Header
from edgemp.emit.projects import emission
from edgemp.methods import Method
from tests.compiler.c.support import STRICT, run
from tests.compiler.c.test_selftest import SELFTEST, build
from tests.emit.test_projects import build_sketch, compile_sketch
from tests.networks import calibrated
from tests.recurrent import Observer, drifting_run, stateful

BUNDLE = stateful(Observer(hidden=5, ahead=0.1))


def assert_prints_the_first_step(output):
    printed = np.array(re.findall(r"(\S+) \+- (\S+)", output)[:2], float)
    expected = reference.expected(BUNDLE, BUNDLE.test_inputs, Method())
    np.testing.assert_allclose(printed.T, [expected.mean[0], np.sqrt(expected.variance[0])], atol=1e-3)


def test_a_library_steps_a_retrained_model_and_leaves_the_state_alone_without_weights(tmp_path):
    model = Observer(hidden=5, ahead=0.1)
    model.rnn.weight_hh_l0.data *= -1
    retrained, rows = calibrated(stateful(model), monitor_limit=2.5), drifting_run(10, seed=5)
    emission(calibrated(BUNDLE, monitor_limit=2.5), None, None, "library", external_weights=True).write(tmp_path)
    run(tmp_path, "gcc", "-std=c99", *STRICT, "-shared", "-fPIC", "net.c", "-o", "net.so", "-lm")
    library, work, state = ctypes.CDLL(tmp_path / "net.so"), np.zeros(10_000).ctypes, np.zeros(1000, np.float32)
    mean, variance = np.zeros((2, 2), np.float32)

    def step(x):
        return library.net_step(x.ctypes, mean.ctypes, variance.ctypes, state.ctypes, work)

    assert step(rows[0]) == Status.NOT_FINITE and np.isposinf(variance).all() and not state.any()
    weights = np.frombuffer(emission(retrained, None, None, external_weights=True).files["net.weights"], np.uint8)
    assert library.net_bind(work, weights.ctypes, ctypes.c_size_t(len(weights))) == 0
    for x in rows:
        assert step(x) == 0 == library.net_selftest(work)
    expected = reference.expected(retrained, rows, Method())
    np.testing.assert_allclose([mean, variance], [expected.mean[-1], expected.variance[-1]], rtol=0.005)
    assert not hasattr(library, "net_predict")


def test_the_cmake_project_runs(tmp_path):
    emission(BUNDLE, None, None, "cmake").write(tmp_path)
    run(tmp_path, "cmake", "-B", "build")
    run(tmp_path, "cmake", "--build", "build")
    assert_prints_the_first_step(run(tmp_path, tmp_path / "build" / "net_example"))


def test_the_arduino_sketches_hold_the_methods_that_the_bundle_can_run(tmp_path):
    emitted = emission(BUNDLE, None, None, "arduino")
    emitted.write(tmp_path)
    assert [header.method.name for header in emitted.headers] == ["skew", "adjoint", "mc", "plain"]
    assert_prints_the_first_step(run(tmp_path, build_sketch(tmp_path, "Predict")))
    assert compile_sketch(tmp_path, "Harness", "gcc", "g++")


@pytest.mark.parametrize("condition", ["0", "1"], ids=["never stored", "stored after a NaN"])
def test_the_self_test_notices_a_wrong_state(tmp_path, condition):
    text = Header(BUNDLE, Method(), "scalar").text
    broken, count = re.subn(r"(net_keep_rows\w*\(int.*?if )\(.*?\) \{", rf"\1({condition}) {{", text, flags=re.DOTALL)
    assert count
    build(tmp_path, broken, SELFTEST)
    run(tmp_path, "./a.out")
