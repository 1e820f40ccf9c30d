"""Time rivals in turns, so that a drifting clock speed hits them all alike."""

import time
import timeit
from functools import partial

import numba
import numpy as np

ROUNDS = 25


def microseconds(*calls, round_seconds=0.004):
    """The best time of each call."""
    timers = [timeit.Timer(call) for call in calls]
    repeats = [max(1, int(round_seconds / min(timer.repeat(3, 1)))) for timer in timers]
    rounds = [[timer.timeit(n) / n for timer, n in zip(timers, repeats, strict=True)] for _ in range(ROUNDS)]
    return 1e6 * np.min(rounds, axis=0)


def microseconds_after_a_pause(*calls, seconds=0.005):
    """The median time of each call in a loop that sleeps between its steps."""
    timers = [timeit.Timer(call, setup=partial(time.sleep, seconds)) for call in calls]
    return 1e6 * np.median([[timer.timeit(1) for timer in timers] for _ in range(8 * ROUNDS)], axis=0)


def outputs_for(predictor, x):
    return np.array(predictor(x))


def from_python(predictor, x):
    return partial(predictor.predict_into, x, *outputs_for(predictor, x))


def compiled_microseconds(predictors_and_inputs, calls=200):
    """The same for kernels that are called from @njit, so that Python's share is left out."""

    def loop_of(predictor, x):
        kernel = predictor.kernel

        @numba.njit
        def loop(weights, workspace, x, mean, variance):
            for _ in range(calls):
                kernel(weights, workspace, x, mean, variance)

        return partial(loop, predictor.weights, predictor.new_workspace(), x, *outputs_for(predictor, x))

    return microseconds(*(loop_of(*each) for each in predictors_and_inputs)) / calls
