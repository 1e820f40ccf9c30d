"""A board on a serial port: `serial:PORT[@BAUD]`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import serial

from edgemp.errors import EdgempError

DEFAULT_BAUD = 115_200

_POLL_SECONDS = 0.05
_CHUNK_BYTES = 64
_CHUNK_SECONDS = 10 * _CHUNK_BYTES / DEFAULT_BAUD
"""Over USB a request would arrive all at once, and overflow a queue such as the ESP32's, of 256 bytes."""


@dataclass(frozen=True)
class SerialChannel:
    name: str
    port: serial.Serial

    @property
    def bytes_per_second(self) -> float:
        return self.port.baudrate / 20  # A byte takes ten bits, and as much again is left to spare.

    def write(self, data: bytes) -> None:
        with self._connected():
            for start in range(0, len(data), _CHUNK_BYTES):
                time.sleep(_CHUNK_SECONDS if start else 0)
                self.port.write(data[start : start + _CHUNK_BYTES])

    def read(self, seconds: float) -> bytes:
        # The timeout stays as it is: changing it sets the port up anew, which resets some boards.
        with self._connected():
            return self.port.read(max(self.port.in_waiting, 1))

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EdgempError(f"Lost {self.name}: {error}. Check the cable, and reset the board.") from error


@contextmanager
def serial_channel(target: str) -> Iterator[SerialChannel]:
    path, _, baud = target.partition(":")[2].partition("@")
    if not path or (baud and not (baud.isdecimal() and int(baud) > 0)):
        raise EdgempError(f"Cannot read the target {target!r}. Write it as serial:/dev/ttyACM0 or serial:COM3@921600.")
    try:
        port = serial.Serial(path, int(baud or DEFAULT_BAUD), timeout=_POLL_SECONDS, write_timeout=10, exclusive=True)
    except (OSError, OverflowError, ValueError) as error:
        raise EdgempError(
            f"Cannot open {path}: {error}. Check the port's name and permissions, and close any serial monitor."
        ) from error
    with port:
        yield SerialChannel(target, port)
