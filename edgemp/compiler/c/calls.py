"""Spell an entry point's signature in C."""

import textwrap
from dataclasses import dataclass

from edgemp.compiler.c.printer import LINE_LENGTH
from edgemp.compiler.signatures import Argument, Role, Signature


@dataclass(frozen=True)
class CFunction:
    """It holds the pieces from which the templates write a public function, and the harness's call of it."""

    signature: Signature
    prefix: str

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def comment(self) -> str:
        return "/* " + "\n * ".join(textwrap.wrap(self.signature.comment, LINE_LENGTH - 6)) + " */"

    @property
    def declaration(self) -> str:
        parameters = [*map(self._parameter, self.signature.arguments), f"{self.prefix}_workspace *work"]
        unbroken = ", ".join(parameter.replace(" ", "~") for parameter in parameters)
        lines = textwrap.wrap(
            f"int~{self.prefix}_{self.name}({unbroken})", 100, subsequent_indent=" " * 8, break_long_words=False
        )
        return "\n".join(lines).replace("~", " ")

    @property
    def stateless_parameters(self) -> str:
        """The harness keeps the state and the workspace itself, so its wrappers take only these."""
        return ", ".join(self._parameter(each) for each in self.signature.arguments if each.role != Role.STATE)

    def arguments(self, state: str) -> str:
        """List the parameters' names, with the expression `state` in place of the state."""
        return ", ".join(state if each.role == Role.STATE else each.name for each in self.signature.arguments)

    @property
    def fail_safe(self) -> list[str]:
        """Return the statements that fill in the results of a call that cannot run."""
        return [self._fill(each) for each in self.signature.arguments if each.is_result]

    def _parameter(self, argument: Argument) -> str:
        kinds = {Role.INPUT: "const float", Role.STATE: f"{self.prefix}_state"}
        return f"{kinds.get(argument.role, 'float')} *{argument.name}"

    def _fill(self, result: Argument) -> str:
        macro = self.prefix.upper()
        lengths = [f"{macro}_{axis.upper()}" for axis in result.axes]
        is_variance = result.role == Role.VARIANCE
        stride = f"{lengths[1]} + 1" if is_variance and len(lengths) == 2 else "1"
        value = f"{macro}_INFINITY" if is_variance else f"{macro}_NAN"
        return f"{self.prefix}_fail_safe({result.name}, {' * '.join(lengths)}, {stride}, {value});"
