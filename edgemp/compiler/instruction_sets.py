"""What the compiler needs to know about each kind of processor."""

import math
import platform
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

CACHE_LINE = 16
"""This many floats fill a cache line."""


@dataclass(frozen=True)
class Integers:
    """This describes how a processor multiplies int8 weights by int16 operands.

    A microcontroller adds a whole register's products to one total. Elsewhere each lane is a total, of its own pair.
    """

    registers: int
    """A tile of the product may fill this many registers."""
    unroll: int = 1
    int8_operands: bool = False
    """If this is true, it also multiplies int8 by int8, twice as many at a time."""
    planar: bool = False
    """If this is true, a register holds the first weights of all the pairs, and then the second ones."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    registers: int
    """A product in floats may fill this many vector registers."""
    integers: Integers
    tables: tuple[str, ...]
    """Its primitives are in these files of codegen/primitives/, the most specific first."""
    microcontroller: bool = False
    """It runs one instruction at a time and has little cache, so weights are stored once and loops cost time."""
    soft_float: bool = False
    """It has no FPU, so the header brings its own arithmetic."""
    x86: bool = False
    scalar_operands: bool = False
    """If this is true, a multiply-add can take one factor from a core register."""
    packs_weights: bool = True
    """If this is true and there is a cache, each product gets the weights in the order in which it reads them."""
    features: frozenset[str] = frozenset()
    """Numba may use these extensions, which have LLVM's names. C asks its own compiler."""

    @property
    def batch_rows(self) -> int:
        """This many samples, or rows of a batch, may share each load of a weight."""
        return 4 if self.microcontroller else 12

    def square_tile(self, rows: int) -> int:
        """Return the side of a square of sums that fits the registers, and cuts `rows` into about equal parts."""
        parts = math.ceil(rows / (math.isqrt(self.registers + 1) - 1 or 1))
        return math.ceil(rows / parts)

    def padded(self, width: int) -> int:
        return -(-width // self.lanes) * self.lanes


INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("scalar", 1, 30, Integers(10, unroll=8), ("scalar",), microcontroller=True),
        InstructionSet(
            "soft_float",
            1,
            8,
            Integers(8, unroll=2),
            ("fixed_point", "soft_float", "scalar"),
            microcontroller=True,
            soft_float=True,
        ),
        InstructionSet(
            "helium",
            4,
            8,
            Integers(8, unroll=8, int8_operands=True),
            ("helium", "vectors"),
            microcontroller=True,
            scalar_operands=True,
        ),
        InstructionSet("vector128", 4, 15, Integers(13), ("neon", "sse", "vectors")),
        InstructionSet("neon", 4, 30, Integers(28, int8_operands=True, planar=True), ("neon", "vectors")),
        InstructionSet("avx2", 8, 16, Integers(13, int8_operands=True), ("avx2", "x86", "vectors"), x86=True),
        InstructionSet("avx512", 16, 32, Integers(30, int8_operands=True), ("avx512", "x86", "vectors"), x86=True),
    )
}

FIXED_POINT_IN_NUMBA = replace(INSTRUCTION_SETS["soft_float"], tables=("fixed_point", "vectors"))
"""With this, Numba computes what a core without an FPU would, so that `quantize` can measure it."""

_NEEDS = {
    "neon": {"+neon"},
    "avx512": {"+avx512f", "+avx512bw"},
    "avx2": {"+avx2", "+fma", "+f16c"},
    "vector128": set(),
}


@cache
def host_instruction_set() -> InstructionSet:
    """Find the widest set that Numba will compile for here. NUMBA_CPU_FEATURES narrows it."""
    from llvmlite.binding import get_host_cpu_features
    from numba import config

    listed = config.CPU_FEATURES
    if listed is None and platform.machine().lower() in ("aarch64", "arm64"):
        listed = "+neon,+dotprod" if _has_arm_dot_product() else "+neon"
    elif listed is None:
        listed = get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    features = frozenset(each for each in listed.split(",") if each.startswith("+"))
    widest = next(INSTRUCTION_SETS[name] for name, needs in _NEEDS.items() if needs <= features)
    return replace(widest, features=features)


def _has_arm_dot_product() -> bool:
    """On Linux, LLVM leaves it out of the host's features. Every other Arm system that Numba runs on has it."""
    return sys.platform != "linux" or "asimddp" in Path("/proc/cpuinfo").read_text().split()
