"""Each primitive and operator against NumPy, on every back end and instruction set that can be run here."""

import inspect
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features

from edgemp.compiler.c.header import Header
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS, host_instruction_set
from edgemp.compiler.language import ir
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.compiler.plan.entries import Planner
from edgemp.compiler.plan.passes import integer_products
from edgemp.compiler.plan.steps import Matrix
from edgemp.emit.firmware import Coverage
from edgemp.emit.headers import as_model
from edgemp.emit.targets import find_target
from edgemp.harness import building
from edgemp.harness.desktop import Desktop
from edgemp.methods import Method
from edgemp.rules import language
from edgemp.rules.basic import units, vectors
from edgemp.rules.language import (
    In,
    Int8In,
    Int16In,
    Int32Out,
    Lanes,
    Out,
    any_lane,
    as_bits,
    first_lane,
    float_bits,
    float_from_bits,
    from_bits,
    is_finite,
    lane_count,
    lane_indices,
    load,
    prefetch,
    select,
    splat_bits,
    store,
    to_lanes,
    truncate,
    wrapped_product,
)
from tests.networks import mlp
from tests.toolchains import require

ENTRY_POINT = PlanBuilder.entry_point
WIDTH = 16
ROOM = WIDTH + 1
"""Each result gets this many of the outputs."""
RNG = np.random.default_rng(0)
HALVES = np.float16([0, -0.0, 6e-8, -6e-5, 6.2e-5, 65504, -65504, 1, *RNG.normal(size=8)])
BYTES = np.int8([-127, 127, 0, *RNG.integers(-127, 128, WIDTH - 3)])
SHORTS = np.linspace(-32768, 32767, WIDTH).astype(np.int16)
WEIGHTS = RNG.integers(-127, 128, (WIDTH, 11)).astype(np.int8)
WEIGHTS[:, 0], WEIGHTS[1] = 127, -127


