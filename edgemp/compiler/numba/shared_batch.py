"""How the threads that share a batch keep in step, inside a Numba function.

Waking a thread takes as long as a small batch does, and a thread that finds the GIL taken goes to sleep. So the threads
wait for each other here, without the GIL, and return to Python in turns: the caller when the last row is done, and its
helpers when the next batch has begun. Both waits are brief, and give up.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from edgemp.compiler.numba.jit import data_pointer, jitable

Counters = NDArray[np.int64]
SharedBatch = tuple[Counters, Counters, bool]
"""One thread sees the batch's progress, how many batches the pool has begun, and whether it is the caller."""

NUMBA_TYPE = types.Tuple([types.int64[::1], types.int64[::1], types.boolean])

_CLAIMED, _ARRIVED, _LEFT, _BATCH = range(4)
_PATIENCE = 400_000
"""A thread that waits reads a counter this many times, which takes a few tenths of a millisecond."""


def new_progress() -> Counters:
    return np.zeros(4, np.int64)


def new_batch_count() -> Counters:
    return np.zeros(1, np.int64)


@jitable  # type: ignore[untyped-decorator]
def arrive(batch: SharedBatch) -> None:
    progress, begun, is_caller = batch
    _add(progress, _ARRIVED, 1)
    if is_caller:
        number = _add(begun, 0, 1) + 1
        _add(progress, _BATCH, number)


@jitable  # type: ignore[untyped-decorator]
def claim(batch: SharedBatch, rows: int) -> Any:
    """Return the first of `rows` rows that no other thread will take. It may be past the batch's end."""
    return _add(batch[0], _CLAIMED, rows)


@jitable  # type: ignore[untyped-decorator]
def leave(batch: SharedBatch) -> bool:
    """Call it when every row is claimed. It tells the caller whether they are all done too."""
    progress, begun, is_caller = batch
    _add(progress, _LEFT, 1)
    for _ in range(_PATIENCE):
        if is_caller:
            if _read(progress, _LEFT) == _read(progress, _ARRIVED):  # In this order, no thread can be missed.
                return True
        elif _read(begun, 0) > _read(progress, _BATCH):
            break
    return False


@intrinsic  # type: ignore[untyped-decorator]
def _add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add atomically, and return what the counter held before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _address(context, builder, counters, arguments), arguments[2], "seq_cst")

    return types.int64(counters, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _read(_: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, counters, arguments), "seq_cst", align=8)

    return types.int64(counters, types.int64), generate


def _address(context: Any, builder: Any, counters: Any, arguments: Any) -> Any:
    return builder.gep(data_pointer(context, builder, counters, arguments[0]), [arguments[1]])
