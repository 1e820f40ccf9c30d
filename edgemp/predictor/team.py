"""The threads that share a predictor's batches."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from edgemp.compiler.numba.teamwork import Seat, new_batch_count, new_progress


class Team:
    """Its helpers start when they are first needed, and end when it is collected."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._recruit()

    def share(self, work: Callable[[Seat], bool], worth: int) -> None:
        """Run `work` on this thread and on the helpers that come in time: on `worth` threads at most."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._recruit()
        progress, begun = new_progress(), self._begun
        helpers = [self._pool.submit(work, (progress, begun, False)) for _ in range(min(self._size, worth) - 1)]
        is_done = work((progress, begun, True))
        for helper in helpers:
            if not helper.cancel() and not is_done:
                helper.result()

    def _recruit(self) -> None:
        self._pool = ThreadPoolExecutor(max(self._size - 1, 1), "edgemp")
        self._begun = new_batch_count()
        self._process = os.getpid()
