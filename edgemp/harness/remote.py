"""A Linux board behind the system's `ssh`: `ssh://[user@]host[:port]`."""

import io
import re
import shlex
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from edgemp.emit import firmware
from edgemp.emit.firmware import Coverage, Files, Model
from edgemp.emit.targets import Target, find_target
from edgemp.errors import EdgempError
from edgemp.harness import processes
from edgemp.harness.building import BUILD_SECONDS
from edgemp.harness.device import Firmware, Toolchain
from edgemp.harness.link import Link
from edgemp.support.text import printable

_ADDRESS = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:][\w:.%]*)\])(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "RemoteCommand=none",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
)
_PROBE_SECONDS = 30
_NATIVE = "-march=native"
_PROBE = (
    f"if cc {_NATIVE} -dM -E - </dev/null 2>/dev/null; then echo '#define EDGEMP_NATIVE 1'; "
    "else cc -dM -E - </dev/null; fi"
)
# The first row is taken whose macros the board's compiler all defines.
_INSTRUCTION_SETS = {
    "neon": {"__aarch64__"},
    "avx512": {"__AVX512F__", "__AVX512BW__"},
    "avx2": {"__AVX2__", "__FMA__", "__F16C__"},
    "vector128": {"__x86_64__"},
    "scalar": set(),
}


def ssh_command(address: str, script: str) -> list[str]:
    """The command runs `script` in the board's `sh`, whatever its login shell is."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"] or 22) < 65_536:
        raise EdgempError(f"Cannot read the target {address!r}. Write it as ssh://[user@]host[:port].")
    command = ["ssh", "-T", *(word for option in _OPTIONS for word in ("-o", option))]
    if match["user"]:
        command += ["-l", match["user"]]
    if match["port"]:
        command += ["-p", match["port"]]
    return [*command, "--", match["host"] or match["ipv6"], shlex.join(["sh", "-c", script])]


def target_from_macros(address: str, output: str) -> tuple[Target, Toolchain]:
    """Describe the target `host` as it would be on a board whose compiler predefines these macros."""
    macros = dict(re.findall(r"^#define (\w+) (.*)$", output, re.MULTILINE))
    instruction_set = next(name for name, needed in _INSTRUCTION_SETS.items() if needed <= macros.keys())
    host = find_target("host")
    flags = tuple(flag for flag in host.flags if flag != _NATIVE or "EDGEMP_NATIVE" in macros)
    version = printable(macros.get("__VERSION__", "")).strip('"')
    target = replace(host, name=address, instruction_set=instruction_set, flags=flags)
    return target, Toolchain(f"cc {version}", shlex.join(flags), instruction_set)


class Board:
    def __init__(self, address: str) -> None:
        succeeded, output = processes.run(ssh_command(address, _PROBE), None, _PROBE_SECONDS)
        if not succeeded:
            raise EdgempError(
                f"Cannot run a C compiler on {address}. Check that ssh logs in without a question (connect once by "
                f"hand, and use ssh-copy-id), and that `cc` is installed there.{processes.excerpt(output)}"
            )
        self.target, self._toolchain = target_from_macros(address, output)

    @contextmanager
    def running(self, model: Model, coverage: Coverage, patience: float) -> Iterator[Firmware]:
        """One connection copies the sources, builds them, carries the protocol and cleans up."""
        archive = _tar(firmware.harness_files([model], coverage) | firmware.port_files(self.target))
        steps = [
            "set -e",
            "folder=$(mktemp -d)",
            "trap 'rm -rf \"$folder\"' EXIT",
            "trap 'exit 1' HUP INT PIPE TERM",
            'cd "$folder"',
            f"head -c {len(archive)} | tar -xzmf -",
            shlex.join(firmware.compile_command(self.target)),
            shlex.join(firmware.link_command(self.target)),
            f"./{firmware.IMAGE}",
        ]
        with processes.process_channel(self.target.name, ssh_command(self.target.name, "; ".join(steps))) as channel:
            try:
                channel.write(archive)
                link = Link(channel, patience)
                link.await_start(BUILD_SECONDS)
                yield Firmware(link, toolchain=self._toolchain, full_workspace_bytes=model.workspace_bytes)
            finally:
                channel.finish(seconds=5)


def _tar(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
