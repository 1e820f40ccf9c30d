"""Fit the logarithms of ratios of variances: by ridge regression, and then with a few nonlinear units, by Adam."""

from dataclasses import dataclass, replace

import numpy as np

from edgemp.support.arrays import Table

_MOST_DIRECTIONS = 768
_DAMPING = 0.03  # Directions with less variance than this are not magnified.
_PENALTIES = (0.3, 3, 30, 300, 3_000, 30_000)
_ROUNDS = 3
_OUTLIER = 6  # An example that misses by more than this many median misses is an outlier.
_ITERATIONS, _WARM_UP, _BATCH, _RATE, _DECAY = 3_000, 50, 256, 0.01, 1.0


@dataclass(frozen=True)
class Examples:
    features: Table
    """The outputs have these in common. The shape is (rows, features)."""
    shares: Table
    """Each output has its own. The shape is (rows, shares, outputs)."""
    wanted: Table
    """The shape is (rows, outputs), and NaN marks what is not known."""

    def __len__(self) -> int:
        return len(self.wanted)

    def __getitem__(self, rows: slice) -> "Examples":
        return Examples(self.features[rows], self.shares[rows], self.wanted[rows])


@dataclass(frozen=True)
class Head:
    """It holds the tables of a `Correction` that make its exponent, with the matrices transposed."""

    weight: Table
    bias: Table
    linear: Table
    nonlinear: Table
    by_share: Table
    offset: Table

    def __call__(self, examples: Examples, z: Table | None = None) -> Table:
        z = examples.features @ self.weight + self.bias if z is None else z
        own = np.einsum("nsk,sk->nk", examples.shares, self.by_share)
        return np.asarray(z @ self.linear + (np.sqrt(z * z + 1) - 1) @ self.nonlinear + own + self.offset)

    def descent_direction(self, examples: Examples, limit: Table) -> list[Table]:
        z = examples.features @ self.weight + self.bias
        root, pull = np.sqrt(z * z + 1), _pull(examples.wanted - self(examples, z), limit) / len(z)
        inner = pull @ self.linear.T + pull @ self.nonlinear.T * z / root
        by_share = np.einsum("nsk,nk->sk", examples.shares, pull)
        return [examples.features.T @ inner, inner.sum(0), z.T @ pull, (root - 1).T @ pull, by_share, pull.sum(0)]


def fit_head(examples: Examples, rank: int, random: np.random.Generator) -> Head:
    """Features should vary by about 1. A tenth of the rows choose the penalties, and whether to go nonlinear."""
    centre, usual_shares = examples.features.mean(0), examples.shares.mean(0)
    centred = examples.features - centre
    split = len(examples) - len(examples) // 10
    axes, spreads = _principal_axes(centred[:split], random)
    whitening = axes / np.sqrt(spreads + _DAMPING)
    whitened = Examples(centred @ whitening, examples.shares - usual_shares, examples.wanted)
    fitted, aside = whitened[:split], whitened[split:]

    ridge, limit = _ridge(fitted, aside, spreads)
    linear = _of_rank(ridge, rank, spreads, random)
    nonlinear = _descended(linear, fitted, limit, spreads, random)
    head = min(linear, nonlinear, key=lambda head: _loss(aside.wanted - head(aside), limit).sum())
    weight = whitening @ head.weight
    offset = head.offset - (usual_shares * head.by_share).sum(0)
    return replace(head, weight=weight, bias=head.bias - centre @ weight, offset=offset)


def _pull(misses: Table, limit: Table) -> Table:
    """Return the miss of the ratio itself, since the logarithm of a sampled variance is too low on average."""
    return np.asarray(np.expm1(np.where(np.isnan(misses), 0, misses).clip(-limit, limit)))


def _loss(misses: Table, limit: Table) -> Table:
    """Return each output's loss, whose slope is `_pull`."""
    misses = np.nan_to_num(misses)
    pull, clipped = _pull(misses, limit), misses.clip(-limit, limit)
    return np.asarray((pull - clipped + pull * (misses - clipped)).sum(0))


