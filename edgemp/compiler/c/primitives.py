"""Write the C of the primitives and of the tuned rules, from the tables that `compiler.primitives` describes."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language.ir import Origin
from edgemp.compiler.primitives import merged, sections_of
from edgemp.support import templates

Choice = tuple[str | None, str]
"""A condition for the preprocessor, if there is one, and a text."""

_NAME = re.compile(r"\$(\w+)")


def c_operators(isa: InstructionSet) -> dict[str, str]:
    return merged(sections_of(isa), "operators")


def c_rule_body(isa: InstructionSet, prefix: str, origin: Origin, portable: list[str]) -> list[str]:
    """Put any tuned bodies of a rule ahead of the lines of its portable one."""
    tuned = [choice for choice in _choices(isa, "rules", origin.rule, origin.arguments) if choice[1].strip()]
    return _prefixed("\n".join(_chosen([*map(_indented, tuned), (None, "\n".join(portable))])), prefix).split("\n")


def c_primitives(
    isa: InstructionSet, prefix: str, used: Iterable[str], head: Callable[[str], str], *, external_weights: bool
) -> str:
    """Write the C of the `used` names and of all that they need. `head` spells a primitive's signature."""
    texts, values = dict[str, str](), {"n": isa.lanes, "external_weights": external_weights}

    def define(name: str) -> None:
        text = "\n".join(_chosen(_choices(isa, "definitions", name, values)))
        if not text and (bodies := _choices(isa, "c", name, values)):
            text = "\n".join([head(name), "{", *_chosen(list(map(_indented, bodies))), "}"])
        for needed in _NAME.findall(text):
            if needed != name and needed not in texts:
                define(needed)
        texts[name] = text

    for name in ["FUNCTION", *sorted(used)]:
        define(name)
    with_header = [section for section in sections_of(isa) if "include" in section]
    includes = ["\n".join(_chosen([(each.get("when"), f"#include <{each['include']}>")])) for each in with_header]
    return _prefixed("\n\n".join(filter(None, [*includes, *texts.values()])), prefix)


def _choices(isa: InstructionSet, kind: str, name: str, values: dict[str, Any]) -> list[Choice]:
    own = [section for section in sections_of(isa) if name in section.get(kind, ())]
    return [(section.get("when"), templates.render_text(section[kind][name], isa=isa, **values)) for section in own]


def _indented(choice: Choice) -> Choice:
    return choice[0], textwrap.indent(choice[1], "    ")


def _prefixed(text: str, prefix: str) -> str:
    return _NAME.sub(lambda found: f"{prefix.upper() if found[1].isupper() else prefix}_{found[1]}", text)


def _chosen(choices: list[Choice]) -> Iterator[str]:
    """Yield the lines by which the preprocessor takes the first text whose condition holds."""
    for index, (when, text) in enumerate(choices):
        if when is None:
            yield from ["#else", text, "#endif"] if index else [text]
            return
        yield from [f"#{'elif' if index else 'if'} {when}", text]
    if choices:
        yield "#endif"
