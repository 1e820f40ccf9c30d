"""Fit the constants that the activation rules use, and write them to edgemp/rules/constants.py.

Usage: python -m benchmarks.fit_constants. It prints the worst error of each fit.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.polynomial import hermite_e, legendre, polynomial
from scipy import optimize, special, stats

from edgemp.graph.activations import FUNCTIONS

OUTPUT = Path(__file__).parents[1] / "edgemp/rules/constants.py"
TAIL_CUTOFF = 5.5
MILLS_SCALE = 0.25
RIDGE = 1e-4

# name: (lower and upper limit, or None for a ramp; the widest std that counts as narrow; terms for wider inputs)
SMOOTH = {
    "tanh": ((-1.0, 1.0), 0.24, 6),
    "sigmoid": ((0.0, 1.0), 0.4, 6),
    "softsign": ((-1.0, 1.0), 0.16, 18),
    "silu": (None, 0.35, 7),
    "softplus": (None, 0.5, 5),
    "gelu": (None, 0.3, 6),
    "gelu_tanh": (None, 0.3, 6),
}


def minimax(x, y, weight, degree):
    """Coefficients, highest power first, by Lawson's reweighted least squares."""
    share = np.ones_like(x)
    for _ in range(300):
        coefficients = polynomial.polyfit(x, y, degree, w=weight * np.sqrt(share))
        error = np.abs(polynomial.polyval(x, coefficients) - y) * weight
        share = share * error / (share @ error)
    return coefficients[::-1], error.max()


def tail_moments():
    """The first two moments of max(z - t, 0), each as ((cutoff - t) P(t))^8."""
    t = np.linspace(0, TAIL_CUTOFF - 0.05, 2000)
    first = stats.norm.pdf(t) - t * stats.norm.sf(t)
    for name, moment in {"TAIL_MEAN": first, "TAIL_SQUARE": stats.norm.sf(t) - t * first}.items():
        root = moment ** (1 / 8) / (TAIL_CUTOFF - t)
        yield name, *minimax(t, root, 8 * moment / root, 5)


def elementary():
    r = np.linspace(-np.log(2) / 2, np.log(2) / 2, 2000)
    yield "EXP_REMAINDER", *minimax(r, (np.expm1(r) - r) / r**2, np.abs(r), 4)
    y = np.linspace(1e-4, 1 / 3, 2000)
    yield "LOG_SERIES", *minimax(y**2, 2 * np.arctanh(y) / y, np.full_like(y, 0.5), 4)
    y = np.linspace(1e-3, 1, 4000)
    ratio = special.erfcx((1 / y - 1) / MILLS_SCALE / np.sqrt(2)) * np.sqrt(np.pi / 2) / y
    yield "MILLS_RATIO", *minimax(y, ratio, 1 / ratio, 9)


def nodes(name):
    """Positive nodes and their weights. Softsign's slope has a corner, which wants a fine, even grid."""
    if name == "softsign":
        z = np.arange(-16, 17) * 0.3
        weights = stats.norm.pdf(z)
    else:
        z, weights = hermite_e.hermegauss(5)
    weights = weights / weights.sum()
    z = z / np.sqrt(weights @ z**2)
    return np.column_stack([z, weights])[z > 1e-9]


def true_moments(function, mean, std):
    """Mean, slope and variance, by Gauss-Legendre panels that close in on the bend at 0."""
    z, weights = legendre.leggauss(12)
    bends = np.concatenate([[0], *(sign * 2.0 ** np.arange(-3, 12) for sign in (1, -1))])
    edges = np.sort(np.hstack([np.clip((bends - mean) / std, -10, 10), np.arange(-10, 11)]))
    half = np.diff(edges)[:, None] / 2
    z = (edges[:-1, None] + half * (z + 1)).ravel()
    weights = (half * weights).ravel() * stats.norm.pdf(z)
    values = function(mean + std * z)
    deviation = values - weights @ values
    return weights @ values, weights @ (z * deviation) / std, weights @ deviation**2


