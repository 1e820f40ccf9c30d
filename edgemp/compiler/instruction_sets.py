"""What the compiler needs to know about each kind of processor."""

import platform
from dataclasses import dataclass
from functools import cache

CACHE_LINE = 16
"""In floats."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    registers: int
    """Vector registers that a matrix product may fill."""
    microcontroller: bool = False
    """One instruction at a time and no cache to speak of, so weights are stored once, and loops cost their length."""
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
        InstructionSet("scalar", lanes=1, registers=30, microcontroller=True),
        InstructionSet("helium", lanes=4, registers=8, microcontroller=True, scalar_operands=True),
        InstructionSet("vector128", lanes=4, registers=15),
        InstructionSet("neon", lanes=4, registers=30),
        InstructionSet("avx2", lanes=8, registers=16, x86=True),
        InstructionSet("avx512", lanes=16, registers=32, x86=True),
    )
}


@cache
def host_instruction_set() -> InstructionSet:
    """The widest set that Numba will compile for here. NUMBA_CPU_FEATURES narrows it."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return INSTRUCTION_SETS["neon"]
    from llvmlite.binding import get_host_cpu_features
    from numba import config

    features = config.CPU_FEATURES
    if features is None:
        features = get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
    for name, needs in (("avx512", {"+avx512f"}), ("avx2", {"+avx2", "+fma"})):
        if needs <= set(features.split(",")):
            return INSTRUCTION_SETS[name]
    return INSTRUCTION_SETS["vector128"]
