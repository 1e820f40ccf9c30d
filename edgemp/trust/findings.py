"""The known ways in which dropout's uncertainty misleads, each with its evidence and a remedy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgemp import reference
from edgemp.graph.layers import Concat, Dropout, Node, Scale
from edgemp.graph.network import Network
from edgemp.graph.saturation import REMEDY as SATURATION_REMEDY
from edgemp.graph.saturation import Saturation, saturating_outputs
from edgemp.graph.structure import split_softmax
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float64
from edgemp.trust.agreement import MethodScore, Recommendation, Tolerance
from edgemp.trust.moments import Predictions, Rows, resolution
from edgemp.trust.outputs import Outputs
from edgemp.trust.rounding import RMS_TOLERANCE, RoundingError

_FEWEST_ROWS_FOR_A_TREND = 16
_NAMED_OUTPUTS = 3

_COLLAPSED_SHARE_OF_SPREAD = 1e-3
_FLAT_SHARE_OF_TRUTH = 0.1
_FLAT_SHARE_OF_LEVEL = 0.02
_COLLAPSED_SHARE_OF_ROWS = 0.25

_MAGNIFICATION = 10
_SATURATED_SHARE_OF_STD = 0.1

_FOLLOWING_CORRELATION = 0.9
_LEAST_VARIATION = 0.1

DISAGREES_WITH_MC, DIFFERS_FROM_SOURCE = "disagrees_with_mc", "differs_from_source"


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    remedy: str

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.remedy}"


NO_UNCERTAINTY = Finding(
    "no_uncertainty",
    "The model has neither dropout nor sensor noise, so there is no variance to compare with Monte Carlo.",
    "Give input_variance, or train the model with dropout.",
)
NOTHING_TO_JUDGE = Finding(
    "nothing_to_judge",
    "Monte Carlo's std is zero or rounding error for every output of every row, so no method could be checked.",
    "Audit on rows where noise reaches the outputs, with more masks if the dropout rate is tiny.",
)


def disagreement(
    method: str, score: MethodScore, tolerance: Tolerance, recommended: Recommendation, outputs: Outputs
) -> Iterator[Finding]:
    if score.within_tolerance:
        return
    errors = score if score.worst.within_tolerance else score.worst
    where = "" if errors is score else f" on {outputs.label(score.worst.output)}"
    evidence = (
        f"The method {method} disagrees with Monte Carlo{where}: its std is off by {errors.median_error:.1%}"
        f" (median) and {errors.p95_error:.1%} (95th percentile), and its mean by {errors.mean_error:.2f} std."
        f" The limits are {tolerance.median_error:.1%}, {tolerance.p95_error:.1%} and {tolerance.mean_error:.2f}."
    )
    if errors.apart_error > tolerance.p95_error:
        evidence += f" Where MC's std is about 0, it is off by {errors.apart_error:.0%} of the output's usual std."
    if (score.probability_error or 0) > tolerance.probability_error:
        evidence += (
            f" Its mean probabilities are off by {score.probability_error:.3f} in total variation,"
            f" and the limit is {tolerance.probability_error:.3f}."
        )
    yield Finding(
        DISAGREES_WITH_MC,
        evidence,
        f"Refine the bundle on rows like these (`edgemp refine`), with any sensor noise frozen in it, or use"
        f" {recommended}. Less noise, a lower dropout rate or wider layers bring the single shot closer."
        " Check too that the inputs are in the units that the bundle takes.",
    )


def differing_from_source(error: RoundingError, outputs: Outputs) -> Iterator[Finding]:
    if not error.within_tolerance:
        yield Finding(
            DIFFERS_FROM_SOURCE,
            f"In {outputs.bundle.network.precision}, {outputs.label(error.output)} is {error.rms:.1%} of its spread"
            f" from the source model's (RMS), and the limit is {RMS_TOLERANCE:.0%}.",
            "Start again from the model, and quantise it on rows like these, or to a finer precision.",
        )


def saturation(outputs: Outputs, rows: Rows, predictor: Predictor) -> Iterator[Finding]:
    """Past a clamp the std is 0 by construction. For a smooth function, magnified rows show whether it collapses."""
    ends = saturating_outputs(outputs.bundle.network)
    suspects = [output for output in outputs.predicted if output in ends]
    if not suspects:
        return
    far = rows.magnified(_MAGNIFICATION).usable_by(predictor)
    near_std, far_std = rows.through(predictor).std, far.through(predictor).std
    lost = far_std <= _SATURATED_SHARE_OF_STD * np.quantile(near_std, 0.75, axis=0)
    network = outputs.bundle.network
    collapsed = {
        output: np.sum(lost[:, output] & _is_flat(ends[output], network, far)) / len(rows) for output in suspects
    }
    cases = {
        outputs.label(output): f"ends in {ends[output].activation.kind}, and loses its std on {collapsed[output]:.0%}"
        f" of the rows at {_MAGNIFICATION} times their range"
        for output in suspects
        if ends[output].is_hard or collapsed[output] >= _COLLAPSED_SHARE_OF_ROWS
    }
    if cases:
        yield Finding(
            "saturating_output",
            f"Where an output saturates its variance vanishes, so it looks most certain far from the data:"
            f" {listed(cases)}.",
            SATURATION_REMEDY,
        )


def collapse(outputs: Outputs, moments: Predictions, truth: Float64 | None) -> Iterator[Finding]:
    """The last bias can carry the target while the weights under dropout go to zero (Verdoja and Kyrki, Figure 3)."""
    network = outputs.bundle.network
    sizes = output_size(network, moments.mean)
    floor, level = resolution(sizes), np.median(sizes, axis=0)
    exempt, cases = _softmax_outputs(network), {}
    for column, output in enumerate(outputs.predicted):
        if output in exempt:
            continue
        mean, std, limit = moments.mean[:, output], moments.std[:, output], floor[output]
        if network.is_random:  # Slight sensor noise rightly gives a slight variance.
            true_spread = 0 if truth is None else truth[:, column].std()
            limit = max(limit, _negligible_std(mean, level[output], true_spread if true_spread > limit else None))
        collapsed = std <= limit
        if collapsed.mean() >= _COLLAPSED_SHARE_OF_ROWS:
            cases[outputs.label(output)] = (
                f"has a std of about {np.median(std[collapsed]):.2g} on {collapsed.mean():.0%} of the rows,"
                f" for values of {mean.mean():.3g} +- {mean.std():.2g}"
            )
    if cases:
        yield Finding(
            "variance_collapsed",
            f"The variance has collapsed: {listed(cases)}.",
            "A last-layer bias or dead units can carry an output past dropout. Calibrate to add a noise term,"
            " or retrain without the last bias.",
        )


def following_size(outputs: Outputs, moments: Predictions) -> Iterator[Finding]:
    """Dropout before the last layer makes the std proportional to the output (Verdoja and Kyrki, Figure 4)."""
    network = outputs.bundle.network
    if not network.every(Dropout) or len(moments.mean) < _FEWEST_ROWS_FOR_A_TREND:
        return
    sizes = output_size(network, moments.mean)
    cases = {}
    for output in sorted(set(outputs.predicted) - _softmax_outputs(network)):
        size, std = sizes[:, output], moments.std[:, output]
        if all(values.std() > _LEAST_VARIATION * values.mean() for values in (size, std)):
            correlation = np.corrcoef(size, std)[0, 1]
            if correlation >= _FOLLOWING_CORRELATION:
                cases[outputs.label(output)] = f"has a correlation of {correlation:.2f} between its std and its size"
    if cases:
        yield Finding(
            "variance_follows_output",
            f"The variance merely follows the output's size: {listed(cases)}.",
            "It will call small outputs certain, right or wrong. Calibrate to add a noise term,"
            " or retrain with dropout only in the inner layers.",
        )


def output_size(network: Network, mean: Float64) -> Float64:
    """Return |mean| without the offset of an output scaler, which the trained layers never saw."""
    return np.abs(mean - _offset(network.members[0].output))


def _is_flat(end: Saturation, network: Network, rows: Rows) -> NDArray[np.bool_]:
    """Dead units lose the std too, which is no fault of the last function."""
    if end.is_hard:
        return np.ones(len(rows), bool)
    ahead = Network(end.activation.source, network.updates)
    inputs = np.append(reference.plain(ahead, rows.inputs, rows.starts)[:, end.unit], 0)
    rises = end.activation(inputs + 0.5) - end.activation(inputs - 0.5)
    return np.asarray(rises[:-1] < rises[-1] / 2)


def _negligible_std(mean: Float64, level: float, true_spread: float | None) -> float:
    """Return a small fraction of the output's spread or, if the output is flat, of the truth's spread or its size."""
    spread = float(mean.std())
    if true_spread is not None:
        flat = _FLAT_SHARE_OF_TRUTH * true_spread
    else:
        flat = _FLAT_SHARE_OF_LEVEL * level if len(mean) >= _FEWEST_ROWS_FOR_A_TREND else 0
    return flat if spread < flat else _COLLAPSED_SHARE_OF_SPREAD * spread


def _offset(node: Node) -> Float64:
    if isinstance(node, Scale):
        return node.scale * _offset(node.source) + node.shift
    if isinstance(node, Concat):
        return np.concatenate([_offset(source) for source in node.sources])
    return np.zeros(node.width)


def _softmax_outputs(network: Network) -> set[int]:
    """A probability's std rightly follows its size, and vanishes where the class is certain."""
    return {head.start + unit for head in split_softmax(network)[1] for unit in range(head.width)}


def listed(cases: Mapping[str, str]) -> str:
    """Join the first few outputs' labels and evidence into one clause."""
    named = [f"{label} {evidence}" for label, evidence in cases.items()][:_NAMED_OUTPUTS]
    others = len(cases) - len(named)
    return "; ".join(named) + (f"; likewise {others} more" if others else "")
