"""Plan one step of a network with a state, for any method."""

from dataclasses import replace

from edgemp.bundle import Bundle
from edgemp.bundle.guard import LONGEST_SETTLING
from edgemp.bundle.refinement import Basis
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.dispatch import rearrange
from edgemp.compiler.plan.layers.signals import Signal
from edgemp.compiler.plan.methods import moments
from edgemp.compiler.plan.methods.members import Member, swept_network
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.request import Estimate, Request
from edgemp.compiler.plan.state.carriers import Covariance, Particles, Variances
from edgemp.compiler.plan.state.slots import Slots
from edgemp.compiler.plan.steps import Place
from edgemp.graph import structure
from edgemp.graph.layers import Concat, Node
from edgemp.methods import Method
from edgemp.rules.basic import vectors
from edgemp.rules.methods import state as rules


class Stepper:
    """Each entry point calls `begin`, then `estimate` and `watched` as it needs them, and then `slots.commit`.

    A state that no noise reaches is the same for every method, and costs nothing extra.
    """

    def __init__(self, builder: PlanBuilder, bundle: Bundle, method: Method, *, with_tail: bool = True) -> None:
        member = Member(builder, bundle, 0, method)
        if not with_tail:
            member.tail = None
        self._builder, self._member, self.trunk = builder, member, member.trunk
        traits = method.traits
        self._noisy = structure.noisy_nodes(self.trunk, traits.uncertain and bundle.input_variance is not None)
        self._noisy_states = [state for state in self.trunk.states if state in self._noisy]
        self._quiet_states = [state for state in self.trunk.states if state not in self._noisy]
        self.slots = Slots(builder)
        self.slots.add("clock", 2)
        for state in self._quiet_states:
            self.slots.add(state, state.width)

        self._carrier: Particles | Covariance | Variances | None = None
        common = builder, self.slots, self.trunk, self._noisy_states
        if self._noisy_states and traits.sampled:
            self._carrier = Particles(*common, method, bundle.input_variance is not None)
        elif self._noisy_states and traits.correlated:
            self._carrier = Covariance(*common, Basis.of(bundle.refinement, self._noisy_states), traits.skewed)
        elif self._noisy_states:
            self._carrier = Variances(*common)

        self._states = bundle.network.states
        self._plain = swept_network(bundle.network, uncertain=False).trunk
        for state in self._noisy_states if bundle.guard else ():
            self.slots.add((state, "plain"), state.width)

    def begin(self, x: Place) -> Place:
        """Plan all that no noise reaches, and return the caller's state array."""
        builder, slots, trunk = self._builder, self.slots, self.trunk
        array = slots.begin()
        self._clock, later = slots.read("clock"), builder.zeros("clock", 2)
        builder.call(rules.count_step, float(LONGEST_SETTLING), self._clock, later)
        slots.write("clock", later)
        signals = {state: Signal(slots.read(state)) for state in self._quiet_states}
        self._quiet = Sweep(builder, trunk, signals | {trunk.input: Signal(x)})
        self._quiet.forward(node for node in trunk.nodes if node not in self._noisy)
        for state in self._quiet_states:
            slots.write(state, self._quiet.signals[trunk.updates[state]].mean)
        return array

    def estimate(self, request: Request) -> Estimate:
        request, member = replace(request, known=self._quiet), self._member
        if self._carrier is None:
            return member.estimate(request)
        if isinstance(self._carrier, Particles):
            # Masks that stayed the same at every step would build up in the state, so each step has its own.
            salt = self._builder.zeros("salt", 2)
            self._builder.call(vectors.copy, 1, 1, self._clock + 1, 0, salt, 0)
            return self._carrier.estimate(replace(request, salt=request.salt or salt), member.tail)
        return moments.finished(self._builder, member.tail, request, True, self._carrier.estimate, member.corrector)

    def watched(self) -> Place:
        """Plan the vector that the guard watches: the next state with all noise off, whatever the method."""
        builder, slots, sweep = self._builder, self.slots, self._quiet
        if self._noisy_states:
            leaves = {state: sweep.signals[state] for state in self._quiet_states}
            leaves |= {state: Signal(slots.read((state, "plain"))) for state in self._noisy_states}
            sweep = Sweep(builder, self._plain, leaves | {self._plain.input: sweep.signals[self.trunk.input]})
            sweep.forward(self._plain.nodes)
        updates: dict[Node, Signal] = {state: sweep.signals[sweep.network.updates[state]] for state in self._states}
        for state in self._noisy_states:
            slots.write((state, "plain"), updates[state].mean)
        whole = Concat(sources=tuple(self._states))
        pieces = [(0, state.width, start) for state, start in whole.parts()]
        return rearrange(builder, whole.width, list(updates.values()), pieces).signal.mean

    def settled(self, settling: int, width: int) -> Place:
        """Plan a vector of ones, or of zeros during the first `settling` steps of a fresh state."""
        builder = self._builder
        flags = builder.buffer("settled", width)
        builder.call(rules.has_settled, self._clock, builder.constant("settling", settling), flags.stride, flags)
        return flags
