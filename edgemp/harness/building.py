"""Build harness firmware for a target on this machine, and start it."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from edgemp.compiler.c.header import Header
from edgemp.emit import firmware
from edgemp.emit.firmware import Coverage, Model
from edgemp.emit.headers import as_model, instruction_set_of
from edgemp.emit.targets import Target, shipped_names
from edgemp.errors import EdgempError
from edgemp.harness import processes
from edgemp.harness.device import Firmware, Memory, Toolchain
from edgemp.harness.link import Link
from edgemp.harness.timing import worst_memory

BUILD_SECONDS = 900

_OVERFLOW = re.compile(r"region [`'](\w+)'.*? overflowed by (\d+) bytes")


class DoesNotFitError(EdgempError):
    pass


@contextmanager
def built(target: Target, model: Model, coverage: Coverage) -> Iterator[Path]:
    """Yield a scratch folder with the image, which covers as much of `coverage` as fits."""
    with tempfile.TemporaryDirectory(prefix="edgemp-") as scratch:
        folder, coverage = Path(scratch), model.limited(coverage)
        (folder / firmware.PORT_FOLDER).mkdir()
        while True:
            for name, content in (firmware.harness_files([model], coverage) | firmware.port_files(target)).items():
                (folder / name).write_bytes(content)
                (folder / name).chmod(0o700 if name.endswith(".sh") else 0o600)
            try:
                _run(firmware.compile_command(target), target, folder)
                _run(firmware.link_command(target), target, folder)
                break
            except DoesNotFitError:
                if coverage == Coverage.PREDICT_ONLY:
                    raise
                coverage = Coverage(coverage - 1)
        yield folder


@contextmanager
def running(
    target: Target, model: Model, coverage: Coverage = Coverage.PREDICT_ONLY, patience: float = 60
) -> Iterator[Firmware]:
    """Build firmware around `model`, which need not be edgemp's own C, and run it on `target`."""
    target.require_programs()
    with built(target, model, coverage) as folder:
        flash = _flash_bytes(target, folder)
        _, version = processes.run([*target.compiler, "--version"], folder, BUILD_SECONDS)
        toolchain = Toolchain(version.partition("\n")[0], shlex.join(target.flags), instruction_set_of(target))
        if target.prepare:
            _run(_with_image(target.prepare, folder), target, folder)
        with processes.process_channel(target.name, _with_image(target.run, folder), folder) as channel:
            yield Firmware(Link(channel, patience), 0, toolchain, flash, model.workspace_bytes)


def planned_memory(header: Header) -> Memory:
    return Memory(header.workspace_bytes, predict_workspace=header.predict_workspace_bytes, state=header.state_bytes)


def measure_memory(header: Header, target: Target) -> Memory:
    """The stack needs a run, which is left out for a user's target: that may flash a board."""
    model = as_model(header)
    if target.name in shipped_names():
        with running(target, model) as device:
            return worst_memory(device, header.bundle.test_inputs)
    with built(target, model, Coverage.PREDICT_ONLY) as folder:
        return replace(planned_memory(header), flash=_flash_bytes(target, folder))


def is_ready(target: Target) -> bool:
    """Return whether its programs are installed, and its C library, which is often a package of its own."""
    if target.missing_programs():
        return False
    command = [*target.compiler, *target.flags, "-include", "math.h", "-fsyntax-only", "-x", "c", os.devnull]
    return processes.run(command, None, BUILD_SECONDS)[0]


def _flash_bytes(target: Target, folder: Path) -> int | None:
    """Measure the code and constants of the model's calls and self-test. That takes a GNU-style linker."""
    output = "model.elf"
    linked, _ = processes.run(firmware.link_model_alone_command(target, output), folder, BUILD_SECONDS)
    if not linked:
        return None
    with (folder / output).open("rb") as image:
        try:
            sections = list(ELFFile(image).iter_sections())
        except ELFError:
            return None
    stored = [section for section in sections if section["sh_type"] in ("SHT_PROGBITS", "SHT_ARM_EXIDX")]
    return sum(section["sh_size"] for section in stored if section["sh_flags"] & SH_FLAGS.SHF_ALLOC)


def _with_image(command: Sequence[str], folder: Path) -> list[str]:
    return [word.replace("{image}", str(folder / firmware.IMAGE)) for word in command]


def _run(command: Sequence[str], target: Target, folder: Path) -> None:
    succeeded, output = processes.run(command, folder, BUILD_SECONDS)
    if succeeded:
        return
    if overflows := dict(_OVERFLOW.findall(output)):
        excess = " and ".join(f"{int(size):,} bytes more {region}" for region, size in overflows.items())
        raise DoesNotFitError(
            f"The model does not fit {target.name}: with the harness, it needs {excess} than there is. "
            "Use a smaller model, a cheaper method or a larger target."
        )
    hint = f"\nIf a library is missing: {target.install_line}" if target.install_line else ""
    raise EdgempError(f"Building for {target.name} failed, in {command[0]}:{processes.excerpt(output)}{hint}")
