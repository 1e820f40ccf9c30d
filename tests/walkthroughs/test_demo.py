"""test_install.py runs the demo without PyTorch."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import typer
from matplotlib.image import imread

import edgemp
from edgemp import harness, reference
from edgemp.bundle.refinement import Refinement
from edgemp.cli.demo import demo
from edgemp.demo import SHIPPED_MODEL, pendulum, training
from edgemp.fitting.refining import RefineStep
from edgemp.fitting.steps import Fitted
from edgemp.graph.layers import Dropout
from tests.snippets import run_shell


def error_of(bundle):
    inputs, _ = pendulum.log(500, seed=7)
    return np.sqrt(np.mean((reference.plain(bundle.network, inputs) - pendulum.acceleration(inputs)) ** 2))


def architecture(bundle):
    return [
        (type(node), node.width, isinstance(node, Dropout) and round(node.rate, 6)) for node in bundle.network.nodes
    ]


def test_the_demo_runs_without_a_c_compiler(tmp_path):
    command = [sys.executable, "-m", "edgemp", "demo", "--out", "my demo"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Trained with PyTorch" in printed
    assert "PASSED: the Numba predictor" in printed
    assert "Skipped the C header" in printed
    assert float(re.search(r"diagonal, refined .* (\S+)%", printed)[1]) < 3
    assert re.search(r"^ *1\.50 .* 0 *$", printed, re.MULTILINE)
    assert "The guard caught it from 3.1 rad on" in printed.splitlines()[-2]

    bundle = edgemp.load(tmp_path / "my demo" / "pendulum.emp")
    assert error_of(bundle) < 0.5  # the accelerations' own std is 7.7
    assert bundle.sha256 in (tmp_path / "my demo" / "pendulum.h").read_text()
    assert imread(tmp_path / "my demo" / "uncertainty.png").std() > 0
    suggestion = re.search(r"^edgemp predict .*", printed, re.MULTILINE)[0]
    assert run_shell(suggestion, tmp_path).startswith("mean_acceleration,variance_acceleration")

    shipped = edgemp.freeze(SHIPPED_MODEL)
    assert architecture(shipped) == architecture(bundle), "run python -m edgemp.demo.training"
    assert error_of(shipped) < 0.5


def test_a_failed_verification_stops_the_demo(tmp_path, monkeypatch, capsys):
    verify = harness.verify

    def verify_against_other_outputs(bundle, target, _):
        return verify(replace(bundle, test_outputs=bundle.test_outputs + 1), target, ["plain"])

    monkeypatch.setattr(harness, "verify", verify_against_other_outputs)
    monkeypatch.setattr(
        RefineStep,
        "fit",
        lambda _, bundle, log, __: Fitted(replace(bundle, refinement=Refinement({}, {"methods": {}})), log),
    )
    monkeypatch.setattr("edgemp.cli.demo._compare", lambda *_: None)
    monkeypatch.setattr("edgemp.cli.demo._plot", lambda *_: None)
    monkeypatch.setattr(training, "train", lambda: SHIPPED_MODEL)
    with pytest.raises(typer.Exit) as stop:
        demo(tmp_path)
    assert stop.value.exit_code == 1
    assert "FAILED" in capsys.readouterr().out
