"""Every format gives the rows that were written to it, or an error that names the cause."""

import sys
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from edgemp import EdgempError, Log
from edgemp.logs import Columns, as_log, paired, table
from edgemp.logs.describing import described
from edgemp.report.logs import log_contents
from edgemp.support.progress import no_progress
from tests.logs.writers import write_arrays, write_topics

RNG = np.random.default_rng(0)
STATE, ACTION = RNG.normal(size=(60, 12)).astype(np.float32), RNG.normal(size=(60, 2))
ARRAYS = {"time": np.arange(60) % 20 / 10, "episode": np.repeat(list("aba"), 20), "state": STATE, "action": ACTION}
TOPICS = {
    "imu": (1000 * np.arange(1, 61), STATE[:, :3]),
    "wheel": (4000 + 7000 * np.arange(8), ACTION[:8]),
    "gps": (10_500 + 3000 * np.arange(12), ACTION[8:20]),
}
TABLES = pytest.mark.parametrize("name", ["x.csv", "x.parquet", "x.h5", "x.npz"])
RECORDINGS = pytest.mark.parametrize("name", ["x.ulg", "x.bag", "mcap", "sqlite"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_VALUES", 200)


def latest(topics, first, *others):
    """The join, as pandas does it."""
    frames = [pd.DataFrame(topics[name][1]).add_prefix(name).assign(t=topics[name][0]) for name in (first, *others)]
    for other in frames[1:]:
        frames[0] = pd.merge_asof(frames[0], other, on="t")
    return frames[0].dropna().drop(columns="t").to_numpy(np.float32)


@TABLES
def test_columns_are_chosen_by_name_vector_or_pattern(tmp_path, name):
    log = Log.read(write_arrays(tmp_path / name, ARRAYS), ["action[1]", "state", "act*"], run_column="episode")
    np.testing.assert_array_equal(log.rows, np.c_[ACTION[:, 1], STATE, ACTION].astype(np.float32))
    assert [len(run) for run in log.runs] == [20, 20, 20]
    assert log.origin(25) == f"{tmp_path / name}, row {26 + name.endswith('csv')}"


@TABLES
def test_a_bundles_names_choose_and_each_file_is_a_run(tmp_path, name):
    first = write_arrays(tmp_path / name, ARRAYS)
    second = write_arrays(tmp_path / f"2{name}", {key: ARRAYS[key][:7] for key in reversed(ARRAYS)})
    log = as_log(Log.read([first, second]), ["state[10]", "action[0]"], 2, "inputs")
    expected = np.c_[STATE[:, 10], ACTION[:, 0]].astype(np.float32)
    np.testing.assert_array_equal(log.runs[0], expected)
    np.testing.assert_array_equal(log.runs[1], expected[:7])


@TABLES
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["stat[1]"]}, r"no column is named 'stat\[1\]'.* 'state\[1\]'"),
        ({"columns": ["state", "episode"]}, r"'episode' is not numeric|not a plain number.* 'episode'"),
        ({"columns": ["state"], "run_column": "run"}, "no column is named 'run'"),
        ({"columns": ["state"], "run_column": "time"}, "changes at most rows"),
    ],
)
def test_a_wrong_column_is_named(tmp_path, name, options, message):
    with pytest.raises(EdgempError, match=f"{name}: .*({message})"):
        Log.read(write_arrays(tmp_path / name, ARRAYS), **options)


@pytest.mark.parametrize("name", ["x.parquet", "x.h5", "x.npz"])
def test_a_window_keeps_its_shape(tmp_path, name):
    path = write_arrays(tmp_path / name, {"window": STATE.reshape(60, 3, 4)})
    assert Log.read(path, "window").row_shape == (3, 4)
    np.testing.assert_array_equal(Log.read(path, "window[1]").rows, STATE[:, 4:8])


