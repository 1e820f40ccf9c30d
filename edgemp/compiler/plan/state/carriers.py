"""What each kind of method carries for the states that noise reaches. docs/methods.md has the formulas."""

from dataclasses import dataclass, replace
from functools import partial

from edgemp.bundle.refinement import Basis
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.dispatch import total
from edgemp.compiler.plan.layers.signals import Sensitivity, Signal
from edgemp.compiler.plan.methods import monte_carlo
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.request import Estimate, Request, Spread
from edgemp.compiler.plan.state.slots import Slots
from edgemp.compiler.plan.steps import Matrix, Place
from edgemp.graph import structure
from edgemp.graph.layers import Dense, Node
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.rules.basic import vectors
from edgemp.rules.methods import state as rules
from edgemp.support.arrays import Float32


@dataclass
class _Carrier:
    builder: PlanBuilder
    slots: Slots
    trunk: Network
    states: list[Node]

    def _swept(self, request: Request, signals: dict[Node, Signal], *, correlated: bool) -> Sweep:
        blocks = structure.droq_blocks(self.trunk, None) if correlated else {}
        sweep = request.sweep(self.builder, self.trunk, request.noise.variance if request.noise else None)
        sweep.blocks = blocks
        sweep.signals |= signals
        sweep.forward(self.trunk.nodes)
        for state in self.states:
            self.slots.write(state, sweep.signals[self.trunk.updates[state]].mean)
        return sweep


@dataclass
class Variances(_Carrier):
    """`diagonal` carries a mean and a variance for each unit."""

    def __post_init__(self) -> None:
        for state in self.states:
            self.slots.add(state, state.width)
            self.slots.add((state, "variance"), state.width)

    def estimate(self, request: Request) -> Estimate:
        builder, slots = self.builder, self.slots
        signals = {state: Signal(slots.read(state), slots.read((state, "variance"))) for state in self.states}
        sweep = self._swept(request, signals, correlated=False)
        for state in self.states:
            variance = sweep.signals[self.trunk.updates[state]].variance
            assert variance
            slots.write((state, "variance"), variance)
        output = sweep.signals[self.trunk.output]
        spread = Spread.zeros(builder, output.mean.width, request.full)
        if output.variance:
            builder.call(vectors.copy, spread.outputs, 1, output.variance, 1, spread.values, spread.step)
        return Estimate(output.mean, spread, sweep=sweep)


@dataclass
class Covariance(_Carrier):
    """`adjoint` and `skew` carry the whole mean, and a covariance Z in the directions of a basis."""

    basis: Basis
    curved: bool

    def __post_init__(self) -> None:
        for state in self.states:
            self.slots.add(state, state.width)
        self.slots.add("covariance", self.basis.rank, self.basis.rank)
        self._directions, self._readouts = self.basis.by_state(self.states)
        # Slopes that reach a dense layer on the state go through W U at once, which is far narrower than W.
        self._into_basis: dict[Node, Float32] = dict(self._directions)
        for dense in self.trunk.every(Dense):
            if dense.source in self._directions:
                self._into_basis[dense] = self._directions[dense.source] @ dense.weight.T

    def estimate(self, request: Request) -> Estimate:
        builder, trunk, rank = self.builder, self.trunk, self.basis.rank
        z = self.slots.read("covariance")
        signals = {state: Signal(self.slots.read(state), self._variances(state, z)) for state in self.states}
        sweep = self._swept(request, signals, correlated=True)

        spread = Spread.zeros(builder, trunk.output.width, request.full)
        curved = set(trunk.nodes) - structure.upstream(trunk.updates[state] for state in self.states)
        self._add_spread(sweep, [sweep.output_seed()], curved if self.curved else set(), request, z, spread)

        next_z = Spread.zeros(builder, rank, full=True)
        seeds = [
            (trunk.updates[state], builder.constant(f"{builder.label(state)}_readout", self._readouts[state]))
            for state in self.states
        ]
        self._add_spread(replace(sweep, shares={}), seeds, set(), request, z, next_z)
        self.slots.write("covariance", replace(next_z.values, width=rank, stride=rank, rows=rank))
        return Estimate(sweep.signals[trunk.output].mean, spread, sweep=sweep)

    def _variances(self, state: Node, z: Place) -> Place:
        """Plan the diagonal of U Z U.T."""
        builder = self.builder
        directions = builder.constant(f"{builder.label(state)}_directions", self._directions[state])
        moved, variance = builder.buffer("moved", state.width, z.rows), builder.buffer("variance", state.width)
        builder.call(vectors.multiply, z.rows, z.width, z, z.stride, directions, directions.stride, moved)
        builder.call(rules.column_products, z.rows, moved.stride, moved, directions, variance)
        return variance

    def _add_spread(
        self,
        sweep: Sweep,
        seeds: list[tuple[Node, Place]],
        curved: set[Node],
        request: Request,
        z: Place,
        spread: Spread,
    ) -> None:
        """Add to `spread` what this step's noise, and the state's covariance, do to the rows of the `seeds`."""
        builder = self.builder
        ends = sweep.pull_back(seeds, partial(spread.add_noise, builder), curved, self._into_basis)
        if request.noise and self.trunk.input in ends:
            request.noise.add_to(builder, ends[self.trunk.input].slopes, spread)
        if slopes := self._slopes_in_basis(ends):
            moved = builder.buffer("moved", z.width, slopes.rows)
            builder.call(vectors.multiply, slopes.rows, z.width, slopes, slopes.stride, z, z.stride, moved)
            builder.call(rules.add_row_products, slopes.rows, slopes.stride, moved, slopes, spread.full, spread.values)

    def _slopes_in_basis(self, ends: dict[Node, Sensitivity]) -> Place | None:
        builder, slopes = self.builder, None
        for position, (node, weight) in enumerate(self._into_basis.items()):
            if node in ends:
                matrix = Matrix(f"into_basis{position + 1}", weight)
                slopes = total(builder, "slopes", slopes, builder.product("slopes", matrix, ends[node].slopes))
        return slopes


@dataclass
class Particles(_Carrier):
    """`mc` carries a state for each sample."""

    method: Method
    sensor_noise: bool

    def __post_init__(self) -> None:
        self._rows = monte_carlo.rows_at_once(self.builder, self.trunk, self.method, self.sensor_noise)
        for state in self.states:
            self.slots.add(state, state.width, -(-self.method.samples // self._rows) * self._rows)

    def estimate(self, request: Request, tail: Network | None) -> Estimate:
        present = {state: self.slots.read(state) for state in self.states}
        following = {state: self.builder.zeros("particles", each.width, each.rows) for state, each in present.items()}
        particles = {state: (present[state], following[state]) for state in self.states}
        estimate = monte_carlo.sample(self.builder, self.trunk, tail, self.method, request, particles)
        for state, values in following.items():
            self.slots.write(state, values)
        return estimate
