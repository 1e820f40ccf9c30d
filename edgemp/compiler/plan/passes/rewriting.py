"""Rewrite a plan step by step, and remember the other forms in which its places are already held."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from edgemp.compiler.language import ir
from edgemp.compiler.language.translate import Rule
from edgemp.compiler.plan.steps import Action, Branch, Call, Place, Repeat, Step, actions, inside
from edgemp.compiler.plan.storage import Storage

Form = TypeVar("Form")


class Rewriter:
    """It collects one block's new steps."""

    def __init__(self, storage: Storage, read: set[ir.Memory], forms: dict[tuple[Place, Hashable], Any]) -> None:
        """`read` is what any step of the original plan reads."""
        self.storage, self.read, self.forms = storage, read, forms
        self.steps: list[Step] = []

    def call(self, rule: Rule, *arguments: object, **keywords: object) -> None:
        self.steps.append(Call.of(rule, *arguments, **keywords))

    @contextmanager
    def repeat(self, name: str, count: int) -> Iterator[Any]:
        """Put the block's steps in a loop, and yield its counter."""
        if count == 1:
            yield 0
            return
        loop = Repeat(ir.Variable(ir.Type.INT, name), count, 1, [])
        outer, self.steps = self.steps, loop.body
        yield loop.counter
        self.steps = [*outer, loop]

    def derived(self, place: Place, kind: Hashable, convert: Callable[[], Form]) -> Form:
        """Plan a conversion of the place, unless an earlier one of that kind still holds its values."""
        if (place, kind) not in self.forms:
            self.forms[place, kind] = convert()
        form: Form = self.forms[place, kind]
        return form

    def rewritten(self, steps: list[Step], expand: Callable[["Rewriter", Action], None]) -> list[Step]:
        """`expand` appends the steps that replace an action. What is derived inside a block ends with that block."""
        for step in steps:
            written = {place.memory for action in actions([step]) for place in action.writes}
            self.forms = {key: form for key, form in self.forms.items() if key[0].memory not in written}
            if isinstance(step, Repeat | Branch):
                self.steps.append(
                    inside(step, lambda body: Rewriter(self.storage, self.read, self.forms).rewritten(body, expand))
                )
            else:
                expand(self, step)
        return self.steps
