import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import edgemp
from edgemp.compiler.numba import teamwork
from edgemp.predictor.team import Team
from tests.networks import mlp


@numba.njit(nogil=True)
def arrive_and_claim(seat):
    teamwork.arrive(seat)
    return teamwork.claim(seat, 1)


@numba.njit(nogil=True)
def leave(seat):
    return teamwork.leave(seat)


def with_a_helper_that(finish):
    """Work for a batch of two rows. The caller leaves while the helper still holds its row."""
    has_claimed = threading.Event()

    def work(seat):
        arrive_and_claim(seat)
        if seat[2]:
            assert has_claimed.wait(60)
        else:
            has_claimed.set()
            time.sleep(0.2)
            finish()
        return leave(seat)

    return work


@pytest.fixture(autouse=True)
def compiled():
    Team(1).share(lambda seat: arrive_and_claim(seat) == 0 and leave(seat), worth=1)


def test_the_caller_waits_for_a_helper_that_stalls():
    finished = threading.Event()
    Team(2).share(with_a_helper_that(finished.set), worth=2)
    assert finished.is_set()


def test_a_helper_that_fails_on_its_row_fails_the_batch():
    with pytest.raises(ZeroDivisionError):
        Team(2).share(with_a_helper_that(lambda: 1 / 0), worth=2)


def test_helpers_end_with_their_team():
    team, helpers = Team(2), []
    team.share(with_a_helper_that(lambda: helpers.append(threading.current_thread())), worth=2)
    del team
    gc.collect()
    helpers[0].join(60)
    assert not helpers[0].is_alive()


def test_callers_that_share_a_team_each_get_their_whole_batch():
    rows = np.random.default_rng(0).normal(size=(40_000, 5)).astype(np.float32)
    predictor = edgemp.compile(mlp(), threads=3)
    wanted = np.array(edgemp.compile(mlp())(rows))

    def is_whole(length):
        return np.allclose(predictor(rows[:length]), wanted[:, :length], rtol=1e-4, atol=1e-6)

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(is_whole, range(1000, len(rows), 997)))
