"""Bring each single shot closer to Monte Carlo, by a correction that is fitted without labels."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Correction, Refinement
from edgemp.errors import EdgempError
from edgemp.fitting.correcting import fit_correction
from edgemp.fitting.order import ready_for
from edgemp.fitting.teaching import MASKS, Reader, Sampler, made_up_rows
from edgemp.graph.layers import Activation, Dense, Slice, Softmax
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.methods import SINGLE_SHOTS, Method
from edgemp.support.arrays import Float32, Table
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.judging import as_judged
from edgemp.trust.moments import Predictions, input_rows
from edgemp.trust.monte_carlo import MonteCarlo

_FEWEST_ROWS, _MOST_ROWS, _MOST_HELD_OUT = 20, 10_000, 128
_ALIKE = 1e-6  # a column's range, over its size

_MULTIPLY_ADD_BUDGET = 5e11  # about ten seconds of one core
_ACTIVATION_COST = 25  # multiply-adds, with the unit's mask
_NUMBERS_HELD = 2e7
_MOST_FEATURES = 100_000
_FEWEST_EXAMPLES, _AMPLE_EXAMPLES, _MOST_SAMPLED, _MOST_EXAMPLES = 1_000, 4_000, 24_000, 40_000
_FEWEST_REPEATS, _MOST_REPEATS = 8, 40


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
        if not bundle.network.is_random and bundle.input_variance is None:
            raise EdgempError(
                "The bundle has neither dropout nor frozen sensor noise, so there is nothing to refine."
                " Declare its dropout, or give input_variance, when you freeze."
            )
        self._most_examples = most_examples
        self._random = np.random.default_rng(Method(seed=seed).seed)
        rows = self._distinct(input_rows(bundle, inputs))
        self.held_out, self.rows = np.split(rows, [min(len(rows) // 4, _MOST_HELD_OUT)])

    def run(self, progress: Progress = no_progress) -> Bundle:
        members, noisy = self.bundle.network.members, self.bundle.input_variance is not None
        corrections, errors = {}, defaultdict(list)
        for index, member in enumerate(members):
            if not (noisy or member.is_random) or not _sweeps_its_logits(member):
                continue
            judged = as_judged(replace(self.bundle, network=member), noisy)
            stage = f"Member {index + 1} of {len(members)}: " * (len(members) > 1)
            for method, correction, *both in self._corrections(judged, partial(_told, progress, stage)):
                errors[method].append(both)
                if correction:
                    corrections[Refinement.key(method, index)] = correction
        methods = {
            method: dict(zip(("before", "after"), map(_summary, np.hstack(pairs)), strict=True))
            for method, pairs in errors.items()
        }
        held_out = {"rows": len(self.held_out), "methods": methods}
        return replace(self.bundle, refinement=Refinement(corrections, held_out))

    def _corrections(self, member: Bundle, progress: Progress) -> Iterator[tuple[str, Correction | None, Table, Table]]:
        """Each method's correction, if it helps, and the held-out errors before and after."""
        progress("Compiling", 0)
        readers = {method: Reader(member, method) for method in SINGLE_SHOTS}
        sampler = Sampler(member, self._random)
        examples, sampled, repeats = self._affordable(readers[SINGLE_SHOTS[0]])
        truth = sampler.repeated(self.held_out, repeats, partial(progress, "Sampling held-out rows"))
        if not truth.judged.any():
            raise EdgempError("Monte Carlo's std is 0 on these rows, so there is nothing to fit. Check their units.")
        rows = made_up_rows(self.rows, examples, self._random)
        wanted = sampler(rows[:sampled], partial(progress, "Sampling"))
        for done, (method, read) in enumerate(readers.items()):
            progress(f"Fitting {method}", done / len(readers))
            fitted = fit_correction(read, rows[: len(wanted.mean)], wanted, self._random)
            before, after = (_errors(truth, read.variances(self.held_out, each)) for each in (None, fitted))
            correction = fitted if _helps(before, after, truth) else None
            yield method, correction, before, after if correction else before
            if not done:  # It reads all that the others do, so they can learn from it: cheaply, and without noise.
                variances = read.variances(rows, correction)
                wanted = Predictions(0 * variances, variances)

    def _affordable(self, read: Reader) -> tuple[int, int, int]:
        """How many rows to make up, how many of them to sample, and how often to sample each held-out row."""
        network, sources = read.trunk, read.sources
        if sources.width > _MOST_FEATURES:
            raise EdgempError(f"Noise reaches {sources.width:,} units, and refine takes at most {_MOST_FEATURES:,}.")
        cost = 1 + network.multiply_adds + _ACTIVATION_COST * sum(node.width for node in network.every(Activation))
        runs = int(_MULTIPLY_ADD_BUDGET / (cost * MASKS * len(self.bundle.network.members)))
        held = int(_NUMBERS_HELD / (network.input.width + sources.width + 3 * sources.parts * network.output.width))
        examples = max(min(held, runs * MASKS // (4 * network.output.width), self._most_examples), _FEWEST_EXAMPLES)
        sampled = max(min(runs, examples, _MOST_SAMPLED), _FEWEST_EXAMPLES)
        if sampled < _AMPLE_EXAMPLES:
            warnings.warn(
                f"The network is large, so refine samples only {sampled:,} rows, and may gain less.", stacklevel=5
            )
        return examples, sampled, min(max(sampled // (4 * len(self.held_out)), _FEWEST_REPEATS), _MOST_REPEATS)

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


def _sweeps_its_logits(network: Network) -> bool:
    tail = staged(network).tail
    if tail and (tail.every(Dense) or any(isinstance(part.source, Softmax) for part in tail.every(Slice))):
        warnings.warn(
            "A softmax that is sliced, or that has many more classes than the layer ahead has units, gets no"
            " correction. To refine its logits, freeze the model without the softmax.",
            stacklevel=4,
        )
        return False
    return True


def _told(progress: Progress, stage: str, step: str, done: float) -> None:
    progress(stage + step, done)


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
