"""Scalers that live outside the model, so that the bundle takes and returns physical quantities."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.layers import Activation, Input, Node, Scale, Slice, side_by_side
from edgemp.graph.network import Network
from edgemp.importers.building.selection import runs
from edgemp.importers.typical import check_order
from edgemp.logs.columns import labels_of
from edgemp.support.arrays import Float32, Float64, frozen_array

_FAR = 20
_AS_IS = (0, 1, np.inf)


@dataclass(frozen=True)
class Scaler:
    """A physical value is mean + scale * the normalised one."""

    mean: Float32
    scale: Float32
    limit: Float32 | float = np.inf
    """Normalised inputs are clipped to plus or minus this."""

    @staticmethod
    def of(given: Any, width: int | None, what: str) -> "Scaler":
        """Take a pair, a fitted scaler or a VecNormalize. None changes nothing, and a single number serves all."""
        if hasattr(given, "clip_obs") and what == "input_scaler":
            means, scales, limits = _from_vec_normalize(given)
            return replace(Scaler.of((means, scales), width, what), limit=limits)
        pair = (0, 1) if given is None else _mean_and_scale(given, what)
        mean, scale = (frozen_array(values, what).ravel() for values in pair)
        if {mean.size, scale.size} - {1, width or max(mean.size, scale.size)}:
            raise EdgempError(
                f"{what} has {mean.size} means and {scale.size} scales, but {width or 'equally many'} are needed."
                " Give 0 and 1 for a column that is not scaled."
            )
        if (np.abs(scale) < np.finfo(np.float32).tiny).any():
            raise EdgempError(f"{what} has a scale of 0. Use 1 for a column that never changes.")
        return Scaler(mean, scale)

    @property
    def is_identity(self) -> bool:
        return not self.mean.any() and bool((self.scale == 1).all() and np.isinf(self.limit).all())

    def check_near(self, physical: Float64) -> None:
        """Rows that are already normalised, or a pair in the wrong order, land far from the mean."""
        is_standardised = (self.mean != 0) & (self.scale != 1) & np.isinf(self.limit)
        distances = np.median(np.abs((physical - self.mean) / self.scale), axis=0) * is_standardised
        if distances.max() > _FAR:
            raise EdgempError(
                f"Column {distances.argmax()} of inputs lies {distances.max():,.0f} scales from input_scaler's mean."
                " Give inputs in physical units, and the scaler as (mean, scale). If both are right, put the scaling"
                " in the model."
            )

    def normalised(self, physical: Float32 | Float64) -> Float64:
        return np.clip((physical.astype(np.float64) - self.mean) / self.scale, -self.limit, self.limit)

    def physical(self, normalised: Float32 | Float64) -> Float64:
        return normalised.astype(np.float64) * self.scale + self.mean


def in_physical_units(network: Network, inputs: Scaler, outputs: Scaler) -> Network:
    def normalise(_: Node, node: Node) -> Node:
        if not isinstance(node, Input) or inputs.is_identity:
            return node
        # Subtracting first keeps the digits of a small signal on a large offset.
        centred = _scale(node, "input_scaler.mean", 1, -inputs.mean)
        return _clipped(_scale(centred, "input_scaler.scale", np.reciprocal(inputs.scale), 0), inputs.limit)

    network = network.rewritten(normalise)
    if outputs.is_identity:
        return network
    return Network(_scale(network.output, "output_scaler", outputs.scale, outputs.mean), network.updates)


def _scale(source: Node, name: str, scale: Float32 | float, shift: Float32 | float) -> Scale:
    ones = np.ones(source.width, np.float32)
    return Scale(name=name, sources=(source,), scale=ones * scale, shift=ones * shift)


def _clipped(source: Node, limit: Float32 | float) -> Node:
    limits = np.broadcast_to(limit, source.width)
    spans = runs(limits[1:] != limits[:-1])
    parts: list[Node] = []
    for span in spans:
        part = source if len(spans) == 1 else Slice(sources=(source,), start=int(span.start), stop=int(span.stop))
        if np.isfinite(bound := float(limits[span.start])):
            part = Activation(name="input_scaler.clip", sources=(part,), kind="clip", parameters=(-bound, bound))
        parts.append(part)
    return side_by_side(parts)


def check_given(missing: Mapping[str, str], **scalers: Any) -> None:
    """Refuse a model that seems to need a scaler which the user has not given."""
    for argument, reason in missing.items():
        if scalers[argument] is None:
            flag = f"--{argument.replace('_', '-')}"
            raise EdgempError(
                f"{reason} as {argument} ({flag}). To keep the network's own units, give {argument}=(0, 1),"
                f" or {flag} 0:1."
            )


def names_with(given: Any, names: tuple[str, ...] | None, what: str) -> tuple[str, ...] | None:
    """Return the names of the columns. A scaler that was fitted on named columns knows the order of training."""
    if hasattr(given, "iloc") and hasattr(given, "columns"):
        _check_rows(list(given.index), what)
    parts = given if isinstance(given, tuple | list) else [given]
    labelled = [tuple(getattr(part, "feature_names_in_", labels_of(part))) for part in parts]
    known = [labels for labels in labelled if labels and all(isinstance(label, str) for label in labels)]
    for labels in known:
        check_order(labels, names or known[0], what)
    return names or (tuple(map(str, known[0])) if known else None)


def _check_rows(labels: list[Any], what: str) -> None:
    """A data frame's labels may show that it holds other statistics, as `frame.agg(["min", "max"])` does."""
    if (
        len(labels) != 2
        or re.search("std|var|scale|sigma", str(labels[0]), re.I)
        or re.search("mean|max|var", str(labels[1]), re.I)
    ):
        raise EdgempError(
            f"{what} has the rows {labels}, but needs a row of means and then a row of scales."
            " Give (mean, std), or (low, high - low) for a range that was mapped to 0 to 1."
        )


