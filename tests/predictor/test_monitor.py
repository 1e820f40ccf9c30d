import pickle
import subprocess
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import edgemp
from edgemp import EdgempError, Status
from edgemp.fitting.limits import monitor_limit
from edgemp.predictor.monitor import Monitor
from tests.networks import calibrated, mlp
from tests.toolchains import require

# Output 1 is output 2's variance, so there are measurements of outputs 0 and 2.
BUNDLE = calibrated(mlp((2, 4, 3)), variance_heads=[(2, 1)], monitor_limit=2.5)
RANDOM = np.random.default_rng(0)
MEAN, VARIANCE = np.float32(RANDOM.normal(size=(300, 3))), np.float32(RANDOM.uniform(0.5, 2, (300, 3)))
Z = RANDOM.normal(size=(300, 2)) * np.repeat([1, 4, 1], 100)[:, None]
MEASURED = np.ascontiguousarray((MEAN[:, [0, 2]] + Z * np.sqrt(VARIANCE[:, [0, 2]])), np.float32)
LEVELS = 1 + lfilter([1 / 20], [1, -19 / 20], np.minimum(Z**2, 9).mean(1) - 1)
WANTED = np.where(LEVELS > 2.5, Status.MODEL_MISMATCH, 0)

PROGRAM = """
#include <stdio.h>
#include "net.h"
int main(void) {
    net_monitor watch = {0};
    float step[8];
    while (fread(step, sizeof step, 1, stdin)) printf("%d ", net_monitor_update(&watch, step, step + 3, step + 6));
}
"""


@pytest.fixture
def watch():
    return Monitor(BUNDLE, "skew")


def test_it_fires_while_the_errors_are_too_large_and_then_recovers(watch):
    assert not WANTED[:100].any() and WANTED[115:200].all() and not WANTED[250:].any()
    np.testing.assert_array_equal(list(map(watch.update, MEAN, VARIANCE, MEASURED)), WANTED)


def test_c_does_the_same(tmp_path):
    require("gcc")
    edgemp.emit_c(BUNDLE, tmp_path, method="diagonal", target="cortex-m4f")
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Wextra", "-Werror", "main.c", "-lm"], cwd=tmp_path, check=True)
    steps = np.hstack([MEAN, VARIANCE, MEASURED]).tobytes()
    printed = subprocess.run([tmp_path / "a.out"], input=steps, capture_output=True, check=True).stdout
    np.testing.assert_array_equal(list(map(int, printed.split())), WANTED)


@pytest.mark.parametrize(("part", "value"), [(0, np.nan), (1, np.inf), (1, -1), (2, np.nan), (2, -np.inf)])
def test_a_bad_step_leaves_it_as_it_was(watch, part, value):
    statuses = []
    for step in zip(MEAN, VARIANCE, MEASURED, strict=True):
        bad = [vector.copy() for vector in step]
        bad[part][0] = value
        assert watch.update(*bad) == Status.NOT_FINITE
        statuses.append(watch.update(*step))
    np.testing.assert_array_equal(statuses, WANTED)


def test_one_glitch_raises_no_alarm_and_a_reset_forgets(watch):
    step = [0, 0, 0], [1, 1, 0], [3e38, 1]
    assert [watch.update(*step) for _ in range(5)] == [0, 0, 0, 0, Status.MODEL_MISMATCH]
    copy = pickle.loads(pickle.dumps(watch))
    watch.reset()
    assert (watch.update(*step), copy.update(*step)) == (0, Status.MODEL_MISMATCH)


def test_an_update_allocates_nothing(watch):
    step = MEAN[0], VARIANCE[0], MEASURED[0]
    watch.update(*step)
    tracemalloc.start()
    watch.update(*step)
    assert tracemalloc.get_traced_memory()[1] < 200  # the call's own tuple; one array would be more
    tracemalloc.stop()


def test_misuse_is_explained(watch):
    with pytest.raises(EdgempError, match=r"measured has shape \(3,\).*\(2,\)"):
        watch.update(MEAN[0], VARIANCE[0], MEAN[0])
    with pytest.raises(EdgempError, match="plain gives none"):
        Monitor(BUNDLE, "plain")
    with pytest.raises(EdgempError, match="Calibrate the bundle"):
        Monitor(replace(BUNDLE, calibration=None), "skew")


@pytest.mark.parametrize(("rows", "outputs"), [(30, 1), (300, 1), (5000, 3)])
def test_the_fitted_limit_is_seldom_crossed_by_chance(rows, outputs):
    errors = RANDOM.normal(size=(rows + 50_000, outputs))
    limit = monitor_limit([errors[:rows]])
    levels = 1 + lfilter([1 / 20], [1, -19 / 20], np.minimum(errors[rows:] ** 2, 9).mean(1) - 1)
    assert np.mean(levels > limit) < 0.002 and limit < 2.5


def test_the_fitted_limit_carries_no_level_from_one_run_into_the_next():
    runs = [np.full((4, 1), 2.9)] * 100
    level_after_one_run = 1 + (2.9**2 - 1) * (1 - 0.95**4)
    assert monitor_limit(runs) == pytest.approx(1.35 * level_after_one_run)
