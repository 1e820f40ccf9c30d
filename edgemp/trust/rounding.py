"""How far a compiled build's outputs are from the source model's, with dropout off."""

from dataclasses import dataclass, replace

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.graph.structure import split_softmax
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float32, Float64, rms
from edgemp.trust.moments import Rows, resolution, tamed

RMS_TOLERANCE = 0.05
"""An output's root mean square error may be at most this share of its spread."""

_FAR = 3  # Beyond this many spreads from the median, an error is measured against the value's own size.
_PROBABILITY_SPREAD = 0.5  # A rare class hardly varies, so each gets the largest std that a probability can have.
_NOT_FINITE = 1e6  # A result that is not finite counts as this many spreads off.
_FEWEST_TEST_ROWS = 8


@dataclass(frozen=True)
class RoundingError:
    """These errors are those of the output that is furthest from the source model's, as shares of its spread."""

    output: int
    median: float
    p95: float
    rms: float

    @property
    def within_tolerance(self) -> bool:
        return self.rms <= RMS_TOLERANCE


def rounding_error(build: Bundle, source: Bundle, rows: Rows, trial_on: InstructionSet | None = None) -> RoundingError:
    """Run the compiled `build`, so that the rounding of its operands counts as well as that of its weights.

    A source that is quantised already no longer has the model's weights. Its test rows hold the model's own outputs.
    """
    if source.network.precision == "float32":
        right = reference.plain(source.network, rows.inputs, rows.starts)
    else:
        chosen = _test_rows_like(source, rows.inputs)
        rows, right = Rows(source.test_inputs[chosen]), source.test_outputs[chosen].astype(np.float64)
    predictor = Predictor(replace(build, calibration=None), Method("plain"), trial_on=trial_on)
    computed = replace(rows, input_variance=None).unchecked(predictor)[0].mean

    spread = np.maximum(tamed(right).std(0), resolution(right) / RMS_TOLERANCE)
    for head in split_softmax(source.network)[1]:
        classes = np.s_[head.start : head.start + head.width]
        spread[classes] = _PROBABILITY_SPREAD
        if head.log:
            computed[:, classes], right[:, classes] = np.exp(computed[:, classes]), np.exp(right[:, classes])
    scale = np.maximum(spread, np.abs(right - np.median(right, axis=0)) / _FAR)
    errors = np.fmin(np.abs(computed - right) / scale, _NOT_FINITE)
    return _worst_output(errors)


def _worst_output(errors: Float64) -> RoundingError:
    sizes = rms(errors)
    output = int(sizes.argmax())
    median, p95 = np.percentile(errors[:, output], [50, 95]).tolist()
    return RoundingError(output, median, p95, float(sizes[output]))


def _test_rows_like(bundle: Bundle, rows: Float32) -> list[int]:
    """Choose the test rows within the range of `rows`, since others may be glitches. If they are too few, take all.

    For a model with a state they are one run, which cannot lose a row.
    """
    low, high = rows.min(0), rows.max(0)
    margin = high - low
    inside = np.flatnonzero(((low - margin <= bundle.test_inputs) & (bundle.test_inputs <= high + margin)).all(1))
    can_choose = len(inside) >= _FEWEST_TEST_ROWS and not bundle.network.has_state
    return list(inside if can_choose else range(len(bundle.test_inputs)))
