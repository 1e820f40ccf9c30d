"""Measure the time and the memory that each method takes on a target."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edgemp.bundle import Bundle
from edgemp.emit.firmware import Coverage
from edgemp.errors import EdgempError
from edgemp.harness.building import DoesNotFitError
from edgemp.harness.desktop import NUMBA, Desktop
from edgemp.harness.device import INSTRUCTIONS, Device, Firmware, Memory, Toolchain
from edgemp.harness.timing import Deadline, Timing, time_device, worst_memory
from edgemp.harness.visiting import visit
from edgemp.methods import DEFAULT_SAMPLES, METHODS, Method
from edgemp.support.arrays import Float32

_MOST_INPUTS_FOR_A_COVARIANCE = 1024  # Their covariance would fill the RAM of the largest microcontroller.
_LINEARIZED_ROWS = 4  # Each costs many predictions. The unusual rows are timed as well.


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    memory: Memory
    unit: str
    toolchain: Toolchain | None


@dataclass(frozen=True)
class Benchmark:
    bundle: Bundle
    target: str
    samples: int
    methods: dict[str, Measurement]
    too_large: dict[str, str]
    refused: dict[str, str]
    desktop: dict[str, Timing]
    """These are the Numba predictor's timings on this machine, in ns."""
    judged: str
    """This method must fit, and meet the deadline."""
    deadline: float | None

    @property
    def unit(self) -> str:
        return next(iter(self.methods.values())).unit

    @property
    def toolchain(self) -> Toolchain | None:
        return next(iter(self.methods.values())).toolchain

    @property
    def emulated(self) -> bool:
        return self.unit == INSTRUCTIONS

    @property
    def passed(self) -> bool:
        return self.judged in self.methods and self.in_time(self.judged)

    def in_time(self, method: str) -> bool:
        return self.deadline is None or self.methods[method].timing.max <= self.deadline

    def speed_up(self, method: str) -> float | None:
        """Return how many times as fast as `mc` the method is, by their medians."""
        median = self.methods[method].timing.median
        return self.methods["mc"].timing.median / median if "mc" in self.methods and median else None


def bench(
    bundle: Bundle,
    target: str = NUMBA,
    method: str | None = None,
    samples: int = DEFAULT_SAMPLES,
    deadline: str | None = None,
) -> Benchmark:
    """Time `method` beside `mc` and `plain`, or every method, on the bundle's test inputs."""
    limit = None if deadline is None else Deadline.parse(deadline)
    names = METHODS if method is None else dict.fromkeys([method, "mc", "plain"])
    methods = [Method(name, samples) for name in names]
    rows = bundle.test_inputs.copy()  # The copy is writeable, as a control loop's input is.
    work = partial(_measurement, rows=rows, deadline=limit, samples=samples)
    found = visit(bundle, target, methods, Coverage.PREDICT_ONLY, work, required=[method] if method else [])
    if target == NUMBA:
        desktop = {name: measurement.timing for name, measurement in found.results.items()}
    else:
        desktop = {name: time_device(Desktop(bundle, Method(name, samples)), rows) for name in found.results}
    judged = method or bundle.method
    if judged not in {*found.results, *found.too_large, *found.refused}:  # A serial board may lack this method.
        judged = next(iter(found.results))
    amount = None if limit is None else limit.amount
    return Benchmark(bundle, target, samples, found.results, found.too_large, found.refused, desktop, judged, amount)


def measure(
    bundle: Bundle,
    target: str,
    method: Method,
    deadline: Deadline | None = None,
    *,
    predict_only: bool = True,
    rows: Float32 | None = None,
) -> Measurement:
    """Measure the header that `emit` would write for one method, on the bundle's test inputs and then on `rows`.

    If the header has `linearize`, the maximum time and the stack cover that too.
    Raises `DoesNotFitError` if it is too large for the target.
    """
    timed = np.vstack([bundle.test_inputs, *([] if rows is None else [rows])], dtype=np.float32)
    small = bundle.inputs <= _MOST_INPUTS_FOR_A_COVARIANCE
    whole = Coverage.WITH_INPUT_COVARIANCE if small else Coverage.WITH_LINEARIZE
    wanted = Coverage.PREDICT_ONLY if predict_only or bundle.network.has_state else whole

    def work(flashed: Method, device: Device) -> Measurement:
        if device.coverage < min(wanted, Coverage.WITH_LINEARIZE):
            raise DoesNotFitError(f"The model fits {target} only without linearize.")
        found = _measurement(flashed, device, timed, deadline, method.samples)
        if wanted == Coverage.PREDICT_ONLY or not isinstance(device, Firmware):
            return found
        few = timed[:: max(len(timed) // _LINEARIZED_ROWS, 1)]
        other = _measurement(flashed, replace(device, measures_linearize=True), few, deadline, method.samples)
        timing = replace(found.timing, max=max(found.timing.max, other.timing.max))
        return replace(found, timing=timing, memory=max(found.memory, other.memory, key=lambda each: each.ram))

    return visit(bundle, target, [method], wanted, work, [method.name], predict_only=predict_only).results[method.name]


def _measurement(method: Method, device: Device, rows: Float32, deadline: Deadline | None, samples: int) -> Measurement:
    if method.samples != samples:
        raise EdgempError(f"The image draws {method.samples} samples, not {samples}. Give --samples {method.samples}.")
    if deadline:
        deadline.check_unit(device.unit)
    device.reset()
    return Measurement(time_device(device, rows), worst_memory(device, rows), device.unit, device.toolchain)
