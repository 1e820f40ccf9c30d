"""What the compiler needs to know about each kind of processor."""

import platform
from dataclasses import dataclass, replace
from functools import cache

CACHE_LINE = 16
"""In floats."""


@dataclass(frozen=True)
class Integers:
    """How a processor multiplies small whole numbers.

    A microcontroller adds a whole register's products to one total. Elsewhere each lane is a total, of its own pair.
    """

    registers: int
    """That a tile may fill."""
    unroll: int = 1
    quads: bool = False
    """Whether it also multiplies bytes, four to a lane."""
    planar: bool = False
    """Whether a register holds the first weights of all the pairs, and then the second ones."""
    fused: bool = False
    """Whether Numba may use VNNI, or Arm's dot product. C asks its compiler."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    registers: int
    """Vector registers that a matrix product may fill."""
    integers: Integers
    microcontroller: bool = False
    """One instruction at a time and no cache to speak of, so weights are stored once, and loops cost their length."""
    soft_float: bool = False
    """No FPU, so the header brings its own arithmetic."""
    x86: bool = False
    scalar_operands: bool = False
    """Whether a multiply-add can take one factor from a core register."""
    packs_weights: bool = True
    """Whether, with a cache, each product gets the weights in the order in which it reads them."""

    @property
    def batch_rows(self) -> int:
        """How many samples, or rows of a batch, may share each load of a weight."""
        return 4 if self.microcontroller else 12

    def padded(self, width: int) -> int:
        return -(-width // self.lanes) * self.lanes


INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("scalar", 1, 30, Integers(10, unroll=8), microcontroller=True),
        InstructionSet("soft_float", 1, 8, Integers(8, unroll=2), microcontroller=True, soft_float=True),
        InstructionSet("helium", 4, 8, Integers(6, unroll=8), microcontroller=True, scalar_operands=True),
        InstructionSet("vector128", 4, 15, Integers(13)),
        InstructionSet("neon", 4, 30, Integers(28, quads=True, planar=True)),
        InstructionSet("avx2", 8, 16, Integers(13, quads=True), x86=True),
        InstructionSet("avx512", 16, 32, Integers(30, quads=True), x86=True),
    )
}


_NEEDS = {
    "neon": {"+neon"},
    "avx512": {"+avx512f", "+avx512bw"},
    "avx2": {"+avx2", "+fma", "+f16c"},
    "vector128": set(),
}
_FUSED_DOT = {"neon": "+dotprod", "avx512": "+avx512vnni", "avx2": "+avxvnni"}


@cache
def host_instruction_set() -> InstructionSet:
    """The widest set that Numba will compile for here. NUMBA_CPU_FEATURES narrows it."""
    from llvmlite.binding import get_host_cpu_features
    from numba import config

    listed = config.CPU_FEATURES
    if listed is None:
        is_arm = platform.machine().lower() in ("aarch64", "arm64")
        listed = "+neon," * is_arm + (get_host_cpu_features().flatten() if config.ENABLE_AVX or is_arm else "")
    features = set(listed.split(","))
    widest = next(INSTRUCTION_SETS[name] for name, needs in _NEEDS.items() if needs <= features)
    return replace(widest, integers=replace(widest.integers, fused=_FUSED_DOT.get(widest.name) in features))
