"""What a plan costs, counted in steps and floats."""

from dataclasses import replace

import numpy as np
import pytest

from edgemp.compiler.instruction_sets import INSTRUCTION_SETS
from edgemp.compiler.language import ir
from edgemp.compiler.plan.entries import Planner
from edgemp.compiler.plan.passes import memory
from edgemp.compiler.plan.steps import Call, Fused, Repeat, actions
from edgemp.graph.layers import Concat, Input
from edgemp.methods import METHODS, Method
from tests.compiler.plan.listing import listing
from tests.networks import Layers, activation, bundle_of, dropout, every_layer, mlp


def plan(bundle, method, instruction_set="avx2"):
    planner = Planner(bundle, Method(method), INSTRUCTION_SETS[instruction_set])
    planner.predict()
    return planner.builder.plans["predict"]


def rules_in(steps):
    parts = (part for action in actions(steps) for part in (action.parts if isinstance(action, Fused) else [action]))
    return [part.rule.__name__ for part in parts]


def two_heads():
    trunk = dropout(activation(Layers().dense(Input(size=4), 16)))
    return bundle_of(Concat(sources=(Layers().dense(trunk, 2), Layers().dense(trunk, 3))))


@pytest.mark.parametrize("bundle", [mlp((13, 50, 1)), two_heads()])
def test_skew_costs_no_more_where_diagonal_is_exact(bundle):
    assert listing(plan(bundle, "skew")) == listing(plan(bundle, "diagonal"))


def test_a_scaling_after_a_dense_layer_is_folded_away():
    layers = Layers()
    hidden = activation(layers.scale(layers.dense(Input(size=4), 16)))
    assert "scale" not in listing(plan(bundle_of(layers.scale(layers.dense(dropout(hidden), 2))), "skew"))


@pytest.mark.parametrize("method", ["diagonal", "adjoint", "skew"])
def test_one_loop_lies_between_two_products(method):
    layers, node = Layers(), Input(size=4)
    for _ in range(3):
        node = dropout(layers.scale(activation(layers.dense(node, 16))))
    steps = [step for step in plan(bundle_of(layers.dense(node, 2)), method) if "clear" not in rules_in([step])]
    kinds = "".join("l" if isinstance(step, Fused) else "c" for step in steps)
    assert "lcl" in kinds and "ll" not in kinds


@pytest.mark.parametrize("method", METHODS)
def test_nothing_is_stored_that_nobody_reads(method):
    steps = list(actions(plan(every_layer(), method)))
    for position, step in enumerate(steps):
        read_later = {place.memory for later in steps[position + 1 :] for place in later.reads}
        written = {place.memory for place in step.writes if isinstance(place.memory, ir.Buffer)}
        assert written <= read_later or (isinstance(step, Call) and written & read_later), listing([step])


def test_mc_computes_the_deterministic_prefix_once():
    steps = plan(mlp((13, 50, 1)), "mc")
    [loop] = [step for step in steps if isinstance(step, Repeat)]
    assert "relu" in rules_in(steps)
    assert "relu" not in rules_in(loop.body)


@pytest.mark.parametrize("method", METHODS)
def test_workspace_grows_with_the_width_not_its_square(method):
    planners = (Planner(mlp((8, n, n, 3)), Method(method), INSTRUCTION_SETS["scalar"]) for n in (32, 128))
    small, large = (memory.workspace_size([planner.predict(), planner.linearize()]) for planner in planners)
    assert large <= 4 * small


@pytest.mark.parametrize("instruction_set", ["scalar", "avx2"])
@pytest.mark.parametrize("value", [0, 1, 1e6])
def test_the_layout_follows_from_shapes_alone(instruction_set, value):
    def layout(bundle):
        planner = Planner(bundle, Method(), INSTRUCTION_SETS[instruction_set], fixed_layout=True)
        constants = ir.constants([planner.predict(), planner.linearize()])
        return [(constant.name, constant.size) for constant in constants], listing(planner.builder.plans["linearize"])

    def filled(_, node):
        return replace(node, **{name: np.full_like(array, value) for name, array in node.arrays.items()})

    bundle = every_layer()
    assert layout(replace(bundle, network=bundle.network.rewritten(filled))) == layout(bundle)
