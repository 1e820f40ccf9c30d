import numpy as np
import pytest

from edgemp.fitting.limits import input_range, variance_limit

SOURCES = {
    "normal": lambda random, shape: random.normal(size=shape),
    "uniform": lambda random, shape: random.uniform(size=shape),
    "exponential": lambda random, shape: random.exponential(size=shape),
    "laplace": lambda random, shape: random.laplace(size=shape),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("count", [100, 2000])
def test_fresh_rows_of_fifty_inputs_are_rarely_outside(source, count):
    random = np.random.default_rng(0)
    low, high = input_range(SOURCES[source](random, (count, 50)))
    fresh = SOURCES[source](random, (20_000, 50))
    assert np.mean(((fresh < low) | (fresh > high)).any(axis=1)) < 0.01


@pytest.mark.parametrize(("source", "far_below", "far_above"), [("normal", -8, 8), ("uniform", -0.2, 1.2)])
def test_clearly_different_values_are_outside(source, far_below, far_above):
    low, high = input_range(SOURCES[source](np.random.default_rng(0), (1000, 50)))
    assert (far_below < low).all()
    assert (high < far_above).all()


def test_a_constant_input_allows_rounding_and_no_more():
    low, high = input_range(np.tile(np.float32([0, 288, -3e38]), (50, 1)))
    assert low[0] == high[0] == 0
    assert 287.99 < np.float32(low[1]) < 288 < np.float32(high[1]) < 288.01
    assert np.isfinite(low.astype(np.float32)).all()


def test_the_variance_limit_is_above_fresh_variances_and_near_them():
    seen, fresh = np.split(np.random.default_rng(0).chisquare(3, (20_500, 12)), [500])
    limit = variance_limit(seen)
    assert np.mean((fresh > limit).any(axis=1)) < 0.005
    assert (limit < 3 * seen.max(axis=0)).all()
    assert variance_limit(np.ones((50, 1))) == 1.5
