from dataclasses import replace

import numpy as np
import pytest

from edgemp import EdgempError, harness
from edgemp.emit.firmware import Coverage
from edgemp.emit.headers import as_model, header_for
from edgemp.graph.layers import Dense, Input
from edgemp.harness.benchmark import measure
from edgemp.harness.building import running
from edgemp.harness.desktop import Desktop
from edgemp.harness.verification import verify_device
from edgemp.methods import METHODS, Method
from tests.harness.support import EMULATED, alter_one_weight, ready_target
from tests.networks import Layers, activation, bundle_of, calibrated, dropout, every_integer_rule, every_layer, mlp

BUNDLE = mlp()


def assert_passed_in_full(result, methods=tuple(METHODS)):
    assert tuple(result.methods) == methods
    for verdict in result.methods.values():
        assert [check for check in verdict.checks if not check.passed] == []
        assert not verdict.unchecked
    assert result.passed


def failures(bundle, method, device):
    verdict = verify_device(bundle, Method(method), device, [bundle.test_inputs])
    return {check.name for check in verdict.checks if not check.passed}


def test_every_method_verifies_on_numba():
    assert_passed_in_full(harness.verify(BUNDLE))


@pytest.mark.parametrize("name", ["host", *EMULATED])
def test_every_target_verifies(name):
    """skew and mc use nearly all the rules, so only two targets run every method."""
    ready_target(name)
    methods = tuple(METHODS) if name in ("cortex-m0", "cortex-m55") else ("skew", "mc")
    result = harness.verify(BUNDLE, name, methods)
    assert_passed_in_full(result, methods)
    assert result.emulated == (name != "host")


def test_a_budget_is_for_predict_alone_unless_linearize_is_asked_for():
    ready_target("cortex-m4f")
    first, second = (measure(BUNDLE, "cortex-m4f", Method(), predict_only=choice) for choice in (True, False))
    alone, both = first.memory, second.memory
    assert second.timing.max > 1.5 * first.timing.max and both.stack > alone.stack
    assert alone.flash < both.flash and alone.workspace < both.workspace
    assert alone.ram == alone.workspace + alone.stack
    assert_passed_in_full(harness.verify(BUNDLE, "cortex-m4f", ["skew"], predict_only=True), ("skew",))


@pytest.mark.parametrize(("name", "method"), [("cortex-m0", "skew"), ("cortex-m4f", "adjoint"), ("cortex-m55", "skew")])
def test_a_whole_int8_bundle_verifies(name, method):
    ready_target(name)
    assert_passed_in_full(harness.verify(every_integer_rule(), name, [method], predict_only=True), (method,))


def test_bench_works_over_ssh(ssh_board):
    result = harness.bench(BUNDLE, ssh_board.address, "plain")
    assert (result.unit, list(result.methods)) == ("ns", ["plain", "mc"])
    assert result.methods["mc"].memory.workspace > 0


def test_verify_works_over_ssh(ssh_board):
    assert_passed_in_full(harness.verify(BUNDLE, ssh_board.address, ["skew", "plain"]), ("skew", "plain"))
    assert not list(ssh_board.scratch.iterdir())


@pytest.mark.parametrize(("name", "methods"), [("cortex-m4f", ("skew",)), ("aarch64", ("mc",))])
def test_every_layer_verifies(name, methods):
    ready_target(name)
    assert_passed_in_full(harness.verify(every_layer(), name, methods), methods)


@pytest.mark.parametrize(
    "bundle",
    [mlp(rate=0), calibrated(mlp(input_rate=0.05, input_variance=[0.01] * 5), variance_limit=0.3)],
    ids=["no dropout", "calibrated, with sensor noise"],
)
def test_status_bits_verify_on_the_users_rows(bundle):
    ready_target("cortex-m4f")
    rows = [[np.nan] * 5, [0] * 5, [0.5] * 5, [9] * 5]
    assert_passed_in_full(harness.verify(bundle, "cortex-m4f", ["skew"], rows), ("skew",))


@pytest.mark.parametrize("method", ["skew", "plain"])
def test_a_header_with_one_altered_weight_fails(method):
    target, bundle = ready_target("host"), BUNDLE
    model = as_model(header_for(bundle, Method(method), target))
    altered = replace(model, text=alter_one_weight(model.text, bundle))
    with running(target, altered, Coverage.WITH_INPUT_COVARIANCE) as device:
        assert {"mean", "self-test", "linearize mean"} <= failures(bundle, method, device)


@pytest.mark.parametrize(
    ("call", "field", "spoil", "failing"),
    [
        ("predict", "variance", np.zeros_like, {"std", "NaN input"}),
        ("predict", "variance", lambda v: 1.02 * v, {"std"}),
        ("predict", "variance", np.negative, {"std", "NaN input"}),
        ("predict", "mean", lambda m: m * np.nan, {"mean"}),
        ("predict", "status", lambda status: status | 8, {"status"}),
        ("predict", "status", lambda status: 0, {"NaN input"}),
        ("linearize", "jacobian", lambda j: 1.02 * j, {"linearize Jacobian", "noisy linearize Jacobian"}),
        ("linearize", "covariance", np.tril, {"linearize covariance", "noisy linearize covariance"}),
    ],
)
def test_each_kind_of_wrong_answer_fails_its_own_check(call, field, spoil, failing):
    device = Desktop(BUNDLE, Method("skew"))
    honest = getattr(device, call)

    def dishonest(*arguments):
        result = honest(*arguments)
        return result._replace(**{field: spoil(getattr(result, field))})

    setattr(device, call, dishonest)
    assert failures(BUNDLE, "skew", device) == failing


def test_ignoring_correlations_in_the_input_fails():
    device = Desktop(BUNDLE, Method("skew"))
    honest = device.linearize
    device.linearize = lambda x, noise: honest(x, None if noise is None else np.diag(np.diag(noise)))
    assert failures(BUNDLE, "skew", device) == {"noisy linearize covariance"}


def test_a_bundle_that_disagrees_with_its_source_model_fails():
    bundle = replace(BUNDLE, test_outputs=BUNDLE.test_outputs + 0.01)
    assert failures(bundle, "plain", Desktop(bundle, Method("plain"))) == {"source model"}


def test_either_slope_passes_at_a_kink():
    # The unit's input is 0 in float32, and just above 0 in float64.
    x = np.float32([[0.1, 0.2]])
    first = Dense(sources=(Input(size=2),), weight=[[1, 1]], bias=[-np.nextafter(x.sum(), np.float32(0))])
    bundle = bundle_of(Layers().dense(dropout(activation(first)), 1))
    device = Desktop(bundle, Method("adjoint"))
    honest = device.linearize
    assert honest(x[0], None).jacobian.any() != honest(x[0] - np.float32(1e-7), None).jacobian.any()
    for shift in np.float32([0, -1e-7]):
        device.linearize = lambda x, noise, shift=shift: honest(x + shift, noise)
        assert verify_device(bundle, Method("adjoint"), device, [x]).passed


def test_a_model_too_large_for_the_target_is_an_error():
    ready_target("cortex-m0")
    with pytest.raises(EdgempError, match=r"does not fit cortex-m0.* [\d,]+ bytes more FLASH"):
        harness.verify(mlp((4, 256, 256, 1), rate=0), "cortex-m0", ["plain"])
