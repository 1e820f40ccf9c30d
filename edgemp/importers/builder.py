"""The operations that front ends report, turned into nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.errors import EdgempError
from edgemp.graph.activations import FUNCTIONS
from edgemp.graph.layers import Activation, Add, Dense, LayerNorm, Node, Scale, Softmax
from edgemp.importers import refusals
from edgemp.importers.formulas import Formula, recognised
from edgemp.importers.refusals import Unsupported, refusal
from edgemp.importers.sites import Site
from edgemp.importers.wiring import CONSTANT, OTHER_ROW, Value, Wiring, runs
from edgemp.support.arrays import Float32, Float64, as_float32

Operand = Value | ArrayLike

_MAX_PARAMETER_GROUPS = 64


class NetworkBuilder:
    """Before each operation the front end sets `name`, for its nodes, and `place`, for its refusal."""

    def __init__(self, width: int) -> None:
        self.wiring = Wiring(width)
        self.name = ""
        self.place = ""

    def refused(self, problem: Exception) -> int:
        """The unit for the results of an operation that failed. An `EdgempError` already says where."""
        if isinstance(problem, EdgempError):
            return self.wiring.refused(problem)
        odd_use = f"it is used in a way that edgemp does not support ({refusals.summary(problem)})."
        return self.wiring.refused(refusal(self.place, problem if isinstance(problem, Unsupported) else odd_use))

    # Element by element

    def add(self, left: Operand, right: Operand, may_be_bias: bool = True) -> Value:
        def make(a: Value, b: Value) -> Node:
            a, b = (b, a) if a.is_constant else (a, b)
            source = self.wiring.vector(a)
            if not b.is_constant:
                return self._sum(source, self.wiring.vector(b))
            if may_be_bias and isinstance(source, Dense) and not source.bias.any():
                return replace(source, bias=_finite(b.numbers))
            return self._scaled(source, 1, b.numbers)

        return self._pointwise(np.add, make, left, right)

    def subtract(self, left: Operand, right: Operand) -> Value:
        return self.add(left, self.multiply(right, -1), may_be_bias=False)

    def multiply(self, left: Operand, right: Operand) -> Value:
        def make(a: Value, b: Value) -> Node:
            a, b = (b, a) if a.is_constant else (a, b)
            if b.is_constant:
                return self._scaled(self.wiring.vector(a), b.numbers, 0)
            return self._formula(np.multiply, refusals.PRODUCT, a, b)

        return self._pointwise(np.multiply, make, left, right)

    def divide(self, left: Operand, right: Operand) -> Value:
        if Value.of(right).is_constant:
            return self.multiply(left, self.formula(np.reciprocal, right))
        return self.formula(np.divide, left, right, reason=refusals.PRODUCT)

    def formula(self, function: Callable[..., Any], *operands: Operand, reason: str = refusals.UNSUPPORTED) -> Value:
        """Arithmetic that is allowed only on constants, or as a step of a known layer."""
        return self._pointwise(function, lambda *values: self._formula(function, reason, *values), *operands)

    def log(self, x: Value) -> Value:
        """LogSigmoid is known by its shape, because spelled out it underflows where formulas are probed."""

        def make(row: Value) -> Node:
            source = self.wiring.vector(row)
            if not isinstance(source, Activation) or source.kind != "sigmoid":
                return self._formula(np.log, refusals.UNSUPPORTED, row)
            negated = self._scaled(source.source, -1, 0)
            return self._scaled(Activation(name=self.name, sources=(negated,), kind="softplus"), -1, 0)

        return self._pointwise(np.log, make, x)

    def activation(self, kind: str, x: Operand, *parameters: Operand) -> Value:
        """Parameters may differ from unit to unit, as a clip to joint limits does."""

        def make(group: Value, *settings: Value) -> Node:
            values = tuple(float(constant(setting)[0]) for setting in settings)
            return Activation(name=self.name, sources=(self.wiring.vector(group),), kind=kind, parameters=values)

        return self._pointwise(FUNCTIONS[kind], make, x, *parameters, group_by=len(parameters))

    def clip(self, x: Operand, low: Operand | None, high: Operand | None) -> Value:
        bounds = (-math.inf if low is None else low, math.inf if high is None else high)
        if not all(Value.of(bound).is_constant for bound in bounds):
            raise Unsupported(f"it takes the larger or smaller of two uncertain values. {refusals.LEAVE_IT_OUT}")
        return self.activation("clip", x, *bounds)

    def maximum(self, left: Value, right: Value) -> Value:
        return self.clip(right, left, None) if left.is_constant else self.clip(left, right, None)

    def minimum(self, left: Value, right: Value) -> Value:
        return self.clip(right, None, left) if left.is_constant else self.clip(left, None, right)

    def where(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        if not condition.is_constant:
            return self.formula(np.where, condition, chosen, otherwise)
        a, b = Value.of(chosen), Value.of(otherwise)
        return Value(np.where(condition.numbers, a.numbers, b.numbers), np.where(condition.numbers, a.units, b.units))

    def elu(self, x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Value:
        """SELU and CELU too. `input_scale` acts on the negative side only."""
        stretched = self.activation("elu", self.multiply(x, input_scale), alpha * input_scale)
        return self.multiply(stretched, scale / input_scale)

    def hard_sigmoid(self, x: Value, slope: float, offset: float) -> Value:
        return self.clip(self.add(self.multiply(x, slope), offset), 0, 1)

    def dropout(self, x: Value, rate: float) -> Value:
        if rate and (x.units == CONSTANT).all(-1).any():
            raise Unsupported(refusals.WEIGHT_DROPOUT)
        return self._pointwise(np.positive, lambda row: Site.on(self.wiring.vector(row), self.name, rate), x)

    def batch_norm(
        self, x: Value, mean: Value, variance: Value, gain: Value | None, shift: Value | None, epsilon: float
    ) -> Value:
        along_channels = (-1, *[1] * (len(x.shape) - 2))
        factor = self.formula(lambda spread: (spread + epsilon) ** -0.5, variance)
        factor = factor if gain is None else self.multiply(factor, gain)
        centred = self.subtract(x, mean.reshaped(*along_channels))
        scaled = self.multiply(centred, factor.reshaped(*along_channels))
        return scaled if shift is None else self.add(scaled, shift.reshaped(*along_channels))

    # Row by row

    def dense(self, x: Value, weight: Operand, bias: Operand | None = None) -> Value:
        """x @ weight.T + bias"""
        self.wiring.check_usable(Value.of(weight).units)
        if not Value.of(weight).is_constant:
            raise Unsupported(refusals.PRODUCT)
        matrix = Value.of(weight).numbers
        if math.prod(matrix.shape[:-2]) != 1:
            raise Unsupported("its weights are a stack of matrices, as in an ensemble. Freeze one member at a time.")
        if matrix.ndim > 2:
            x, matrix = x.reshaped(*[1] * (matrix.ndim - len(x.shape)), *x.shape), matrix.reshape(matrix.shape[-2:])
        weights, zeros = _finite(matrix), np.zeros(len(matrix), np.float32)
        product = self._rowwise(x, lambda row: Dense(name=self.name, sources=(row,), weight=weights, bias=zeros))
        return product if bias is None else self.add(product, bias)

    def matmul(self, left: Value, right: Value) -> Value:
        if left.is_constant:
            return self.matmul(right.transposed(), left.transposed()).transposed()
        if len(right.shape) == 1:
            return self.dense(left, right.reshaped(1, -1)).reshaped(*left.shape[:-1])
        return self.dense(left, right.transposed())

    def total(self, x: Value, axes: Sequence[int] | None, keep_axes: bool, mean: bool = False) -> Value:
        rank = len(x.shape)
        summed = sorted(axis % rank for axis in axes or range(rank))
        if rank > 1 and 0 in summed and x.shape[0] == 1:  # a batch of one has no other row to give this away
            raise Unsupported(refusals.MIXES_ROWS)
        count = math.prod(x.shape[axis] for axis in summed)
        last = range(-len(summed), 0)
        rows = Value(np.moveaxis(x.numbers, summed, last), np.moveaxis(x.units, summed, last)).reshaped(-1, count)
        shape = [1 if axis in summed else size for axis, size in enumerate(x.shape) if keep_axes or axis not in summed]
        return self.dense(rows, np.full((1, count), 1 / count if mean else 1)).reshaped(*shape)

    def layer_norm(self, x: Value, axis: int, gain: Value | None, shift: Value | None, epsilon: float) -> Value:
        """Normalise over `axis` and all later axes."""
        shape = x.shape[axis:]
        gains, shifts = (
            _finite(np.broadcast_to(default if given is None else constant(given), shape).ravel())
            for given, default in ((gain, 1.0), (shift, 0.0))
        )

        def make(row: Node) -> Node:
            return LayerNorm(name=self.name, sources=(row,), gain=gains, shift=shifts, epsilon=epsilon)

        return self._rowwise(x.reshaped(-1, len(gains)), make).reshaped(*x.shape)

    def softmax(self, x: Value, axis: int, log: bool) -> Value:
        if axis not in (-1, len(x.shape) - 1):
            raise Unsupported("it does not work along the last axis. Use dim=-1.")
        return self._rowwise(x, lambda row: Softmax(name=self.name, sources=(row,), log=log))

    def _rowwise(self, x: Value, make: Callable[[Node], Node]) -> Value:
        rows = x.reshaped(-1, x.shape[-1])
        is_ours = (rows.units >= 0).any(-1) | (rows.units == CONSTANT).all(-1)
        nodes = {index: make(self.wiring.vector(rows[int(index)])) for index in np.flatnonzero(is_ours)}
        if not nodes:
            raise Unsupported(refusals.MIXES_ROWS)
        units = np.full((len(is_ours), next(iter(nodes.values())).width), OTHER_ROW)
        for index, node in nodes.items():
            units[index] = self.wiring.units_of(node)
        return Value(np.zeros(units.shape), units).reshaped(*x.shape[:-1], -1)

    def _pointwise(
        self, function: Callable[..., Any], make: Callable[..., Node], *operands: Operand, group_by: int = 0
    ) -> Value:
        """Fold the constant elements. `make` gets the rest, in runs over which the last `group_by` operands hold."""
        shape = np.broadcast_shapes(*(Value.of(operand).shape for operand in operands))
        values = [Value.of(operand).broadcast(shape or (1,)) for operand in operands]
        with np.errstate(all="ignore"):
            numbers = np.asarray(function(*(value.numbers for value in values)), np.float64)
        is_other = np.any([value.units == OTHER_ROW for value in values], axis=0)
        is_ours = _with_constants_beside(np.any([value.units >= 0 for value in values], axis=0), is_other)
        units = np.where(is_other, OTHER_ROW, CONSTANT)
        if is_ours.any():
            ours = [value[is_ours] for value in values]
            changes = np.zeros(is_ours.sum() - 1, bool)
            for setting in ours[len(ours) - group_by :]:
                changes |= setting.numbers[1:] != setting.numbers[:-1]
            if changes.sum() >= _MAX_PARAMETER_GROUPS:
                raise Unsupported(f"more than {_MAX_PARAMETER_GROUPS} units have parameters of their own. Share them.")
            nodes = [make(*(value[run] for value in ours)) for run in runs(changes)]
            units[is_ours] = np.concatenate([self.wiring.units_of(node) for node in nodes])
        return Value(numbers, units).reshaped(*shape)

    def _formula(self, function: Callable[..., Any], reason: str, *operands: Value) -> Node:
        def on_sources(*vectors: Float64) -> Any:
            remaining = iter(vectors)
            return function(*(value.numbers if value.is_constant else next(remaining) for value in operands))

        sources = tuple(self.wiring.vector(value) for value in operands if not value.is_constant)
        return recognised(Formula(sources=sources, function=on_sources, refusal=refusal(self.place, reason)))

    def _scaled(self, source: Node, scale: ArrayLike, shift: ArrayLike) -> Node:
        """Merge only within a layer, since dropout may be declared after it, and only where that rounds nothing."""
        scales, shifts = (_finite(np.broadcast_to(values, source.width)) for values in (scale, shift))
        if (scales == 1).all():
            if not shifts.any():
                return source
            if isinstance(source, Scale) and source.name == self.name and not source.shift.any():
                return replace(source, shift=shifts)
        if isinstance(source, Scale) and (source.scale * scales == 1).all() and not source.shift.any():
            return self._scaled(source.source, 1, shifts)
        return Scale(name=self.name, sources=(source,), scale=scales, shift=shifts)

    def _sum(self, left: Node, right: Node) -> Node:
        """Multiples of one vector, as in 2 * x - x, are one random variable and must not be added as two."""
        for base, left_scale, left_shift in _as_multiples(left):
            for other, right_scale, right_shift in _as_multiples(right):
                if other is base:
                    return self._scaled(base, left_scale + right_scale, left_shift + right_shift)
        for base, _, _ in (*_as_multiples(left), *_as_multiples(right)):
            if isinstance(base, Formula):  # TensorFlow's LayerNorm ends in a sum
                return recognised(Formula(sources=(left, right), function=np.add, refusal=base.refusal))
        return Add(name=self.name, sources=(left, right))


def constant(value: Value) -> Float64:
    if not value.is_constant:
        raise Unsupported(f"its parameters depend on the input. {refusals.LEAVE_IT_OUT}")
    return value.numbers


def _finite(numbers: ArrayLike) -> Float32:
    values = as_float32(numbers, "The weights")
    if not np.isfinite(values).all():
        raise Unsupported("its weights are not finite in float32. Look for diverged training or a division by zero.")
    return values


def _with_constants_beside(is_ours: NDArray[np.bool_], is_other: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A constant that was joined to the input's row, such as a column of ones, goes through the layer with it."""
    whole_rows = is_ours.any(-1, keepdims=True) & ~is_other.any(-1, keepdims=True)
    return np.logical_or(is_ours, whole_rows)


def _as_multiples(node: Node) -> list[tuple[Node, Float64, Float64]]:
    """Every way to write `node` as scale * base + shift, nearest base first."""
    ways = [(node, np.ones(node.width), np.zeros(node.width))]
    while isinstance(node, Scale):
        _, scale, shift = ways[-1]
        ways.append((node.source, scale * node.scale, scale * node.shift + shift))
        node = node.source
    return ways
