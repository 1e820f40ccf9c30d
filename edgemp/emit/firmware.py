"""The sources of harness firmware around given headers, and the command that builds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from edgemp.compiler.c.calls import CFunction
from edgemp.compiler.signatures import LINEARIZE, PREDICT, STATE, Signature
from edgemp.emit.targets import Target
from edgemp.errors import EdgempError
from edgemp.support.assets import asset_folder
from edgemp.support.templates import render

Files = dict[str, bytes]
"""This holds the contents of files, by their relative paths."""

PORT_FOLDER = "edgemp_target"
HARNESS_SOURCE = "edgemp_harness.c"
IMAGE = "harness.elf"


class Coverage(IntEnum):
    """An image holds this much of a model. runtime/edgemp_harness.c has the same levels."""

    PREDICT_ONLY = 0
    WITH_LINEARIZE = 1
    WITH_INPUT_COVARIANCE = 2


@dataclass(frozen=True)
class Model:
    """This is a header that the harness serves. It need not be edgemp's own.

    With the prefix `net`, it defines NET_INPUTS, NET_OUTPUTS, the strings NET_SHA256 and NET_METHOD, net_workspace,
    net_selftest, and a function for each of the `signatures` that the image's coverage includes.
    """

    prefix: str
    text: str
    samples: int = 0
    workspace_bytes: int | None = None
    """This is the size of the whole workspace, even if the image is built with PREDICT_ONLY."""
    signatures: tuple[Signature, ...] = (PREDICT, LINEARIZE)

    @property
    def calls(self) -> list[CFunction]:
        return [CFunction(signature, self.prefix) for signature in self.signatures]

    @property
    def has_state(self) -> bool:
        return STATE in self.signatures[0].arguments

    def limited(self, coverage: Coverage) -> Coverage:
        """A header with one entry point has nothing that the higher levels could add."""
        return coverage if self.signatures[1:] else Coverage.PREDICT_ONLY


def harness_files(models: Sequence[Model], coverage: Coverage) -> Files:
    """Return all of the firmware's sources apart from the board's port."""
    files = {path.name: path.read_bytes() for path in sorted(asset_folder("runtime").glob("*.[ch]"))}
    coverage = models[0].limited(coverage)
    files["edgemp_models.h"] = render("harness/edgemp_models.h.j2", models=models, coverage=coverage).encode()
    for model in models:
        if f"{model.prefix.lower()}.h" in files:
            raise EdgempError(f"The name {model.prefix} is taken by the harness. Freeze the model under another name.")
        files[f"{model.prefix}.h"] = model.text.encode()
    return files


def port_files(target: Target) -> Files:
    return {f"{PORT_FOLDER}/{name}": content for name, content in target.port_files().items()}


def compile_command(target: Target) -> list[str]:
    """This compiles the harness and the model to an object file that `link_command` takes."""
    return [*_compiler(target), "-ffunction-sections", "-fdata-sections", "-c", HARNESS_SOURCE, "-o", "harness.o"]


def link_command(target: Target) -> list[str]:
    sources = ["edgemp_frame.c", *(f"{PORT_FOLDER}/{source}" for source in target.sources)]
    return [*_link(target, sources, IMAGE), "-lm"]


def link_model_alone_command(target: Target, output: str) -> list[str]:
    """This links what the first model's calls and its self-test reach, only so that it can be measured.

    The compiler's own routines, such as software floating point, are linked. The C library, which firmware has anyway,
    is not.
    """
    roots = "--entry=edgemp_predict_0,--undefined=edgemp_selftest_0,--undefined=edgemp_linearize_0"
    lenient = "--unresolved-symbols=ignore-all,--noinhibit-exec"  # The calls into the C library lead nowhere.
    flags = ["-nostartfiles", "-nolibc", f"-Wl,--gc-sections,{lenient},{roots}"]
    return _link(target, flags, output)


def _compiler(target: Target) -> list[str]:
    return [*target.compiler, *target.flags, *(f"-D{define}" for define in target.defines), "-I."]


def _link(target: Target, arguments: list[str], output: str) -> list[str]:
    return [*_compiler(target), "harness.o", *arguments, "-L", PORT_FOLDER, *target.link_flags, "-o", output]
