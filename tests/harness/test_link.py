"""Real firmware on this machine, behind a line that misbehaves."""

import time
from contextlib import contextmanager

import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.emit.firmware import IMAGE, Coverage
from edgemp.harness import frames, link
from edgemp.harness.building import built
from edgemp.harness.device import Firmware
from edgemp.harness.link import Command, Link, Reply
from edgemp.harness.processes import process_channel
from tests.harness.support import ready_target, toy_model

X = np.array([1.5, -6.03], np.float32)  # the second holds the bytes that frames must escape


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(link, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(link, "SETTLE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def image():
    with built(ready_target("host"), toy_model(), Coverage.WITH_INPUT_COVARIANCE) as folder:
        yield folder / IMAGE


class Line:
    """Passes each request through `outward`, and each whole frame from the device through `inward`."""

    name, bytes_per_second = "the board", 1e6

    def __init__(self, channel):
        self.channel, self.pending = channel, b""
        self.outward = self.inward = lambda data: data

    def write(self, data):
        self.channel.write(self.outward(data))

    def read(self, seconds):
        *whole, self.pending = (self.pending + self.channel.read(seconds)).split(frames.END)
        return b"".join(self.inward(frame + frames.END) for frame in whole)


@contextmanager
def connected(image, patience=5):
    with process_channel("the board", [str(image)]) as channel:
        line = Line(channel)
        device_link = Link(line, patience)
        device_link.await_start(60)
        yield line, Firmware(device_link)


def once(change, kind=None):
    """Apply `change` to the first frame, or the first of a kind."""
    changes = [change]
    return lambda frame: changes.pop()(frame) if changes and kind in (None, frame[2]) else frame


def flip(position):
    def change(frame):
        spoiled = bytearray(frame)
        spoiled[position] ^= 0x10
        return bytes(spoiled)

    return change


def notice(kind, version=link.VERSION, content=b""):
    return frames.encode(bytes([version, kind, 0, 0]) + content)


def test_floats_cross_as_bits(image):
    x = np.array([0x7FC0C1DB, 0x80000001], np.uint32).view(np.float32)  # a NaN with a payload, and a denormal
    with connected(image) as (_, device):
        assert device.predict(x).mean.tobytes() == x.tobytes()


@pytest.mark.parametrize("position", [0, 3, 10, -1])
@pytest.mark.parametrize("direction", ["outward", "inward"])
def test_a_corrupt_byte_is_retried(image, direction, position):
    with connected(image) as (line, device):
        setattr(line, direction, once(flip(position), Reply.RESULT if direction == "inward" else None))
        assert device.predict(X).mean.tolist() == X.tolist()
        assert device.predict(2 * X).mean.tolist() == (2 * X).tolist()


def test_a_request_that_is_sent_again_takes_no_second_step():
    counter = toy_model("static int steps; if (++steps > 1) return steps;")
    with built(ready_target("host"), counter, Coverage.PREDICT_ONLY) as folder, connected(folder / IMAGE) as ends:
        line, device = ends
        device.predict(X)
        line.inward = once(flip(10), Reply.RESULT)
        assert [device.predict(X).status, device.predict(X).status] == [2, 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: b"ets Jun  8 2016\r\n" + bytes(range(256)) + frame,
        lambda frame: frame + frame,
        lambda frame: frame[:7] + b"rebooting" + notice(Reply.STARTED),
    ],
    ids=["chatter", "repeat", "reset"],
)
def test_a_disturbed_result_is_never_taken_for_the_next(image, change):
    with connected(image) as (line, device):
        line.inward = once(change, Reply.RESULT)
        assert [device.predict(scale * X).mean[0] for scale in (1, 2, 3)] == [1.5, 3, 4.5]


@pytest.mark.parametrize(
    ("inward", "message"),
    [
        (lambda frame: b"", "did not answer"),
        (lambda frame: b"hello\n", "did not answer"),
        (flip(2), "damaged frames"),
        (lambda frame: notice(Reply.STARTED), "reset"),
        (lambda frame: notice(Reply.RESULT, version=1), "speaks protocol 1"),
        (lambda frame: notice(Reply.FAULT, content=b"\3\0\0\0"), "faulted, with cause 3"),
        (lambda frame: frame if frame[2] == Reply.ACCEPTED else b"", "took a request, then was silent"),
    ],
)
def test_lasting_trouble_ends_in_an_error_that_names_it(image, inward, message):
    with connected(image, patience=0.5) as (line, device):
        line.inward = inward
        with pytest.raises(EdgempError, match=message):
            device.predict(X)


@pytest.mark.parametrize(
    "babble",
    [b"tick\n", frames.START, frames.END, frames.encode(bytes([link.VERSION, Reply.ACCEPTED, 1, 0]))],
    ids=["text", "starts", "ends", "acceptances"],
)
def test_a_device_that_never_stops_talking_still_runs_out_of_time(babble):
    class Babbler:
        name, bytes_per_second = "the board", 1e6

        def write(self, data):
            pass

        def read(self, seconds):
            time.sleep(0.001)
            return babble

    talker = Link(Babbler(), patience=0.2)
    talker._sequence = 0
    with pytest.raises(EdgempError, match="the board"):
        talker.ask(Command.DESCRIBE)


@pytest.mark.parametrize(
    "request_",
    [
        {"command": 99},
        {"command": Command.PREDICT, "floats": bytes(4)},
        {"command": Command.PREDICT, "floats": bytes(8), "model": 1},
        {"command": Command.TIME, "floats": bytes(8), "calls": 65},
        {"command": Command.LINEARIZE, "floats": bytes(12)},
    ],
)
def test_the_device_refuses_a_request_out_of_bounds(image, request_):
    with connected(image) as (_, device):
        with pytest.raises(EdgempError, match="refused"):
            device.link.ask(**request_)
        assert device.predict(X).status == 0
