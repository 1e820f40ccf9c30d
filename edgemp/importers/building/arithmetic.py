"""The operations that work element by element, turned into nodes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.errors import EdgempError
from edgemp.graph import activations, operations
from edgemp.graph.layers import Activation, Add, Dense, Node, Operation, Scale
from edgemp.importers import refusals
from edgemp.importers.building import noise
from edgemp.importers.building.selection import runs
from edgemp.importers.building.sites import Site
from edgemp.importers.building.softmaxes import MASKED
from edgemp.importers.building.spellings import Erf, erf, recognised
from edgemp.importers.building.wiring import CONSTANT, OTHER_ROW, Value, Wiring
from edgemp.importers.refusals import Unsupported, refusal
from edgemp.support.arrays import Float32, Float64, as_float32

Operand = Value | ArrayLike

_MAX_PARAMETER_GROUPS = 64


class Arithmetic:
    """Before each operation the front end sets `name`, for its nodes, and `place`, for its refusal."""

    def __init__(self, width: int) -> None:
        self.wiring = Wiring(width)
        self.name = ""
        self.place = ""
        self.mask_count = 0
        self._draw_count = 0
        self._draws_in_masks: list[noise.Positions] = []

    def refused(self, problem: Exception) -> int:
        """Return the unit for the results of an operation that failed. An `EdgempError` already says where."""
        if isinstance(problem, EdgempError):
            return self.wiring.refused(problem)
        reason = problem if isinstance(problem, Unsupported) else refusals.ODD_USE
        return self.wiring.refused(refusal(self.place, reason))

    def add(self, left: Operand, right: Operand, may_be_bias: bool = True) -> Value:
        def make(a: Value, b: Value) -> Node:
            a, b = (b, a) if a.is_constant else (a, b)
            source = self.wiring.vector(a)
            if not b.is_constant:
                return self._sum(source, self.wiring.vector(b))
            shift = _without_infinities(b).numbers
            if may_be_bias and isinstance(source, Dense) and not source.bias.any():
                return replace(source, bias=finite(shift))
            return self._scaled(source, 1, shift)

        return self._pointwise(np.add, make, left, right)

    def subtract(self, left: Operand, right: Operand) -> Value:
        return self.add(left, self.multiply(right, -1), may_be_bias=False)

    def multiply(self, left: Operand, right: Operand) -> Value:
        def make(a: Value, b: Value) -> Node:
            a, b = (b, a) if a.is_constant or self.wiring.noise(a) else (a, b)
            source = self.wiring.vector(a)
            if b.is_constant:
                return self._scaled(source, b.numbers, 0)
            if mask := self.wiring.noise(b):
                return self._masked(source, mask, b.numbers)
            if source is self.wiring.vector(b):
                return Activation(name=self.name, sources=(source,), kind="square")
            return self._operation("multiply", a, b)

        return self._pointwise(np.multiply, make, left, right)

    def divide(self, left: Operand, right: Operand) -> Value:
        return self.multiply(left, self.operation("reciprocal", right))

    def power(self, base: Operand, exponent: Operand) -> Value:
        def make(x: Value, exponents: Value) -> Node:
            return self.wiring.vector(self._raised(x, float(exponents.numbers[0])))

        if Value.of(exponent).is_constant:
            return self._pointwise(np.power, make, base, exponent, group_by=1)
        if Value.of(base).is_constant:
            return self.activation("exp", self.multiply(exponent, self.log(base)))
        return self.operation("power", base, exponent)

    def log(self, x: Operand) -> Value:
        """LogSigmoid is known by its shape, because spelled out it underflows where spellings are probed."""

        def make(row: Value) -> Node:
            source = self.wiring.vector(row)
            if not isinstance(source, Activation) or source.kind != "sigmoid":
                return self._operation("log", row)
            negated = self._scaled(source.source, -1, 0)
            return self._scaled(Activation(name=self.name, sources=(negated,), kind="softplus"), -1, 0)

        return self._pointwise(np.log, make, x)

    def arctan(self, x: Operand) -> Value:
        """ONNX lacks atan2, so exporters write atan(y / x), which must not fail at x = 0."""

        def make(row: Value) -> Node:
            match self.wiring.vector(row):
                case Operation(kind="multiply", sources=(above, Operation(kind="reciprocal", sources=(below,)))):
                    y, x = self.wiring.value_of(above), self.wiring.value_of(below)
                    y = self.multiply(y, self.where(self.operation("greater", 0, x), -1, 1))
                    return self._operation("atan2", y, self.activation("abs", x))
            return self._operation("atan2", row, Value.of(1))

        return self._pointwise(np.arctan, make, x)

    def erf(self, x: Operand) -> Value:
        outside_gelu = refusal(self.place, refusals.UNSUPPORTED)
        return self._pointwise(erf, lambda row: Erf(sources=(self.wiring.vector(row),), refusal=outside_gelu), x)

    def operation(self, kind: str, *operands: Operand) -> Value:
        return self._pointwise(operations.FUNCTIONS[kind], partial(self._operation, kind), *operands)

    def activation(self, kind: str, x: Operand, *parameters: Operand) -> Value:
        """Parameters may differ from unit to unit, as a clip to joint limits does."""

        def make(group: Value, *settings: Value) -> Node:
            values = tuple(float(constant(setting)[0]) for setting in settings)
            node = Activation(name=self.name, sources=(self.wiring.vector(group),), kind=kind, parameters=values)
            return recognised(node) if kind == "exp" else node

        # In a feature map, the parameter of a channel would change from each unit to the next.
        most_changes = 0 if parameters and self.wiring.holds_a_map(Value.of(x)) else _MAX_PARAMETER_GROUPS - 1
        if kind in ("leaky_relu", "clip") and max(map(_changes, parameters)) > most_changes:
            return self._with_own_parameters(kind, x, *(constant(Value.of(each)) for each in parameters))
        return self._pointwise(activations.FUNCTIONS[kind], make, x, *parameters, group_by=len(parameters))

    def clip(self, x: Operand, low: Operand | None, high: Operand | None) -> Value:
        if low is not None and not Value.of(low).is_constant:
            x, low = self.operation("maximum", x, low), None
        if high is not None and not Value.of(high).is_constant:
            return self.operation("minimum", self.clip(x, low, None), high)
        if low is None and high is None:
            return Value.of(x)
        return self.activation("clip", x, -math.inf if low is None else low, math.inf if high is None else high)

    def maximum(self, left: Operand, right: Operand) -> Value:
        return self.clip(right, left, None) if Value.of(left).is_constant else self.clip(left, right, None)

    def minimum(self, left: Operand, right: Operand) -> Value:
        return self.clip(right, None, left) if Value.of(left).is_constant else self.clip(left, None, right)

    def where(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Value:
        test, a, b = map(Value.of, (condition, chosen, otherwise))
        if test.is_constant:
            return Value(np.where(test.numbers, a.numbers, b.numbers), np.where(test.numbers, a.units, b.units))
        if self.wiring.noise(test):  # This is a mask, applied without a product.
            if b.is_constant and not b.numbers.any():
                return self.multiply(a, test.broadcast(np.broadcast_shapes(test.shape, b.shape)))
            if a.is_constant and not a.numbers.any():
                return self.where(self.subtract(1, test), b, a)
        return self.operation("where", test, _without_infinities(a), _without_infinities(b))

    def uniform(self, shape: tuple[int, ...], reason: str = refusals.RANDOM) -> Value:
        """Return fresh draws from 0 to 1. Unless they become a dropout mask, they are refused for this `reason`."""
        draws = self._draw_count + np.arange(math.prod(shape))
        self._draw_count += len(draws)
        units = self.wiring.units_of(noise.uniform(draws, refusal(self.place, reason)))
        return Value(np.zeros(shape), units.reshape(shape))

    def dropout(self, x: Value, rate: float) -> Value:
        if x.is_constant and not x.numbers.any():  # A loop over a cell may drop units of its first state.
            return x
        if rate and x.is_constant:  # Dropout on ones is a way to make a mask.
            is_kept = self.operation("greater", self.uniform(x.shape, refusals.WEIGHT_DROPOUT), rate)
            return self.multiply(is_kept, self.divide(x, 1 - rate))
        if rate and ((x.units == CONSTANT).all(-1).any() or self.wiring.noise(x)):
            raise Unsupported(refusals.WEIGHT_DROPOUT)
        return self._pointwise(np.positive, lambda row: Site.on(self.wiring.vector(row), self.name, rate), x)

    def _pointwise(
        self, function: Callable[..., Any], make: Callable[..., Node], *operands: Operand, group_by: int = 0
    ) -> Value:
        """Fold the constant elements. `make` gets the rest, in runs over which the last `group_by` operands hold."""
        shape = np.broadcast_shapes(*(Value.of(operand).shape for operand in operands))
        values = [Value.of(operand).broadcast(shape or (1,)) for operand in operands]
        with np.errstate(all="ignore"):
            numbers = np.asarray(function(*(value.numbers for value in values)), np.float64)
        noises = [self.wiring.noise(value) for value in values]
        others = [value for value, drawn in zip(values, noises, strict=True) if not drawn]
        if any(noises) and all(value.is_constant for value in others):
            parts = [drawn or value.numbers.ravel() for value, drawn in zip(values, noises, strict=True)]
            return Value(numbers.ravel(), self.wiring.units_of(noise.combined(function, parts))).reshaped(*shape)
        is_other = np.any([value.units == OTHER_ROW for value in others], axis=0)
        is_ours = _with_constants_beside(np.any([value.units >= 0 for value in others], axis=0), is_other)
        units = np.where(is_other, OTHER_ROW, CONSTANT)
        if is_ours.any():
            places = self._in_working_order(values, is_ours)
            ours = [value[places] for value in values]
            changes = np.zeros(is_ours.sum() - 1, bool)
            for setting in ours[len(ours) - group_by :]:
                changes |= setting.numbers[1:] != setting.numbers[:-1]
            if changes.sum() >= _MAX_PARAMETER_GROUPS:
                raise Unsupported(f"more than {_MAX_PARAMETER_GROUPS} units have parameters of their own. Share them.")
            nodes = [make(*(value[run] for value in ours)) for run in runs(changes)]
            units[places] = np.concatenate([self.wiring.units_of(node) for node in nodes])
        return Value(numbers, units).reshaped(*shape)

    def _in_working_order(self, values: list[Value], is_ours: NDArray[np.bool_]) -> tuple[NDArray[np.intp], ...]:
        """Index the elements that need a node. A feature map keeps its own order, whatever order the tensor has."""
        places = np.nonzero(is_ours)
        maps = [value.units[places] for value in values if self.wiring.holds_a_map(value)]
        masks = [mask.draws[is_ours.ravel()] for mask in map(self.wiring.noise, values) if mask]
        if masks and len(distinct := np.unique(masks[0])) < len(masks[0]) and not maps:
            # Units that share a draw are a channel, and channel dropout needs the channels to come last.
            by_channel = np.argsort(masks[0], kind="stable")
            if len(by_channel) % len(distinct) == 0:
                return tuple(axis[by_channel.reshape(len(distinct), -1).T.ravel()] for axis in places)
        if not maps:
            return places
        order = np.argsort(max(maps, key=lambda units: len(np.unique(units))), kind="stable")
        return tuple(axis[order] for axis in places)

    def _operation(self, kind: str, *operands: Value) -> Node:
        given = (finite(value.numbers) if value.is_constant else self.wiring.vector(value) for value in operands)
        return recognised(Operation.of(kind, *given, name=self.name))

    def _with_own_parameters(self, kind: str, x: Operand, *parameters: Float64) -> Value:
        """Write it as a formula, which is slower than an activation but has constants for each unit."""
        if kind == "clip":
            low, high = (np.nan_to_num(bound.astype(np.float32)) for bound in parameters)
            return self.operation("minimum", self.operation("maximum", x, low), high)
        (slope,) = parameters
        return self.add(self.multiply(x, (1 + slope) / 2), self.multiply(self.activation("abs", x), (1 - slope) / 2))

    def _raised(self, x: Value, exponent: float) -> Value:
        """Whole powers are products, which take negative numbers too."""
        if exponent < 0:
            return self.operation("reciprocal", self._raised(x, -exponent))
        if exponent in (0, 1):
            return x if exponent else Value.of(np.ones(x.shape))
        if not exponent.is_integer():
            return self.operation("sqrt", x) if exponent == 0.5 else self.operation("power", x, exponent)
        even = self.activation("square", self._raised(x, exponent // 2))
        return self.multiply(even, x) if exponent % 2 else even

    def _masked(self, source: Node, mask: noise.Noise, drawn: Float64) -> Node:
        """A site divides by the chance of being kept. A scaling makes up for a model that does not, or does later."""
        rate, kept, channels = mask.as_mask(self._draws_in_masks)
        self.mask_count += 1
        scale = kept * (1 - rate)
        factors = np.divide(drawn, scale + (scale == 0))
        site = Site(name=self.name, sources=(source,), rate=rate, channels=channels, drawn=factors)
        if isinstance(source, Scale) and _cancels(source, scale, exactly=False):
            return replace(site, sources=source.sources)
        return site if np.allclose(scale, 1, atol=0) else self._scaled(site, scale, 0)

    def _scaled(self, source: Node, scale: ArrayLike, shift: ArrayLike) -> Node:
        """Merge only within a layer, since dropout may be declared after it, and only where that rounds nothing."""
        scales, shifts = (finite(np.broadcast_to(values, source.width)) for values in (scale, shift))
        if (scales == 1).all():
            if not shifts.any():
                return source
            if isinstance(source, Scale) and source.name == self.name and not source.shift.any():
                return replace(source, shift=shifts)
        if isinstance(source, Scale) and _cancels(source, scales, exactly=not isinstance(source.source, Site)):
            return self._scaled(source.source, 1, shifts)
        return Scale(name=self.name, sources=(source,), scale=scales, shift=shifts)

    def _sum(self, left: Node, right: Node) -> Node:
        """Multiples of one vector, as in 2 * x - x, are one random variable and must not be added as two."""
        for base, left_scale, left_shift in _as_multiples(left):
            for other, right_scale, right_shift in _as_multiples(right):
                if other is base:
                    return self._scaled(base, left_scale + right_scale, left_shift + right_shift)
        return recognised(Add(name=self.name, sources=(left, right)))


def constant(value: Value) -> Float64:
    if not value.is_constant:
        raise Unsupported(f"its parameters depend on the input, or are random. {refusals.LEAVE_IT_OUT}")
    return value.numbers


def finite(numbers: ArrayLike) -> Float32:
    values = as_float32(numbers, "The weights")
    if not np.isfinite(values).all():
        raise Unsupported("its weights are not finite in float32. Look for diverged training or a division by zero.")
    return values


def _changes(parameter: Operand) -> int:
    numbers = Value.of(parameter).numbers.ravel()
    return int((numbers[1:] != numbers[:-1]).sum())


def _without_infinities(x: Value) -> Value:
    return Value(np.where(np.isneginf(x.numbers), MASKED, x.numbers), x.units)


def _cancels(earlier: Scale, scale: Float32 | Float64, exactly: bool) -> bool:
    return np.allclose(earlier.scale * scale, 1, rtol=0 if exactly else 1e-5, atol=0) and not earlier.shift.any()


def _with_constants_beside(is_ours: NDArray[np.bool_], is_other: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A constant that was joined to the input's row, such as a column of ones, goes through the layer with it."""
    whole_rows = is_ours.any(-1, keepdims=True) & ~is_other.any(-1, keepdims=True)
    return np.logical_or(is_ours, whole_rows)


def _as_multiples(node: Node) -> list[tuple[Node, Float64, Float64]]:
    """List every way to write `node` as scale * base + shift, nearest base first."""
    ways = [(node, np.ones(node.width), np.zeros(node.width))]
    while isinstance(node, Scale):
        _, scale, shift = ways[-1]
        ways.append((node.source, scale * node.scale, scale * node.shift + shift))
        node = node.source
    return ways
