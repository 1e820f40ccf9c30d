"""Write the Numba functions around an entry point, from its signature."""

from collections.abc import Sequence
from typing import Any

from numba import types

from edgemp.compiler.numba import shared_batch
from edgemp.compiler.numba.jit import Native, jit
from edgemp.compiler.numba.program import Entry
from edgemp.compiler.signatures import Argument, Role, Sizes
from edgemp.errors import EdgempError

STATUSES = types.Array(types.int32, 1, "C")

_ONE_CALL = """
def kernel(weights, workspace, {parameters}):
    is_short = len(weights) < {entry.weights_size} or len(workspace) < {entry.workspace_size}
    if is_short or weights[{entry.stamp_index}] != {entry.stamp}:
        raise EdgempError("A kernel needs the `weights` and a `new_workspace()` of the predictor that it came from.")
    if {any_shape_is_wrong}:
        raise EdgempError("A kernel needs arrays of these shapes: {shapes}.")
    return ENTRY((weights, workspace, {passed}))
"""

_EACH_ROW = """
def kernel(weights, workspace, batch, {parameters}, statuses):
    arrive(batch)
    while True:
        row = claim(batch, 1)
        if row >= len(statuses):
            return leave(batch)
        statuses[row] = ENTRY((weights, workspace, {passed}))
"""


def one_call(entry: Entry, arguments: Sequence[Argument], sizes: Sizes) -> Any:
    """Compile kernel(weights, workspace, *arguments) -> status, which checks every array's shape.

    The entry point gets NULL for any of its arrays that is not among the `arguments`.
    """
    names = [argument.name for argument in arguments]
    checks = []
    for argument in arguments:
        is_wrong = f"{argument.name}.shape != {argument.shape(sizes)}"
        checks.append(f"({argument.name} is not None and {is_wrong})" if argument.optional else is_wrong)
    source = _ONE_CALL.format(
        entry=entry,
        parameters=", ".join(names),
        any_shape_is_wrong=" or ".join(checks),
        shapes=", ".join(f"{argument.name} {argument.shape(sizes)}" for argument in arguments),
        passed=", ".join(name if name in names else "None" for name in entry.parameter_sizes),
    )
    return _compiled(source, entry.code, [_type(argument) for argument in arguments], nogil=False)


def each_row(entry: Entry, arguments: Sequence[Argument], *, is_loaded: bool = False) -> Any:
    """Compile kernel(weights, workspace, batch, *arguments, statuses), which checks nothing and releases the GIL.

    Every argument but a state has a first axis of rows. An optional input may have one row that stands for all. The
    threads that share a batch each make this call, and claim rows in order until none are left. With `is_loaded`, the
    entry point's code is taken from its `one_call`, and is not compiled again.
    """
    rows = {argument.name: _row_of(argument) for argument in arguments}
    source = _EACH_ROW.format(
        parameters=", ".join(rows), passed=", ".join(map(rows.__getitem__, entry.parameter_sizes))
    )
    arrays = [_type(argument, extra_axes=0 if argument.role == Role.STATE else 1) for argument in arguments]
    code = entry.code.loaded if is_loaded else entry.code
    return _compiled(source, code, [shared_batch.NUMBA_TYPE, *arrays, STATUSES], nogil=True)


def floats(axes: int, *, readonly: bool = False) -> Any:
    return types.Array(types.float32, axes, "C", readonly=readonly)


def _type(argument: Argument, extra_axes: int = 0) -> Any:
    array = floats(len(argument.axes) + extra_axes, readonly=argument.role == Role.INPUT)
    return types.Optional(array) if argument.optional else array


def _row_of(argument: Argument) -> str:
    name = argument.name
    if argument.role == Role.STATE:
        return name
    if argument.optional:
        return f"None if {name} is None else {name}[min(row, len({name}) - 1)]"
    return f"{name}[row]"


def _compiled(source: str, code: Native, parameters: list[Any], *, nogil: bool) -> Any:
    """The source is made only of edgemp's own names and of numbers."""
    helpers = shared_batch.arrive, shared_batch.claim, shared_batch.leave, EdgempError
    namespace: dict[str, Any] = {"__name__": __name__, **{helper.__name__: helper for helper in helpers}}
    exec(source, namespace)
    signature = floats(1, readonly=True), floats(1), *parameters
    return jit(namespace["kernel"], signature, {"ENTRY": code}, nogil=nogil, source=source)
