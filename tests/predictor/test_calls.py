import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

import edgemp
from edgemp import EdgempError, Status
from edgemp.compiler.numba.kernels import Kernels
from edgemp.methods import Method
from edgemp.predictor import batches
from tests.networks import calibrated, mlp

BUNDLE = mlp()
ROWS = np.random.default_rng(0).normal(size=(101, 5)).astype(np.float32)
MANY_ROWS = np.tile(ROWS, (500, 1))


@pytest.fixture(scope="module")
def predictor():
    return edgemp.compile(BUNDLE)


def outputs():
    return np.zeros(3, np.float32), np.zeros(3, np.float32)


@pytest.mark.parametrize("method", ["skew", "diagonal", "plain"])
def test_a_batch_equals_its_rows(method):
    predictor = edgemp.compile(BUNDLE, method)
    one_by_one = np.array([predictor(row) for row in ROWS]).swapaxes(0, 1)
    np.testing.assert_allclose(predictor(ROWS), one_by_one, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(predictor.linearize(ROWS)[2], [predictor.linearize(row)[2] for row in ROWS])


@pytest.mark.parametrize("method", ["skew", "diagonal"])
def test_threads_share_a_batch_without_changing_it(method):
    alone, shared = (edgemp.compile(BUNDLE, method, threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(shared(MANY_ROWS), alone(MANY_ROWS))
    np.testing.assert_array_equal(shared.linearize(MANY_ROWS)[2], alone.linearize(MANY_ROWS)[2])
    assert any(thread.name.startswith("edgemp") for thread in threading.enumerate())


def test_the_bundles_method_is_the_default():
    deployed = replace(BUNDLE, method="diagonal")
    np.testing.assert_array_equal(edgemp.compile(deployed)(ROWS), edgemp.compile(BUNDLE, "diagonal")(ROWS))


def test_shapes(predictor):
    assert [part.shape for part in predictor.linearize(ROWS[0])] == [(3,), (3, 3), (3, 5)]
    assert [part.shape for part in predictor.covariance(ROWS[:1])] == [(1, 3), (1, 3, 3)]
    assert [part.shape for part in predictor(ROWS[:0])] == [(0, 3), (0, 3)]


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.float16,
        np.int64,
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
    ],
)
def test_takes_any_real_array(predictor, convert):
    whole_numbers = ROWS[:4].round()
    np.testing.assert_array_equal(predictor(convert(whole_numbers)), predictor(whole_numbers))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros(4)}, r"shape \(4,\).*\(5,\)"),
        ({"x": np.zeros((2, 2, 5))}, "shape"),
        ({"x": "12345"}, "real numbers"),
        ({"x": np.zeros(5, complex)}, "real numbers"),
        ({"x": [[1, 2, 3, 4, 5], [1]]}, "real numbers"),
        ({"x": [[0] * 5, [0, 0, np.nan, 0, 0]]}, "row 1, column 2"),
        ({"x": [1e300] * 5}, "not finite in float32"),
        ({"x": [1e30] * 5}, "row 0 overflowed"),
        ({"input_variance": np.ones(4)}, "input_variance has shape"),
        ({"input_variance": [1, 1, -1, 1, 1]}, "column 2"),
        ({"input_covariance": np.ones(5)}, "input_covariance has shape"),
        ({"input_covariance": np.tri(5)}, "not symmetric"),
        ({"input_covariance": 2 - np.eye(5)}, "not positive semidefinite"),
        ({"x": ROWS[:2], "input_covariance": [np.eye(5), np.tri(5)]}, "for row 1 is not symmetric"),
        ({"x": ROWS[:2], "input_covariance": [np.eye(5)] * 3}, r"needs \(5, 5\) or \(2, 5, 5\)"),
        ({"input_covariance": np.eye(5), "input_variance": np.ones(5)}, "not both"),
    ],
)
def test_bad_input_is_named(predictor, arguments, message):
    for call in (predictor, predictor.covariance, predictor.linearize):
        with pytest.raises(EdgempError, match=message):
            call(**{"x": ROWS[0]} | arguments)


@pytest.mark.parametrize(
    "arguments",
    [{"method": "best"}, {"samples": 1}, {"samples": 2.5}, {"seed": -1}, {"threads": 0}, {"bundle": "a.emp"}],
)
def test_bad_options_are_named(arguments):
    with pytest.raises(EdgempError, match=next(iter(arguments))):
        edgemp.compile(**{"bundle": BUNDLE} | arguments)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    "spoil",
    [lambda a: a[:-1], lambda a: np.tile(a, 2), np.float64, list, lambda a: np.tile(a, 2)[::2], np.atleast_2d, id],
)
def test_predict_into_refuses_other_arrays(predictor, position, spoil):
    arguments = [ROWS[0], *outputs()]
    arguments[position] = spoil(arguments[position])
    with pytest.raises(EdgempError, match=f"^{['x', 'mean', 'variance'][position]} is"):
        predictor.predict_into(*arguments)


