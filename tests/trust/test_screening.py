import numpy as np
import pytest

from edgemp import EdgempError, Log
from edgemp.trust.glitches import far_values, robust_std
from edgemp.trust.screening import screen

SOURCES = {
    "normal": lambda random, count: random.normal(size=count),
    "quantised": lambda random, count: np.round(20 * random.normal(size=count)),
    "laplace": lambda random, count: random.laplace(size=count),
    "modes": lambda random, count: random.choice([0.0, 1, 2, 40], count, p=[0.9, 0.05, 0.049, 0.001]),
    "contacts": lambda random, count: (
        0.01 * random.normal(size=count) + (np.arange(count) % 200 == 7) * random.uniform(50, 200, count)
    ),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("seed", range(4))
def test_just_the_glitches_are_found_in_any_unit(source, seed):
    random = np.random.default_rng(seed)
    values = SOURCES[source](random, 4000)
    unit, offset = 10.0 ** random.integers(-6, 6), random.normal()
    assert not np.any(far_values(np.float32(unit * (values + offset))))
    spoiled = random.choice(len(values), 9, replace=False)
    values[spoiled] = np.resize([655350, -999999, 4e9] if source != "modes" else [655350, 4e9], 9)
    found = far_values(np.float32(unit * (values + offset)))
    assert set(np.flatnonzero(found.glitches)) == set(spoiled) and not found.repeated.any()


@pytest.mark.parametrize(
    ("value", "rows", "is_glitch"), [(30, 20, True), (30, 21, False), (65535, 200, True), (65535, 201, False)]
)
def test_a_common_far_value_may_be_a_state(value, rows, is_glitch):
    values = np.float32(np.r_[np.full(rows, value), np.random.default_rng(0).normal(size=4000 - rows)])
    found = far_values(values)
    assert (found.glitches.sum(), found.repeated.sum()) == ((rows, 0) if is_glitch else (0, rows))
    assert robust_std(values) == pytest.approx(1, rel=0.1)


def test_rows_are_named_by_run_row_and_column_and_a_truth_changes_no_other_step():
    x, y = np.random.default_rng(0).normal(size=(2, 2, 300, 2))
    x[1, 40:43, 1], x[0, 5, 0], y[1, 7, 0] = -9999, np.nan, 1e6
    log = screen(Log(list(x), names=["roll", "pitch"]), Log(list(y)))
    assert np.flatnonzero(~log.usable).tolist() == [5, 307, 340, 341, 342]
    text = " ".join(log.sentences())
    assert (
        "input column 'pitch' lies far from all its other values, as -9999 does: run 1, row 40 and the next 2." in text
    )
    assert "the truth's column 0" in text and "--keep-all" in text
    np.testing.assert_array_equal(log.without_truth().kept, screen(Log(list(x))).kept)
    assert log.ages(np.array([4, 6, 299, 300, 307, 343])).tolist() == [4, 5, 298, 0, 7, 40]
    assert np.flatnonzero(~screen(Log(list(x)), Log(list(y)), keep_all=True).kept).tolist() == [5]


def test_a_rest_is_thinned_but_stays_in_range():
    x = np.random.default_rng(0).normal(size=(5000, 3)) * np.repeat([0.001, 1], [4000, 1000])[:, None]
    log = screen(Log([x]))
    assert log.kept[:4000].sum() == pytest.approx(200, abs=2) and log.kept[4000:].mean() > 0.97
    assert log.in_range.all() and not (log.fitted & log.held_out).any()


def test_a_log_that_is_mostly_missing_is_refused():
    with pytest.raises(EdgempError, match=r"Over half .* input column 1 is nan"):
        screen(Log([np.c_[np.arange(50), np.full(50, np.nan)]]))


@pytest.mark.parametrize("hold", [4, 10, 50])
def test_motion_between_the_jumps_of_a_held_command_is_no_rest(hold):
    random = np.random.default_rng(hold)
    motion = np.sin(np.arange(4000)[:, None] * [0.02, 0.033])
    work = np.c_[motion, np.repeat(random.uniform(-1, 1, 4000 // hold), hold)]
    log = screen(Log([np.r_[np.zeros((2000, 3)), work] + 0.002 * random.normal(size=(6000, 3))]))
    assert log.kept[:2000].mean() < 0.2 and log.kept[2000:].mean() > 0.75


def test_a_truth_that_holds_for_a_reason_is_not_stale():
    random = np.random.default_rng(0)
    noise, wave = random.normal(size=12_000), np.sin(np.arange(12_000) / 50)
    coarse, limited, payloads, labels = wave.round(2), noise.clip(-0.3, 0.3), noise[:300].repeat(40), noise > 0
    truth = np.c_[coarse, limited, np.maximum(wave, 0), payloads, labels, np.arange(12_000) // 3, 0 * wave]
    assert not screen(Log([noise[:, None]]), Log([truth])).set_aside
