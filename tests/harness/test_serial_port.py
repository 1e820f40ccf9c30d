"""Firmware from `emit --harness`, built by its own script, behind QEMU's pseudo-terminal."""

import os
import pty
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from edgemp import EdgempError, harness
from edgemp.emit.firmware import Coverage
from edgemp.emit.headers import as_model, header_for
from edgemp.emit.projects import emission
from edgemp.emit.targets import find_target
from edgemp.harness import link, serial_port, timing
from edgemp.harness.building import running
from edgemp.methods import METHODS, Method
from tests.harness.support import alter_one_weight, board_on_pty, ready_target
from tests.networks import mlp

BUNDLE = mlp()
M4F = find_target("cortex-m4f")
FOR_SIZE = replace(M4F, flags=(*M4F.flags, "-Os"))


@contextmanager
def flashed(folder, method, edit=lambda header: header):
    ready_target(FOR_SIZE.name)
    emission(BUNDLE, method, FOR_SIZE, harness=True, samples=40).write(folder)
    (folder / "net.h").write_text(edit((folder / "net.h").read_text()))
    subprocess.run(["sh", folder / "edgemp_target" / "build.sh"], check=True)
    with board_on_pty(FOR_SIZE, folder) as port:
        yield port


def test_one_image_verifies_and_times_every_method(tmp_path, monkeypatch):
    with flashed(tmp_path, None) as port:
        verified, timed = harness.verify(BUNDLE, port), harness.bench(BUNDLE, f"{port}@921600", samples=40)
        with pytest.raises(EdgempError, match="draws 40 samples, not 30"):
            harness.bench(BUNDLE, port)
        with pytest.raises(EdgempError, match="stale"):
            harness.verify(mlp(seed=1), port)
    assert verified.passed
    assert tuple(verified.methods) == tuple(timed.methods) == tuple(METHODS)
    assert timed.unit == "instructions"
    assert timed.speed_up("plain") > timed.speed_up("diagonal") > timed.speed_up("skew") > 1
    for method in ("diagonal", "adjoint", "skew"):  # sharing an image must not slow a model
        model = as_model(header_for(BUNDLE, Method(method), FOR_SIZE))
        with running(FOR_SIZE, model, Coverage.WITH_LINEARIZE) as alone:
            alone_max = timing.time_device(alone, BUNDLE.test_inputs).max
        assert timed.methods[method].timing.max == pytest.approx(alone_max, rel=0.002)


def test_an_image_with_one_method_is_judged_on_that(tmp_path):
    with flashed(tmp_path, "diagonal", lambda header: alter_one_weight(header, BUNDLE)) as port:
        verified, timed = harness.verify(BUNDLE, port), harness.bench(BUNDLE, port, deadline="100")
        with pytest.raises(EdgempError, match="holds diagonal, but not the method skew"):
            harness.verify(BUNDLE, port, ["skew"])
    assert (list(verified.methods), verified.passed) == (["diagonal"], False)
    assert (timed.judged, timed.passed, timed.speed_up("diagonal")) == ("diagonal", False, None)


def test_a_long_request_does_not_overflow_a_small_queue(monkeypatch):
    """A board on USB that takes 12 bytes a millisecond from a queue of 256."""
    queue, taken = bytearray(), bytearray()

    def write(data):
        queue.extend(data[: 256 - len(queue)])

    def sleep(seconds):
        taken.extend(queue[: (count := int(12_000 * seconds))])
        del queue[:count]

    monkeypatch.setattr(serial_port, "time", SimpleNamespace(sleep=sleep))
    serial_port.SerialChannel("board", SimpleNamespace(write=write)).write(request := bytes(range(256)) * 17)
    assert taken + queue == request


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
