"""Read the tables in codegen/primitives/, which spell the primitives of `rules.language` in C and in LLVM.

An instruction set lists its tables, and each table its sections, the most specific first. A section may hold:

- `when`, a condition for C's preprocessor, and `include`, a system header that it needs;
- `features`, which the processor must have before Numba uses the section;
- `c` and `llvm`, the bodies of primitives;
- `definitions`, whole pieces of C such as types, macros and helpers;
- `rules`, tuned bodies that see a rule's `Const` arguments and replace it in C unless they come out empty;
- `operators`, which C spells as a call of one of those.

In C, `$name` takes the model's prefix, and brings that name's own text into the header. Each text is a Jinja template.
"""

from functools import cache
from typing import Any

import tomli

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.support.assets import asset_folder

Section = dict[str, Any]


def llvm_primitives(isa: InstructionSet) -> dict[str, str]:
    usable = [section for section in sections_of(isa) if isa.features.issuperset(section.get("features", ()))]
    return merged(usable, "llvm")


def merged(sections: list[Section], kind: str) -> dict[str, str]:
    return {name: text for section in reversed(sections) for name, text in section.get(kind, {}).items()}


def sections_of(isa: InstructionSet) -> list[Section]:
    return [section for name in isa.tables for section in _table(name).values()]


@cache
def _table(name: str) -> dict[str, Section]:
    return tomli.loads((asset_folder("codegen") / "primitives" / f"{name}.toml").read_text(encoding="utf-8"))
