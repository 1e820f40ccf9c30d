"""Requests and replies over a line that may lose or spoil them."""

import random
import struct
import time
from collections import deque
from enum import IntEnum
from typing import Protocol

from edgemp.errors import EdgempError
from edgemp.harness import frames

VERSION = 2
ATTEMPTS = 5
QUIET_SECONDS = 2.0
"""A device that is not computing may stay silent for this long before the request is sent again."""
SETTLE_SECONDS = 0.2
"""After a damaged frame, which may only be chatter, a good one is awaited for this long."""


class Command(IntEnum):
    DESCRIBE = 1
    PREDICT = 2
    LINEARIZE = 3
    SELFTEST = 4
    TIME = 5
    TIME_NOTHING = 6
    MEASURE_STACK = 7
    RESET = 8
    TIME_LINEARIZE = 9
    LINEARIZE_STACK = 10


class Reply(IntEnum):
    STARTED = 128
    ACCEPTED = 129
    RESULT = 130
    DAMAGED = 131
    REFUSED = 132
    FAULT = 133


class Channel(Protocol):
    """A channel carries bytes to and from a device. One that has closed raises `EdgempError`."""

    @property
    def name(self) -> str: ...

    @property
    def bytes_per_second(self) -> float:
        """The line is expected to be at least this fast."""

    def write(self, data: bytes) -> None: ...

    def read(self, seconds: float) -> bytes:
        """Return whatever arrives first, or nothing once the time is up."""


class _TryAgainError(Exception):
    """Its text says what the device did."""


class Link:
    def __init__(self, channel: Channel, patience: float) -> None:
        """`patience` is how many seconds the device may compute for one request."""
        self.channel = channel
        self.computing_seconds = 0.0
        """The latest result took this long, from the moment that its request was accepted."""
        self.patience = patience
        self._decoder = frames.Decoder()
        self._frames: deque[bytes | None] = deque()
        # A board may still be answering an earlier, interrupted run.
        self._sequence = random.Random().randrange(256)

    def await_start(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not any(self._decoder.feed(self.channel.read(QUIET_SECONDS))):
            if time.monotonic() > deadline:
                raise EdgempError(f"{self.channel.name} did not start within {seconds:.0f} s. Try a smaller model.")

    def ask(self, command: Command, model: int = 0, floats: bytes = b"", calls: int = 0, reply_bytes: int = 0) -> bytes:
        """Return the result's content. `reply_bytes`, its rough size, only buys time on a slow line."""
        self._sequence = (self._sequence + 1) % 256
        request = frames.encode(struct.pack("<4BI", VERSION, command, self._sequence, model, calls) + floats)
        troubles = []
        for _ in range(ATTEMPTS):
            self.channel.write(request)
            try:
                return self._await_result(len(request), reply_bytes)
            except _TryAgainError as trouble:
                troubles.append(str(trouble))
        raise EdgempError(
            f"{self.channel.name} {' and '.join(dict.fromkeys(troubles))}, in {ATTEMPTS} attempts. Check that it runs "
            "the firmware from `edgemp emit --harness`, and check its power, cable and baud rate."
        )

    def _await_result(self, request_bytes: int, reply_bytes: int) -> bytes:
        sending, receiving = (size / self.channel.bytes_per_second for size in (request_bytes, reply_bytes))
        deadline = time.monotonic() + sending + QUIET_SECONDS
        trouble = "did not answer"
        accepted_at = None
        while self._frames or self._receive(deadline):
            if not self._frames:
                continue
            kind, content = self._interpret(self._frames.popleft())
            if kind == Reply.RESULT:
                self.computing_seconds = time.monotonic() - accepted_at if accepted_at else 0
                return content
            if kind == Reply.ACCEPTED and accepted_at is None:
                accepted_at, trouble = time.monotonic(), "broke off its answers"
                self._await_computation()
                deadline = time.monotonic() + receiving + QUIET_SECONDS
            elif kind in (Reply.DAMAGED, Reply.STARTED):
                trouble = "reset" if kind == Reply.STARTED else "exchanged damaged frames"
                deadline = min(deadline, time.monotonic() + receiving + SETTLE_SECONDS)
        raise _TryAgainError(trouble)

    def _await_computation(self) -> None:
        """Wait for the beginning of whatever frame follows an acceptance."""
        deadline = time.monotonic() + self.patience
        while not self._frames and not self._decoder.inside_frame:
            if not self._receive(deadline):
                raise EdgempError(
                    f"{self.channel.name} took a request, then was silent for {self.patience:.0f} s. It has "
                    "probably faulted: check that its FPU is enabled and that its stack is large enough."
                )

    def _receive(self, deadline: float) -> bool:
        """Read once, and return whether there was still time to."""
        remaining = deadline - time.monotonic()
        if remaining > 0:
            self._frames.extend(self._decoder.feed(self.channel.read(remaining)))
        return remaining > 0

    def _interpret(self, frame: bytes | None) -> tuple[int | None, bytes]:
        """Return the kind and content of a frame that bears on this request. Raise where trying again is futile."""
        if frame is None:
            return Reply.DAMAGED, b""
        version, kind, sequence, content = frame[0], frame[1], frame[2], frame[4:]
        advice = "Run `edgemp emit --harness` again and flash the result."
        if version != VERSION:
            raise EdgempError(f"{self.channel.name} speaks protocol {version}, and this edgemp {VERSION}. {advice}")
        if kind == Reply.FAULT:
            raise EdgempError(
                f"{self.channel.name} faulted, with cause {int.from_bytes(content[:4], 'little')}. Check that the "
                "compiler's flags suit the processor, that its FPU is enabled and that its stack is large enough."
            )
        if kind not in (Reply.DAMAGED, Reply.STARTED) and sequence != self._sequence:
            return None, b""
        if kind == Reply.REFUSED:
            raise EdgempError(f"{self.channel.name} refused a request, so its image has changed. {advice}")
        return kind, content
