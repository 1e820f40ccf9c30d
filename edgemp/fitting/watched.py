"""Read the vectors that a guard watches, on a log's rows and on made-up outliers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.plan.methods.members import swept_network
from edgemp.graph import guarded_layer, structure
from edgemp.graph.layers import Dropout
from edgemp.support.arrays import Float32, as_float32
from edgemp.trust.familiarity import hidden_vectors
from edgemp.trust.screening import RowNumbers, ScreenedLog

_OUTLIER_NOISE = 0.5  # Each column of an outlier is blurred by this much of its std.
_FLOATS_AT_ONCE = 2**22
_OUTLIER_RUN = 30
_RESTARTS, _SHORTEST_RESTART, _LONGEST_RESTART = 25, 40, 200
_SETTLED_GAP = 0.02  # A fresh state has settled once it is this many stds from one that has been running.
_MOST_SETTLING = 0.25  # The state goes unwatched for at most this fraction of the usual run.


@dataclass(frozen=True)
class Outliers:
    """Outliers are new combinations of familiar values: each column comes from elsewhere in the log, and is blurred."""

    log: ScreenedLog
    rows: RowNumbers
    count: int
    seed: int = 1

    def parts(self, run_length: int = 1) -> Iterator[Float32]:
        """Make them a few at a time, since images are large. Each column keeps its order for `run_length` rows."""
        rng, width = np.random.default_rng(self.seed), self.log.inputs.shape[1]
        runs = -(-self.count // run_length)
        step = max(_FLOATS_AT_ONCE // (run_length * width), 1)
        for done in range(0, runs, step):
            shape = min(step, runs - done), 1, width
            places = (rng.integers(len(self.rows), size=shape) + np.arange(run_length)[:, None]) % len(self.rows)
            mixed = self.log.inputs[self.rows[places], np.arange(width)]
            blur = _OUTLIER_NOISE * mixed.std((0, 1), dtype=np.float64) * rng.normal(size=shape)
            yield np.nan_to_num(as_float32((mixed + blur).reshape(-1, width), "inputs"))


class HiddenLayer:
    settling = 0

    def __init__(self, bundle: Bundle, *, uncertain: bool) -> None:
        trunk = swept_network(bundle.network.members[0], uncertain).trunk
        self.layer, self.positions = guarded_layer.chosen(trunk)
        self.width = structure.readable_layers(trunk)[self.layer].width // self.positions
        self._probe = hidden_vectors(bundle, self.layer, self.positions, uncertain=uncertain)

    def familiar(self, log: ScreenedLog, rows: RowNumbers) -> Float32:
        return self._probe.at(log, rows)

    def strange(self, outliers: Outliers) -> Float32:
        return np.vstack([self._probe(part) for part in outliers.parts()])


class HiddenState:
    """A program may start anywhere in the robot's work, so the state is also started afresh all along the log."""

    layer, positions = 0, 1

    def __init__(self, bundle: Bundle, log: ScreenedLog) -> None:
        self.width = sum(state.width for state in bundle.network.states)
        self._probe = hidden_vectors(bundle)
        self._restart = int(np.clip(len(log.stepped) // _RESTARTS, _SHORTEST_RESTART, _LONGEST_RESTART))
        self.settling = self._settling(log)

    def familiar(self, log: ScreenedLog, rows: RowNumbers) -> Float32:
        """Every other row has a restarted state, so that what is left of settling is familiar too."""
        states, restarted = self._probe.at(log, rows), self._probe.at(log, rows, self._restart)
        is_taken = (log.ages(rows, self._restart) >= self.settling) & (np.arange(len(rows)) % 2 == 0)
        states[is_taken] = restarted[is_taken]
        # The guard does not look at a state that is still settling, so its distance may as well be 0.
        is_settled = log.ages(rows) >= self.settling
        if is_settled.any():
            states[~is_settled] = states[is_settled].mean(0, dtype=np.float64)
        return states

    def strange(self, outliers: Outliers) -> Float32:
        parts = outliers.parts(_OUTLIER_RUN)
        return np.vstack([self._probe(part, starts=range(0, len(part), _OUTLIER_RUN)) for part in parts])

    def _settling(self, log: ScreenedLog) -> int:
        """Count the steps until nine in ten restarted states have met the running one."""
        usual_run = np.median([len(run) for run in log.by_run(log.stepped)])
        longest = int(min(self._restart // 2, _MOST_SETTLING * usual_run))
        rows = np.flatnonzero(log.without_truth().in_range)
        # Whole stretches are taken from all over a long log, since it may open with a rest.
        stretches = np.array_split(rows, _RESTARTS)
        rows = np.concatenate([stretch[: 4 * _LONGEST_RESTART] for stretch in stretches])
        running = self._probe.at(log, rows).astype(np.float64)
        gaps = np.square(self._probe.at(log, rows, self._restart) - running).sum(1)
        ages = log.ages(rows, self._restart)
        was_restarted = ages < log.ages(rows)
        enough = _SETTLED_GAP**2 * running.var(0).sum()
        for age in range(longest):
            at_age = gaps[was_restarted & (ages == age)]
            if len(at_age) and np.quantile(at_age, 0.9) <= enough:
                return age
        return longest


def watched_vectors(bundle: Bundle, log: ScreenedLog) -> list[HiddenLayer | HiddenState]:
    """Noise moves a hidden layer's means, so `plain` then needs a distance of its own."""
    if bundle.network.has_state:
        return [HiddenState(bundle, log)]
    has_noise = bundle.network.members[0].every(Dropout) or bundle.input_variance is not None
    return [HiddenLayer(bundle, uncertain=uncertain) for uncertain in ((True, False) if has_noise else (True,))]
