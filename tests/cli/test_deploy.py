import json
import re
import shlex
import sys
from html import unescape
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import edgemp
from edgemp import cli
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


def repeat_the_steps(run, folder):
    """The report's commands, less the checks, must give the same files."""
    written = {path: path.read_bytes() for path in Path(folder).iterdir() if path.suffix != ".html"}
    page = Path(folder, "report.html").read_text()
    for path in written:
        path.unlink()
    for line in unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1]).splitlines():
        if line.split()[1] not in ("audit", "verify", "bench"):
            run(line.removeprefix("edgemp"))
    assert len(written) == 2
    assert written == {path: path.read_bytes() for path in written}


def test_a_policy_without_dropout_gets_plain_and_a_guard(run):
    toolchains.require("arm-none-eabi-gcc", "qemu-system-arm")
    command = "deploy policy.onnx --inputs x.npy --target cortex-m4f -o 'my out' --output-names 'u,<v>' --json"
    printed = run(f"{command} --name arm-1")
    result, bundle = json.loads(printed.out), edgemp.load("my out/arm_1.emp")
    assert (result["passed"], result["method"], result["precision"]) == (True, "plain", "float32")
    assert "no dropout" in result["notes"][0]
    assert "--method plain" in result["notes"][1]
    assert "Measuring plain in float32" in printed.err
    predictor, (wanted,) = (
        edgemp.compile(bundle, "plain"),
        onnxruntime.InferenceSession("policy.onnx").run(None, {"x": ROWS}),
    )
    np.testing.assert_allclose(predictor(ROWS)[0], wanted, atol=1e-5)
    assert predictor.status(100 * ROWS[0]) & edgemp.Status.INPUT_OUT_OF_RANGE
    repeat_the_steps(run, "my out")

    failed = json.loads(run(f"{command} --flash 100", status=1).out)
    assert (failed["passed"], failed["nearest"]["final"]) == (False, True)
    assert not any(candidate["fits"] for candidate in failed["candidates"])
    assert not Path("my out/policy.h").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.emp --target numba", "Give host"),
        ("model.emp --target host --deadline soon", "Cannot read the deadline"),
        ("model.emp --target host --dropout a=0.1", "frozen already"),
        ("model.emp --target host --truth x.npy", "rows of 2 values"),
        ("model.emp --target host -o .", "also read"),
    ],
)
def test_bad_usage_is_refused_before_any_work(run, line, message):
    printed = run(f"deploy --inputs x.npy -o out {line}", status=2)
    assert message in printed.err
    assert not Path("out").exists()
