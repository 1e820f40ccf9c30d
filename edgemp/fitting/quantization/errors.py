"""Measure what quantising does to a bundle's means and stds, by running the compiled code."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import FIXED_POINT_IN_NUMBA, InstructionSet, host_instruction_set
from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.graph.structure import split_softmax
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float32, Float64, as_float32
from edgemp.trust.moments import Rows, resolution
from edgemp.trust.rounding import rounding_error
from edgemp.trust.screening import ScreenedLog

MEAN_LIMIT = 0.04
"""An output's root mean square error may be at most this share of its spread."""
STD_LIMITS = {"skew": {50: 0.025, 95: 0.10}, "diagonal": {50: 0.035, 95: 0.12}}
"""At each of these percentiles over the rows, an output's std may move by at most this share of itself.

One method depends on the backward sweep's arithmetic, and the other, which is rougher to begin with, on the forward's.
"""
UNEVEN_LIMIT = 0.5
"""An output that a loud sensor does not reach must keep the variance of the quiet ones, to within this share."""

_QUIET = 1e-8  # Beside a loud sensor, the others get this share of their variance.
_FEWEST_ROWS, _MOST_ROWS, _MOST_STEPS = 256, 1_024, 2_048
_MULTIPLY_ADD_BUDGET = 2e10
_NUDGED_ROWS, _NUDGING_BUDGET = 4, 10**8
_TRIAL_NOISE = 0.1  # A bundle without noise is tried with sensor noise of this share of each input's spread.
_SMALLEST_JUDGED = 0.02  # A std below this share of the output's upper quartile is too near 0 for a ratio to matter.


class Figure(NamedTuple):
    """One measure of the error, for the output where it is largest."""

    what: str
    output: int
    error: float
    limit: float

    def __str__(self) -> str:
        return f"{self.what} is {self.error:.1%} for output {self.output}, and the limit is {self.limit:.1%}"


class RoundingErrors:
    """It compares quantised builds with their float32 source."""

    def __init__(self, source: Bundle, log: ScreenedLog) -> None:
        self._source, self.rows = source, _trial_rows(source, log)
        if not np.ptp(self.rows.inputs, axis=0).any():
            raise EdgempError("quantize measures its error on typical inputs, so give it rows that differ.")
        network, self._noise = source.network, source.input_variance
        self._call_noise: Float32 | None = None
        if not (network.is_random or network.has_state):  # A call may bring its own noise.
            variances = _TRIAL_NOISE**2 * self.rows.inputs.var(0, np.float64)
            self._call_noise = as_float32(variances, "the inputs' variance")
            self._noise = self._call_noise if self._noise is None else self._noise
        has_noise = self._noise is not None or network.is_random
        self._methods = [method for method in STD_LIMITS if has_noise and not self._judged(source).refusal(method)]
        self._source_moments = cache(partial(self._moments, source, isa=host_instruction_set()))

    def figures(self, build: Bundle) -> Iterator[Figure]:
        """Each figure is compiled only when it is asked for. Float16 rounds no operand, so the mean tells all."""
        if build.network.precision != "int8":
            yield from self._figures(build, [], host_instruction_set(), "")
            return
        yield from self._figures(build, self._methods, host_instruction_set(), "")
        if self._call_noise is not None and "diagonal" in self._methods:
            loud = self._loud_input
            errors = self._std_errors(build, "diagonal", host_instruction_set(), loud)
            yield _worst(
                f"the median change in diagonal's std when input {loud} has the most noise", errors, 50, UNEVEN_LIMIT
            )
        yield from self._figures(build, self._methods[:1], FIXED_POINT_IN_NUMBA, " without an FPU")

    def excess(self, build: Bundle) -> Figure | None:
        """Return the first figure that is beyond its limit, if there is one."""
        return next((figure for figure in self.figures(build) if not figure.error <= figure.limit), None)

    @cached_property
    def _loud_input(self) -> int:
        return _most_one_sided_input(split_softmax(self._source.network)[0], self.rows.inputs)

    def _figures(self, build: Bundle, methods: list[str], isa: InstructionSet, where: str) -> Iterator[Figure]:
        found = rounding_error(build, self._source, self.rows, isa)
        yield Figure(f"the mean's RMS error over its spread{where}", found.output, found.rms, MEAN_LIMIT)
        for method in methods:
            errors = self._std_errors(build, method, isa)
            for percentile, limit in STD_LIMITS[method].items():
                what = f"the change in {method}'s std at the {percentile}th percentile{where}"
                yield _worst(what, errors, percentile, limit)

    def _std_errors(self, build: Bundle, method: str, isa: InstructionSet, loud: int | None = None) -> list[Float64]:
        """For each output, return the relative change of the std in each row where it can be judged."""
        mean, right = self._source_moments(method, loud)
        usable = np.isfinite(right).all(1)
        if not usable.any():
            return [np.empty(0)]
        mean, right, found = mean[usable], right[usable], self._moments(build, method, loud, isa)[1][usable]
        smallest = np.maximum(_SMALLEST_JUDGED * np.quantile(right, 0.75, axis=0), resolution(mean))
        errors = np.fmin(np.abs(found - right) / np.maximum(right, smallest), 1e6)
        # A std that is next to nothing counts only if rounding has made it more than that.
        judged = np.maximum(right, found) > smallest
        return [column[chosen] for column, chosen in zip(errors.T, judged.T, strict=True)]

    def _judged(self, bundle: Bundle, loud: int | None = None) -> Bundle:
        """A classifier is judged by its logits, since a rare class has almost no spread."""
        noise = self._noise
        if loud is not None and (usual := self._call_noise) is not None:
            noise = np.where(np.arange(len(usual)) == loud, usual, _QUIET * usual)
        return replace(bundle, network=split_softmax(bundle.network)[0], input_variance=noise)

    def _moments(self, bundle: Bundle, method: str, loud: int | None, isa: InstructionSet) -> tuple[Float64, Float64]:
        found, _ = self.rows.unchecked(Predictor(self._judged(bundle, loud), Method(method), trial_on=isa))
        return found.mean, found.std


