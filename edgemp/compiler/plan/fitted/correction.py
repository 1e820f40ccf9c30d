"""Plan a refinement's correction, from what a method's sweeps have found on their way."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Correction, Refinement
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.signals import Feature, Signal
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise, frozen_noise
from edgemp.compiler.plan.steps import Matrix, Place
from edgemp.graph.features import Sources
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.rules.basic import units, vectors
from edgemp.rules.fitted import correction as rules


@dataclass(frozen=True)
class Readings:
    """A correction reads these from a method's sweeps."""

    features: list[Feature]
    parts: list[Place]
    """Each holds what one layer's noise adds to the outputs' variances. The last may be the forward sweep's whole."""
    variance: Place

    @classmethod
    def of(cls, builder: PlanBuilder, trunk: Network, sources: Sources, request: Request, raw: Estimate) -> "Readings":
        sweep = raw.sweep
        if sweep is None:  # The estimate was mixed from several sweeps.
            sweep = Sweep(
                builder, trunk, {trunk.input: Signal(request.x, request.noise.variance if request.noise else None)}
            )
            sweep.forward(trunk.nodes)
        variance, total = raw.spread.variances(builder), partial(builder.map, "share", units.plus)
        shares = [reduce(total, sweep.shares[node]) for node in sources.shares]
        parts = [*(replace(share, is_column=False) for share in shares), sweep.signals[trunk.output].variance]
        return cls(sweep.features(sources.units), [part or variance for part in parts[: sources.parts]], variance)


@dataclass
class Corrector:
    builder: PlanBuilder
    name: str
    correction: Correction
    trunk: Network
    sources: Sources
    fitted_noise: Place | None
    _factors: dict[Place, Place] = field(default_factory=dict)
    """The factors are kept by input, so that a second estimate for the same input reuses them."""

    @classmethod
    def of(
        cls, builder: PlanBuilder, bundle: Bundle, method: Method, member: int, trunk: Network
    ) -> "Corrector | None":
        if bundle.refinement is None or not method.traits.single_shot:
            return None
        frozen, key = bundle.input_variance, Refinement.key(method.name, member)
        correction = bundle.refinement.corrections.get(key)
        sources = Sources.of(trunk, method.traits, frozen is not None, correction.reads if correction else None)
        is_noisy = frozen is not None or trunk.is_random
        if correction is None and builder.fixed_layout and is_noisy:  # Another training may need the room.
            correction = Correction.neutral(sources, trunk.output.width, trunk.precision)
        noise = frozen_noise(builder, frozen)
        return cls(builder, f"correction{member + 1}", correction, trunk, sources, noise) if correction else None

    def corrected(self, estimate: Callable[[Request], Estimate], request: Request) -> Estimate:
        """The first request for an input must have the fitted noise, or the caller's."""
        builder, raw, noise = self.builder, estimate(request), request.noise
        if request.x not in self._factors and (noise is None or noise.covariance is None):
            self._factors[request.x] = self._factors_for(request, raw)
        if request.x in self._factors:
            raw.spread.rescale(builder, self._factors[request.x])
            return raw
        assert noise
        factors = self._factors[request.x] = builder.buffer("factors", raw.spread.outputs)
        with builder.when(vectors.differs, request.x.width, noise.variance, self.fitted_noise):
            # The correction knows nothing of this noise, so it scales dropout's part alone.
            fitted = Request(request.x, SensorNoise(self.fitted_noise) if self.fitted_noise else None)
            as_fitted = estimate(fitted)
            builder.call(vectors.copy, 1, factors.stride, self._factors_for(fitted, as_fitted), 0, factors, 0)
            quiet = estimate(Request(request.x)) if self.fitted_noise else as_fitted
            variances = quiet.spread.variances(builder), raw.spread.variances(builder)
            raw.spread.rescale(builder, builder.map("diluted", rules.diluted, factors, *variances))
        with builder.otherwise():
            builder.call(vectors.copy, 1, factors.stride, self._factors_for(request, raw), 0, factors, 0)
            raw.spread.rescale(builder, factors)
        return raw

    def corrected_rows(self, sweep: Sweep, variances: Place) -> Place:
        """Correct the variances of several rows that needed only the forward sweep."""
        readings = Readings(sweep.features(self.sources.units), [variances] * self.sources.parts, variances)
        return self.builder.map("corrected", units.times_square, variances, self._factors_from(readings))

    def _factors_from(self, readings: Readings) -> Place:
        """Plan the factor on each output's std, for each of the readings' rows."""
        builder, correction = self.builder, self.correction
        z = self._sums(readings.features)
        curved = builder.map("curved", rules.bend, z)
        linear = builder.product("linear", Matrix(f"{self.name}_linear", correction.linear, correction.offset), z)
        nonlinear = builder.product("nonlinear", Matrix(f"{self.name}_nonlinear", correction.nonlinear), curved)
        exponent, weights = builder.map("exponent", units.plus, linear, nonlinear), self._table("by_share")
        for index, part in enumerate(readings.parts):
            own = weights.row(index), weights.row(len(readings.parts) + index)
            exponent = builder.map("exponent", rules.add_share, exponent, part, readings.variance, *own)
        return builder.map("factors", rules.std_factor, exponent, self._table("lowest"), self._table("highest"))

    def _factors_for(self, request: Request, raw: Estimate) -> Place:
        return self._factors_from(Readings.of(self.builder, self.trunk, self.sources, request, raw))

    def _sums(self, features: list[Feature]) -> Place:
        """A dropout's features are scaled after their product, where there are few of them."""
        builder, floors = self.builder, iter(self.correction.floors)
        starts = accumulate((feature.values.width for feature in features), initial=0)
        terms = []
        for index, ((values, noise), start) in enumerate(zip(features, starts, strict=False)):
            name, weight = f"{self.name}_features{index + 1}", self.correction.values[:, start : start + values.width]
            scale: Place | float = 1.0
            if noise:
                floor = builder.constant(f"{name}_floor", [next(floors)] * noise.width, layout=noise.width)
                scale = builder.map("per_noise", rules.per_noise, noise, replace(floor, is_column=True))
            terms.append((builder.product("sums", Matrix(name, weight), values), scale))
        z: Place | float = 0.0
        for term, factor in terms:
            z = builder.map("sums", units.times_plus, term, factor, z)
        return builder.map("sums", units.times_plus, z, self._table("scales"), self._table("bias"))

    def _table(self, name: str) -> Place:
        return self.builder.constant(f"{self.name}_{name}", getattr(self.correction, name))
