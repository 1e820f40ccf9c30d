import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import edgemp
from edgemp.compiler.numba import shared_batch
from edgemp.predictor.thread_pool import ThreadPool
from tests.networks import mlp


@numba.njit(nogil=True)
def arrive_and_claim(batch):
    shared_batch.arrive(batch)
    return shared_batch.claim(batch, 1)


@numba.njit(nogil=True)
def leave(batch):
    return shared_batch.leave(batch)


def with_a_helper_that(finish):
    """Work for a batch of two rows. The caller leaves while the helper still holds its row."""
    has_claimed = threading.Event()

    def work(batch):
        arrive_and_claim(batch)
        if batch[2]:
            assert has_claimed.wait(60)
        else:
            has_claimed.set()
            time.sleep(0.2)
            finish()
        return leave(batch)

    return work


@pytest.fixture(autouse=True)
def compiled():
    ThreadPool(1).share(lambda batch: arrive_and_claim(batch) == 0 and leave(batch), most_threads=1)


def test_the_caller_waits_for_a_helper_that_stalls():
    finished = threading.Event()
    ThreadPool(2).share(with_a_helper_that(finished.set), most_threads=2)
    assert finished.is_set()


def test_a_helper_that_fails_on_its_row_fails_the_batch():
    with pytest.raises(ZeroDivisionError):
        ThreadPool(2).share(with_a_helper_that(lambda: 1 / 0), most_threads=2)


def test_helpers_end_with_their_pool():
    pool, helpers = ThreadPool(2), []
    pool.share(with_a_helper_that(lambda: helpers.append(threading.current_thread())), most_threads=2)
    del pool
    gc.collect()
    helpers[0].join(60)
    assert not helpers[0].is_alive()


def test_callers_that_share_a_pool_each_get_their_whole_batch():
    rows = np.random.default_rng(0).normal(size=(40_000, 5)).astype(np.float32)
    predictor = edgemp.compile(mlp(), threads=3)
    wanted = np.array(edgemp.compile(mlp())(rows))

    def is_whole(length):
        return np.allclose(predictor(rows[:length]), wanted[:, :length], rtol=1e-4, atol=1e-6)

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(is_whole, range(1000, len(rows), 997)))


LATE_WORKER = """
import threading
from edgemp.predictor.thread_pool import ThreadPool

def work():
    threading.main_thread().join()
    ThreadPool(2).share(lambda batch: batch[2] and print("shared"), most_threads=2)

threading.Thread(target=work).start()
"""


def test_a_worker_may_outlive_the_main_thread():
    done = subprocess.run([sys.executable, "-c", LATE_WORKER], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr, done.returncode) == ("shared\n", "", 0)
