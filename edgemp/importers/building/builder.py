"""The operations that front ends report, turned into nodes. Those that work element by element are in `arithmetic`."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from edgemp.graph.layers import Dense, LayerNorm, Node
from edgemp.importers import refusals
from edgemp.importers.building import feature_maps
from edgemp.importers.building.arithmetic import Arithmetic, Operand, constant, finite
from edgemp.importers.building.feature_maps import Margins
from edgemp.importers.building.softmaxes import OpenSoftmax
from edgemp.importers.building.spellings import recognised
from edgemp.importers.building.wiring import CONSTANT, OTHER_ROW, Value
from edgemp.importers.refusals import Unsupported
from edgemp.support.arrays import Float32

Axes = Sequence[int] | None
Reduction = Callable[["NetworkBuilder", Value], Value]
"""It turns rows (n, count) into a column (n, 1)."""

_MAX_JOINT_SUM = 256
_MAX_COPIES = 32
"""A layer that is applied at more positions than this is no longer copied for each."""


class NetworkBuilder(Arithmetic):
    # Products

    def dense(self, x: Value, weight: Value, bias: Operand | None = None) -> Value:
        """Return x @ weight.T + bias. The weights may be a stack of matrices, or depend on the input."""
        self.wiring.check_usable(weight.units)
        if bias is not None and Value.of(bias).is_constant:
            finite(Value.of(bias).numbers)
        if len(x.shape) == 1 and len(weight.shape) > 2:
            return self.dense(x[None], weight, bias)[..., 0, :]
        if weight.is_constant and len(weight.shape) == 2 and self._has_many_positions(x):
            positions = x.reshaped(x.shape[0], -1, x.shape[-1]).transposed()
            product = feature_maps.convolved(self, positions, weight[..., None], None).transposed()
            product = product.reshaped(*x.shape[:-1], -1)
        elif weight.is_constant:
            matrices = finite(weight.numbers).reshape(-1, *weight.shape[-2:])
            which = np.arange(len(matrices)).reshape((*weight.shape[:-2], 1) if len(weight.shape) > 2 else ())
            x = x.broadcast((*np.broadcast_shapes(x.shape[:-1], which.shape), x.shape[-1]))
            makers = [partial(self._product, matrix) for matrix in matrices]
            product = self._rowwise(x, *makers, which=np.broadcast_to(which, x.shape[:-1]).ravel().tolist())
        else:
            weight = weight if len(x.shape) == 1 else weight[..., None, :, :]
            product = self.reduced(self.multiply(x[..., None, :], weight), [-1], False, NetworkBuilder.sums)
        return product if bias is None else self.add(product, bias)

    def matmul(self, left: Value, right: Value) -> Value:
        self.wiring.check_usable(left.units)
        if len(right.shape) == 1 and left.is_constant:
            return self.dense(right, left) if len(left.shape) > 1 else self.matmul(right, left)
        if len(right.shape) == 1:
            return self.dense(left, right[None])[..., 0]
        if left.is_constant:
            if len(left.shape) == 1:
                return self.matmul(right.transposed(), left)
            return self.dense(right.transposed(), left).transposed()
        return self.dense(left, right.transposed())

    def convolution(
        self, x: Value, weight: Value, bias: Value | None, groups: int, margins: Margins, **steps: Sequence[int]
    ) -> Value:
        """`steps` are the `stride` and the `dilation`. A kernel of 1, or of the whole input, may be a dense layer."""
        (batch, _, *extent), (outputs, _, *kernel) = x.shape, weight.shape
        is_pointwise = max(*kernel, *steps["stride"]) == 1
        can_be_dense = not np.any(margins) and (is_pointwise or kernel == extent)
        must_be_dense = not weight.is_constant or len(extent) > 2
        is_one_product = kernel == extent and (groups == 1 or not self.wiring.holds_a_map(x))
        if not (can_be_dense and (must_be_dense or is_one_product)):
            return feature_maps.convolved(self, x, weight, bias, groups=groups, padding=margins, **steps)
        matrices = weight.reshaped(groups, outputs // groups, -1)
        rows = x.reshaped(batch, groups, matrices.shape[-1], -1).transposed()
        product = self.dense(rows, matrices, bias and bias.reshaped(groups, 1, -1))
        return product.transposed().reshaped(batch, outputs, *(extent if is_pointwise else [1] * len(extent)))

    def _has_many_positions(self, x: Value) -> bool:
        """A dense layer that is applied along a feature map or a long window is a convolution with a kernel of 1."""
        if len(x.shape) < 3:
            return False
        is_ours = (x.units >= 0).any(-1).reshape(x.shape[0], -1)
        positions = int(is_ours[0].sum()) if is_ours[0].all() and not is_ours[1:].any() else 0
        return positions > (1 if self.wiring.holds_a_map(x) else _MAX_COPIES)

    # Reductions

    def reduced(self, x: Value, axes: Axes, keep_axes: bool, reduction: Reduction) -> Value:
        rank = len(x.shape)
        over = sorted(axis % rank for axis in axes or range(rank))
        if rank > 1 and 0 in over and x.shape[0] == 1:  # A batch of one has no other row that would reveal this.
            raise Unsupported(refusals.MIXES_ROWS)
        rows = x.moved(np.moveaxis, over, range(-len(over), 0)).reshaped(-1, math.prod(x.shape[axis] for axis in over))
        shape = [1 if axis in over else size for axis, size in enumerate(x.shape) if keep_axes or axis not in over]
        return reduction(self, rows).reshaped(*shape)

    def sums(self, rows: Value, factor: float = 1) -> Value:
        """A few short sums, as in a matrix times a vector, are cheapest as one dense layer."""
        if self._is_pooling(rows):
            return self.multiply(feature_maps.adaptively_pooled(self, rows, "mean", [1]), factor * rows.shape[1])
        is_ours, weights = (rows.units >= 0).any(-1), np.full((1, rows.shape[1]), factor)
        is_long = rows.units[is_ours].size > _MAX_JOINT_SUM
        if is_long and _is_across_vectors(rows):
            return self.multiply(_folded(self.add, rows), factor)
        if is_long or is_ours.sum() < 2 or (rows.units == CONSTANT).all(-1).any():
            return self.dense(rows, Value.of(weights))
        joint = self.dense(rows[is_ours].reshaped(-1), Value.of(np.kron(np.eye(is_ours.sum()), weights)))
        units = np.full(rows.shape[0], OTHER_ROW)
        units[is_ours] = joint.units
        return Value(np.zeros(units.shape), units)[:, None]

    def means(self, rows: Value) -> Value:
        return self.sums(rows, 1 / rows.shape[1])

    def variances(self, rows: Value, correction: float) -> Value:
        squares = self.activation("square", self.subtract(rows, self.means(rows)))
        return self.sums(squares, 1 / (rows.shape[1] - correction))

    def lengths(self, rows: Value, order: float = 2) -> Value:
        if order == 2:
            return self.operation("sqrt", self.sums(self.activation("square", rows)))
        sizes = self.activation("abs", rows)
        if math.isinf(order):
            return self.maxima(sizes) if order > 0 else self.minima(sizes)
        return self.power(self.sums(self.power(sizes, order)), 1 / order)

    def log_sum_exps(self, rows: Value) -> Value:
        """Compute it by way of a softmax, since most often it only serves to make one."""
        return self.subtract(rows[:, :1], self.softmax(rows, -1, log=True)[:, :1])

    def maxima(self, rows: Value) -> Value:
        if self._is_pooling(rows):
            return feature_maps.adaptively_pooled(self, rows, "max", [1])
        return _folded(self.maximum, rows)

    def minima(self, rows: Value) -> Value:
        if self._is_pooling(rows):
            return self.multiply(self.maxima(self.multiply(rows, -1)), -1)
        return _folded(self.minimum, rows)

    def products(self, rows: Value) -> Value:
        return _folded(self.multiply, rows)

    def running_sums(self, x: Value, axis: int) -> Value:
        triangle = Value.of(np.tri(x.shape[axis]))
        return self.dense(x.moved(np.swapaxes, axis, -1), triangle).moved(np.swapaxes, axis, -1)

    def _is_pooling(self, rows: Value) -> bool:
        return rows.shape[1] > 1 and self.wiring.holds_a_map(rows)

    # Norms

    def batch_norm(
        self, x: Value, mean: Value, variance: Value, gain: Value | None, shift: Value | None, epsilon: float
    ) -> Value:
        with np.errstate(all="ignore"):
            factor = (constant(variance) + epsilon) ** -0.5
        centred = self.subtract(x, _along_channels(mean, x))
        return self._by_channel(centred, self.multiply(factor, gain or 1), shift)

    def group_norm(self, x: Value, groups: int, gain: Value | None, shift: Value | None, epsilon: float) -> Value:
        normalised = self.layer_norm(x.reshaped(x.shape[0], groups, -1), -1, None, None, epsilon)
        return self._by_channel(normalised.reshaped(*x.shape), gain, shift)

    def layer_norm(
        self, x: Value, axis: int, gain: Value | None, shift: Value | None, epsilon: float, centred: bool = True
    ) -> Value:
        """Normalise over `axis` and all later axes."""
        shape = x.shape[axis:]
        gains, shifts = (
            finite(np.broadcast_to(default if given is None else constant(given), shape).ravel())
            for given, default in ((gain, 1.0), (shift, 0.0))
        )

        def make(row: Value) -> Node:
            x = self.wiring.vector(row)
            return LayerNorm(name=self.name, sources=(x,), gain=gains, shift=shifts, epsilon=epsilon, centred=centred)

        rows = x.reshaped(-1, len(gains))
        if (rows.units >= 0).any(-1).sum() <= _MAX_COPIES:
            return self._rowwise(rows, make).reshaped(*x.shape)
        # A norm at each position of a large map would need too many nodes, so all of them are computed at once.
        positions = x.reshaped(x.shape[0], -1, len(gains))
        averaging = Value.of(np.full((1, len(gains)), 1 / len(gains)))
        deviations = self.subtract(positions, self.dense(positions, averaging)) if centred else positions
        variances = self.dense(self.activation("square", deviations), averaging, epsilon)
        normalised = self.multiply(deviations, self.power(variances, -0.5))
        return self.add(self.multiply(normalised, gains), shifts).reshaped(*x.shape)

    def softmax(self, x: Value, axis: int, log: bool) -> Value:
        if len(x.shape) > 1 and axis % len(x.shape) == 0:
            raise Unsupported(refusals.MIXES_ROWS)
        rows = x.moved(np.swapaxes, axis, -1)

        def make(row: Value) -> Node:
            return recognised(OpenSoftmax(name=self.name, sources=(self.wiring.vector(row),), log=log))

        return self._rowwise(rows, make).moved(np.swapaxes, axis, -1)

    def _by_channel(self, x: Value, gain: Value | None, shift: Value | None) -> Value:
        x = x if gain is None else self.multiply(x, _along_channels(gain, x))
        return x if shift is None else self.add(x, _along_channels(shift, x))

    def _rowwise(self, x: Value, *makers: Callable[[Value], Node], which: Sequence[int] | None = None) -> Value:
        """Make a node of each row. With several `makers`, `which` gives each row's."""
        rows = x.reshaped(-1, x.shape[-1])
        is_ours = (rows.units >= 0).any(-1) | (rows.units == CONSTANT).all(-1)
        nodes = {at: makers[which[at] if which else 0](rows[at]) for at in map(int, np.flatnonzero(is_ours))}
        if not nodes:
            raise Unsupported(refusals.MIXES_ROWS)
        units = np.full((len(is_ours), next(iter(nodes.values())).width), OTHER_ROW)
        for at, node in nodes.items():
            units[at] = self.wiring.units_of(node)
        return Value(np.zeros(units.shape), units).reshaped(*x.shape[:-1], -1)

    def _product(self, weight: Float32, row: Value) -> Node:
        if self.wiring.holds_a_map(row):  # Reordering the weights once saves transposing the map at every call.
            order = np.argsort(row.units, kind="stable")
            weight, row = weight[:, order], row[order]
        sources = (self.wiring.vector(row),)
        return Dense(name=self.name, sources=sources, weight=weight, bias=np.zeros(len(weight), np.float32))


def _folded(combine: Callable[[Value, Value], Value], rows: Value) -> Value:
    if _is_across_vectors(rows):
        return reduce(combine, (rows[:, column] for column in range(rows.shape[1])))[:, None]
    while half := rows.shape[1] // 2:
        rows = Value.joined([combine(rows[:, :half], rows[:, half : 2 * half]), rows[:, 2 * half :]])
    return rows


def _is_across_vectors(rows: Value) -> bool:
    """Say whether each column is a vector of the network, as when members or the parts of a set are pooled."""
    firsts = rows.units[rows.units[:, 0] >= 0, 0]
    return len(firsts) > rows.shape[1] > 1 and bool((np.diff(firsts) == 1).all())


def _along_channels(values: Value, x: Value) -> Value:
    return values.reshaped(-1, *[1] * (len(x.shape) - 2))
