"""What the translator cannot spell the same way on every back end, it refuses. So does the check of its result."""

import ast
import math
import re
from pathlib import Path

import pytest

from edgemp import rules
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS
from edgemp.compiler.language import ir
from edgemp.compiler.language.check import IllFormedError, check
from edgemp.compiler.language.ir import Type
from edgemp.compiler.language.translate import RuleError, Translator
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.rules import language
from edgemp.rules.basic import vectors
from edgemp.support.assets import asset_folder

OUTSIDE = {
    "while": "while n > 0:\n        n -= 1",
    "a step": "for i in range(0, n, 2):\n        y[i] = 0.0",
    "a step backwards": "for i in range(n, 0, -1):\n        y[i] = 0.0",
    "vectors from a start": "for i in vectors(4, n):\n        y[i] = 0.0",
    "for with else": "for i in range(n):\n        y[i] = 0.0\n    else:\n        y[0] = 1.0",
    "break": "for i in range(n):\n        break",
    "a counter that hides": "for n in range(3):\n        y[n] = 0.0",
    "and on numbers": "y[n and 2] = 0.0",
    "not on a number": "y[0] = 1.0 if not n else 0.0",
    "a number as a condition": "if n:\n        y[0] = 0.0",
    "a chain": "if 0 < n < 3:\n        y[0] = 0.0",
    "whole division": "y[n / 2] = 0.0",
    "floor division": "y[n // 2] = 0.0",
    "a float's remainder": "y[0] = y[0] % 2.0",
    "a power": "y[0] = y[0] ** 2",
    "a fraction as an index": "y[1.5] = 0.0",
    "a whole number as a float": "y[0] = n",
    "too large a number": "y[n + 2**31] = 0.0",
    "equal lanes": "store(y, 0, select(load(y, 0) == 0.0, 1.0, 0.0))",
    "a shift by a variable": "store(y, 0, from_bits(splat_bits(1) << n))",
    "a builtin": "y[0] = max(y[0], 1.0)",
    "libm": "y[0] = math.exp(y[0])",
    "a variable after its block": "if n > 0:\n        e = 1.0\n    y[0] = e",
    "a swap": "a = [y[0], y[1]]\n    a = [a[1 - i] for i in unrolled(2)]",
    "a stride in a slice": "for i in unrolled(4)[::2]:\n        y[i] = 0.0",
    "a result that is dropped": "load(y, 0)",
    "an early return": "if n > 0:\n        return\n    y[0] = 0.0",
    "is": "y[0] = 1.0 if n is n else 0.0",
}


def rule_from(body, folder):
    path = folder / "rule.py"
    path.write_text(f"def trial(n: int, y: Out) -> None:\n    {body}\n")
    names = vars(language) | {"math": math, "e": 2.0, "__name__": "rule"}
    exec(compile(path.read_text(), path, "exec"), names)
    return names["trial"]


def entry_with(rule, *arguments, size=8):
    builder, y = PlanBuilder(INSTRUCTION_SETS["neon"]), callers_array("y", Type.OUT, size)
    builder.call(rule, *arguments, y)
    return builder.entry_point("trial", [y])


@pytest.mark.parametrize("body", OUTSIDE.values(), ids=OUTSIDE)
def test_what_is_outside_the_language_is_refused_by_name(body, tmp_path):
    with pytest.raises(RuleError, match="The rule trial leaves the rule language at"):
        Translator(lanes=4).call(rule_from(body, tmp_path), 8, ir.Variable(Type.OUT, "y"))


@pytest.mark.parametrize(
    "body",
    [
        "y[n] = 0.0",
        "for i in range(n):\n        y[i - 1] = 0.0",
        "for i in range(n):\n        for j in range(i + 1):\n            y[j + 1] = 0.0",
        "store(y + 2, 3, splat(0.0))",
        "for i in range(n):\n        y[1] = 0.0\n        y += 1",
    ],
)
def test_a_step_outside_an_array_is_found(body, tmp_path):
    rule = rule_from(body, tmp_path)
    with pytest.raises(IllFormedError, match=r"trial reaches .* outside y"):
        entry_with(rule, 8)
    if "i - 1" not in body:
        entry_with(rule, 8, size=9)


def test_a_vector_needs_its_padding():
    with pytest.raises(IllFormedError, match="clear reaches 0 to 7"):
        entry_with(vectors.clear, 7, size=7)


@pytest.mark.parametrize("change", ["i += 1", "n -= 1"])
def test_a_loop_may_not_move_its_limits(change, tmp_path):
    with pytest.raises(IllFormedError, match="limits"):
        entry_with(rule_from(f"for i in range(n):\n        {change}", tmp_path), 8)


NUMBER, LANES = ir.Variable(Type.FLOAT, "number"), ir.Variable(Type.LANES, "lanes")


@pytest.mark.parametrize(
    "statement",
    [
        ir.Assign(NUMBER, LANES),
        ir.Assign(NUMBER, ir.Variable(Type.FLOAT, "undeclared")),
        ir.Assign(LANES, ir.Apply(Type.LANES, "absolute", (NUMBER,))),
        ir.Assign(LANES, ir.Apply(Type.LANES, "fma", (LANES, LANES))),
        ir.Assign(NUMBER, ir.Apply(Type.FLOAT, "<", (NUMBER, NUMBER))),
        ir.If(NUMBER, [], []),
    ],
)
def test_types_that_do_not_fit_are_found(statement):
    with pytest.raises(IllFormedError, match="In trial"):
        check(ir.Function("trial", "", [NUMBER, LANES], [statement], []), lanes=4)


def test_no_variable_in_a_rule_is_a_c_keyword_or_a_common_macro():
    reserved = "auto bool case char class const default delete do double enum far long near new register short signed"
    reserved += " small static struct switch template this union unsigned virtual void"
    trees = [ast.parse(path.read_text()) for path in Path(rules.__file__).parent.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    assert "slope" in names
    assert not names & set(reserved.split())


def test_no_rule_has_the_name_of_something_in_a_template():
    templates = "".join(path.read_text() for path in asset_folder("codegen").rglob("*.j2"))
    in_templates = set(re.findall(r"{{ p }}_(\w+)", templates)) - {*vars(language), "load_burst"}
    trees = [ast.parse(path.read_text()) for path in Path(rules.__file__).parent.rglob("*.py")]
    assert "predict" in in_templates
    assert not in_templates & {node.name for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)}
