"""What a plan costs, counted in calls and floats."""

import ast
from pathlib import Path

import pytest

from edgemp import rules
from edgemp.compiler.c.header import render_header
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS
from edgemp.compiler.language import ir
from edgemp.compiler.language.translate import Translator
from edgemp.compiler.plan.entries import Planner
from edgemp.graph.layers import Concat, Input
from edgemp.methods import METHODS, Method
from edgemp.rules.language import Lanes
from tests.networks import Layers, activation, bundle_of, dropout, mlp


def calls(statements):
    parts = (part for statement in statements for part in ir.walk(statement))
    return [part.function.name for part in parts if isinstance(part, ir.Call)]


def plan(bundle, method):
    return Planner(bundle, Method(method), INSTRUCTION_SETS["avx2"]).predict().body


def two_heads():
    trunk = dropout(activation(Layers().dense(Input(size=4), 16)))
    return bundle_of(Concat(sources=(Layers().dense(trunk, 2), Layers().dense(trunk, 3))))


@pytest.mark.parametrize("bundle", [mlp((13, 50, 1)), two_heads()])
def test_skew_costs_no_more_where_diagonal_is_exact(bundle):
    assert calls(plan(bundle, "skew")) == calls(plan(bundle, "diagonal"))


def test_scalings_beside_a_dense_layer_are_folded_away():
    layers = Layers()
    hidden = activation(layers.scale(layers.dense(layers.scale(Input(size=4)), 16)))
    bundle = bundle_of(layers.scale(layers.dense(layers.scale(dropout(hidden)), 2)))
    assert not [name for name in calls(plan(bundle, "skew")) if name.startswith("scale")]


def test_mc_computes_the_deterministic_prefix_once():
    body = plan(mlp((13, 50, 1)), "mc")
    [loop] = [statement for statement in body if isinstance(statement, ir.For)]
    assert "activate_relu" in calls(body)
    assert "activate_relu" not in calls(loop.body)


@pytest.mark.parametrize("method", METHODS)
def test_workspace_grows_with_the_width_not_its_square(method):
    small, large = (render_header(mlp((8, n, n, 3)), Method(method), "scalar").workspace_bytes for n in (32, 128))
    assert large <= 4 * small


def test_no_variable_in_a_rule_is_a_c_keyword_or_a_common_macro():
    reserved = "auto bool case char class const default delete do double enum far long near new register short signed"
    reserved += " small static struct switch template this union unsigned virtual void"
    trees = [ast.parse(path.read_text()) for path in Path(rules.__file__).parent.glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    assert "slope" in names
    assert not names & set(reserved.split())


def with_a_while_loop(x: Lanes) -> Lanes:
    while x > 0.0:
        x = x - 1.0
    return x


def test_a_rule_outside_the_language_is_refused_by_name():
    with pytest.raises(SyntaxError, match=r"with_a_while_loop.*while x"):
        Translator(lanes=4).call(with_a_while_loop, 1.0)