def test_predict_into_reads_but_never_writes_a_read_only_array(predictor):
    mean, variance = outputs()
    assert predictor.predict_into(BUNDLE.test_inputs[0], mean, variance) == 0
    np.testing.assert_array_equal((mean, variance), predictor(BUNDLE.test_inputs[0]))
    with pytest.raises(EdgempError, match="mean is read-only"):
        predictor.predict_into(ROWS[0], BUNDLE.test_outputs[0], variance)


def test_predict_into_can_update_a_state_in_place(predictor):
    state = ROWS[0].copy()
    predictor.predict_into(state, state[:3], outputs()[1])
    np.testing.assert_array_equal(state[:3], predictor(ROWS[0])[0])


def test_predict_into_allocates_nothing(predictor):
    x, (mean, variance), calls = ROWS[0], outputs(), iter([None] * 1000)
    predictor.predict_into(x, mean, variance)
    tracemalloc.start()
    for _ in calls:
        predictor.predict_into(x, mean, variance)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= 80  # the tuple of arguments, if Python has none spare


def test_calls_leave_the_floating_point_mode_alone(predictor):
    predictor(ROWS)
    assert np.float32(1e-38) / np.float32(100) > 0


def test_kernels_run_inside_njit(predictor):
    kernel, linearize = predictor.kernel, predictor.linearize_kernel

    @numba.njit
    def loop(weights, workspace, rows, noise):
        mean, variance = np.zeros(3, np.float32), np.zeros((len(rows), 3), np.float32)
        covariance, jacobian = np.zeros((3, 3), np.float32), np.zeros((3, 5), np.float32)
        status = linearize(weights, workspace, rows[0], None, mean, covariance, None)
        status |= linearize(weights, workspace, rows[0], noise, mean, covariance, jacobian)
        for i in range(len(rows)):
            status |= kernel(weights, workspace, rows[i], mean, variance[i])
        return status, variance, covariance, jacobian

    noise = np.eye(5, dtype=np.float32) / 100
    status, variance, covariance, jacobian = loop(predictor.weights, predictor.new_workspace(), ROWS, noise)
    assert status == 0
    np.testing.assert_array_equal(variance, predictor(ROWS)[1])
    for actual, wanted in zip(
        (covariance, jacobian), predictor.linearize(ROWS[0], input_covariance=noise)[1:], strict=True
    ):
        np.testing.assert_array_equal(actual, wanted)
    for arguments in [
        (predictor.weights[:-1], predictor.new_workspace(), ROWS, noise),
        (0 * predictor.weights, predictor.new_workspace(), ROWS, noise),
        (predictor.weights, predictor.new_workspace()[:-1], ROWS, noise),
        (predictor.weights, predictor.new_workspace(), ROWS[:, :4].copy(), noise),
        (predictor.weights, predictor.new_workspace(), ROWS, noise[:4]),
    ]:
        with pytest.raises(EdgempError):
            loop(*arguments)


@pytest.mark.parametrize("method", ["skew", "diagonal"])
def test_status_reports_each_row_and_spoils_no_other(method):
    predictor, rows = edgemp.compile(BUNDLE, method), ROWS.copy()
    rows[[3, 40], 0] = np.nan, 1e30
    assert np.flatnonzero(predictor.status(rows)).tolist() == [3, 40]
    assert predictor.status(rows[3]) is Status.NOT_FINITE
    mean, variance = outputs()
    assert predictor.predict_into(rows[40], mean, variance) == Status.NOT_FINITE
    assert np.isnan(mean).all() and np.isposinf(variance).all()


@pytest.mark.parametrize("method", ["skew", "diagonal", "mc"])
def test_no_noise_is_never_a_variance_of_zero(method):
    predictor, (mean, variance) = edgemp.compile(mlp(rate=0), method), outputs()
    assert predictor.predict_into(ROWS[0], mean, variance) == Status.NO_UNCERTAINTY
    assert np.isfinite(mean).all() and np.isposinf(variance).all()
    with pytest.raises(EdgempError, match="row 1 has no uncertainty"):
        predictor(ROWS[:2], input_variance=[[1] * 5, [0] * 5])


