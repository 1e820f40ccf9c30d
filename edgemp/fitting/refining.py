"""`refine`: bring each single shot closer to Monte Carlo, by a correction that is fitted without labels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Basis, Correction, Refinement
from edgemp.errors import EdgempError
from edgemp.fitting.basis import fit_basis
from edgemp.fitting.correcting import fit_correction
from edgemp.fitting.distillation import MASKS, RUN_LENGTH, Reader, Sampler, made_up_rows
from edgemp.fitting.steps import Fitted, run_and_warn
from edgemp.graph.layers import Dense, Slice, Softmax, is_curve, traits_of
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.graph.structure import noisy_nodes
from edgemp.methods import METHODS, SINGLE_SHOTS, Method
from edgemp.support.arrays import Float32, Table
from edgemp.support.progress import Progress
from edgemp.trust.holdout import held_out_rows
from edgemp.trust.judging import as_judged
from edgemp.trust.moments import Predictions
from edgemp.trust.monte_carlo import MonteCarlo
from edgemp.trust.screening import ScreenedLog, screen_for

_FEWEST_ROWS, _MOST_ROWS, _MOST_HELD_OUT = 20, 10_000, 128
_ALIKE = 1e-6  # A column whose range is this fraction of its size varies only by rounding.

_MULTIPLY_ADD_BUDGET = 5e11  # This takes one core about ten seconds.
_ACTIVATION_COST = 25  # One unit's activation and mask cost about this many multiply-adds.
_NUMBERS_HELD = 2e7
_MOST_FEATURES, _MOST_INPUTS, _DEAREST_SAMPLE = 100_000, 200_000, 50_000_000
_FEWEST_EXAMPLES, _MOST_SAMPLED, _MOST_EXAMPLES = 1_000, 24_000, 40_000
_FEWEST_REPEATS, _MOST_REPEATS = 8, 40
_FITTED_RUNS, _BASIS_RUNS, _HELD_OUT_RUNS = 256, 6, 4
_ROUGHEST = 0.1  # A method that is refused as frozen stays refused if its median error is above this once corrected.


def refine(bundle: Bundle, inputs: Any, seed: int = 0, *, keep_all: bool = False) -> Bundle:
    """Return a new bundle whose single shots give variances closer to Monte Carlo's. Means do not change.

    `inputs` are rows (n, d) or a `Log` like those that the model will meet; a few hundred rows are enough. Glitches and
    most idle rows are set aside, unless `keep_all` is true. A method is corrected only if that helps on rows that took
    no part in the fit. The same `seed` gives the same bundle on one machine. Where noise reaches a state, this also
    fits the few directions in which its covariance is carried, which makes each step much cheaper.
    """
    return run_and_warn(RefineStep(seed), bundle, screen_for(bundle, inputs, keep_all=keep_all))


@dataclass(frozen=True)
class RefineStep:
    name = "refine"
    reads_truth = False

    seed: int = 0
    most_examples: int | None = None
    """A lower limit on the made-up rows saves time where a few are plenty."""

    def fit(self, bundle: Bundle, log: ScreenedLog, progress: Progress) -> Fitted:
        if not bundle.network.is_random and bundle.input_variance is None:
            raise EdgempError(
                "The bundle has neither dropout nor frozen sensor noise, so there is nothing to refine."
                " Declare its dropout, or give input_variance, when you freeze."
            )
        for member in bundle.network.members:
            _check_logits_are_swept(member)
            _check_size(member, bundle.input_variance is not None)
        return Fitted(_Refiner(self, bundle, log).run(progress), log)


class _Refiner:
    def __init__(self, step: RefineStep, bundle: Bundle, log: ScreenedLog) -> None:
        self.bundle, self._most_examples = bundle, step.most_examples or _MOST_EXAMPLES
        self._random = np.random.default_rng(Method(seed=step.seed).seed)
        self.rows, self.held_out = self._distinct_rows(log)
        self._basis: Basis | None = None
        if bundle.network.has_state:
            is_held_out = held_out_rows([len(run) for run in log.source.runs])
            self.rows = self._runs(log.inputs[log.in_range & ~is_held_out], _FITTED_RUNS)
            self.held_out = self._runs(log.inputs[log.in_range & is_held_out], _HELD_OUT_RUNS)
            self.held_out = self.held_out.reshape(-1, bundle.inputs)

    def run(self, progress: Progress) -> Bundle:
        members, noisy = self.bundle.network.members, self.bundle.input_variance is not None
        corrections, errors = {}, defaultdict(list)
        for index, member in enumerate(members):
            if not (noisy or member.is_random):
                continue
            judged = as_judged(replace(self.bundle, network=member), noisy)
            stage = f"Member {index + 1} of {len(members)}: " if len(members) > 1 else ""
            for method, correction, before, after in self._corrections(judged, partial(_prefixed, progress, stage)):
                errors[method].append((before, after))
                if correction:
                    corrections[Refinement.key(method, index)] = correction
        methods = {}
        for method, pairs in errors.items():
            before, after = np.hstack(pairs)
            methods[method] = {"before": _summary(before), "after": _summary(after)}
        held_out = {"rows": len(self.held_out), "methods": methods}
        return replace(self.bundle, refinement=Refinement(corrections, held_out, self._basis))

    def _corrections(self, member: Bundle, progress: Progress) -> Iterator[tuple[str, Correction | None, Table, Table]]:
        """Yield each method's correction, if it helps, and the held-out errors before and after."""
        if member.network.has_state:
            runs = self.rows[:_BASIS_RUNS].reshape(_BASIS_RUNS, RUN_LENGTH, -1)
            self._basis = fit_basis(member, runs, partial(progress, "Fitting the state's basis"))
        progress("Compiling", 0)
        reduced = replace(member, refinement=Refinement({}, {}, self._basis))
        readers = {method: Reader(reduced, method) for method in SINGLE_SHOTS}
        sampler = Sampler(member, self._random)
        examples, sampled, repeats = self._affordable(readers[SINGLE_SHOTS[0]])
        truth = sampler.repeated(self.held_out, repeats, partial(progress, "Sampling held-out rows"))
        if not truth.judged.any():
            raise EdgempError("Monte Carlo's std is 0 on these rows, so there is nothing to fit. Check their units.")
        length = self.rows.shape[1] // member.inputs
        rows = made_up_rows(self.rows, -(-examples // length), self._random).reshape(-1, member.inputs)
        wanted = sampler(rows[:sampled], partial(progress, "Sampling"))
        for done, (method, read) in enumerate(readers.items()):
            progress(f"Fitting {method}", done / len(readers))
            fitted = fit_correction(read, rows[: len(wanted.mean)], wanted, self._random)
            before, after = (_errors(truth, read.variances(self.held_out, each)) for each in (None, fitted))
            correction, after = (fitted, after) if _helps(before, after, truth) else (None, before)
            if member.refusal(method) and np.median(after) > _ROUGHEST:
                correction, after = None, before
            elif member.refusal(method) and not correction:  # It is accurate as it is, and this lifts the refusal.
                correction = Correction.neutral(read.sources, read.trunk.output.width, read.trunk.precision)
            if self._basis and METHODS[method].correlated:  # The user's "before" is the bundle as it was frozen.
                before = _errors(truth, Reader(member, method).variances(self.held_out, None))
            yield method, correction, before, after
            if not done:  # It reads all that the others do, so they can learn from it: cheaply, and without noise.
                variances = read.variances(rows, correction)
                wanted = Predictions(0 * variances, variances)

    def _affordable(self, read: Reader) -> tuple[int, int, int]:
        """Decide how many rows to make up, how many of them to sample, and how often to sample each held-out row."""
        network, sources = read.trunk, read.sources
        if sources.width > _MOST_FEATURES:
            raise EdgempError(f"Noise reaches {sources.width:,} units, and refine takes at most {_MOST_FEATURES:,}.")
        cost = _cost_of_a_sample(network, self.bundle.input_variance is not None)
        runs = int(_MULTIPLY_ADD_BUDGET / (cost * MASKS * len(self.bundle.network.members)))
        held = int(_NUMBERS_HELD / (network.input.width + sources.width + 3 * sources.parts * network.output.width))
        examples = max(min(held, runs * MASKS // (4 * network.output.width), self._most_examples), _FEWEST_EXAMPLES)
        sampled = max(min(runs, examples, _MOST_SAMPLED), _FEWEST_EXAMPLES)
        repeats = min(max(sampled // (4 * len(self.held_out)), _FEWEST_REPEATS), _MOST_REPEATS)
        return examples, sampled, repeats

    def _runs(self, rows: Float32, count: int) -> Float32:
        """Cut evenly spaced runs, one to a row. Where the log's rows end, they start again from the first."""
        if not len(rows):
            raise EdgempError(
                "refine has too few usable rows to hold some out. Give a few runs of a few hundred steps."
            )
        starts = self._random.permutation(np.linspace(0, len(rows), count, endpoint=False).astype(int))
        runs: Float32 = rows.take(starts[:, None] + np.arange(RUN_LENGTH), axis=0, mode="wrap")
        return runs.reshape(count, -1)

    def _distinct_rows(self, log: ScreenedLog) -> tuple[Float32, Float32]:
        """Return the rows to fit and the rows to hold out. None is repeated, so none is in both."""
        if (count := log.kept.sum()) < _FEWEST_ROWS:
            raise EdgempError(f"refine needs at least {_FEWEST_ROWS} rows, and got {count}. Give a few hundred.")
        held_out, fitted = (self._random.permutation(np.flatnonzero(mask)) for mask in (log.held_out, log.fitted))
        held_out = held_out[:_MOST_HELD_OUT]
        rows, first = np.unique(log.inputs[np.r_[fitted[:_MOST_ROWS], held_out]], axis=0, return_index=True)
        if len(rows) < _FEWEST_ROWS or (np.ptp(rows, axis=0) <= _ALIKE * np.abs(rows).max(0)).all():
            raise EdgempError(
                f"The rows are too alike: refine needs at least {_FEWEST_ROWS} that differ by more than rounding."
                " Give a few hundred from all over the range that the model will meet."
            )
        is_held_out = first >= len(fitted[:_MOST_ROWS])
        if not is_held_out.any():  # The log repeats itself, so any of its distinct rows will do.
            is_held_out[self._random.permutation(len(rows))[: min(len(rows) // 5, _MOST_HELD_OUT)]] = True
        return rows[~is_held_out], rows[is_held_out]


def _cost_of_a_sample(network: Network, sensor_noise: bool) -> int:
    """Count in multiply-adds. The layers ahead of the first noise run once for all of a row's masks."""
    noisy = noisy_nodes(network, sensor_noise)
    again = sum(traits_of(node).multiply_adds + _ACTIVATION_COST * node.width * is_curve(node) for node in noisy)
    return 1 + again + network.multiply_adds // MASKS


def _check_size(network: Network, sensor_noise: bool) -> None:
    for count, limit, what in (
        (network.input.width, _MOST_INPUTS, "inputs"),
        (_cost_of_a_sample(network, sensor_noise), _DEAREST_SAMPLE, "multiply-adds behind its first noise"),
    ):
        if count > limit:
            raise EdgempError(f"The network has {count:,} {what}, and refine takes at most {limit:,}. Leave it out.")


def _check_logits_are_swept(network: Network) -> None:
    tail = staged(network).tail
    if tail and (tail.every(Dense) or any(isinstance(part.source, Softmax) for part in tail.every(Slice))):
        raise EdgempError(
            "A softmax that is sliced, or that has many more classes than the layer ahead has units, cannot be"
            " refined. Leave this step out, or freeze the model without the softmax to refine its logits."
        )


def _prefixed(progress: Progress, prefix: str, task: str, done: float) -> None:
    progress(prefix + task, done)


def _errors(truth: MonteCarlo, variances: Table) -> Table:
    return np.nan_to_num(truth.std_errors(Predictions(truth.moments.mean, variances)), nan=1, posinf=1)


def _summary(errors: Table) -> dict[str, float]:
    return dict(zip(("median_error", "p95_error"), np.percentile(errors, [50, 95]).tolist(), strict=True))


def _helps(before: Table, after: Table, truth: MonteCarlo) -> bool:
    """Say whether the gain is more than the sampling's own error. Independent errors add as squares."""
    sampling = truth.one_sample_error**2 / truth.masks
    gain = np.mean(np.minimum(before, 1) ** 2 - np.minimum(after, 1) ** 2)
    no_worse = all(_summary(after)[figure] ** 2 <= value**2 + sampling for figure, value in _summary(before).items())
    return bool(no_worse and gain > sampling)
