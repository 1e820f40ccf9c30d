"""Whatever form inputs and truth take, they come out in the bundle's order and row for row, or are refused."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from edgemp import EdgempError, Log
from edgemp.logs import Columns, as_log, paired
from edgemp.logs.columns import Faults
from edgemp.logs.converting import streamed
from edgemp.logs.reading import Source
from tests.logs.writers import write_arrays

ROWS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
NAMES = ["a", "b", "c"]
FRAME = pd.DataFrame(ROWS, columns=NAMES)


def test_a_log_keeps_its_runs_and_its_missing_values():
    rows = np.where(ROWS[12, 1] == ROWS, np.nan, ROWS)
    log = as_log(Log([rows[:10, ::-1], rows[10:, ::-1]], NAMES[::-1]), NAMES, 3, "inputs")
    np.testing.assert_array_equal(log.rows, rows)
    assert (log.starts.tolist(), log.run_of_row[9:11].tolist(), log.names) == ([0, 10], [0, 1], tuple(NAMES))
    with pytest.raises(EdgempError, match="inputs: run 1, row 2, column 'b' is nan"):
        log.finite_rows("inputs")


def test_runs_that_are_data_frames_are_matched_by_name():
    np.testing.assert_array_equal(Log([FRAME[:10], FRAME.iloc[10:, ::-1]]).rows, ROWS)


@pytest.mark.parametrize(
    ("runs", "names", "message"),
    [
        ([], None, "at least one run"),
        (ROWS, None, r"Run 0 has shape \(3,\)"),
        ([ROWS, ROWS[:, :2]], None, "Run 1 has 2 columns"),
        ([ROWS], ["a", "a", "b"], "3 different names"),
        ("x.csv", None, "Log.read takes files"),
    ],
)
def test_what_is_no_list_of_runs_is_refused(runs, names, message):
    with pytest.raises(EdgempError, match=message):
        Log(runs, names)


def test_chosen_columns_are_taken_in_order_unless_their_names_say_otherwise(tmp_path):
    FRAME.to_csv(path := tmp_path / "x.csv")
    np.testing.assert_array_equal(as_log(Log.read(path, ["c", "a"]), ["u", "v"], 2, "x").rows, ROWS[:, [2, 0]])
    np.testing.assert_array_equal(as_log(Log.read(path, ["c", "a"]), ["a", "c"], 2, "x").rows, ROWS[:, [0, 2]])
    with pytest.raises(EdgempError, match="no column is named 'v'"):
        as_log(Log.read(path, ["c", "a"]), ["a", "v"], 2, "x")
    for unchosen in (Log.read(path), Log([ROWS], NAMES), FRAME, path):
        with pytest.raises(EdgempError, match="no column has one of the names 'u', 'v', 'w'"):
            as_log(unchosen, ["u", "v", "w"], 3, "x")


@pytest.mark.parametrize(
    ("column", "is_refused"),
    [
        (1.79e9 + 0.01 * np.arange(40), True),
        (np.r_[0, 1.79e9 + 0.01 * np.arange(39)], True),
        (1_790_000_000_000_000_000 + 10**7 * np.arange(40), True),
        (47.39 + 1e-5 * ROWS[:, 0].astype(float), True),
        (101_325 + 50 * ROWS[:, 0].astype(float), False),
        (9.81 + 1e-15 * ROWS[:, 0].astype(float), False),
        (np.r_[4294967295, ROWS[1:, 0].astype(float) / 3], False),
    ],
)
def test_a_column_that_float32_cannot_resolve_is_refused_if_it_is_taken(tmp_path, column, is_refused):
    FRAME.assign(t=column).to_csv(tmp_path / "x.csv")
    for values in (FRAME.assign(t=column), Log.read(tmp_path / "x.csv")):
        np.testing.assert_array_equal(as_log(values, NAMES, 3, "x").rows, ROWS)
        if is_refused:
            with pytest.raises(EdgempError, match=r"column 't' varies by .* float32 moves in steps"):
                as_log(values, ["a", "t"], 2, "x")
        else:
            np.testing.assert_array_equal(as_log(values, ["t"], 1, "x").rows[:, 0], column.astype(np.float32))


SECONDS = 1.79e9 + 0.01 * np.arange(41)
DATES = pd.date_range("2026-01-01 23:59:59.9", periods=41, freq="10ms").to_numpy()


@pytest.mark.parametrize("clock", [SECONDS, DATES, np.arange(41)])
@pytest.mark.parametrize("suffixes", [("csv", "csv"), ("parquet", "csv"), ("npz", "frame")])
def test_the_clocks_of_inputs_and_truth_must_agree(tmp_path, clock, suffixes):
    def pair(truth_clock):
        inputs = write_arrays(tmp_path / f"x.{suffixes[0]}", {"time": clock[:40], "a": ROWS[:, 0]})
        truth = {"b": ROWS[:, 1], "Time": truth_clock}
        truth = pd.DataFrame(truth) if suffixes[1] == "frame" else write_arrays(tmp_path / "y.csv", truth)
        return paired(as_log(inputs, ["a"], 1, "inputs"), truth, [Columns(["b"], 1)])

    np.testing.assert_array_equal(pair(clock[:40])[1].rows, ROWS[:, 1:2])
    with pytest.raises(EdgempError, match=r"clocks of inputs and truth disagree: 'time' is .*x\..*, row 2[12]"):
        pair(np.delete(clock, 20))


def test_a_rising_column_that_the_model_takes_is_no_clock():
    position = pd.DataFrame({"position": np.arange(41.0)})
    inputs = as_log(position[:-1], ["position"], 1, "inputs")
    assert paired(inputs, position[1:], [Columns(["position"], 1)])[1].rows[0] == 1


def test_runs_of_other_lengths_are_not_paired():
    inputs = Log([ROWS[:10], ROWS[10:]])
    assert len(paired(inputs, ROWS, [Columns(None, 2), Columns(None, 3)])[1].rows) == 40
    with pytest.raises(EdgempError, match="runs of inputs and truth differ in length"):
        paired(inputs, Log([ROWS[10:], ROWS[:10]]), [Columns(None, 3)])
    with pytest.raises(EdgempError, match="truth has 39 rows and inputs has 40"):
        paired(inputs, ROWS[1:], [Columns(None, 3)])


@pytest.mark.parametrize("patterns", [(), ("*",)])
def test_streamed_files_are_matched_by_name_although_the_bundle_has_none(tmp_path, patterns):
    FRAME.to_csv(first := tmp_path / "1.csv")
    FRAME.iloc[:, ::-1].to_csv(second := tmp_path / "2.csv")
    for log in streamed(Source((first, second), patterns), Columns(None, 3), Faults.REFUSE, ROWS):
        np.testing.assert_array_equal(log.rows, ROWS)
    (joined := tmp_path / "3.csv").write_text(first.read_text() + second.read_text())
    with pytest.raises(EdgempError, match="row 42 is a header with another order"):
        list(streamed(Source((joined,), patterns), Columns(None, 3), Faults.KEEP_ALL, ROWS))


def test_flags_nullable_types_masks_and_arrow_tables_give_their_numbers():
    expected = np.c_[ROWS[:, 0] > 0, np.where(ROWS[:, 1] > 1, np.nan, ROWS[:, 1]), ROWS[:, 2]]
    frame = FRAME.assign(a=FRAME.a > 0, b=FRAME.b.astype("Float32").mask(FRAME.b > 1), mode="walk").iloc[:, ::-1]
    masked = np.ma.masked_equal(np.nan_to_num(expected, nan=99), 99)
    arrow = pa.table(dict(zip(NAMES[::-1], expected.T[::-1], strict=True)))
    for values in (frame, Log([frame], NAMES), masked, arrow):
        np.testing.assert_array_equal(as_log(values, NAMES, 3, "x").rows, expected)
    with pytest.raises(EdgempError, match="x: 'mode' must hold numbers"):
        as_log(frame, None, 4, "x")
    with pytest.raises(EdgempError, match="run 0: 'mode' must hold numbers"):
        Log([frame])
    for several in ([ROWS, ROWS[:9]], ["1.csv", "2.csv"]):
        with pytest.raises(EdgempError, match="x is a list of runs or of files"):
            as_log(several, None, 3, "x")


def test_a_clock_that_is_reset_must_still_agree():
    frame = FRAME.assign(step=np.arange(40) % 30)
    with pytest.raises(EdgempError, match="clocks of inputs and truth disagree"):
        paired(as_log(frame[1:], ["a"], 1, "inputs"), frame[:-1], [Columns(["b"], 1)])


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (np.arange(40) % 20 == 19, "a flag that marks"),
        (np.arange(40) // 3 % 2, "interleaved"),
        (["1"] * 20 + ["nan"] + ["2"] * 19, "row 22 has no value"),
    ],
)
def test_a_column_that_does_not_name_runs_is_refused(tmp_path, runs, message):
    FRAME.assign(run=runs, activity=np.arange(40) // 10 % 2).to_csv(path := tmp_path / "x.csv")
    assert len(Log.read(path, NAMES, "activity").runs) == 4
    with pytest.raises(EdgempError, match=message):
        Log.read(path, NAMES, "run")
