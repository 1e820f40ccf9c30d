import importlib
import re

import numpy as np
import pytest
from matplotlib.image import imread

import edgemp
from edgemp.demo import pendulum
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


def test_the_observer_loop_falls_back_while_the_encoder_fails_and_then_recovers(printed):
    fallbacks = {condition: int(count) for condition, count in re.findall(r"(.+): fell back in (\d+)", printed)}
    assert fallbacks["Healthy"] <= 2 and fallbacks["Encoder mended"] < 50
    assert (fallbacks["No reading"], fallbacks["Encoder slipped"]) == (3, 100)
    errors = list(map(float, re.findall(r"the speed was off by (\S+)", printed)))
    assert len(errors) == 3 and max(errors) < 0.1  # The speed swings by about 1 rad/s.


def test_the_filter_is_honest_within_the_data_and_flagged_outside_it(printed):
    inside, outside = map(int, re.findall(r"the model's noise: .* (\d+)% in the", printed))
    assert 85 <= inside <= 95 and outside < 60
    flagged_inside, flagged_outside = map(int, re.findall(r"the status flags (\d+)%", printed))
    assert flagged_inside <= 2 and flagged_outside >= 50


def test_planning_with_a_rollout_keeps_clear_of_the_wall(printed):
    hits = {name: int(share) for name, share in re.findall(r"Planning with (.+): .* wall in (\d+)%", printed)}
    assert hits["rollout"] <= 8 and hits["the mean alone"] >= 25


def test_one_command_takes_a_bag_to_a_guarded_header(tmp_path):
    toolchains.require("cc")
    assert "/torque: 1,500 rows at 25 Hz" in run_shell(f"sh '{ROOT}/examples/bag_to_header/run.sh'", tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "guarded/swing.h"
        int main(void) {
            static swing_workspace work;
            float swinging[] = {0.1f, 0.2f, 0.5f}, upside_down[] = {3.1f, 0.2f, 0.5f}, mean[1], variance[1];
            int far_status = swing_predict(upside_down, mean, variance, &work);
            int near_status = swing_predict(swinging, mean, variance, &work);
            return printf("%d %d %f", far_status, near_status, mean[0]) < 0;
        }
    """)
    far_status, near_status, mean = run_shell("cc main.c -lm && ./a.out", tmp_path).split()
    assert int(far_status) & edgemp.Status.INPUT_OUT_OF_RANGE
    assert int(near_status) == 0
    assert float(mean) == pytest.approx(pendulum.acceleration(np.array([[0.1, 0.2, 0.5]])).item(), abs=0.6)


def test_the_gesture_classifier_ships_and_flags_a_motion_that_it_has_never_seen(tmp_path):
    toolchains.require("arm-none-eabi-gcc", "qemu-system-arm")
    printed = run_shell(f"sh '{ROOT}/examples/gestures/run.sh'", tmp_path)
    assert "Can it ship? Yes" in printed and "PASSED: cortex-m4f" in printed
    results = np.loadtxt(re.findall(r"^[-+.,e\d]+$", printed, re.MULTILINE), delimiter=",")
    assert results[:4, :4].argmax(1).tolist() == [0, 1, 2, 3]
    assert (results[:, -1] != 0).tolist() == [False] * 4 + [True]
