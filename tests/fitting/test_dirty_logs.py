"""Spoil a clean log as robots do, and each step gives about what it gave before, or says that it cannot."""

import sys

import numpy as np
import pytest
from scipy.signal import lfilter

import edgemp
from edgemp import EdgempError, Log, cli, reference
from edgemp.graph.layers import Scale
from edgemp.methods import Method
from edgemp.predictor import Predictor
from tests.networks import bundle_of
from tests.trust import bundles

pytestmark = pytest.mark.filterwarnings("ignore:Set aside")
BUNDLE = bundles.healthy()


def smooth(random, count, memory=3):
    keep = 1 - 1 / memory
    noise = random.normal(size=(count + 5 * memory, 3))
    return lfilter([np.sqrt(1 - keep**2)], [1, -keep], noise, axis=0)[-count:]


def logged(random, count=2500):
    """The third input follows the other two, as a robot's do."""
    x = smooth(random, count) @ [[1, 0, 0.7], [0, 1, 0.7], [0, 0, 0.05]]
    return x, bundles.observed(BUNDLE, x, 0.1, 0.01, seed=random.integers(1000))


def glitches(random, x, y):
    for table in (x, y):
        rows = random.choice(len(x), 6)
        table[rows, random.integers(table.shape[1], size=6)] = random.choice([65535, -999, np.nan, 1e30], 6)
    return x, y


def common_sentinel(random, x, y):
    x[random.random(len(x)) < 0.02, random.integers(3)] = 65535
    return x, y


def rests(random, x, y):
    at = random.integers(len(x))
    return [np.insert(each, at, each[at] + 0.002 * random.normal(size=(6000, each.shape[1])), 0) for each in (x, y)]


def falls(random, x, y):
    for start in random.integers(700) + np.array([0, 800, 1600]):
        x[start : start + 40] += 2 * smooth(random, 40)
        y[start : start + 40] += 3 * smooth(random, 40)[:, :2]
    return x, y


def runs(random, x, y):
    cuts = np.arange(200, len(x), 200) + random.integers(-50, 50, 12)
    return Log(np.split(x, cuts)), Log(np.split(y, cuts))


