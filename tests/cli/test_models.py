"""`freeze`, `inspect` and `predict`, run in this process because PyTorch takes seconds to import."""

import inspect
import io
import sys
import warnings
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import edgemp
from edgemp import cli, logs
from edgemp.bundle import CALIBRATED_METHODS, Calibration, MethodFit
from tests import recurrent
from tests.importers import models
from tests.importers.models import ROWS

FACTORY = "tests.importers.models:loaded"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds net.emp and x.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    edgemp.freeze(models.sequential(), ROWS, output_names=["=x", "y"]).save("net.emp")
    np.savetxt("x.csv", ROWS, delimiter=",")

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["edgemp", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed

    return command


def numbers(text):
    return np.loadtxt(io.StringIO(text), np.float32, delimiter=",", skiprows=1)


def test_predict_starts_each_run_from_a_fresh_state(run):
    model, (a, b, c) = recurrent.Observer(), (recurrent.drifting_run(9, seed) for seed in range(3))
    replace(recurrent.stateful(model), method="plain").save("gru.emp")
    glitched = np.insert(np.c_[np.r_[a, b], np.repeat([7, 8], 9)], 4, [0, np.nan, 0, 7], axis=0)
    np.savetxt("a.csv", glitched, delimiter=",", header="x,y,z,lap", comments="")
    np.savetxt("b.csv", np.c_[c, np.full(9, 8)], delimiter=",", header="x,y,z,lap", comments="")
    results = numbers(run("predict gru.emp a.csv b.csv --run-column lap --keep-going").out)
    expected = model(torch.tensor(np.stack([a, b, c]))).detach().reshape(-1, 2)
    np.testing.assert_allclose(np.delete(results, 4, axis=0)[:, :2], expected, atol=1e-5)
    assert results[4, -1] == edgemp.Status.NOT_FINITE
    np.save("row.npy", a[0])
    assert "step_into" in run("predict gru.emp row.npy", status=2).err


def test_every_keyword_of_freeze_is_a_flag():
    assert set(inspect.signature(edgemp.freeze).parameters) < set(inspect.signature(cli.models.freeze).parameters)


def test_flags_give_the_bundle_that_keywords_give(run, tmp_path):
    model = models.sequential()
    model[0].bias.data += 1
    torch.save({"state_dict": model.state_dict()}, "weights.pth")
    np.savetxt("named.csv", ROWS[:, ::-1], delimiter=";", header="d;c;b;a")
    (tmp_path / "scaler.csv").write_text(",b,a,c,d\nmean,2,1,3,4\nscale,6,5,7,8\n")
    printed = run(
        f"freeze {FACTORY} -o arm.emp --weights weights.pth --inputs named.csv --dropout 3=0.3 --dropout 6=0"
        " --input-names a,b,c,d --output-names u,v --input-scaler scaler.csv --output-scaler 1,2:10,20"
        " --input-variance 0.01 --output 0"
    )
    expected = edgemp.freeze(
        model,
        ROWS,
        name="arm",
        dropout={"3": 0.3, "6": 0},
        input_names=list("abcd"),
        output_names=list("uv"),
        input_scaler=([1, 2, 3, 4], [5, 6, 7, 8]),
        output_scaler=([1, 2], [10, 20]),
        input_variance=[0.01] * 4,
    )
    assert edgemp.load("arm.emp").sha256 == expected.sha256
    assert "Dropout: 3 at 0.3 (declared)" in printed.out
    assert "skew" in printed.out  # the short audit


def test_the_header_of_a_scalers_table_says_the_order_of_the_inputs(run, tmp_path):
    np.savetxt("named.csv", ROWS[:, ::-1], delimiter=",", header="d,c,b,a", comments="")
    (tmp_path / "scaler.csv").write_text("a,b,c,d\n1,2,3,4\n5,6,7,8\n")
    run(f"freeze {FACTORY} -o arm.emp --inputs named.csv --input-scaler scaler.csv")
    assert edgemp.load("arm.emp").input_names == tuple("abcd")


@pytest.mark.parametrize("model", ["net.emp", FACTORY])
def test_inspect_shows_layers_sites_and_cost(run, model):
    lines = [" ".join(line.split()) for line in run(f"inspect {model}").out.splitlines()]
    assert "1 0 dense 4 -> 6 30 24" in lines
    assert "Dropout: 3 at 0.2, 6 at 0.1" in lines
    assert any(line.endswith("4 inputs, 2 outputs, 110 parameters, 72 multiply-adds") for line in lines)


def test_inspect_lists_the_layers_that_can_be_the_output(run):
    assert "layer:NAME: 0, 1, 2, 3, 4, 5, 6, 7\n" in run(f"inspect {FACTORY}").out
    assert "4 inputs, 6 outputs" in run(f"inspect {FACTORY} --output layer:4").out


def test_inspect_takes_a_model_without_dropout(run):
    assert "Dropout: none" in run(f"inspect {FACTORY} --dropout 3=0 --dropout 6=0").out


def test_inspect_keeps_long_names_whole(run):
    name = "block/" * 12
    edgemp.freeze(torch.nn.Sequential(OrderedDict({name: torch.nn.Linear(4, 2)})), allow_deterministic=True).save(
        "a.emp"
    )
    assert f"{name}  dense" in run("inspect a.emp").out


def test_names_stay_text(run):
    replace(edgemp.load("net.emp"), name="[red]a\x1b[2Jb").save("net.emp")
    assert "[red]a[2Jb: 4 inputs" in run("inspect net.emp").out


def test_predict_streams_what_the_predictor_gives(run, monkeypatch):
    monkeypatch.setattr(logs.table, "_BLOCK_VALUES", 28)
    predictor = edgemp.compile(edgemp.load("net.emp"), "diagonal")
    # The same blocks of seven rows, because a batch's size can move its last digits.
    expected = np.vstack([np.hstack(predictor(ROWS[start : start + 7])) for start in range(0, len(ROWS), 7)])
    printed = run("predict net.emp x.csv --method diagonal --threads 2").out
    assert printed.startswith("mean_=x,mean_y,variance_=x,variance_y\n")
    np.testing.assert_array_equal(numbers(printed), expected)
    assert run("predict net.emp x.csv --method diagonal -o y.npy").out == ""
    np.testing.assert_array_equal(np.load("y.npy"), expected)


def test_predict_takes_samples_and_a_seed(run):
    expected = np.hstack(edgemp.compile(edgemp.load("net.emp"), "mc", samples=7, seed=3)(ROWS))
    np.testing.assert_array_equal(numbers(run("predict net.emp x.csv --method mc --samples 7 --seed 3").out), expected)


@pytest.mark.parametrize(
    ("flag", "noise"),
    [
        ("--input-variance 0.5", {"input_variance": [0.5] * 4}),
        ("--input-variance 1,2,3,4", {"input_variance": [1, 2, 3, 4]}),
        ("--input-variance noise.npy", {"input_variance": ROWS**2}),
        ("--input-covariance noise.npy", {"input_covariance": np.eye(4) + 1}),
    ],
)
def test_predict_takes_sensor_noise(run, monkeypatch, flag, noise):
    monkeypatch.setattr(logs.table, "_BLOCK_VALUES", 28)
    np.save("noise.npy", *noise.values())
    expected = np.hstack(edgemp.compile(edgemp.load("net.emp"), "diagonal")(ROWS, **noise))
    np.testing.assert_array_equal(numbers(run(f"predict net.emp x.csv --method diagonal {flag}").out), expected)


def test_a_calibrated_bundle_adds_a_status_column(run):
    fits = dict.fromkeys(CALIBRATED_METHODS, MethodFit([1, 1], [0, 0], [1, 1], [1e9, 1e9]))
    replace(edgemp.load("net.emp"), calibration=Calibration(0.9, fits), input_range=([-1] * 4, [1] * 4)).save("net.emp")
    printed, outside = run("predict net.emp x.csv --method diagonal"), np.abs(ROWS) > 1
    np.testing.assert_array_equal(numbers(printed.out)[:, 4], edgemp.Status.INPUT_OUT_OF_RANGE * outside.any(1))
    flagged, counts = outside.any(1).sum(), outside.sum(0)
    assert f"{flagged} of 40 rows were flagged: {flagged} INPUT_OUT_OF_RANGE." in printed.err
    assert f"out of range: input {counts.argmax()} ({counts.max()}), " in printed.err


def test_keep_going_gives_bad_rows_their_status(run, tmp_path):
    (tmp_path / "x.csv").write_text("1,2,3,4\n1,nan,3,4\n3e38,-3e38,3e38,3e38\n1,ERR,3,4\n1,2,3,4\n1,2")
    printed = run("predict net.emp x.csv --method diagonal --keep-going")
    good, *bad, again, cut_off = numbers(printed.out)
    np.testing.assert_array_equal([*bad, cut_off], [[np.nan, np.nan, np.inf, np.inf, 1]] * 4)
    np.testing.assert_array_equal(good, again)
    assert (good[4], printed.err) == (0, "4 of 6 rows were flagged: 4 NOT_FINITE.\n")


@pytest.mark.parametrize(
    "line",
    [
        "calibrate net.emp --inputs x.csv --truth y.csv -o b.emp",
        "audit net.emp --inputs x.csv --truth y.csv",
        "predict net.emp x.csv --method diagonal --input-variance v.csv -o b.emp",
    ],
)
def test_tables_that_miss_different_rows_are_not_paired(run, tmp_path, line):
    for name, row, gap in (("x", "1,2,3,4\n", 3), ("y", "1,2\n", 30), ("v", "1,1,1,1\n", 30)):
        (tmp_path / f"{name}.csv").write_text(row * gap + "# " + row + row * (40 - gap))
    assert "first at row 4 of x.csv" in run(line, status=2).err
    assert not (tmp_path / "b.emp").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("line", ["inspect net.emp", "predict net.emp x.csv --method diagonal"])
def test_a_full_standard_output(run, monkeypatch, line):
    with suppress(OSError), Path("/dev/full").open("w") as full:  # closing it fails too
        monkeypatch.setattr(sys, "stdout", full)
        printed = run(line, status=2)
    assert "Cannot write to standard output: No space" in printed.err


def test_a_failure_far_down_names_its_row_and_leaves_the_old_result(run, tmp_path, monkeypatch):
    monkeypatch.setattr(logs.table, "_BLOCK_VALUES", 28)
    np.savetxt("x.csv", [*ROWS, [3e38, -3e38, 3e38, 3e38]])
    (tmp_path / "y.csv").write_text("old")
    assert "row 41 overflowed" in run("predict net.emp x.csv --method diagonal -o y.csv", status=2).err
    assert (tmp_path / "y.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"freeze {FACTORY} -o b.emp --dropout 3", "SITE=P"),
        (f"freeze {FACTORY} -o b.emp --dropout 3=0.1 --dropout 3=0.2", "twice"),
        (f"freeze {FACTORY} -o b.emp --dropout 3=0 --dropout 6=0", "--allow-deterministic"),
        (f"freeze {FACTORY} -o b.emp --input-scaler 1,2,3,4", "needs two rows"),
        (f"freeze {FACTORY} -o b.emp --input-variance 1;2", "--input-variance takes numbers"),
        (f"freeze {FACTORY} -o x.csv --inputs x.csv", "also read"),
        (f"freeze {FACTORY} -o x.csv --input-scaler ./x.csv", "also read"),
        ("predict net.emp other.csv -o x.csv --input-variance x.csv", "also read"),
        ("predict net.emp other.csv -o x.csv --input-covariance x.csv", "also read"),
        ("audit net.emp --inputs other.csv --html x.csv --input-variance x.csv", "also read"),
        ("calibrate net.emp --inputs a.csv --truth b.csv -o x.csv --noise-variance x.csv", "also read"),
        ("inspect net.emp --dropout 3=0", "cannot be changed"),
        ("predict net.emp net.emp --method diagonal", "net.emp: "),
        ("predict net.emp x.csv --method best", "no method 'best'"),
        ("predict net.emp x.csv --method diagonal --input-variance 1,1,1,1:2,2,2,2", "has 2 rows"),
    ],
)
def test_bad_usage(run, tmp_path, line, message):
    printed = run(line, status=2)
    assert (message in printed.err, printed.out) == (True, "")
    assert not (tmp_path / "b.emp").exists()
