"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Told what is about to be done, and the share of that stage that is behind."""


def no_progress(_step: str, _done: float) -> None:
    pass