def _principal_axes(centred: Table, random: np.random.Generator) -> tuple[Table, Table]:
    """Return the axes and the variance along each. Among many features, random sums of rows find the leading ones."""
    if centred.shape[1] > _MOST_DIRECTIONS:
        rows = centred[: 4 * _MOST_DIRECTIONS]
        basis = np.linalg.qr(rows.T @ random.standard_normal((len(rows), _MOST_DIRECTIONS), np.float32))[0]
        axes, spreads = _principal_axes(centred @ basis, random)
        return basis @ axes, spreads
    spreads, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    varying = spreads > 1e-7 * spreads.max(initial=1)
    return axes[:, varying], spreads[varying]


def _ridge(fitted: Examples, aside: Examples, spreads: Table) -> tuple[Head, Table]:
    """Fit a linear head with a row for each output, and the miss beyond which an example is an outlier."""
    features, shares = fitted.features, fitted.shares
    n, count, k = shares.shape
    crossed = (features.T @ shares.reshape(n, -1)).reshape(len(spreads), count, k)
    among_shares = shares.transpose(2, 1, 0) @ shares.transpose(2, 0, 1)
    identity = np.eye(k, dtype=np.float32)

    def solved(penalties: Table) -> Head:
        """The whitened features' Gram matrix is diagonal, so they are eliminated first."""
        gains = (spreads + _DAMPING)[:, None] / (n * spreads[:, None] + penalties)
        through = (crossed * gains[:, None]).transpose(2, 1, 0)
        system = among_shares - through @ crossed.transpose(2, 0, 1) + penalties[:, None, None] / 25 * np.eye(count)
        by_share = np.linalg.solve(system, with_shares.T[..., None] - through @ with_features.T[..., None])[..., 0].T
        weight = gains * (with_features - (crossed * by_share).sum(1))
        return Head(weight.astype(np.float32), 0 * offset, identity, 0 * identity, by_share.astype(np.float32), offset)

    target = np.nan_to_num(fitted.wanted)
    limit = np.ones(k, np.float32)
    for _ in range(_ROUNDS + 1):
        offset = target.mean(0)
        with_features, with_shares = features.T @ (target - offset), np.einsum("nsk,nk->sk", shares, target - offset)
        losses = [_loss(aside.wanted - solved(np.full(k, each))(aside), limit) for each in _PENALTIES]
        head = solved(np.take(_PENALTIES, np.argmin(losses, axis=0)))
        predicted = head(fitted)
        misses = fitted.wanted - predicted
        usual = [np.median(np.append(each[~np.isnan(each)], 0)) for each in np.abs(misses).T]
        limit = np.minimum(_OUTLIER * np.array(usual, np.float32), 1)
        target = predicted + _pull(misses, limit)
    return head, limit


def _of_rank(head: Head, rank: int, spreads: Table, random: np.random.Generator) -> Head:
    """Keep the leading mixtures of the outputs' rows. Spare rows start at random, and have no effect yet."""
    effects = head.weight * np.sqrt(spreads / (spreads + _DAMPING))[:, None]
    mixtures = np.linalg.eigh(effects.T @ effects)[1].T[::-1][:rank]
    spare = random.standard_normal((len(spreads), rank - len(mixtures)), np.float32)
    weight = np.hstack([head.weight @ mixtures.T, spare * np.sqrt(spreads / spreads.sum())[:, None] / 2])
    linear = np.pad(mixtures, ((0, spare.shape[1]), (0, 0)))
    return Head(weight, np.zeros(rank, np.float32), linear, 0 * linear, head.by_share, head.offset)


def _descended(start: Head, fitted: Examples, limit: Table, spreads: Table, random: np.random.Generator) -> Head:
    tables = [table.copy() for table in vars(start).values()]
    head, means, squares = Head(*tables), [0 * table for table in tables], [0 * table for table in tables]
    decay = (_DECAY * _DAMPING / (spreads + _DAMPING))[:, None]
    for step, first in enumerate(random.integers(max(len(fitted) - _BATCH, 1), size=_ITERATIONS), 1):
        rate = _RATE * min(step / _WARM_UP, 1 - step / _ITERATIONS)
        slopes = head.descent_direction(fitted[first : first + _BATCH], limit)
        for table, slope, mean, square in zip(tables, slopes, means, squares, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope * slope - square)
            table += rate * (1 - 0.99**step) ** 0.5 * mean / (np.sqrt(square) + 1e-9)
        tables[0] *= 1 - rate * decay
    return head
