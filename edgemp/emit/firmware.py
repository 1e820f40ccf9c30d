"""The sources of harness firmware around given headers, and the command that builds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from edgemp.emit.targets import Target
from edgemp.errors import EdgempError
from edgemp.support.assets import asset_folder
from edgemp.support.templates import render

Files = dict[str, bytes]
"""Contents by relative path."""

PORT_FOLDER = "edgemp_target"
HARNESS_SOURCE = "edgemp_harness.c"
IMAGE = "harness.elf"


class Coverage(IntEnum):
    """How much of a model an image holds. runtime/edgemp_harness.c has the same levels."""

    PREDICT_ONLY = 0
    WITH_LINEARIZE = 1
    WITH_INPUT_COVARIANCE = 2


@dataclass(frozen=True)
class Model:
    """A header. For `Coverage.PREDICT_ONLY`, any C will do that defines these, with the prefix `net`:

    NET_INPUTS, NET_OUTPUTS, the strings NET_SHA256 and NET_METHOD, net_workspace and net_predict.
    """

    prefix: str
    text: str
    samples: int = 0
    workspace_bytes: int | None = None
    """Without PREDICT_ONLY, which an image may be built with."""


def harness_files(models: Sequence[Model], coverage: Coverage) -> Files:
    """Everything but the port."""
    files = {path.name: path.read_bytes() for path in sorted(asset_folder("runtime").glob("*.[ch]"))}
    files["edgemp_models.h"] = render("harness/edgemp_models.h.j2", models=models, coverage=coverage).encode()
    for model in models:
        if f"{model.prefix.lower()}.h" in files:
            raise EdgempError(f"The name {model.prefix} is taken by the harness. Freeze the model under another name.")
        files[f"{model.prefix}.h"] = model.text.encode()
    return files


def port_files(target: Target) -> Files:
    return {f"{PORT_FOLDER}/{name}": content for name, content in target.port_files().items()}


def compile_command(target: Target) -> list[str]:
    """Compiles the harness and the model, to an object file that `link_command` takes."""
    return [*_compiler(target), "-ffunction-sections", "-fdata-sections", "-c", HARNESS_SOURCE, "-o", "harness.o"]


def link_command(target: Target) -> list[str]:
    sources = ["edgemp_frame.c", *(f"{PORT_FOLDER}/{source}" for source in target.sources)]
    return _link(target, sources, IMAGE)


def link_predict_alone_command(target: Target, output: str) -> list[str]:
    """Links only what the first model's `predict` reaches, library code included. The result cannot run."""
    return _link(target, ["-nostartfiles", "-Wl,--gc-sections,--entry=edgemp_predict_0"], output)


def _compiler(target: Target) -> list[str]:
    return [*target.compiler, *target.flags, *(f"-D{define}" for define in target.defines), "-I."]


def _link(target: Target, arguments: list[str], output: str) -> list[str]:
    return [*_compiler(target), "harness.o", *arguments, "-L", PORT_FOLDER, *target.link_flags, "-lm", "-o", output]
