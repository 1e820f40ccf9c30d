"""What `edgemp emit` writes around the header: harness firmware, a CMake project or an Arduino library."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from edgemp.bundle import Bundle
from edgemp.compiler.header import Header
from edgemp.emit import firmware
from edgemp.emit.firmware import Coverage, Files
from edgemp.emit.headers import as_model, header_for
from edgemp.errors import EdgempError
from edgemp.files import write_atomically
from edgemp.methods import METHODS, Method
from edgemp.targets import Target
from edgemp.templates import render

PROJECTS = ("cmake", "arduino")

_MOST_COVARIANCE_INPUTS = 32
"""An input covariance then takes 4 kB of a board's RAM."""
_LONGEST_STEM = 50
"""Leaves room for a method's name in a prefix."""


@dataclass(frozen=True)
class Emission:
    files: Files
    headers: dict[Method, Header]
    """The first is the one for users to include."""

    def write(self, folder: Path) -> list[Path]:
        return [write_atomically(folder / name, content) for name, content in self.files.items()]


def emission(bundle: Bundle, method: str | None, target: Target | None, project: str | None, harness: bool) -> Emission:
    if project is not None and project not in PROJECTS:
        raise EdgempError(f"There is no project {project!r}. Choose {' or '.join(PROJECTS)}.")
    chosen = Method() if method is None else Method(method)
    header = header_for(bundle, chosen, target)
    headers = {chosen: header}
    if method is None and (harness or project == "arduino"):
        # A board holds one image, and `bench` compares methods, so that image holds them all.
        stem = header.prefix[:_LONGEST_STEM]
        for other in (Method(name) for name in METHODS if name != chosen.name):
            headers[other] = header_for(bundle, other, target, f"{stem}_{other.name}")

    if project == "arduino":
        return Emission(_arduino(bundle, headers), headers)
    files = {f"{header.prefix}.h": header.text.encode()}
    if harness:
        files |= _harness(bundle, headers) | ({} if target is None else _port(target))
    if project == "cmake":
        files |= _cmake(bundle, header, target, harness)
    return Emission(files, headers)


def _harness(bundle: Bundle, headers: dict[Method, Header]) -> Files:
    small = bundle.inputs <= _MOST_COVARIANCE_INPUTS
    models = [as_model(header, method) for method, header in headers.items()]
    return firmware.harness_files(models, Coverage.WITH_INPUT_COVARIANCE if small else Coverage.WITH_LINEARIZE)


def _port(target: Target) -> Files:
    commands = [shlex.join(command(target)) for command in (firmware.compile_command, firmware.link_command)]
    script = render("harness/build.sh.j2", commands=commands, image=firmware.IMAGE)
    return firmware.port_files(target) | {f"{firmware.PORT_FOLDER}/build.sh": script.encode()}


def _cmake(bundle: Bundle, header: Header, target: Target | None, harness: bool) -> Files:
    values = {"prefix": header.prefix, "row": _c_floats(bundle.test_inputs[0].tolist()), "harness": harness}
    values["native"] = target is not None and target.instruction_set == "host"
    return {
        "CMakeLists.txt": render("cmake/CMakeLists.txt.j2", **values).encode(),
        f"{header.prefix}_example.c": render("cmake/example.c.j2", **values).encode(),
    }


def _arduino(bundle: Bundle, headers: dict[Method, Header]) -> Files:
    header = next(iter(headers.values()))
    prefix = header.prefix
    values = {"prefix": prefix, "row": _c_floats(bundle.test_inputs[0].tolist()), "version": version("edgemp")}
    templates = {
        "library.properties": "library.properties",
        "examples/Predict/Predict.ino": "Predict.ino",
        "examples/Harness/Harness.ino": "Harness.ino",
    }
    files = {f"src/{prefix}.h": header.text.encode()}
    files |= {path: render(f"arduino/{name}.j2", **values).encode() for path, name in templates.items()}
    # Inside the sketch, so that other sketches do not build the harness. The model's header stays the library's.
    sketch = _harness(bundle, headers)
    del sketch[f"{prefix}.h"]
    return files | {f"examples/Harness/{name}": content for name, content in sketch.items()}


def _c_floats(values: Sequence[float]) -> str:
    return ", ".join(f"{value:#.9g}f" for value in values)
