"""One method of one model, running somewhere, and the harness firmware as such a device."""

import math
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgemp.compiler.signatures import LINEARIZE, PREDICT, Signature
from edgemp.emit.firmware import Coverage
from edgemp.errors import EdgempError
from edgemp.harness.link import Command, Link
from edgemp.support.arrays import Float32, Float64

NANOSECONDS, CYCLES, INSTRUCTIONS = UNITS = ("ns", "cycles", "instructions")
"""These are in the order of `edgemp_unit` in the runtime. Instructions are counted by an emulator."""
MAX_TIMED_CALLS = 64

_DESCRIPTION = struct.Struct("<64s16s8If")
_MOST_PER_SECOND = {NANOSECONDS: 1e9, CYCLES: 1e9, INSTRUCTIONS: 3e8}
"""A device counts at most about this fast, which says how soon its clock may wrap."""
_BACKWARDS = 2**32 - 2**24
"""A difference of ticks above this is a negative one, from a timer of up to 24 bits."""

Words = NDArray[np.uint32]


class Prediction(NamedTuple):
    status: int
    mean: Float32
    variance: Float32


class Linearization(NamedTuple):
    status: int
    mean: Float32
    covariance: Float32
    jacobian: Float32


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    flags: str
    instruction_set: str


@dataclass(frozen=True)
class Memory:
    """Sizes are in bytes. None stands for a figure that this target cannot give."""

    workspace: int
    flash: int | None = None
    stack: int | None = None
    stack_is_lower_bound: bool = False
    predict_workspace: int | None = None
    """This is the size of the workspace under PREDICT_ONLY."""
    state: int = 0

    @property
    def ram(self) -> int:
        return self.workspace + self.state + (self.stack or 0)


class Device(Protocol):
    @property
    def unit(self) -> str: ...

    @property
    def coverage(self) -> Coverage: ...

    @property
    def toolchain(self) -> Toolchain | None: ...

    def reset(self) -> None:
        """Make the state fresh, if the model has one."""

    def predict(self, x: Float32) -> Prediction:
        """A model with a state takes one step, and the device keeps the state."""

    def linearize(self, x: Float32, input_covariance: Float32 | None) -> Linearization: ...

    def selftest(self) -> bool | None:
        """Return whether the self-test passed, or None if the device has none."""

    def time(self, x: Float32, calls: int) -> Float64:
        """Return the duration of each of `calls` calls of `predict`, less the cost of measuring."""

    def memory(self, rows: Float32) -> Memory:
        """The stack is the deepest that any of the rows reaches."""


class Description(NamedTuple):
    """An image says this about one of its models."""

    sha256: str
    method: str
    samples: int
    workspace_bytes: int
    state_bytes: int
    models: int
    inputs: int
    outputs: int
    coverage: Coverage
    unit: str
    ticks_per_unit: float


def describe(link: Link, model: int) -> Description:
    try:
        sha256, method, *sizes, coverage, unit, ticks = _DESCRIPTION.unpack(link.ask(Command.DESCRIBE, model))
        texts = [text.rstrip(b"\0").decode("ascii") for text in (sha256, method)]
        if not "".join(texts).isprintable() or not 0 < ticks < math.inf:
            raise ValueError("a name or the clock's scale is impossible")
        return Description._make([*texts, *sizes, Coverage(coverage), UNITS[unit], ticks])
    except (struct.error, ValueError, IndexError) as error:
        raise EdgempError(
            f"{link.channel.name} describes itself wrongly: {error}. Check the arguments of edgemp_serve."
        ) from error


@dataclass
class Firmware:
    """This is a `Device` behind a link."""

    link: Link
    model: int = 0
    toolchain: Toolchain | None = None
    flash_bytes: int | None = None
    full_workspace_bytes: int | None = None
    measures_linearize: bool = False
    """If this is true, `time` and `memory` are of `linearize`, with a Jacobian and any input covariance that fits."""
    description: Description = field(init=False)

    def __post_init__(self) -> None:
        self.description = describe(self.link, self.model)

    @property
    def unit(self) -> str:
        return self.description.unit

    @property
    def coverage(self) -> Coverage:
        return self.description.coverage

    def reset(self) -> None:
        self._ask(Command.RESET, 0)

    def predict(self, x: Float32) -> Prediction:
        return Prediction(*self._call(Command.PREDICT, PREDICT, x))

    def linearize(self, x: Float32, input_covariance: Float32 | None) -> Linearization:
        return Linearization(*self._call(Command.LINEARIZE, LINEARIZE, x, input_covariance))

    def selftest(self) -> bool:
        return not self._ask(Command.SELFTEST, 1)[0]

    def time(self, x: Float32, calls: int) -> Float64:
        command = Command.TIME_LINEARIZE if self.measures_linearize else Command.TIME
        durations = self._in_units(self._ask(command, calls, x, calls))
        wrap_seconds = 2**32 / self.description.ticks_per_unit / _MOST_PER_SECOND[self.unit]
        if self.link.computing_seconds / calls > wrap_seconds:
            raise EdgempError("One call takes too long for the harness's 32-bit clock. Use fewer samples.")
        return np.maximum(durations - self._overhead, 0)

    def memory(self, rows: Float32) -> Memory:
        command = Command.LINEARIZE_STACK if self.measures_linearize else Command.MEASURE_STACK
        stack, painted = max(self._ask(command, 2, x).tolist() for x in rows)
        held = self.description.workspace_bytes
        least = held if self.coverage == Coverage.PREDICT_ONLY else None
        workspace, state = self.full_workspace_bytes or held, self.description.state_bytes
        return Memory(workspace, self.flash_bytes, stack, stack >= painted, least, state)

    def _call(self, command: Command, signature: Signature, *inputs: Float32 | None) -> list[Any]:
        """Send the inputs end to end, and cut the reply into the status and the signature's results."""
        sizes = {"inputs": self.description.inputs, "outputs": self.description.outputs}
        shapes = [argument.shape(sizes) for argument in signature.arguments if argument.is_result]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        floats = np.concatenate([array.ravel() for array in inputs if array is not None])
        words = self._ask(command, 1 + ends[-1], floats)
        results = np.split(words[1:].view("<f4"), ends[:-1])
        return [int(words[0]), *map(np.reshape, results, shapes)]

    @cached_property
    def _overhead(self) -> float:
        ticks = self._ask(Command.TIME_NOTHING, MAX_TIMED_CALLS, calls=MAX_TIMED_CALLS)
        return float(np.median(self._in_units(ticks)))

    def _in_units(self, ticks: Words) -> Float64:
        if ticks.max() > _BACKWARDS:
            raise EdgempError(
                f"The clock of {self.link.channel.name} ran backwards. edgemp_port_clock must count up through all "
                "32 bits: extend a 16-bit or 24-bit timer in software, and negate one that counts down."
            )
        return np.rint(ticks.astype(np.float64) / self.description.ticks_per_unit)

    def _ask(self, command: Command, words: int, floats: Float32 | None = None, calls: int = 0) -> Words:
        payload = b"" if floats is None else floats.astype("<f4").tobytes()
        content = self.link.ask(command, self.model, payload, calls, reply_bytes=4 * words)
        if len(content) != 4 * words:
            raise EdgempError(f"{self.link.channel.name} sent a result of the wrong size. Flash the harness again.")
        return np.frombuffer(content, "<u4")
