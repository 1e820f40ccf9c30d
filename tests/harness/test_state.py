"""Numba, C and the reference agree on models with a state or a window, as `verify` and `bench` run them."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import edgemp
from edgemp import EdgempError, Status, harness, reference
from edgemp.bundle.guard import Distance, Guard
from edgemp.harness.benchmark import measure
from edgemp.harness.desktop import Desktop
from edgemp.methods import Method
from edgemp.report.devices import benchmark_json
from tests.harness.support import ready_target
from tests.harness.test_verification import assert_passed_in_full, failures
from tests.networks import calibrated
from tests.recurrent import INPUTS, Observer, drifting_run, stateful, windowed

LOG = edgemp.Log([drifting_run(15, seed=1), drifting_run(20, seed=2) * np.linspace(0.3, 4, 20)[:, None]])
SETTLING = 3


def fitted(bundle):
    """The bundle with a made-up guard and calibration, under which some of the log's steps are flagged."""

    def distance(width, limit):
        return Distance(np.zeros(width), np.ones(width), np.eye(width)[None] / width**0.5, np.zeros((1, width)), limit)

    units = sum(state.width for state in bundle.network.states)
    guard, bound = Guard(100, distance(INPUTS, 1e3), distance(units, 0.1), None, settling=SETTLING), np.full(INPUTS, 3)
    return calibrated(replace(bundle, guard=guard, input_range=(-bound, bound)), monitor_limit=2.5)


NOISY = fitted(stateful(Observer(ahead=0.1, head=0.1), sensor_std=0.05))
QUIET = fitted(stateful(Observer(nn.LSTM, hidden=5, head=0.2)))


def test_the_log_meets_several_statuses():
    statuses = {int(each) for run in LOG.runs for each in reference.expected(NOISY, run, Method()).status}
    assert statuses >= {0, Status.UNFAMILIAR, Status.UNFAMILIAR | Status.INPUT_OUT_OF_RANGE}


@pytest.mark.parametrize("target", ["numba", "cortex-m4f"])
def test_every_method_that_can_carry_noise_verifies(target):
    if target != "numba":
        ready_target(target)
    result = harness.verify(NOISY, target, inputs=LOG)
    assert_passed_in_full(result, ("skew", "adjoint", "mc", "plain"))
    assert list(result.refused) == ["diagonal"]


@pytest.mark.parametrize(
    ("bundle", "target", "method"),
    [
        (QUIET, "numba", "diagonal"),
        (QUIET, "host", "mc"),
        (QUIET, "cortex-m0", "diagonal"),
        (stateful(Observer(nn.LSTM, hidden=5, layers=2, between=0.2)), "cortex-m55", "skew"),
        (windowed(Observer(nn.LSTM, hidden=5, layers=2, between=0.2), 4, reverse=True), "host", "skew"),
        (windowed(Observer(head=0.2), 4), "cortex-m4f", "mc"),
    ],
)
def test_other_models_verify(bundle, target, method):
    if target != "numba":
        ready_target(target)
    assert_passed_in_full(harness.verify(bundle, target, [method]), (method,))


def test_diagonal_takes_no_noise_with_a_call_through_a_window():
    bundle = windowed(Observer(hidden=3, head=0.2), 3)
    x, noise = bundle.test_inputs[0], np.eye(bundle.inputs, dtype=np.float32)
    device = Desktop(bundle, Method("diagonal"))
    assert [device.linearize(x, given).status for given in (None, noise)] == [0, Status.NO_UNCERTAINTY]
    assert not failures(bundle, "diagonal", device)
    with pytest.raises(EdgempError, match="Use skew"):
        edgemp.compile(bundle, "diagonal")(x, input_variance=0.1)


def test_a_device_that_forgets_its_state_after_a_nan_fails():
    device = Desktop(QUIET, Method("diagonal"))
    honest = device.predict

    def forgetful(x):
        if np.isnan(x).any():
            device.reset()
        return honest(x)

    device.predict = forgetful
    assert "mean" in failures(QUIET, "diagonal", device)


def test_bench_says_why_a_method_is_missing(monkeypatch):
    monkeypatch.setattr("edgemp.harness.timing.MOST_CALLS", 10)
    report = benchmark_json(harness.bench(NOISY))
    assert report["passed"] and list(report["methods"]) == ["skew", "adjoint", "mc", "plain"]
    assert "until `refine`" in report["refused"]["diagonal"]
    with pytest.raises(EdgempError, match="until `refine`"):
        harness.bench(NOISY, method="diagonal")


def test_the_ram_that_is_measured_holds_the_state():
    ready_target("cortex-m4f")
    memory = measure(NOISY, "cortex-m4f", Method("plain")).memory
    assert memory.ram - memory.workspace - memory.stack == edgemp.compile(NOISY, "plain").new_state().nbytes
