import numpy as np
import pytest
from scipy import optimize, stats

from edgemp.fitting.likelihood import fit_variance
from edgemp.fitting.z_scores import conformal_factors
from edgemp.trust.coverage import fewest_conformal_rows

TINY = np.array([1e-20])


def problem(scale, noise, known=0.0, unit=1.0):
    random = np.random.default_rng(0)
    dropout = unit**2 * random.exponential(size=(2000, 1))
    errors = random.normal(0, np.sqrt(scale * dropout + unit**2 * (noise + known)))
    return errors, dropout, np.full_like(dropout, unit**2 * known)


@pytest.mark.parametrize(("scale", "noise", "known"), [(2, 0.5, 0), (0.3, 2, 0), (40, 1, 0), (1, 1, 3)])
def test_the_fit_finds_scipys_maximum_likelihood(scale, noise, known):
    errors, dropout, fixed = problem(scale, noise, known)

    def nll(logarithms):
        return -stats.norm.logpdf(
            errors, scale=np.sqrt(np.exp(logarithms) @ [dropout.T[0], np.ones(2000)] + known)[:, None]
        ).sum()

    best = np.exp(optimize.minimize(nll, [0, 0], method="Nelder-Mead").x)
    np.testing.assert_allclose(np.ravel(fit_variance(errors, dropout, fixed, TINY, None)[:2]), best, rtol=0.02)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_fit_does_not_depend_on_the_unit(unit):
    scale, noise, _ = fit_variance(*problem(2, 0.5), TINY, None)
    np.testing.assert_allclose(fit_variance(*problem(2, 0.5, unit=unit), TINY, None)[:2], [scale, noise * unit**2])


def test_neither_term_is_fitted_away():
    scale, _, _ = fit_variance(*problem(0, 1), TINY, None)
    _, noise, _ = fit_variance(*problem(1, 0), TINY, None)
    assert 0.04 < scale[0] < 0.1
    assert 5e-5 < noise[0] < 0.01


@pytest.mark.parametrize(("coverage", "rows"), [(0.9, 9), (0.9, 29), (0.5, 3), (0.95, 19)])
def test_the_conformal_factor_covers_heavy_tails_as_promised(coverage, rows):
    # Each of the many columns is a separate trial.
    errors = np.random.default_rng(0).standard_cauchy((rows + 1, 40_000))
    assert fewest_conformal_rows(coverage) <= rows
    covered = np.mean(np.abs(errors[0]) <= conformal_factors(errors[1:], coverage))
    assert coverage - 0.008 <= covered <= coverage + 1 / (rows + 1)
