"""What a bundle holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from edgemp.bundle import archive, format
from edgemp.bundle.calibration import Calibration
from edgemp.bundle.guard import Guard
from edgemp.bundle.refinement import Refinement
from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.support.arrays import Float32, as_rows, as_variances, frozen_array
from edgemp.support.files import PathLike, write_atomically

MAX_NAME_LENGTH = 200
MAX_TEST_ROWS = 256


@dataclass(frozen=True, eq=False, repr=False)
class Bundle:
    """A frozen model. `freeze` and `calibrate` make one, and `load` reads one."""

    name: str
    network: Network
    test_inputs: Float32
    test_outputs: Float32
    """The source model's own outputs on `test_inputs`, with dropout off."""
    input_names: tuple[str, ...] | None = None
    output_names: tuple[str, ...] | None = None
    input_variance: Float32 | None = None
    """Sensor noise, for every call that gives none."""
    calibration: Calibration | None = None
    refinement: Refinement | None = None
    guard: Guard | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= MAX_NAME_LENGTH:
            raise EdgempError(f"name must be text of 1 to {MAX_NAME_LENGTH} characters.")
        rows = as_rows(self.test_inputs, self.inputs, "test_inputs")
        if len(rows) > MAX_TEST_ROWS:
            raise EdgempError(f"A bundle holds at most {MAX_TEST_ROWS} test rows, not {len(rows):,}.")
        checked = {
            "test_inputs": frozen_array(rows, "test_inputs"),
            "test_outputs": frozen_array(self.test_outputs, "The model's output", (len(rows), self.outputs)),
            "input_names": _checked_names(self.input_names, self.inputs, "input_names"),
            "output_names": _checked_names(self.output_names, self.outputs, "output_names"),
            "input_variance": _checked_variance(self.input_variance, self.inputs),
        }
        for field, value in checked.items():
            object.__setattr__(self, field, value)
        if self.refinement is not None:
            self.refinement.check_sizes(self.network, self.input_variance is not None)
        if self.guard is not None:
            self.guard.check_sizes(self.network)
        if self.calibration is not None:
            self.calibration.check_sizes(self.inputs, self.outputs, is_guarded=self.guard is not None)

    def __repr__(self) -> str:
        return f"<Bundle {self.name!r}: {self.inputs} inputs, {self.outputs} outputs, SHA-256 {self.sha256[:12]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # The flat document spares pickle from recursing through a deep graph.
        return _restored, (format.written(self),)

    @property
    def inputs(self) -> int:
        return self.network.input.width

    @property
    def outputs(self) -> int:
        return self.network.output.width

    @property
    def input_range(self) -> tuple[Float32, Float32] | None:
        """An input outside these bounds sets `Status.INPUT_OUT_OF_RANGE`."""
        seen = self.guard or self.calibration
        return (seen.input_low, seen.input_high) if seen else None

    def monitor_limit(self, method: str) -> float | None:
        fit = self.calibration and self.calibration.fits.get(method)
        return fit.monitor_limit if fit else None

    @cached_property
    def sha256(self) -> str:
        """Identifies everything in the bundle."""
        return archive.digest(format.written(self))

    def save(self, path: PathLike) -> None:
        """Write the bundle. The same bundle always gives the same bytes."""
        write_atomically(path, archive.pack(format.written(self)))


def load(path: PathLike) -> Bundle:
    """Read a bundle. It holds no code, and is refused if it is damaged or comes from a newer format."""
    document = archive.read(path, format.NEWEST_VERSION)
    try:
        return _restored(document)
    except (EdgempError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        fault = archive.quoted(error)
        raise EdgempError(f"{path} is not a valid bundle. Freeze the model again. The fault: {fault}") from error


def require_bundle(bundle: object) -> None:
    if not isinstance(bundle, Bundle):
        raise EdgempError(f"A bundle is needed, not a {type(bundle).__name__}. Use edgemp.load or edgemp.freeze.")


def _checked_names(names: Any, count: int, what: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    names = (names,) if isinstance(names, str) else tuple(names)
    if len(names) != count or not all(isinstance(name, str) and name for name in names) or len(set(names)) != count:
        raise EdgempError(f"{what} must be {count} different names, one for each value, not {list(names)}.")
    return tuple(map(str, names))


def _checked_variance(values: Any, count: int) -> Float32 | None:
    if values is None:
        return None
    variance = frozen_array(values, "input_variance", (count,))
    return variance if as_variances(variance, "input_variance", (count,)).any() else None


def _restored(document: archive.Document) -> Bundle:
    return Bundle(**format.fields_of(document))
