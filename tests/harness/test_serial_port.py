"""Firmware from `emit --harness`, built by its own script, behind QEMU's pseudo-terminal."""

import os
import pty
import subprocess
from contextlib import contextmanager

import pytest

from edgemp import EdgempError, harness
from edgemp.emit.projects import emission
from edgemp.harness import link, timing
from edgemp.methods import METHODS
from tests.harness.support import alter_one_weight, board_on_pty, ready_target
from tests.networks import mlp

BUNDLE = mlp()


@contextmanager
def flashed(folder, method, edit=lambda header: header):
    target = ready_target("cortex-m4f")
    emission(BUNDLE, method, target, None, harness=True).write(folder)
    (folder / "net.h").write_text(edit((folder / "net.h").read_text()))
    subprocess.run(["sh", folder / "edgemp_target" / "build.sh"], check=True)
    with board_on_pty(target, folder) as port:
        yield port


def test_one_image_verifies_and_times_every_method(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "MOST_ROWS", 2)
    with flashed(tmp_path, None) as port:
        verified, timed = harness.verify(BUNDLE, port), harness.bench(BUNDLE, f"{port}@921600")
        with pytest.raises(EdgempError, match="draws 30 samples, not 100"):
            harness.bench(BUNDLE, port, samples=100)
        with pytest.raises(EdgempError, match="stale"):
            harness.verify(mlp(seed=1), port)
    assert verified.passed
    assert tuple(verified.methods) == tuple(timed.methods) == METHODS
    assert timed.unit == "instructions"
    assert timed.speed_up("plain") > timed.speed_up("diagonal") > timed.speed_up("skew") > 1


def test_an_image_with_one_method_is_judged_on_that(tmp_path):
    with flashed(tmp_path, "diagonal", lambda header: alter_one_weight(header, BUNDLE)) as port:
        verified, timed = harness.verify(BUNDLE, port), harness.bench(BUNDLE, port, deadline="100")
        with pytest.raises(EdgempError, match="holds diagonal, but not the method skew"):
            harness.verify(BUNDLE, port, ["skew"])
    assert (list(verified.methods), verified.passed) == (["diagonal"], False)
    assert (timed.judged, timed.passed, timed.speed_up("diagonal")) == ("diagonal", False, None)


def test_a_silent_port_is_an_error(monkeypatch):
    monkeypatch.setattr(link, "QUIET_SECONDS", 0.05)
    ends = pty.openpty()
    try:
        with pytest.raises(EdgempError, match="did not answer"):
            harness.verify(BUNDLE, f"serial:{os.ttyname(ends[1])}")
    finally:
        for end in ends:
            os.close(end)


@pytest.mark.parametrize("port", ["", "{}/absent", "{}", "{}/absent@fast", "{}/absent@0"])
def test_a_bad_port_is_explained(tmp_path, port):
    with pytest.raises(EdgempError, match=r"Cannot (open|read the target)"):
        harness.verify(BUNDLE, f"serial:{port.format(tmp_path)}")
