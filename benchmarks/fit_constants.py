"""Fit the constants that the activation rules use, and write them to edgemp/rules/activations/constants.py.

Usage: python -m benchmarks.fit_constants. It prints the worst error of each fit.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.polynomial import hermite_e, polynomial
from scipy import linalg, optimize, special, stats

from edgemp.graph.layers import Activation, Input
from edgemp.reference.quadrature import activation_moments

OUTPUT = Path(__file__).parents[1] / "edgemp/rules/activations/constants.py"
TAIL_CUTOFF = 5.5
MILLS_SCALE = 0.25
RIDGE = 0.03


class Recipe(NamedTuple):
    narrow: float
    """The widest std that the quadrature serves."""
    spacing: float
    pairs: int
    """Of its nodes."""
    terms: int
    """Of the mixture for wider inputs."""
    limits: tuple[float, float] | None = None
    """A step's. A ramp has none."""
    lopsided: bool = False


SMOOTH = {
    "tanh": Recipe(0.6, 0.8, 4, 4, (-1, 1)),
    "sigmoid": Recipe(0.9, 1.1, 3, 4, (0, 1)),
    "softsign": Recipe(0.16, 0.26, 16, 18, (-1, 1)),  # its slope has a corner, and its tails are long
    "silu": Recipe(0.82, 1.1, 3, 5),
    "softplus": Recipe(1.0, 1.2, 3, 4),
    "mish": Recipe(0.7, 0.9, 4, 12, lopsided=True),
    "gelu": Recipe(0.5, 1.2, 3, 5),
    "gelu_tanh": Recipe(0.5, 1.2, 3, 5),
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
    t = np.linspace(0, 6, 1000)
    tail = stats.norm.sf(t)
    for name, value in {"TAIL_ROOT": tail, "EXCESS_ROOT": stats.norm.pdf(t) - t * tail}.items():
        root = value ** (-1 / 16)
        yield name, *minimax(t, root, 16 * value**0.25 / root, 6)


class Truth:
    """An activation's moments, and how far from them a rule is, as a share of what `verify` allows."""

    def __init__(self, name, m, s):
        self.function, self.s = Activation(sources=(Input(size=1),), kind=name), s
        self.mean, self.slope, _, residual = activation_moments(self.function, m, s**2)
        self.std, size = np.sqrt((self.slope * s) ** 2 + residual), np.minimum(s, 1) if SMOOTH[name].limits else s
        self.mean_room = 0.002 * self.std + 2e-4 * size
        self.std_room = np.minimum(0.005 * self.std + 2e-4 * size, 0.002 * size)
        self.variance_room = self.std_room * (2 * self.std + self.std_room)

    def errors(self, mean, slope, variance):
        of_slope = (slope - self.slope) * self.s / self.std_room
        return np.hstack([(mean - self.mean) / self.mean_room, of_slope, (variance - self.std**2) / self.variance_room])


def narrow_nodes(name):
    """Rows of a positive node and its two weights. They start as the trapezoid rule's, and make low powers exact."""
    narrow, spacing, pairs, *_ = SMOOTH[name]
    z, k = spacing * np.arange(1, pairs + 1), np.arange(1, 4)[:, None]

    def exact(weights, powers):
        missing = np.array([1, 3, 15]) - powers @ weights
        return weights + weights * (np.linalg.solve(powers * weights @ powers.T, missing) @ powers)

    weights = exact(spacing * stats.norm.pdf(z), 2 * z ** (2 * k))
    lifts = exact(spacing * stats.norm.sf(z), 4 * k * z ** (2 * k - 1))
    m, s = (grid.ravel() for grid in np.meshgrid(np.linspace(-12, 12, 241), narrow * np.array([0.2, 0.5, 0.75, 1])))
    truth, points = Truth(name, m, s), np.r_[z, -z, 0]
    x = m[:, None] + s[:, None] * points
    slopes = (truth.function(x + 1e-6) - truth.function(x - 1e-6)) / 2e-6
    series = slopes * np.r_[weights, weights, 1 - 2 * weights.sum()] @ hermite_e.hermevander(points, 3)
    # The mean gains more from a fit than from exact higher powers. The lowest stays exact.
    odd, free = s[:, None] * (slopes[:, :pairs] - slopes[:, pairs:-1]), linalg.null_space(z[None])
    missed = truth.mean - truth.function(m) - odd @ lifts
    lifts += free @ ridge(odd @ free / truth.mean_room[:, None], missed / truth.mean_room)
    errors = truth.errors(truth.function(m) + odd @ lifts, series[:, 0], s**2 * (series**2 @ [1, 1 / 2, 1 / 6, 1 / 24]))
    return np.column_stack([z, weights, lifts]), np.abs(errors).max()


def wide_terms(name, constants):
    """Rows of (centre, spread, weight, bump), as `rules.smooth_moments.Smooth` describes them."""
    narrow, _, _, count, limits, lopsided = SMOOTH[name]
    reach = np.linspace(-1 if lopsided else 0, 1, 49 if lopsided else 33)
    s = np.repeat(narrow * 1.5 ** np.arange(14), len(reach))
    t = np.tile(reach * np.abs(reach) ** 0.5, 14) * (12 + 5 * s)
    truth, (low, high), side = Truth(name, -t, s), limits or (0, 1), np.where(t < 0, -1, 1)[:, None]

    def fit(shape):
        spreads, centres = np.exp(shape[:count]) - 0.5 * narrow**2, shape[count:] if lopsided else np.zeros(count)
        std, distance = np.sqrt(s[:, None] ** 2 + spreads), side * (t[:, None] + centres)
        far = np.abs(distance) / std
        tail, excess = (np.polyval(constants[part], far) ** -16.0 for part in ("TAIL_ROOT", "EXCESS_ROOT"))
        tail, density = np.where(distance < 0, 1 - tail, tail), (excess + far * tail) / std
        means, slopes = tail, density
        if not limits:
            means = std**2 * density - distance * tail + np.maximum(-t, 0)[:, None]
            slopes = np.where(side < 0, 1 - tail, tail)
        basis = np.vstack([means / truth.mean_room[:, None], slopes * (s / truth.std_room)[:, None]])
        target = np.hstack([(truth.mean - low) / truth.mean_room, truth.slope * s / truth.std_room])
        free = ridge(basis[:, 1:] - basis[:, :1], target - (high - low) * basis[:, 0])
        weights = np.hstack([high - low - free.sum(), free])
        e, g = means @ weights, slopes @ weights
        variance, density = (e * (high - low - e), -density) if limits else (g * s**2 - e * (t + e), density)
        bumps = ridge(density / truth.variance_room[:, None], (truth.std**2 - variance) / truth.variance_room)
        return np.column_stack([centres, spreads, weights, bumps]), truth.errors(low + e, g, variance + density @ bumps)

    def cost(shape):
        terms, errors = fit(shape)
        return np.hstack([errors * np.sqrt(1 + errors**2 / 0.1), RIDGE * terms[:, 2:].ravel()])

    ranges = [(0.02, 1e5)] if name == "softsign" else [(0.3, 2), (0.7, 1.5), (0.5, 8), (1.5, 20)]
    starts = [np.r_[np.log(np.geomspace(*ends, count)), -np.linspace(0, 1, count * lopsided)] for ends in ranges]
    fits = [fit(optimize.least_squares(cost, start, max_nfev=50).x) for start in starts]
    terms, errors = min(fits, key=lambda each: np.abs(each[1]).max())
    return terms[np.argsort(terms[:, 1])], np.abs(errors).max()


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
    constants = {}
    for name, coefficients, error in (*tail_moments(), *elementary()):
        constants[name] = coefficients
        print(f"{name:14} {error:.1e}")
        lines.append(f"{name} = {literal(coefficients)}")
    for name, recipe in SMOOTH.items():
        (nodes, narrow_error), (terms, wide_error) = narrow_nodes(name), wide_terms(name, constants)
        print(f"{name:14} {narrow_error:.2f} of the tolerance for a narrow input, {wide_error:.2f} for a wide one")
        lines.append(f"{name.upper()} = ({recipe.narrow}, {literal(nodes)}, {literal(terms)})")
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", OUTPUT], check=True)


if __name__ == "__main__":
    main()
