"""Results go to standard output; progress and warnings go to standard error."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console
from rich.markup import escape

from edgemp.support.progress import Progress

# Markup is off, so that users' names stay text.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

CHECK_FAILED = 1
BAD_INPUT = 2


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


@contextmanager
def progress_bar(*, logged: bool = False) -> Iterator[Progress]:
    """With `logged`, each stage gets a line where there is no terminal to draw a bar on."""
    with rich.progress.Progress(
        console=messages, transient=True, redirect_stdout=False, disable=not messages.is_terminal
    ) as bar:
        task = bar.add_task("", total=1)

        def show(step: str, done: float) -> None:
            if logged and bar.disable and escape(step) != bar.tasks[0].description:
                messages.print(step)
            bar.update(task, description=escape(step), completed=done)

        yield show
