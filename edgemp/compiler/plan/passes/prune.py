"""Drop the steps whose results nobody reads. So a layer may offer whatever some method could want."""

from dataclasses import replace

from edgemp.compiler.language import ir
from edgemp.compiler.plan.steps import Branch, Call, Place, Product, Repeat, Step


def prune(steps: list[Step]) -> list[Step]:
    return _pruned(steps, set())


def _pruned(steps: list[Step], needed: set[ir.Memory]) -> list[Step]:
    """`needed` is what later steps read. It gains what these do."""
    kept = (_useful_part(step, needed) for step in reversed(steps))
    return [step for step in kept if step is not None][::-1]


def _useful_part(step: Step, needed: set[ir.Memory]) -> Step | None:
    def is_needed(place: Place) -> bool:
        return place.memory in needed or isinstance(place.memory, ir.Parameter)

    if isinstance(step, Repeat):
        known = -1
        while known < len(needed):  # A round may need what the one before it left.
            known, body = len(needed), _pruned(step.body, needed)
        return replace(step, body=body) if body else None
    if isinstance(step, Branch):
        body, otherwise = _pruned(step.body, needed), _pruned(step.otherwise, needed)
        if not body and not otherwise:
            return None
        if isinstance(step.condition, Call):
            needed.update(place.memory for place in step.condition.reads)
        return replace(step, body=body, otherwise=otherwise)
    if not any(map(is_needed, step.writes)) and not (isinstance(step, Call) and step.sets_status):
        return None
    if isinstance(step, Product) and step.y2 and not is_needed(step.y2):
        step = replace(step, x2=None, y2=None, odds=None)
    needed.update(place.memory for place in step.reads)
    return step