def wide_terms(name):
    """Rows of (spread, weight, bump), as `rules.smooth.Smooth` describes them."""
    limits, narrow, count = SMOOTH[name]
    grid = [(t, s) for s in narrow * 1.5 ** np.arange(14) for t in np.linspace(0, 1, 40) ** 1.5 * (12 + 5 * s)]
    t, s = np.array(grid).T
    mean, slope, variance = np.array([true_moments(FUNCTIONS[name], -t, s) for t, s in grid]).T
    total = limits[1] - limits[0] if limits else 1
    scale = np.sqrt(variance) + 0.01 * np.minimum(s, 1)

    def fit(log_spreads):
        spreads = np.exp(log_spreads) - 0.5 * narrow**2
        std = np.sqrt(s[:, None] ** 2 + spreads)
        tail, density = stats.norm.sf(t[:, None] / std), stats.norm.pdf(t[:, None] / std) / std
        means, slopes = (tail, density) if limits else (std**2 * density - t[:, None] * tail, tail)
        basis = np.vstack([means / scale[:, None], slopes * (s / scale)[:, None]])
        target = np.hstack([(mean - limits[0] if limits else mean) / scale, slope * s / scale])
        free = ridge(basis[:, 1:] - basis[:, :1], target - total * basis[:, 0])
        weights = np.hstack([total - free.sum(), free])
        e, g = means @ weights, slopes @ weights
        missing = (e * (total - e) - variance) if limits else (variance - g * s**2 + e * (t + e))
        to_std = 1 / (2 * (np.sqrt(variance) + 0.1 * scale) * scale)
        bumps = ridge(density * to_std[:, None], missing * to_std)
        errors = np.hstack([basis @ weights - target, (density @ bumps - missing) * to_std])
        return np.column_stack([spreads, weights, bumps]), errors

    def cost(log_spreads):
        terms, errors = fit(log_spreads)
        return np.hstack([errors, RIDGE * terms[:, 1:].ravel()]) / RIDGE

    ranges = [(0.02, 1e5)] if name == "softsign" else [(0.2, 2), (0.5, 1.5), (0.2, 5), (1, 20), (1, 50)]
    fits = [optimize.least_squares(cost, np.log(np.geomspace(*ends, count)), max_nfev=100) for ends in ranges]
    terms, errors = fit(min(fits, key=lambda result: result.cost).x)
    return terms[np.argsort(terms[:, 0])], np.abs(errors).max()


def ridge(basis, target):
    """Least squares that shuns large weights of opposite signs, which would cancel in float32."""
    count = basis.shape[1]
    return np.linalg.lstsq(np.vstack([basis, RIDGE * np.eye(count)]), np.hstack([target, np.zeros(count)]))[0]


def literal(values):
    if np.ndim(values):
        return "(" + ", ".join(map(literal, values)) + ")"
    return str(np.float32(values))


def main():
    lines = ['"""Written by benchmarks/fit_constants.py. Polynomials list their highest power first."""', ""]
    lines += [f"TAIL_CUTOFF = {TAIL_CUTOFF}", f"MILLS_SCALE = {MILLS_SCALE}"]
    for name, coefficients, error in (*tail_moments(), *elementary()):
        print(f"{name:14} {error:.1e}")
        lines.append(f"{name} = {literal(coefficients)}")
    lines += [f"HERMITE_NODES = {literal(nodes('tanh'))}", f"EVEN_NODES = {literal(nodes('softsign'))}"]
    for name, (_, narrow, _) in SMOOTH.items():
        terms, error = wide_terms(name)
        print(f"{name:14} {error:.1e} of the output's std")
        lines += [f"{name.upper()}_NARROW = {narrow}", f"{name.upper()}_TERMS = {literal(terms)}"]
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", OUTPUT], check=True)


if __name__ == "__main__":
    main()