def test_frozen_sensor_noise_serves_calls_that_give_none(predictor):
    noise = np.linspace(0.01, 0.05, 5)
    frozen = edgemp.compile(mlp(input_variance=noise))
    np.testing.assert_allclose(frozen(ROWS), predictor(ROWS, input_variance=noise), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(frozen(ROWS), predictor(ROWS, input_covariance=np.diag(noise)), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(frozen(ROWS, input_variance=0 * noise), predictor(ROWS), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", ["skew", "diagonal", "mc"])
def test_calibration_scales_dropouts_share_and_not_the_sensors(method):
    bundle, noise = calibrated(BUNDLE), np.full(5, 0.05)
    fit, predictor, raw = (
        bundle.calibration.fits[method],
        edgemp.compile(bundle, method),
        edgemp.compile(BUNDLE, method),
    )
    quiet = fit.variance_scale * raw(ROWS)[1] + fit.noise_variance
    np.testing.assert_allclose(predictor(ROWS)[1], quiet, rtol=1e-5)
    _, noisy, jacobian = raw.linearize(ROWS, input_variance=noise)
    sensors = np.maximum(np.diagonal(noisy, 0, 1, 2) - raw(ROWS)[1], jacobian**2 @ noise)
    np.testing.assert_allclose(predictor(ROWS, input_variance=noise)[1], quiet + sensors, rtol=1e-4)


def test_guard_bits_leave_the_results_valid():
    _, variance = edgemp.compile(calibrated(BUNDLE), "diagonal")(ROWS)
    limit = np.median(variance.max(1)) * 1.0001
    predictor = edgemp.compile(calibrated(BUNDLE, variance_limit=limit), "diagonal")
    assert np.array_equal(predictor.status(ROWS), Status.VARIANCE_HIGH * (variance.max(1) > limit))
    assert Status.INPUT_OUT_OF_RANGE in predictor.status([0, 0, 4.5, 0, 0])
    np.testing.assert_allclose(predictor(ROWS)[1], variance, rtol=1e-5)


def test_many_threads_share_a_predictor(predictor):
    wanted = np.array(predictor(ROWS))

    def hammer(i):
        mean, variance = outputs()
        for _ in range(200):
            predictor.predict_into(ROWS[i], mean, variance)
            assert np.array_equal((mean, variance), wanted[:, i])
        assert np.array_equal(predictor(ROWS), wanted)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hammer, range(64)))


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.usefixtures("warm_predictors")
def test_no_call_has_to_compile(pickled, monkeypatch):
    predictor = edgemp.compile(BUNDLE)
    if pickled:
        predictor = pickle.loads(pickle.dumps(predictor))
    monkeypatch.setattr("numba.njit", lambda *_, **__: pytest.fail("compiled during a call"))
    assert predictor.predict_into(ROWS[0], *outputs()) == 0
    np.testing.assert_allclose(predictor.linearize(ROWS)[0], predictor(ROWS)[0], rtol=1e-4, atol=1e-5)


def test_a_predictor_for_a_fit_plans_linearize_only_if_it_is_called(monkeypatch, predictor):
    with monkeypatch.context() as patch:
        patch.setattr(Kernels, "covariance_entry", property(lambda _: pytest.fail("planned linearize")))
        cold = edgemp.Predictor(BUNDLE, Method())
        before = cold(ROWS)
    np.testing.assert_array_equal(cold.linearize(ROWS)[2], predictor.linearize(ROWS)[2])
    np.testing.assert_array_equal(cold(ROWS), before)


def test_pickles_with_its_settings():
    predictor = edgemp.compile(BUNDLE, "mc", samples=9, seed=5, threads=2)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predictor))(ROWS), predictor(ROWS))


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_replays_logs_in_other_processes(start):
    predictor = edgemp.compile(BUNDLE, threads=2)
    wanted = predictor(MANY_ROWS)
    with multiprocessing.get_context(start).Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(predictor, [MANY_ROWS]).get(timeout=120), wanted)


def test_predicting_imports_only_numpy_and_numba(tmp_path):
    BUNDLE.save(tmp_path / "net.emp")
    script = "import sys, edgemp; edgemp.compile(edgemp.load('net.emp'))([0] * 5); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert not {"torch", "onnx", "jinja2", "typer", "rich", "matplotlib", "serial", "elftools"} & set(modules)


def test_one_number_is_every_inputs_variance():
    predictor, x = edgemp.compile(mlp()), np.ones(5)
    np.testing.assert_array_equal(predictor(x, input_variance=0.01), predictor(x, input_variance=np.full(5, 0.01)))


@pytest.mark.parametrize("per_row", [True, False])
def test_input_covariances_follow_their_rows(monkeypatch, per_row):
    monkeypatch.setattr(batches, "_CHUNK", 0)
    monkeypatch.setattr(batches, "_COVARIANCE_FLOATS", 9 * 20)
    predictor, roots = edgemp.compile(BUNDLE), np.random.default_rng(0).normal(0, 0.1, (len(ROWS), 5, 5))
    matrices = (roots @ roots.swapaxes(1, 2))[np.arange(len(ROWS)) * per_row]
    single = np.array([predictor.covariance(x, input_covariance=s)[1] for x, s in zip(ROWS, matrices, strict=True)])
    noise = {"input_covariance": matrices if per_row else matrices[0]}
    np.testing.assert_array_equal(predictor.linearize(ROWS, **noise)[1], single)
    np.testing.assert_array_equal(predictor(ROWS, **noise)[1], single.diagonal(axis1=1, axis2=2))


def test_a_long_batch_is_cut_up_so_that_ctrl_c_ends_it(monkeypatch, predictor):
    monkeypatch.setattr(batches, "_CHUNK", 10**6)
    cut_up, done = edgemp.compile(BUNDLE), []
    np.testing.assert_array_equal(cut_up(MANY_ROWS), predictor(MANY_ROWS))

    def interrupted(weights, workspace, batch, x, *results):
        done.append(len(x))
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(cut_up._kernels, "variance_rows", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        cut_up(MANY_ROWS)
    signal.signal(signal.SIGINT, previous)
    assert sum(done) < len(MANY_ROWS) / 10
