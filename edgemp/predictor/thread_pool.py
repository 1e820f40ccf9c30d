"""The threads that share a predictor's batches."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Thread

from edgemp.compiler.numba.shared_batch import SharedBatch, new_batch_count, new_progress

Work = Callable[[SharedBatch], bool]
_Requests = SimpleQueue[tuple[Future[bool], Work, SharedBatch] | None]


class ThreadPool:
    """Its helper threads start when they are first needed, and end when it is collected.

    They are not a `ThreadPoolExecutor`, because that takes no work once the main thread has ended.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()

    def share(self, work: Work, most_threads: int) -> None:
        """Run `work` on this thread, and on those helpers that wake before it is done."""
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._reset()
        progress, begun = new_progress(), self._begun
        helpers: list[Future[bool]] = [Future() for _ in range(min(self._size, most_threads) - 1)]
        if len(helpers) > self._started:
            self._start(len(helpers))
        for helper in helpers[: self._started]:
            self._requests.put((helper, work, (progress, begun, False)))
        is_done = work((progress, begun, True))
        for helper in helpers:
            if not helper.cancel() and not is_done:
                helper.result()

    def _start(self, count: int) -> None:
        with self._starting, suppress(RuntimeError):  # Where no thread can start, the caller works alone.
            while self._started < count:
                Thread(target=_help, args=[self._requests], name="edgemp", daemon=True).start()
                weakref.finalize(self, self._requests.put, None)
                self._started += 1

    def _reset(self) -> None:
        self._requests, self._starting, self._started = _Requests(), Lock(), 0
        self._begun, self._process = new_batch_count(), os.getpid()


def _help(requests: _Requests) -> None:
    while request := requests.get():
        _answer(*request)
        del request  # It holds the batch's arrays, and through `work` the pool.


def _answer(answer: Future[bool], work: Work, batch: SharedBatch) -> None:
    if answer.set_running_or_notify_cancel():
        try:
            answer.set_result(work(batch))
        except Exception as error:
            answer.set_exception(error)