def _worst(what: str, errors: list[Float64], percentile: int, limit: float) -> Figure:
    by_output = [np.percentile(each, percentile) if each.size else 0 for each in errors]
    return Figure(what, int(np.argmax(by_output)), float(np.max(by_output)), limit)


def _most_one_sided_input(network: Network, rows: Float32) -> int:
    """Find the input that matters least to one output, for what it matters to another.

    Its noise sets the scale at which variances are rounded, and is no part of that output's variance.
    """
    varying, nudges = np.flatnonzero(np.ptp(rows, axis=0)), _TRIAL_NOISE * rows.std(0, np.float64)
    affordable = max(_NUDGING_BUDGET // (1 + _NUDGED_ROWS * network.multiply_adds), 1)
    tried = varying[:: -(-len(varying) // affordable)]
    rows = rows[:_NUDGED_ROWS].astype(np.float64)
    before = reference.plain(network, rows)
    moved = (reference.plain(network, rows + nudges * (np.arange(len(nudges)) == each)) for each in tried)
    effects = np.array([np.nansum((after - before) ** 2, axis=0) for after in moved])
    shares = effects / np.maximum(effects.sum(0), 1e-300)
    least, most = shares.min(1, where=effects.any(0), initial=1), shares.max(1)
    return int(tried[np.argmin(np.divide(least, most, out=np.ones_like(most), where=most > 0))])


def _trial_rows(bundle: Bundle, log: ScreenedLog) -> Rows:
    """Choose held-out rows. Where they are few, add points between the log's rows, which no fit has seen either.

    A state is followed through the log's last steps in order, so that any drift shows.
    """
    if bundle.network.has_state:
        last = log.stepped[-_MOST_STEPS:]
        return Rows(log.inputs[last], None, (log.source, last))
    random, kept = np.random.default_rng(0), log.inputs[log.kept]
    held_out = random.permutation(log.inputs[log.held_out])[:_MOST_ROWS]
    lacking = max(_FEWEST_ROWS - len(held_out), 0)
    starts, ends = kept[random.integers(len(kept), size=(2, lacking))]
    shares = random.random((lacking, 1), np.float32)
    affordable = int(_MULTIPLY_ADD_BUDGET / (1 + bundle.network.multiply_adds * bundle.outputs))
    return Rows(np.vstack([held_out, starts + shares * (ends - starts)])[: max(affordable, _FEWEST_ROWS // 4)])
