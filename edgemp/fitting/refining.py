"""Bring each single shot closer to Monte Carlo, by a correction that is fitted without labels."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Correction, Refinement
from edgemp.errors import EdgempError
from edgemp.fitting.order import ready_for
from edgemp.fitting.regression import Examples, fit_head
from edgemp.fitting.rounding import rounded
from edgemp.fitting.teaching import MASKS, Reader, Sampler, made_up_rows
from edgemp.graph.layers import Activation, Dense, Dropout, Node, Slice, Softmax
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.methods import SINGLE_SHOTS, Method
from edgemp.reference.correction import Readings
from edgemp.support.arrays import Float32, Table, as_rows
from edgemp.support.progress import Progress, no_progress
from edgemp.tables.columns import by_name
from edgemp.trust.judging import as_judged
from edgemp.trust.moments import Predictions, resolution
from edgemp.trust.monte_carlo import MonteCarlo

_FEWEST_ROWS, _MOST_ROWS, _MOST_HELD_OUT = 20, 10_000, 128
_ALIKE = 1e-6  # a column's range, over its size

_MULTIPLY_ADD_BUDGET = 5e11  # about ten seconds of one core
_ACTIVATION_COST = 25  # multiply-adds, with the unit's mask
_NUMBERS_HELD = 2e7
_MOST_FEATURES = 100_000
_FEWEST_EXAMPLES, _AMPLE_EXAMPLES, _MOST_SAMPLED, _MOST_EXAMPLES = 1_000, 4_000, 24_000, 40_000
_FEWEST_REPEATS, _MOST_REPEATS = 8, 40

_FLOOR = 1e-3  # of a dropout's usual noise. Below it, its features fade instead of magnifying rounding errors
_DROPOUT_LENGTH = 3  # of the vector of its features, which the penalty weighs against slopes of about 1 each
_LARGEST_EXPONENT = 7


def refine(bundle: Bundle, inputs: ArrayLike, seed: int = 0) -> Bundle:
    """A new bundle whose single shots give variances closer to Monte Carlo's. Means do not change.

    `inputs` (n, d) are rows like those that the model will meet; a few hundred are enough. A method is corrected only
    if that helps on rows that took no part in the fit. The same `seed` gives the same bundle on one machine.
    """
    return Refiner(bundle, inputs, seed).run()


class Refiner:
    """A refinement's checked arguments. The command line runs it with a progress bar."""

    def __init__(self, bundle: Bundle, inputs: ArrayLike, seed: int, most_examples: int = _MOST_EXAMPLES) -> None:
        self.bundle = ready_for("refine", bundle)
        if not self.bundle.network.every(Dropout) and bundle.input_variance is None:
            raise EdgempError(
                "The bundle has neither dropout nor frozen sensor noise, so there is nothing to refine."
                " Declare its dropout, or give input_variance, when you freeze."
            )
        self._most_examples = most_examples
        self._random = np.random.default_rng(Method(seed=seed).seed)
        rows = self._distinct(as_rows(by_name(inputs, bundle.input_names, "inputs"), bundle.inputs, "inputs"))
        self.held_out, self.rows = np.split(rows, [min(len(rows) // 4, _MOST_HELD_OUT)])

    def run(self, progress: Progress = no_progress) -> Bundle:
        if not _sweeps_its_logits(self.bundle.network):
            warnings.warn(
                "A softmax that is sliced, or that has more classes than the layer ahead has units, gets no correction."
                " To refine its logits, freeze the model without the softmax.",
                stacklevel=3,
            )
            return replace(self.bundle, refinement=Refinement({}, {"methods": {}}))
        judged = as_judged(self.bundle, self.bundle.input_variance is not None)
        progress("Compiling", 0)
        readers = {method: Reader(judged, method) for method in SINGLE_SHOTS}
        sampler = Sampler(judged, self._random)
        examples, sampled, repeats = _affordable(readers[SINGLE_SHOTS[0]], len(self.held_out), self._most_examples)
        truth = sampler.repeated(self.held_out, repeats, partial(progress, "Sampling held-out rows"))
        if not truth.judged.any():
            raise EdgempError("Monte Carlo's std is 0 on these rows, so there is nothing to fit. Check their units.")
        rows = made_up_rows(self.rows, examples, self._random)
        wanted = sampler(rows[:sampled], partial(progress, "Sampling"))

        corrections, errors = {}, {}
        for done, (method, read) in enumerate(readers.items()):
            progress(f"Fitting {method}", done / len(readers))
            correction = self._fitted(read, rows[: len(wanted.mean)], wanted)
            before, after = (_errors(truth, read.variances(self.held_out, each)) for each in (None, correction))
            if _helps(before, after, truth):
                corrections[method] = correction
            errors[method] = {"before": _summary(before), "after": _summary(after if method in corrections else before)}
            if not done:  # It reads all that the others do, so they can learn from it: cheaply, and without noise.
                variances = read.variances(rows, corrections.get(method))
                wanted = Predictions(0 * variances, variances)
        held_out = {"rows": len(self.held_out), "masks": truth.masks, "methods": errors}
        return replace(self.bundle, refinement=Refinement(corrections, held_out))

    def _distinct(self, rows: Float32) -> Float32:
        """Shuffled, and without repeats, so that no held-out row is also fitted."""
        if len(rows) < _FEWEST_ROWS:
            raise EdgempError(f"refine needs at least {_FEWEST_ROWS} rows, and got {len(rows)}. Give a few hundred.")
        rows = np.unique(rows[self._random.choice(len(rows), min(len(rows), _MOST_ROWS), replace=False)], axis=0)
        if len(rows) < _FEWEST_ROWS or (np.ptp(rows, axis=0) <= _ALIKE * np.abs(rows).max(0)).all():
            raise EdgempError(
                f"The rows are too alike: refine needs at least {_FEWEST_ROWS} that differ by more than rounding."
                " Give a few hundred from all over the range that the model will meet."
            )
        return self._random.permutation(rows)

    @np.errstate(all="ignore")  # far rows may overflow
    def _fitted(self, read: Reader, rows: Float32, wanted: Predictions) -> Correction:
        sources, readings = read.sources, read(rows)
        usable = np.isfinite(sum(part.reshape(len(rows), -1).sum(1) for part in (*readings, wanted.variance)))
        if usable.mean() < 0.1:
            raise EdgempError("The model's outputs are not finite near these rows. Check their units.")
        readings, variances = Readings(*(part[usable] for part in readings)), wanted.variance[usable]
        known = np.minimum(readings.variance, variances) > resolution(wanted.mean[usable]) ** 2
        exponents = np.log(variances / readings.variance).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        exponents = np.where(known, exponents, np.nan).astype(np.float32)

        floors = np.maximum(_FLOOR * np.median(readings.noises, axis=0), 1e-30)
        scales = np.repeat([_scale(node) for node in sources.units], [node.width for node in sources.units])
        scales = scales.astype(np.float32)
        features = readings.features(sources, floors)
        head = fit_head(Examples(features * scales, readings.shares(), exponents), sources.rank, self._random)
        sums = _stored(head.weight.T * scales, head.bias, features, read.trunk.precision)
        lowest, highest = np.quantile(np.nan_to_num(exponents), [0.0005, 0.9995], axis=0)
        return Correction(floors, *sums, head.straight.T, head.bent.T, head.by_share, head.offset, lowest, highest)


def _sweeps_its_logits(network: Network) -> bool:
    tail = staged(network).tail
    return not (tail and (tail.every(Dense) or any(isinstance(part.source, Softmax) for part in tail.every(Slice))))


def _stored(weight: Table, bias: Table, features: Table, precision: Any) -> tuple[Table, Table, Table]:
    """Levels, steps, and a bias that makes up for the rounding."""
    if precision == "float32" or not weight.size:
        return weight.astype(precision), np.ones_like(bias), bias
    centre = features.mean(0, np.float64)
    levels, steps = rounded(weight.astype(np.float64), features[:_AMPLE_EXAMPLES] - centre, 0 * centre, precision)
    return levels, steps, bias + (weight - steps[:, None] * levels) @ centre


def _scale(node: Node) -> float:
    return _DROPOUT_LENGTH * (node.rate / (1 - node.rate)) ** 0.5 if isinstance(node, Dropout) else 1


def _affordable(read: Reader, held_out: int, most: int) -> tuple[int, int, int]:
    """How many rows to make up, how many of them to sample, and how often to sample each held-out row."""
    network, sources = read.trunk, read.sources
    if sources.width > _MOST_FEATURES:
        raise EdgempError(f"Noise reaches {sources.width:,} units, and refine takes at most {_MOST_FEATURES:,}.")
    cost = 1 + network.multiply_adds + _ACTIVATION_COST * sum(node.width for node in network.every(Activation))
    runs = int(_MULTIPLY_ADD_BUDGET / (cost * MASKS))
    held = int(_NUMBERS_HELD / (network.input.width + sources.width + 3 * sources.parts * network.output.width))
    examples = max(min(held, runs * MASKS // (4 * network.output.width), most), _FEWEST_EXAMPLES)
    sampled = max(min(runs, examples, _MOST_SAMPLED), _FEWEST_EXAMPLES)
    if sampled < _AMPLE_EXAMPLES:
        warnings.warn(
            f"The network is large, so refine samples only {sampled:,} rows, and may gain less.", stacklevel=4
        )
    return examples, sampled, min(max(sampled // (4 * held_out), _FEWEST_REPEATS), _MOST_REPEATS)


def _errors(truth: MonteCarlo, variances: Table) -> Table:
    return np.nan_to_num(truth.std_errors(Predictions(truth.moments.mean, variances)), nan=1, posinf=1)


def _summary(errors: Table) -> dict[str, float]:
    return dict(zip(("median_error", "p95_error"), np.percentile(errors, [50, 95]).tolist(), strict=True))


def _helps(before: Table, after: Table, truth: MonteCarlo) -> bool:
    """Independent errors add as squares, so that is how a gain compares with the sampling's own error."""
    sampling = truth.one_sample_error**2 / truth.masks
    gain = np.mean(np.minimum(before, 1) ** 2 - np.minimum(after, 1) ** 2)
    no_worse = all(_summary(after)[figure] ** 2 <= value**2 + sampling for figure, value in _summary(before).items())
    return bool(no_worse and gain > sampling)
