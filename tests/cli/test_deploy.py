import hashlib
import json
import re
import shlex
import sys
from html import unescape
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import edgemp
from edgemp import cli, reference
from edgemp.graph.layers import Softmax
from edgemp.graph.network import Network
from edgemp.trust.holdout import held_out_rows
from tests import toolchains
from tests.deployment.policy import ROWS, write_policy
from tests.trust import bundles


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds x.npy, policy.onnx and model.emp."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    write_policy(tmp_path)
    bundles.healthy().save("model.emp")

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["edgemp", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed

    return command


def rebuild(run, folder):
    """The report's `emit` must give the same header, and its `deploy` the same header and bundle."""
    written = {path: path.read_bytes() for path in Path(folder).iterdir() if path.suffix != ".html"}
    page = Path(folder, "report.html").read_text()
    deploy, *_, emit = unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1]).splitlines()
    for line, suffixes in ((emit, [".h"]), (deploy, [".h", ".emp"])):
        for path in written:
            if path.suffix in suffixes:
                path.unlink()
        run(line.removeprefix("edgemp"))
        assert written == {path: path.read_bytes() for path in written}
    assert len(written) == 2


def test_a_policy_without_dropout_gets_plain_and_a_guard(run):
    toolchains.require("arm-none-eabi-gcc", "qemu-system-arm")
    onnx.save(onnx.load("policy.onnx"), "policy.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    command = "deploy policy.onnx --inputs x.npy --target cortex-m4f -o 'my out' --output-names 'u,<v>' --json"
    printed = run(f"{command} --name arm-1")
    result, bundle = json.loads(printed.out), edgemp.load("my out/arm_1.emp")
    assert (result["passed"], result["method"], result["precision"]) == (True, "plain", "float32")
    assert "no dropout" in result["notes"][0]
    assert (bundle.method, len(result["candidates"])) == ("plain", 1)
    read = ("policy.onnx", "weights", "x.npy")
    assert result["files"] == {name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in read}
    assert result["candidates"][0]["ram_bytes"] < 500
    assert "Measuring plain in float32" in printed.err
    predictor, (wanted,) = (
        edgemp.compile(bundle, "plain"),
        onnxruntime.InferenceSession("policy.onnx").run(None, {"x": ROWS}),
    )
    np.testing.assert_allclose(predictor(ROWS)[0], wanted, atol=1e-5)
    assert predictor.status(100 * ROWS[0]) & edgemp.Status.INPUT_OUT_OF_RANGE
    rebuild(run, "my out")

    failed = json.loads(run(f"{command} --flash 100 --precision float32", status=1).out)
    assert (failed["passed"], failed["nearest"]["final"]) == (False, True)
    assert not any(candidate["fits"] for candidate in failed["candidates"])
    assert not Path("my out/policy.h").exists()


def spoiled_log(case):
    """Return inputs and a truth that is the policy's outputs plus a little noise, with one thing wrong."""
    inputs = bundles.rows(2500)
    truth = onnxruntime.InferenceSession("policy.onnx").run(None, {"x": inputs})[0]
    noise = 0.02 * bundles.rows(2500, seed=1)[:, :2]
    if case == "glitch":
        inputs[1234, 0] = 65535
    elif case == "sentinel":
        inputs[::50, 1] = -99
    elif case == "swapped":
        inputs = inputs[:, ::-1]
    elif case == "unlike":
        noise[held_out_rows([2500])] *= 2.5
    elif case == "late":
        truth = np.roll(truth, 1, axis=0)
    elif case == "unflagged":
        noise[1000:1200] += 0.5
    return inputs, truth + noise


@pytest.mark.parametrize(
    ("case", "status", "said"),
    [
        ("glitch", 0, "x.npy, row 1235"),
        ("sentinel", 1, "input column 2"),
        ("swapped", 1, "no better than a constant"),
        ("unlike", 1, "do not cover the data"),
        ("late", 1, "Move the truth up by 1 row"),
        ("unflagged", 1, "the intervals miss and the status is 0"),
    ],
)
def test_a_header_is_written_only_for_a_build_that_holds_on_held_out_rows(run, case, status, said):
    toolchains.require("cc")
    for name, values in zip(("x.npy", "y.npy"), spoiled_log(case), strict=True):
        np.save(name, values)
    printed = run("deploy policy.onnx --inputs x.npy --truth y.npy --target host -o out", status)
    assert said in printed.out
    assert said in unescape(Path("out/report.html").read_text())
    assert [Path("out", name).exists() for name in ("policy.h", "policy.emp")] == [status == 0] * 2


def test_a_bundle_that_was_calibrated_to_the_wrong_truth_does_not_ship(run):
    toolchains.require("cc")
    bundle = edgemp.freeze("policy.onnx", ROWS, allow_deterministic=True)
    with pytest.warns(UserWarning, match="no better than a constant.*will not ship"):
        edgemp.calibrate(bundle, ROWS, reference.plain(bundle.network, ROWS)[::-1]).save("model.emp")
    assert "no better than a constant" in run("deploy model.emp --inputs x.npy --target host -o out", 1).out


def test_a_classifier_ships_with_its_temperature(run):
    toolchains.require("cc")
    model = bundles.two_saturating_layers().network.output
    bundles.bundle_of(Softmax(sources=(model,), log=False)).save("model.emp")
    logits = reference.plain(Network(model), ROWS)
    np.save("y.npy", (4 * logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(1))
    result = json.loads(run("deploy model.emp --inputs x.npy --truth y.npy --target host -o out --json").out)
    assert (result["method"], result["audit"]["classes"]["accuracy"] > 0.7) == ("plain", True)
    assert edgemp.load("out/model.emp").calibration.temperature == pytest.approx(1 / 4, rel=0.3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.emp --target numba", "cannot be used here"),
        ("model.emp --target host --deadline soon", "Cannot read the deadline"),
        ("model.emp --target host --deadline 500cycles", "this target counts ns"),
        ("model.emp --target host --method plain", "Choose from diagonal"),
        ("model.emp --target host --dropout a=0.1", "frozen already"),
        ("model.emp --target host --truth x.npy", "rows of 2 values"),
        ("model.emp --target host --truth labels.npy", "end the model with a softmax"),
        ("model.emp --target host -o .", "also read"),
    ],
)
def test_bad_usage_is_refused_before_any_work(run, line, message):
    np.save("labels.npy", ROWS.argmax(1))
    printed = run(f"deploy --inputs x.npy -o out {line}", status=2)
    assert message in printed.err
    assert not Path("out").exists()
