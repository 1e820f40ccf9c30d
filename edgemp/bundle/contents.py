"""What a bundle holds."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from edgemp.bundle import archive, format
from edgemp.bundle.calibration import Calibration, MethodFit
from edgemp.bundle.guard import Guard
from edgemp.bundle.refinement import Refinement
from edgemp.errors import EdgempError
from edgemp.graph import structure
from edgemp.graph.layers import Recurrence
from edgemp.graph.network import Network
from edgemp.methods import DEFAULT_METHOD, METHODS, Method
from edgemp.support.arrays import Float32, as_rows, as_variances, frozen_array
from edgemp.support.files import PathLike, write_atomically

MAX_NAME_LENGTH = 200
MAX_TEST_ROWS = 256
MAX_NOISY_STATE = 1_024
"""A covariance is carried for at most this many units of state."""


@dataclass(frozen=True, eq=False, repr=False)
class Bundle:
    """A bundle is a frozen model. `freeze` and the fitted steps make one, and `load` reads one."""

    name: str
    network: Network
    test_inputs: Float32
    test_outputs: Float32
    """These are the source model's own outputs on `test_inputs`, with dropout off."""
    input_names: tuple[str, ...] | None = None
    output_names: tuple[str, ...] | None = None
    input_variance: Float32 | None = None
    """This sensor noise applies to every call that gives none."""
    calibration: Calibration | None = None
    refinement: Refinement | None = None
    guard: Guard | None = None
    input_range: tuple[Float32, Float32] | None = None
    """An input outside these bounds sets `Status.INPUT_OUT_OF_RANGE`. The guard sets them, or else the calibration."""
    method: str = DEFAULT_METHOD
    """This method runs unless another is asked for. `deploy` records its choice here."""
    made_up_rows: bool = False
    """This is true if `freeze` was given no rows, so that `test_inputs` say nothing of the real inputs."""
    earlier_sha256: str | None = field(default=None, init=False)
    """This is the hash that the bundle had in an older format. Any change to the bundle drops it."""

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
            "input_range": _checked_range(self.input_range, self.inputs) if self.guard or self.calibration else None,
            "method": Method(self.method).name,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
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

    def variance_fit(self, method: str) -> MethodFit | None:
        """Return the fit that makes this method's variance predictive. `plain` has none, and class labels give none."""
        if self.calibration is None or not self.calibration.fits or not METHODS[method].uncertain:
            return None
        return self.calibration.fit_for(method)

    def refusal(self, method: str) -> str | None:
        """Say why `method` cannot be run on this bundle, or return None if it can."""
        traits, noisy = METHODS[method], structure.noisy_nodes(self.network, self.input_variance is not None)
        width = sum(state.width for state in self.network.states if state in noisy)
        if traits.correlated and width > MAX_NOISY_STATE:
            return (
                f"Noise reaches {width:,} units of state, and {method} carries the covariance of at most"
                f" {MAX_NOISY_STATE:,}. Use mc, or keep the noise to the layers after the state."
            )
        has_noisy_memory = width or noisy.intersection(self.network.every(Recurrence))
        is_refined = self.refinement is not None and method in self.refinement.methods
        if has_noisy_memory and traits.single_shot and not traits.correlated and not is_refined:
            remedy = "Refining did not correct it, so use" if self.refinement else "Refine the bundle, or use"
            return (
                f"Noise reaches this model's memory, where the std of {method} is far too low until `refine` has"
                f" corrected it. {remedy} {DEFAULT_METHOD}."
            )
        return None

    def monitor_limit(self, method: str) -> float | None:
        fit = self.calibration and self.calibration.fits.get(method)
        return fit.monitor_limit if fit else None

    def refuses_call_noise(self, method: str) -> bool:
        """Noise loses its correlations in a loop over a window, and no refinement covers what comes with a call."""
        traits = METHODS[method]
        return traits.single_shot and not traits.correlated and bool(self.network.every(Recurrence))

    @cached_property
    def sha256(self) -> str:
        """This identifies everything in the bundle. Headers in the field quote it, so a migration keeps it."""
        return self.earlier_sha256 or archive.digest(format.written(self))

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


def _checked_range(bounds: Any, count: int) -> tuple[Float32, Float32]:
    if bounds is None:
        raise EdgempError("A bundle with a guard or a calibration needs an input range.")
    low, high = frozen_array(bounds, "The input range", (2, count))
    return low, high


def _checked_variance(values: Any, count: int) -> Float32 | None:
    if values is None:
        return None
    variance = frozen_array(values, "input_variance", (count,))
    return variance if as_variances(variance, "input_variance", (count,)).any() else None


def _restored(document: archive.Document) -> Bundle:
    fields = format.fields_of(document)
    earlier_sha256 = fields.pop("earlier_sha256")
    if earlier_sha256 is not None and not re.fullmatch("[0-9a-f]{64}", earlier_sha256):
        raise EdgempError("Its earlier hash is no SHA-256.")
    bundle = Bundle(**fields)
    object.__setattr__(bundle, "earlier_sha256", earlier_sha256)
    return bundle