def test_hdf5_groups_records_and_order(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.update({f"arm/joint_{at}": column for at, column in enumerate(STATE.T)})
        file.update({"pose": np.rec.fromarrays(ACTION.T, names="y,x"), "short": ACTION[:5], "rate": 100})
        file["arm/loop"] = file["arm"]
    log = Log.read(tmp_path / "x.h5", ["arm/*", "pose"])
    np.testing.assert_array_equal(log.rows, np.c_[STATE, ACTION].astype(np.float32))
    with pytest.raises(EdgempError, match="'short' has 5 rows, and 'arm/joint_0' has 60"):
        Log.read(tmp_path / "x.h5")


def test_parquet_nulls_structs_and_ragged_lists(tmp_path):
    columns = {
        "list": [None, [1, None], [3, 4]],
        "struct": [{"a": 1, "b": [5.5]}, None, {"a": None, "b": [6.5]}],
        "on": [True, None, False],
        "ragged": [[1], [2], [3, 4]],
    }
    parquet.write_table(pa.table(columns), tmp_path / "x.parquet")
    rows = Log.read(tmp_path / "x.parquet", ["list", "struct", "on"]).rows
    assert np.nan_to_num(rows, nan=-1).tolist() == [[-1, -1, 1, 5.5, 1], [1, -1, -1, -1, -1], [3, 4, -1, 6.5, 0]]
    with pytest.raises(EdgempError, match="'ragged' has 2 values in row 3"):
        Log.read(tmp_path / "x.parquet", "ragged")


def test_a_pickle_in_an_npz_is_not_opened(tmp_path):
    np.savez(tmp_path / "x.npz", state=STATE, notes=np.array([{}] * 60))
    np.testing.assert_array_equal(Log.read(tmp_path / "x.npz").rows, STATE)
    with pytest.raises(EdgempError, match="'notes' holds Python objects"):
        Log.read(tmp_path / "x.npz", "notes")


@RECORDINGS
@pytest.mark.parametrize("seed", range(3))
def test_topics_are_joined_without_looking_ahead(tmp_path, name, seed):
    rng = np.random.default_rng(seed)  # whole milliseconds, so that times often tie within a topic and across them
    topics = {key: (1000 * np.sort(rng.integers(1, 80, len(rows))), rows) for key, (_, rows) in TOPICS.items()}
    order = rng.permutation(list(topics)).tolist()
    log = Log.read(write_topics(tmp_path / name, topics), [f"{topic}.value" for topic in order])
    np.testing.assert_array_equal(log.rows, latest(topics, *order))


@RECORDINGS
def test_truth_from_the_same_file_is_read_at_the_inputs_times(tmp_path, name):
    paths = [write_topics(tmp_path / f"{run}{name}", TOPICS) for run in "ab"]
    inputs = as_log(Log.read(paths), [f"imu.value[{at}]" for at in range(3)], 3, "inputs")
    inputs, truth = paired(inputs, Log.read(paths, ["wheel.value", "gps.value"]), [Columns(None, 4)])
    for run, true_run in zip(inputs.runs, truth.runs, strict=True):
        np.testing.assert_array_equal(np.c_[run, true_run], latest(TOPICS, "imu", "wheel", "gps"))
    assert inputs.origin(50) == truth.origin(50) == f"{paths[1]}, row 11"


def test_a_truth_that_has_stopped_is_missing_but_an_input_is_held(tmp_path):
    times, values = 1000 * np.arange(1, 201), RNG.normal(size=(200, 1))
    path = write_topics(tmp_path / "x.bag", {"imu": (times, values), "mocap": (times[:100], values[:100])})
    inputs = Log.read(path, ["imu.value", "mocap.value"])
    inputs, truth = paired(inputs, Log.read(path, ["mocap.value"]), [Columns(None, 1)])
    assert np.isfinite(inputs.rows).all()
    assert np.flatnonzero(np.isnan(truth.rows)).tolist() == list(range(125, 200))


@RECORDINGS
def test_topics_are_listed_and_a_wrong_one_is_named(tmp_path, name):
    path = write_topics(tmp_path / name, TOPICS)
    listing = log_contents(described(path, no_progress))
    assert "imu: 60 rows at 1000 Hz\n" in listing and "  wheel.value[0..1]\n" in listing
    assert [len(run) for run in Log.read(path, "imu.value", run_column="imu.mode").runs] == [10] * 6
    with pytest.raises(EdgempError, match=r"no values for 'imy.value'. Its topics are 'gps', 'imu', 'wheel'"):
        Log.read(path, ["gps.value", "imy.value"])
    with pytest.raises(EdgempError, match="its columns must be named"):
        len(Log.read(path).runs)


def test_a_ulog_gives_a_topics_first_instance_unless_one_is_named(tmp_path):
    path = write_topics(tmp_path / "x.ulg", {"motor": TOPICS["wheel"], "motor[1]": TOPICS["gps"]})
    np.testing.assert_array_equal(Log.read(path, "motor.value").rows, latest(TOPICS, "wheel"))
    np.testing.assert_array_equal(Log.read(path, "motor[1].value").rows, latest(TOPICS, "gps"))


def test_joints_that_change_places_are_refused(tmp_path):
    path = write_topics(tmp_path / "x.bag", TOPICS, names=lambda _, index: ["hip", "knee"][:: 1 if index < 5 else -1])
    with pytest.raises(EdgempError, match=r"'wheel' list different things .*'hip', 'knee'.*'knee', 'hip'"):
        Log.read(path, "wheel.value")


@pytest.mark.parametrize("name", ["x.bag", "mcap", "sqlite"])
def test_camera_images_cost_no_memory(tmp_path, name):
    path = write_topics(tmp_path / name, TOPICS | {"camera": TOPICS["imu"]}, image=500_000)
    Log.read(path, "imu.value")  # the library's own tables are built on first use
    tracemalloc.start()
    Log.read(path, ["imu.value", "camera.mode"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * 500_000 / 3


@pytest.mark.parametrize("name", ["x.parquet", "x.h5", "x.npz", "x.bag", "mcap", "sqlite"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name, kept):
    has_topics = name in ("x.bag", "mcap", "sqlite")
    path = write_topics(tmp_path / name, TOPICS) if has_topics else write_arrays(tmp_path / name, ARRAYS)
    file = next(path.glob(f"{name}*.*")) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(EdgempError, match=f"{name}: .*cut short"):
        Log.read(path, "imu.value" if has_topics else "state")


@pytest.mark.filterwarnings("error")
def test_a_ulog_that_is_cut_short_gives_its_whole_messages_and_a_garbled_one_is_refused(tmp_path):
    path = write_topics(tmp_path / "x.ulg", TOPICS)
    content = path.read_bytes()
    Log.read(path, "imu.value")
    path.write_bytes(content[:-5])
    with pytest.warns(UserWarning, match="x.ulg is cut short"):
        np.testing.assert_array_equal(Log.read(path, "imu.value").rows, STATE[:-1, :3])
    path.write_bytes(content[:1000] + bytes(100) + content[1100:])
    with pytest.raises(EdgempError, match="damaged"):
        Log.read(path, "imu.value")


def test_a_log_past_the_limit_is_refused_from_its_first_rows(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("state", (10**10, 50), np.float32, chunks=(100, 50))
        file.create_dataset("camera", (10**10, 480, 640), np.uint8, chunks=(1, 480, 640))
    with pytest.raises(EdgempError, match="10,000,000,000 rows of 50 values, and the limit is 268,435,456"):
        Log.read(tmp_path / "x.h5", "state")
    with pytest.raises(EdgempError, match="'camera' has 307,200 values in each row"):
        Log.read(tmp_path / "x.h5", "camera")


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    path = write_arrays(tmp_path / "x.h5", ARRAYS)
    monkeypatch.delitem(sys.modules, "edgemp.logs.formats.hdf5", raising=False)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(EdgempError, match=r"needs h5py.*edgemp\[logs\]"):
        Log.read(path)


@TABLES
def test_a_table_is_listed(tmp_path, name):
    path = write_arrays(tmp_path / name, ARRAYS | {"time": np.arange(60) / 50})
    listing = log_contents(described(path, no_progress))
    assert listing.startswith("60 rows\n") and "  episode  (is not numeric)" in listing
    assert "  time  (rises by 0.02 a row: 50 Hz" in listing
