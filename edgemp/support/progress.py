"""Long work reports its progress through these callbacks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Progress = Callable[[str, float], None]
"""It is called with the name of the current stage, and the fraction of that stage that is done."""


def no_progress(_stage: str, _done: float) -> None:
    pass


def no_progress_bar() -> AbstractContextManager[Progress]:
    return nullcontext(no_progress)
