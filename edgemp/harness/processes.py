"""Child processes that never outlive their use."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from edgemp.errors import EdgempError
from edgemp.support.text import printable

_PR_SET_PDEATHSIG = 1
_QUOTED_LINES = 15


@contextmanager
def child(command: Sequence[str], folder: Path | None, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process. On the way out, end it and everything that it started."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    environment = os.environ | {"LC_ALL": "C"}  # The linker's messages are parsed.
    if folder is not None:
        environment["TMPDIR"] = str(folder)  # A compiler that is killed leaves its scratch files.
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            start_new_session=True,
            # An emulator would spin for ever if edgemp were killed outright.
            preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)),
            **streams,
        )
    except OSError as error:
        raise EdgempError(f"Cannot run {command[0]}: {error.strerror}. Install it, or put it on PATH.") from error
    with process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)


def run(command: Sequence[str], folder: Path | None, seconds: float) -> tuple[bool, str]:
    """Return whether the command succeeded, and what it printed."""
    with child(command, folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return False, f"{command[0]} did not finish within {seconds:.0f} s."
    return process.returncode == 0, output.decode(errors="replace")


def excerpt(output: str) -> str:
    """Return the end of a program's output, made safe for a terminal."""
    lines = output.strip().splitlines()[-_QUOTED_LINES:]
    return "".join("\n    " + printable(line[:300]) for line in lines)


@dataclass(frozen=True)
class ProcessChannel:
    """This is a `Channel` to a program's standard input and output."""

    name: str
    process: subprocess.Popen[bytes]
    connection: socket.socket
    errors: IO[bytes]
    bytes_per_second: float = 1_000

    def write(self, data: bytes) -> None:
        self.connection.settimeout(10 + len(data) / self.bytes_per_second)
        try:
            self.connection.sendall(data)
        except OSError as error:
            raise self._stopped() from error

    def read(self, seconds: float) -> bytes:
        self.connection.settimeout(seconds)
        try:
            received = self.connection.recv(1 << 16)
        except TimeoutError:
            return b""
        except OSError as error:
            raise self._stopped() from error
        if not received:
            raise self._stopped()
        return received

    def finish(self, seconds: float) -> None:
        """End the program's input, and give it time to tidy up."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self.connection.shutdown(socket.SHUT_WR)
            self.process.wait(seconds)

    def _stopped(self) -> EdgempError:
        self.finish(2)
        status = self.process.poll()
        if status is None:
            how = "stopped listening"
        else:
            how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended early, with status {status}"
        self.errors.seek(0)
        return EdgempError(f"The harness on {self.name} {how}.{excerpt(self.errors.read().decode(errors='replace'))}")


@contextmanager
def process_channel(name: str, command: Sequence[str], folder: Path | None = None) -> Iterator[ProcessChannel]:
    if sys.platform == "win32":
        raise EdgempError(f"The target {name} cannot be run from Windows. Use WSL, or the target numba or serial:PORT.")
    # A socket, unlike a pipe, has time limits on both reading and writing.
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        tempfile.TemporaryFile() as errors,
        child(command, folder, stdin=theirs, stdout=theirs, stderr=errors) as process,
    ):
        theirs.close()
        yield ProcessChannel(name, process, ours, errors)
