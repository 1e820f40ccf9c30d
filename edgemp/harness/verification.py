"""Check that a target computes what the desktop reference computes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.emit.firmware import Coverage
from edgemp.errors import EdgempError
from edgemp.harness.comparison import Check, compare, compare_status, deviations, input_scale, matrix_tolerances
from edgemp.harness.desktop import NUMBA
from edgemp.harness.device import INSTRUCTIONS, Device, Prediction, Toolchain
from edgemp.harness.visiting import visit
from edgemp.logs import as_log
from edgemp.methods import METHODS, Method
from edgemp.reference import Expected
from edgemp.reference.guard import strange_rows
from edgemp.reference.movement import Movement, output_movement
from edgemp.status import Status
from edgemp.support.arrays import Float32

LINEARIZED_ROWS = 4
MOST_COVARIANCE_INPUTS = 128
"""An input covariance is slow to send. It goes with only one row above _FEW_INPUTS, and with none above this."""
_FEW_INPUTS = 16
SENSOR_NOISE = 0.05
"""The trial input covariance has standard deviations of this fraction of each input's spread."""


@dataclass(frozen=True)
class MethodVerdict:
    checks: list[Check]
    unchecked: list[str]
    toolchain: Toolchain | None
    emulated: bool

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class Verification:
    bundle: Bundle
    target: str
    rows: int
    methods: dict[str, MethodVerdict]
    too_large: dict[str, str]
    refused: dict[str, str]

    @property
    def source_distance(self) -> Movement | None:
        """Measure how far rounded weights have moved the outputs. A check holds exact ones to the source model."""
        bundle = self.bundle
        if bundle.network.precision == "float32":
            return None
        return output_movement(bundle.test_outputs, reference.plain(bundle.network, bundle.test_inputs))

    @property
    def passed(self) -> bool:
        return not self.too_large and all(verdict.passed for verdict in self.methods.values())

    @property
    def toolchain(self) -> Toolchain | None:
        return next(iter(self.methods.values())).toolchain

    @property
    def emulated(self) -> bool:
        return next(iter(self.methods.values())).emulated


def verify(
    bundle: Bundle,
    target: str = NUMBA,
    methods: Sequence[str] | None = None,
    inputs: Any = None,
    *,
    predict_only: bool = False,
) -> Verification:
    """Check `methods`, or all that the target has, on `inputs`, or on the bundle's test inputs.

    With `predict_only`, the header that is checked is the one that `emit --predict-only` writes.
    """
    runs = _runs(bundle, inputs)
    small = bundle.inputs <= MOST_COVARIANCE_INPUTS
    found = visit(
        bundle,
        target,
        [Method(name) for name in methods or METHODS],
        Coverage.WITH_INPUT_COVARIANCE if small else Coverage.WITH_LINEARIZE,
        partial(verify_device, bundle, runs=runs, linearizes=not predict_only),
        required=methods or (),
        predict_only=predict_only,
    )
    return Verification(bundle, target, sum(map(len, runs)), found.results, found.too_large, found.refused)


def verify_device(
    bundle: Bundle, method: Method, device: Device, runs: Sequence[Float32], *, linearizes: bool = True
) -> MethodVerdict:
    rows = runs[0]
    checks = [_check_bad_input(device, rows[0]), *_check_predict(bundle, method, device, runs)]
    unchecked = []
    if not method.traits.uncertain and bundle.network.precision == "float32":
        checks.append(_check_source_model(bundle, device))
    if (selftest_passed := device.selftest()) is not None:
        checks.append(Check("self-test", failure=None if selftest_passed else "the self-test failed"))
    if not linearizes or bundle.network.has_state:
        return MethodVerdict(checks, [], device.toolchain, device.unit == INSTRUCTIONS)

    if device.coverage >= Coverage.WITH_LINEARIZE:
        checks += _check_linearize("linearize", bundle, method, device, rows[:LINEARIZED_ROWS], None)
    else:
        unchecked.append("linearize")
    if device.coverage >= Coverage.WITH_INPUT_COVARIANCE:
        noisy_rows = rows[: LINEARIZED_ROWS if bundle.inputs <= _FEW_INPUTS else 1]
        checks += _check_linearize("noisy linearize", bundle, method, device, noisy_rows, _trial_covariance(bundle))
    else:
        unchecked.append("noisy linearize")
    return MethodVerdict(checks, unchecked, device.toolchain, device.unit == INSTRUCTIONS)


