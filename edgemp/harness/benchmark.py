"""How long does each method take on a target, and how much memory?"""

from dataclasses import dataclass

from edgemp.bundle import Bundle
from edgemp.emit.firmware import Coverage
from edgemp.errors import EdgempError
from edgemp.harness.desktop import NUMBA, Desktop
from edgemp.harness.device import INSTRUCTIONS, Device, Memory, Toolchain
from edgemp.harness.sites import Visit, visit
from edgemp.harness.timing import Deadline, Timing, time_device
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES, METHODS, Method
from edgemp.support.arrays import Float32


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
    desktop: dict[str, Timing]
    """Numba on this machine, in ns."""
    judged: str
    """The method that must fit, and meet the deadline."""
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
        """Over `mc`, by medians."""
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
    found = _measured(bundle, target, methods, limit, required=[method] if method else [])
    rows = _timed_rows(bundle)
    if target == NUMBA:
        desktop = {name: measurement.timing for name, measurement in found.results.items()}
    else:
        desktop = {name: time_device(Desktop(bundle, Method(name, samples)), rows) for name in found.results}
    # A serial board may lack the default method.
    judged = method or (DEFAULT_METHOD if DEFAULT_METHOD in found.too_large else next(iter(found.results)))
    amount = None if limit is None else limit.amount
    return Benchmark(bundle, target, samples, found.results, found.too_large, desktop, judged, amount)


def measure(bundle: Bundle, target: str, method: Method, deadline: Deadline | None = None) -> Measurement:
    """One method alone, as `bench` measures it. Raises `DoesNotFitError` if it is too large for the target."""
    return _measured(bundle, target, [method], deadline, required=[method.name]).results[method.name]


def _measured(
    bundle: Bundle, target: str, methods: list[Method], deadline: Deadline | None, required: list[str]
) -> Visit[Measurement]:
    rows = _timed_rows(bundle)

    def run(flashed: Method, device: Device) -> Measurement:
        if (drawn := flashed.samples) != (wanted := methods[0].samples):
            raise EdgempError(f"The image on {target} draws {drawn} samples, not {wanted}. Give --samples {drawn}.")
        if deadline:
            deadline.check_unit(device.unit)
        return Measurement(time_device(device, rows), device.memory(rows[0]), device.unit, device.toolchain)

    return visit(bundle, target, methods, Coverage.PREDICT_ONLY, run, required)


def _timed_rows(bundle: Bundle) -> Float32:
    return bundle.test_inputs.copy()  # writeable, as a control loop's input is
