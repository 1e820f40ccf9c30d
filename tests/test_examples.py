import importlib
import re

import numpy as np
import pytest
from matplotlib.image import imread

import edgemp
from tests import toolchains
from tests.snippets import ROOT, run_shell, snippets


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def printed(folder):
    toolchains.require("cc")
    (folder / "examples").symlink_to(ROOT / "examples")
    ((_, commands),) = snippets(ROOT / "examples" / "README.md")
    assert all(example.name in commands for example in (ROOT / "examples").glob("*.[pc]*"))
    return run_shell(commands, folder)


def test_the_examples_write_their_files(folder, printed):
    assert edgemp.load(folder / "policy.emp").sha256 in (folder / "policy.h").read_text()
    assert imread(folder / "guarded_mpc.png").std() > 0


def test_only_the_guarded_controller_recovers_from_far_outside_the_data(printed):
    ends = {guard: float(angle) for guard, angle in re.findall(r"(with|without) the guard: ends at (\S+)", printed)}
    assert ends["with"] == pytest.approx(0.4, abs=0.05)
    assert ends["without"] > 3.2


def test_only_the_monitor_sees_a_weak_motor(printed):
    by_guard, by_monitor = re.search(r"half strength: .* stopped (\d+) steps and the monitor (\d+)", printed).groups()
    assert int(by_guard) == 0
    assert 280 < int(by_monitor) < 300  # of the 300 after the fault


def test_both_controllers_recover_inside_the_data(folder, printed, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    simulate = importlib.import_module("guarded_mpc").simulate
    predictor = edgemp.compile(edgemp.load(folder / "pendulum.emp"))
    for guarded in (False, True):
        angle, _, *alarms = simulate(predictor, guarded, lifted_to=0.8)
        assert angle[-1] == pytest.approx(0.4, abs=0.05)
        assert not np.any(alarms)


def test_the_c_loop_drives_only_inside_the_data(printed):
    ticks = re.findall(r"angle (\S+) +force +(\S+) .* status (\d+)", printed)
    forces = {float(angle): (float(force), int(status)) for angle, force, status in ticks}
    assert forces[0.6] == (pytest.approx(5.54, abs=0.5), 0)  # 9.81 sin(0.6)
    assert forces[1.8][0] == 0
    assert forces[1.8][1] & edgemp.Status.INPUT_OUT_OF_RANGE