def _runs(bundle: Bundle, inputs: Any) -> list[Float32]:
    """Return the runs to check. A log's gaps are left out, since every run gets a NaN of its own."""
    if inputs is None:
        rows = bundle.test_inputs
        return [np.vstack([rows, strange_rows(rows)]) if bundle.guard else rows]
    log = as_log(inputs, bundle.input_names, bundle.inputs, "inputs")
    runs = [run[np.isfinite(run).all(axis=1)] for run in (log.runs if bundle.network.has_state else [log.rows])]
    if not any(map(len, runs)):
        raise EdgempError("Every row of the inputs has a value that is not finite, so there is nothing to check.")
    return [run for run in runs if len(run)]


def _predictions(device: Device, run: Float32) -> Iterator[Prediction]:
    """Start from a fresh state. A NaN comes halfway through, and must have no effect on the rows after it."""
    device.reset()
    for index, x in enumerate(run):
        if index == len(run) // 2:
            device.predict(_with_nan(x))
        yield device.predict(x)


def _with_nan(x: Float32) -> Float32:
    return np.append(x[:-1], np.float32("nan"))


def _check_predict(bundle: Bundle, method: Method, device: Device, runs: Sequence[Float32]) -> Iterator[Check]:
    status, mean, variance = zip(*(each for run in runs for each in _predictions(device, run)), strict=True)
    by_run = (vars(reference.expected(bundle, run, method)).values() for run in runs)
    expected = Expected(*map(np.concatenate, zip(*by_run, strict=True)))
    yield compare("mean", mean, expected.mean, expected.mean_tolerance)
    yield compare("std", deviations(variance), deviations(expected.variance), expected.std_tolerance)
    yield compare_status("status", status, expected)


def _check_bad_input(device: Device, x: Float32) -> Check:
    """A compiler that assumes finite numbers may remove the test that keeps a NaN from passing for a result."""
    status, mean, variance = device.predict(_with_nan(x))
    if status & Status.NOT_FINITE and np.isnan(mean).all() and np.isposinf(variance).all():
        return Check("NaN input")
    return Check("NaN input", failure=f"the status is {status}, and the first variance {variance[0]:g}")


def _check_source_model(bundle: Bundle, device: Device) -> Check:
    rows = bundle.test_inputs
    expected = reference.expected(bundle, rows, Method("plain"))
    # A temperature moves the probabilities away from the source model's on purpose.
    wanted = bundle.test_outputs + (expected.mean - reference.plain(bundle.network, rows))
    tolerance = 2 * expected.mean_tolerance  # The stored outputs were rounded to float32 too.
    return compare("source model", [each.mean for each in _predictions(device, rows)], wanted, tolerance)


def _check_linearize(
    name: str, bundle: Bundle, method: Method, device: Device, rows: Float32, noise: Float32 | None
) -> Iterator[Check]:
    status, mean, covariance, jacobian = zip(*(device.linearize(x, noise) for x in rows), strict=True)
    expected = reference.expected(bundle, rows, method, noise)
    covariance_tolerance, jacobian_tolerance = matrix_tolerances(bundle, rows, method, noise, expected)
    yield compare(f"{name} mean", mean, expected.mean, expected.mean_tolerance)
    yield compare(f"{name} covariance", covariance, expected.covariance, covariance_tolerance)
    yield compare(f"{name} Jacobian", jacobian, expected.jacobian, jacobian_tolerance)
    yield compare_status(f"{name} status", status, expected)


def _trial_covariance(bundle: Bundle) -> Float32:
    """Neighbouring inputs are correlated, so that every entry's place matters."""
    positions = np.arange(bundle.inputs)
    std = SENSOR_NOISE * input_scale(bundle.test_inputs)
    correlation = 0.5 ** np.abs(positions[:, None] - positions)
    covariance: Float32 = (correlation * np.outer(std, std)).astype(np.float32)
    return covariance
