"""Show a plan as text: a line for each step, with what it writes and what it reads."""

from collections.abc import Iterator

from edgemp.compiler.plan.steps import Action, Branch, Call, Fused, Place, Product, Repeat, Step


def listing(steps: list[Step]) -> str:
    return "\n".join(_lines(steps))


def _lines(steps: list[Step], indent: str = "") -> Iterator[str]:
    def block(head: str, body: list[Step]) -> list[str]:
        return [f"{indent}{head}:", *_lines(body, f"{indent}    ")] if body else []

    for step in steps:
        if isinstance(step, Repeat):
            yield from block(f"for {step.counter.name} in range(0, {step.stop}, {step.step})", step.body)
        elif isinstance(step, Branch):
            test = step.condition.memory.name if isinstance(step.condition, Place) else _action(step.condition)
            yield from block(f"if {test}", step.body) + block(f"if not {test}", step.otherwise)
        elif isinstance(step, Fused):
            yield from block(f"one loop, which stores {_names(step.writes)}", list(step.parts))
        else:
            yield indent + _action(step)


def _action(action: Action) -> str:
    name = "product" if isinstance(action, Product | Fused) else action.rule.__name__
    results = ["status"] * (isinstance(action, Call) and action.sets_status) + [_names(action.writes)]
    call = f"{name}({_names([place for place in action.reads if place not in action.writes])})"
    return f"{', '.join(filter(None, results))} = {call}".removeprefix(" = ")


def _names(places: list[Place]) -> str:
    return ", ".join(place.memory.name for place in places)
