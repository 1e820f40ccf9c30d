"""Layers that multiply by a matrix of weights."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from typing_extensions import Self

from edgemp.graph.node import LayerTraits, Node
from edgemp.support.arrays import Float32, Float64, Table, as_float32, frozen_table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Weighted(Node):
    """It has a row of `weight` and a `bias` for each output, or for each output channel."""

    weight: Float32
    bias: Float32

    @cached_property
    def weights_key(self) -> Hashable:
        """Layers with equal keys compute the same function, so they share one copy of the weights."""
        names = {each.name for each in fields(self)} - {"name", "sources", "weight", *self.arrays}
        digests = [(array.shape, hashlib.sha256(array.tobytes()).digest()) for array in self.arrays.values()]
        return type(self), *digests, *(repr(getattr(self, name)) for name in sorted(names))

    def scaled(self, factors: Float64, shift: Float32 | float = 0) -> Self:
        """Return the layer that gives `factors` times this one's result, plus `shift`."""
        return replace(self, bias=as_float32(factors * self.bias + shift, "bias"), **self._scaled_weights(factors))

    def _scaled_weights(self, factors: Float64) -> dict[str, Any]:
        return {"weight": factors[:, None] * self.weight}

    def _described(self, kind: str) -> str:
        return kind


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantized(Weighted):
    """Its weights are int8 or float16 `values`, times a scale for each row."""

    weight: Float32 = field(init=False)
    values: Table
    scales: Float32

    @property
    def arrays(self) -> dict[str, Table]:
        return {"values": self.values, "scales": self.scales, "bias": self.bias}

    def _check(self) -> None:
        values = frozen_table(self.values, f"The values of {self!r}")
        self._require(values.ndim == 2 and values.dtype != np.float32, "its values are no matrix of small numbers")
        self._require(values.dtype != np.int8 or values.min(initial=0) >= -127, "it has a value of -128")
        object.__setattr__(self, "values", values)
        self._freeze("scales", len(values))
        object.__setattr__(self, "weight", self.scales[:, None].astype(np.float64) * values)
        super()._check()

    def _scaled_weights(self, factors: Float64) -> dict[str, Any]:
        return {"scales": factors * self.scales}

    def _described(self, kind: str) -> str:
        return f"{kind} {self.values.dtype.name}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dense(Weighted):
    """It gives weight @ x + bias."""

    @cached_property
    def width(self) -> int:
        return len(self.weight)

    @property
    def variance_weight(self) -> Float64:
        """The forward sweep multiplies the inputs' variances by this matrix."""
        return np.square(self.weight, dtype=np.float64)

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits(self._described("dense"), is_linear=True, mixes_units=True, multiply_adds=self.weight.size)

    def _check(self) -> None:
        self._freeze("weight", self.width, self.source.width)
        self._freeze("bias", self.width)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedDense(Quantized, Dense):
    """It may have two thin int8 factors, by which variances pass through it in place of the squares of its values."""

    weight: Float32 = field(init=False)
    squares_in: Table | None = None
    squares_out: Table | None = None
    square_scales: Float32 | None = None

    @property
    def arrays(self) -> dict[str, Table]:
        factors = {name: getattr(self, name) for name in ("squares_in", "squares_out", "square_scales")}
        return super().arrays | {name: table for name, table in factors.items() if table is not None}

    @property
    def variance_weight(self) -> Float64:
        if self.squares_in is None or self.squares_out is None or self.square_scales is None:
            return super().variance_weight
        scales = self.square_scales * np.square(self.scales, dtype=np.float64)
        return np.asarray(scales[:, None] * self.squares_out @ self.squares_in)

    def _check(self) -> None:
        super()._check()
        if self.squares_in is None and self.squares_out is None and self.square_scales is None:
            return
        self._freeze("square_scales", self.width)
        for name in ("squares_in", "squares_out"):
            object.__setattr__(self, name, frozen_table(getattr(self, name), f"The {name} of {self!r}"))
        first, second, scales = (self.arrays[name] for name in ("squares_in", "squares_out", "square_scales"))
        shapes_fit = first.shape[1:] == (self.source.width,) and second.shape == (self.width, len(first))
        self._require(shapes_fit and first.size > 0, "the factors of its squares have the wrong shapes")
        are_int8 = first.dtype == second.dtype == np.int8
        self._require(
            are_int8 and min(first.min(), second.min(), scales.min()) >= 0, "its squares are not all int8 from 0 up"
        )
