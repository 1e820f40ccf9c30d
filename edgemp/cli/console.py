"""Results go to standard output; progress and warnings go to standard error."""

import json

from rich.console import Console

# Markup is off, so that users' names stay text.
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
messages = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

CHECK_FAILED = 1
BAD_INPUT = 2


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
