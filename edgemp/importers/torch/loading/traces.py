"""Catch TorchScript that was traced with dropout off, where that may have moved the dropout.

Dropout that is off hands back its argument. The tracer then gives its result to every later user of that argument,
such as a skip connection. The outputs stay the same, so no comparison with the model can show this.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import jit, nn

from edgemp.importers.refusals import refusal

_DROPOUTS = ("aten::dropout", "aten::feature_dropout")
_REMEDY = "Freeze the nn.Module itself, use torch.jit.script, or trace it with dropout in train mode."
# Only the layer before it can have seen its argument.
_INSIDE_A_SEQUENTIAL = re.compile(r"\(Sequential\)\.(?!0\()[^.]+$")


def check_traced_dropout(model: nn.Module) -> None:
    for script in _outermost_scripts(model):
        graph = script.inlined_graph  # Its nodes live only as long as it does.
        for dropout in (node for kind in _DROPOUTS for node in graph.findAllNodes(kind)):
            _, rate, is_on = (argument.toIValue() for argument in dropout.inputs())
            users = [use.user for use in dropout.output().uses() if use.user.kind() != "aten::size"]
            if not rate or is_on is not False or len(users) < 2:
                continue
            path = dropout.getModuleHierarchy()
            place = f"the dropout in {path or 'forward'}"
            if any(map(_leaks_from_a_sequential, users)):
                raise refusal(place, f"tracing in eval mode has also put it on a branch that had none. {_REMEDY}")
            if not _INSIDE_A_SEQUENTIAL.search(f"({script.original_name}).{path}"):
                raise refusal(
                    place,
                    f"it was traced in eval mode, and feeds {len(users)} operations. The trace no longer says which of"
                    f" them took the value from before the dropout, as a skip connection does. {_REMEDY}",
                )


def _outermost_scripts(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, jit.ScriptModule) and hasattr(module, "forward"):
        yield module
    else:
        for child in module.children():
            yield from _outermost_scripts(child)


def _leaks_from_a_sequential(user: Any) -> bool:
    """A Sequential returns one value, unless the tracer needs another of them outside it."""
    return bool(user.kind() == "prim::TupleConstruct" and user.getModuleHierarchy().endswith("(Sequential)"))