def flagged(bundle, x):
    return np.mean(Predictor(bundle, Method("plain")).status(x) != 0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("spoil", [glitches, common_sentinel, rests, falls, runs])
def test_the_guard_stays_sharp_and_the_intervals_right(spoil, seed):
    random = np.random.default_rng(seed)
    (fresh, fresh_truth), (x, y) = logged(random), spoil(random, *logged(random))
    guarded = edgemp.guard(BUNDLE, x)
    assert not guarded.guard.faults and min(guarded.guard.held_out["found"]) == 1
    assert flagged(guarded, fresh) < 0.01 and flagged(guarded, fresh + np.array([0, 0, 0.5])) > 0.95
    if seed == 0:
        mean, variance = Predictor(edgemp.calibrate(BUNDLE, x, y), Method())(fresh)
        assert np.mean((fresh_truth - mean) ** 2 <= 1.645**2 * variance) == pytest.approx(0.9, abs=0.025)


def test_other_units_and_another_order_of_the_columns_change_nothing():
    x, _ = falls(random := np.random.default_rng(0), *logged(random))
    units, offsets, names = np.array([1e-4, 1, 1e3]), np.array([0, 300, 0]), ("a", "b", "c")

    def converted(old, node):
        return Scale(sources=(node,), scale=1 / units, shift=-offsets / units) if not old.sources else node

    other = bundle_of(BUNDLE.network.rewritten(converted).output, input_names=names)
    reordered = Log([(x * units + offsets)[:, ::-1]], names=names[::-1])
    first, second = edgemp.guard(BUNDLE, x).guard, edgemp.guard(other, reordered).guard
    assert first.rows == second.rows < len(x)
    assert second.inputs.limit == pytest.approx(first.inputs.limit, rel=0.02)


@pytest.mark.parametrize(("count", "each"), [(5, 200), (12, 300)])
def test_one_condition_after_another_is_no_drift(count, each):
    random = np.random.default_rng(0)
    centres = np.repeat(3 * random.normal(size=(count, 3)), each, 0)
    x, fresh = centres + 0.1 * random.normal(size=(2, *centres.shape))
    guarded = edgemp.guard(BUNDLE, x)
    assert not guarded.guard.faults and flagged(guarded, fresh) < 0.01
    assert flagged(guarded, 1.5 * random.uniform(x.min(0), x.max(0), (500, 3))) > 0.8


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_flag_stays_familiar(seed):
    random = np.random.default_rng(seed)
    x, start = random.normal(size=(3000, 3)) * [1, 1, 0], random.integers(2900)
    x[start : start + 25, 2] = 1
    guarded = edgemp.guard(BUNDLE, x)
    assert guarded.guard.rows == len(x) and not guarded.guard.faults
    assert flagged(guarded, random.normal(size=(300, 3)) * [1, 1, 0] + [0, 0, 1]) < 0.1


def test_a_few_hundred_independent_rows_pass_the_trial_and_a_drift_does_not():
    random = np.random.default_rng(0)
    assert not edgemp.guard(BUNDLE, random.normal(size=(200, 3))).guard.faults
    with pytest.warns(UserWarning, match="The log drifts"):
        drifting = edgemp.guard(BUNDLE, np.cumsum(random.normal(size=(2000, 3)), 0))
    assert drifting.guard.held_out["false_alarms"] > 0.05


def test_a_far_value_too_common_to_set_aside_fails_the_trial_and_the_calibration():
    x, y = logged(np.random.default_rng(0))
    x[::10, 1] = 65535
    with pytest.warns(UserWarning, match="input column 1 lies far .* 65535"):
        assert edgemp.guard(BUNDLE, x).guard.held_out["found"][1] < 0.9
    with pytest.raises(EdgempError, match="errors are wild where input column 1"):
        edgemp.calibrate(BUNDLE, x, y)


def test_a_glitch_does_not_ruin_int8():
    x = bundles.rows(500)
    spoiled = np.vstack([[0, 1e7, 0], x])
    right, rounded = (reference.plain(each.network, x) for each in (BUNDLE, edgemp.quantize(BUNDLE, spoiled)))
    assert np.abs(rounded - right).max() < 0.05 * right.std()


def test_the_command_names_the_rows_and_prints_both_rates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = bundles.rows(400)
    x[11, 2] = 65535
    np.save("walk.npy", x)
    BUNDLE.save("a.emp")
    printed = []
    for flags in ([], ["--keep-all"]):
        monkeypatch.setattr(sys, "argv", ["edgemp", "guard", "a.emp", "--inputs", "walk.npy", "-o", "b.emp", *flags])
        with pytest.raises(SystemExit, match="0"):
            cli.main()
        printed.append(" ".join("".join(capsys.readouterr()).split()))
    assert "as 65535 does: walk.npy, row 12." in printed[0] and "100% for every input" in printed[0]
    assert "held out in its turn, it flags 0.00%" in printed[0]
    assert "Set aside" not in printed[1] and "deploy will not ship" in printed[1]


def stuck(table):
    table[500:1100, 1] = table[500, 1]
    return table


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (stuck(x), y), "600 rows where input column 1 keeps its last value, from row 500"),
        (lambda x, y: (x, stuck(y)), "the truth of output 1 keeps"),
        (lambda x, y: (x, y * (np.arange(len(y)) % 100 > 30)[:, None]), "the truth of output 0 keeps"),
        (lambda x, y: (x[:600], y[:600:4].repeat(4, 0)), "the truth of output 0 keeps"),
        (lambda x, y: (x, y * [1, 57.3]), r"output 1 is about 57\.\d times"),
        (lambda x, y: (x, y[:, ::-1]), "output 0 follows the model's output 1"),
        (lambda x, y: (x[1:], y[:-1]), "logged late"),
        (lambda x, y: (x + 300 * x * (np.arange(len(x)) % 100 == 0)[:, None], y), "comes from a few rows"),
    ],
)
def test_a_mistake_in_the_log_is_named_and_not_fitted(spoil, message):
    x = smooth(np.random.default_rng(0), 2500)
    with pytest.raises(EdgempError, match=message):
        edgemp.calibrate(BUNDLE, *spoil(x, bundles.observed(BUNDLE, x, 0, 0.001)))


@pytest.mark.parametrize("is_held", [False, True])
def test_a_slow_truth_counts_only_where_it_is_fresh(is_held):
    x, y = logged(np.random.default_rng(0))
    is_fresh = np.arange(len(y))[:, None] % 5 == 0
    slow = y[::5].repeat(5, 0) if is_held else np.where(is_fresh, y, np.nan)
    predictor = Predictor(edgemp.calibrate(BUNDLE, x, slow), Method())
    mean, variance = predictor(x)
    assert np.mean((y - mean) ** 2 / variance) == pytest.approx(1, abs=0.15)
    with pytest.raises(EdgempError, match="how the errors of every output persist"):
        predictor.rollout(np.zeros(2), np.zeros((3, 1)))
    with pytest.raises(EdgempError, match="Over half"):
        edgemp.calibrate(BUNDLE, x, np.where(np.arange(len(y))[:, None] < 500, y, np.nan))