def _from_vec_normalize(normaliser: Any) -> tuple[Any, Any, Any]:
    """Return its means, scales and limits. It may leave some keys of a dict alone."""
    space = normaliser.observation_space
    statistics: Any = normaliser.obs_rms if normaliser.norm_obs else {}
    parts = [(space[key], statistics.get(key)) for key in space] if hasattr(space, "keys") else [(space, statistics)]
    columns = []
    for part, running in parts:
        values = (running.mean, np.sqrt(running.var + normaliser.epsilon), normaliser.clip_obs) if running else _AS_IS
        columns.append([np.broadcast_to(value, part.shape).ravel() for value in values])
    means, scales, limits = np.hstack(columns)
    return means, scales, limits


def _mean_and_scale(given: Any, what: str) -> tuple[Any, Any]:
    if hasattr(given, "scale_"):
        return _from_scikit_learn(given, what)
    if hasattr(given, "fit"):
        raise EdgempError(f"{what} is a {type(given).__name__} without scale_. Give a fitted scaler, or a pair.")
    pair = np.asarray(given).tolist() if hasattr(given, "__array__") else given
    if isinstance(pair, tuple | list) and len(pair) == 2:
        return pair[0], pair[1]
    raise EdgempError(
        f"{what} must be a pair (mean, scale), or a fitted scaler with mean_ and scale_, not {type(given).__name__}."
    )


def _from_scikit_learn(scaler: Any, what: str) -> tuple[Any, Any]:
    if getattr(scaler, "clip", False):
        raise EdgempError(f"{what} clips its values. Put the clip in the model, and set clip=False.")
    if hasattr(scaler, "min_"):  # MinMaxScaler multiplies by its scale_.
        return -scaler.min_ / scaler.scale_, 1 / scaler.scale_
    # StandardScaler fits mean_ even when it is told not to subtract it.
    mean = getattr(scaler, "mean_", getattr(scaler, "center_", None)) if getattr(scaler, "with_mean", True) else None
    return 0 if mean is None else mean, 1 if scaler.scale_ is None else scaler.scale_