def arithmetic(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    return a + b, a - b, -a * b, select(a < b, 1.0, 0.0), select(a > b, a, 2.0)


def on_bits(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    mixed = ((as_bits(a) * 2654435761 + splat_bits(7)) ^ (as_bits(b) << 3) | 5) >> 9
    return to_lanes(mixed), to_lanes(truncate(from_bits(as_bits(b) & 0x3FFFFFFF | 0x3F800000) * 1000.0))


def across_lanes(a: In, b: In, y: Out) -> None:
    """Each result is the same for any number of lanes."""
    if lane_count() > 1:
        prefetch(a, 1000)
    for i in language.vectors(WIDTH):
        store(y, i, to_lanes(lane_indices() + i) + first_lane(load(a, 0)))
        if any_lane(load(a, i) > load(b, i)):
            y[WIDTH] = 1.0


def on_scalars(a: In, b: In, y: Out) -> None:
    for i in range(WIDTH):
        flags = 1 if a[i] != b[i] else 0
        flags |= 2 if a[i] == b[i] else 0
        flags |= 4 if a[i] <= b[i] and i % 3 != 1 else 0
        flags |= 8 if not a[i] >= b[i] or -i > -2 else 0
        flags |= 16 if is_finite(a[i]) and int(-2.5 - float(i) / 2.0) & 1 == 0 else 0
        y[i] = float(flags)


def on_whole_numbers(a: In, tables: Int8In, shorts: Int16In, words: Int32Out, y: Out) -> None:
    for i in range(WIDTH):
        words[i] = (float_bits(a[i]) >> 12) ^ wrapped_product(tables[i] << 20, shorts[i])
    for i in range(WIDTH):
        y[i] = float_from_bits((words[WIDTH - 1 - i] & 0x7FFFFF) | 0x4B000000)


def plan(builder):
    x, found = callers_array("x", ir.Type.IN, 5 * WIDTH), {}
    a, b, c, whole, few = (builder.zeros("given", width) for width in (WIDTH, WIDTH, WIDTH, 11, WIDTH))
    for at, place in enumerate((a, b, c, whole, few)):
        builder.call(vectors.copy, 1, place.width, x + at * WIDTH, 0, place, 0)
    for rule, names in ((arithmetic, "plus minus times less greater"), (on_bits, "mixed truncated")):
        found |= zip(names.split(), builder.map_several(names.split(), rule, a, b), strict=True)
    found |= {name: builder.map(name, getattr(language, name), a) for name in ("absolute", "reciprocal", "rsqrt")}
    found |= {name: builder.map(name, getattr(language, name), a, b) for name in ("maximum", "minimum")}
    found["fma"], found["total"] = builder.map("fma", language.fma, a, b, c), builder.sum("total", units.plus, c)
    for name, table in (("halves", HALVES), ("bytes", BYTES)):
        found[name] = builder.map(name, units.times, builder.constant(name, table), 1.0)
    for rule, width in ((across_lanes, WIDTH + 1), (on_scalars, WIDTH)):
        found[rule.__name__] = builder.zeros(rule.__name__, width)
        builder.call(rule, a, b, found[rule.__name__])
    found["whole_numbers"] = builder.zeros("whole_numbers", WIDTH)
    if builder.instruction_set.soft_float:
        tables = builder.constant("bytes", BYTES), builder.constant("shorts", SHORTS, element="int16")
        words = builder.buffer("words", WIDTH, element="int32")
        builder.call(on_whole_numbers, a, *tables, words, found["whole_numbers"])

    matrix, sizes = Matrix("matrix", WEIGHTS), builder.map("sizes", language.absolute, whole)
    found["forward"], found["variances"] = builder.products(("y", "y2"), matrix, whole, sizes)
    rows = builder.map("rows", units.times, builder.constant("signs", [[1] * WIDTH, [-1] * WIDTH]), few)
    slopes, curvatures = builder.products(("y", "y2"), matrix, rows, rows, backward=True)
    found["backward"], found["curvatures"] = slopes.row(1), curvatures.row(1)

    y, variance = (callers_array(name, ir.Type.OUT, len(found) * ROOM) for name in ("mean", "variance"))
    for at, place in enumerate(found.values()):
        builder.call(vectors.copy, 1, place.width, place, 0, y + at * ROOM, 0)
    return ENTRY_POINT(builder, "predict", [x, y, variance], rough_slopes=True), list(found)


def rows_of_operands():
    specials = [np.nan, np.inf, -np.inf, 0, 1, 3e38, 2e-38]
    for row in range(8):
        a, b, c = RNG.normal(size=(3, WIDTH)) * 10.0 ** RNG.integers(-row, row + 1, (3, WIDTH))
        b[:3] = a[:3] * [1, -1.0000002, 0.9]
        if row < len(specials):
            a[3:10], b[3:10] = specials, np.roll(specials, row)
        # The largest of each operand is such that its scale is 1.
        whole, few = RNG.integers(-32766, 32767, WIDTH), 63 * RNG.integers(-1, 2, WIDTH)
        whole[row], few[row] = 32766, -63
        yield np.float32([a, b, c, whole, few])


def check(found, in_fixed_point, a, b, c, whole, few):
    def agree(name, wanted, rtol=0.0, atol=0.0):
        np.testing.assert_allclose(found[name][: len(wanted)], wanted, rtol, atol, err_msg=name)

    ulp, tiny, i = 1.2e-7, 1.2e-38, np.arange(WIDTH)  # x86 flushes what is smaller
    for name, wanted in (("plus", a + b), ("minus", a - b), ("times", -a * b), ("reciprocal", 1 / a)):
        agree(name, wanted, ulp, tiny)
    agree("less", a < b)
    agree("greater", np.where(a > b, a, 2))
    agree("absolute", np.abs(a))
    agree("maximum", np.where(a > b, a, b))
    agree("minimum", np.where(a < b, a, b))
    usual = (a > 1e-37) & np.isfinite(a)
    np.testing.assert_allclose(found["rsqrt"][:WIDTH][usual], a[usual].astype(float) ** -0.5, 3 * ulp)
    sure = np.isfinite(a * b)
    assert (np.abs(found["fma"][:WIDTH] - (a * b.astype(float) + c)) <= 2 * ulp * (np.abs(a * b) + np.abs(c)))[
        sure
    ].all()
    assert np.isnan(found["fma"][:WIDTH][np.isnan(a * b)]).all()
    agree("total", [c.sum(dtype=float)], atol=4 * ulp * np.abs(c).sum())
    a_bits, b_bits = a.view(np.uint32), b.view(np.uint32)
    agree("mixed", ((a_bits * np.uint32(2654435761) + 7) ^ (b_bits << 3) | 5) >> 9)
    agree("truncated", np.trunc((b_bits & 0x3FFFFFFF | 0x3F800000).view(np.float32) * np.float32(1000)))
    agree("halves", HALVES.astype(float))
    agree("bytes", BYTES)
    agree("across_lanes", [*(i.astype(np.float32) + a[0]), (a > b).any()], ulp)
    tests = a != b, a == b, (a <= b) & (i % 3 != 1), ~(a >= b) | (i < 2), np.isfinite(a) & ((5 + i) // 2 % 2 == 0)
    agree("on_scalars", sum(test << bit for bit, test in enumerate(tests)))
    if in_fixed_point:
        words = (a.view(np.int32) >> 12) ^ ((BYTES.astype(np.int32) << 20) * SHORTS)
        agree("whole_numbers", 2**23 + (words[::-1] & 0x7FFFFF))

    weights, whole = WEIGHTS.astype(float), whole[:11].astype(float)
    agree("forward", weights @ whole, 4 * ulp)
    excess = found["variances"][:WIDTH] - weights**2 @ np.abs(whole)
    one_step = (weights**2).sum(1) * np.abs(whole).sum() / 32766
    assert ((excess > -0.5 * one_step) & (excess < 1.5 * one_step)).all()
    agree("backward", -few @ weights, atol=63 * 127 / 32766 * WIDTH)
    agree("curvatures", -few @ weights**2, atol=64 * np.abs(few).sum())  # squares may be rounded to a byte


def run(device, in_fixed_point=False):
    with device as running, np.errstate(all="ignore"):
        for operands in rows_of_operands():
            results = running.predict(operands.ravel()).mean.reshape(len(NAMES), -1)
            check(dict(zip(NAMES, results, strict=True)), in_fixed_point, *operands)


NAMES = plan(PlanBuilder(INSTRUCTION_SETS["scalar"]))[1]
BUNDLE, PLAIN = mlp((5 * WIDTH, len(NAMES) * ROOM)), Method("plain")
X86 = {"avx2": {"avx2", "fma", "f16c"}, "avx512": {"avx512f", "avx512bw"}}


@pytest.fixture(autouse=True)
def predict_is_the_trial(monkeypatch):
    def entry_point(builder, name, arrays, **options):
        if name != "predict":
            return ENTRY_POINT(builder, name, arrays, **options)
        builder._steps.clear()
        return plan(builder)[0]

    monkeypatch.setattr(PlanBuilder, "entry_point", entry_point)
    monkeypatch.setattr(Planner, "predict_block", lambda planner: None)
    monkeypatch.setattr(integer_products, "ROUGH_FROM", 0)


def runs_here(name):
    features = get_host_cpu_features()
    return all(features.get(feature) for feature in X86.get(name, ()))


@pytest.mark.parametrize("name", ["host", *filter(runs_here, ["vector128", "neon", "avx2", "avx512"])])
def test_numba(name, monkeypatch):
    without_vnni = frozenset({"+avx2", "+avx512bw"} if name in X86 else ())
    chosen = host_instruction_set() if name == "host" else replace(INSTRUCTION_SETS[name], features=without_vnni)
    monkeypatch.setattr("edgemp.predictor.calls.host_instruction_set", lambda: chosen)
    run(nullcontext(Desktop(BUNDLE, PLAIN)))


@pytest.mark.parametrize("name", list(filter(runs_here, INSTRUCTION_SETS)))
def test_portable_c(name, build_header):
    header = build_header(BUNDLE, PLAIN, name)
    run(
        nullcontext(SimpleNamespace(predict=lambda x: SimpleNamespace(mean=header.predict([x])[0][0]))),
        name == "soft_float",
    )


@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("host", ""),
        ("cortex-m4f", ""),
        ("cortex-m55", ""),
        ("cortex-m0", ""),
        ("aarch64", ""),
        ("aarch64", "cortex-a76"),
    ],
)
def test_native_c(name, processor):
    """Emulated, but for the host. The Cortex-A76 has the dot-product extension."""
    target = find_target(name)
    if processor:
        flags, command = (
            [word.replace("cortex-a57", processor) for word in line] for line in (target.flags, target.run)
        )
        target = replace(target, flags=tuple(flags), run=tuple(command))
    require(*target.missing_programs())
    instruction_set = host_instruction_set().name if name == "host" else target.instruction_set
    model = as_model(Header(BUNDLE, PLAIN, instruction_set))
    run(building.running(target, model, Coverage.PREDICT_ONLY, 30), instruction_set == "soft_float")


def test_the_trial_uses_every_primitive():
    functions = ir.with_callees([plan(PlanBuilder(INSTRUCTION_SETS[name]))[0] for name in ("avx2", "soft_float")])
    used = {part.operation for each in functions for part in each.expressions() if isinstance(part, ir.Apply)}
    declared = {name for name, value in vars(language).items() if inspect.isfunction(value)}
    assert declared - used == {"inline", "apart", "lane_count", "unrolled", "vectors"}
