"""The choice among candidates, on made-up costs and errors, so that nothing is compiled."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import edgemp
from edgemp.deployment import Budget, Request, Search, search
from edgemp.deployment.candidates import Agreement
from edgemp.fitting.steps import Fitted
from edgemp.harness.benchmark import Measurement
from edgemp.harness.building import DoesNotFitError
from edgemp.harness.device import INSTRUCTIONS, NANOSECONDS, Memory
from edgemp.harness.timing import Deadline, Timing
from edgemp.report import deployment as report
from edgemp.report.html import deployment_page
from edgemp.trust.agreement import MethodScore
from edgemp.trust.auditing import screened
from edgemp.trust.outputs import Outputs
from edgemp.trust.results import AuditReport, Evidence
from edgemp.trust.rounding import RoundingError
from tests import toolchains
from tests.trust import bundles

ROWS = bundles.rows(100)
TIMES = {"plain": 50, "diagonal": 100, "adjoint": 200, "skew": 400}
ERRORS = {"plain": 0, "diagonal": 0.04, "adjoint": 0.02, "skew": 0.01}
FLASH = {"float32": 4000, "float16": 2000, "int8": 1000}
SLOWDOWN = {"float32": 1, "float16": 1.25, "int8": 0.75}
LATER_STEPS = 10
"""They add this much to the time and the flash."""


@pytest.fixture(scope="module")
def quantized():
    return {to: edgemp.quantize(bundles.healthy(), bundles.rows(500), to) for to in ("float16", "int8")}


@pytest.fixture
def deploy(monkeypatch, quantized):
    toolchains.require("cc")

    def run(bundle=None, errors=ERRORS, rounding=0.005, moved=0, largest=4010, agrees=True, pause=0, **asked):
        refined = []

        def measure(bundle, target, method, **_):
            precision, extra = bundle.network.precision, LATER_STEPS * (bundle.name == "guarded")
            if FLASH[precision] + extra > largest:
                raise DoesNotFitError("The model does not fit.")
            time = int(TIMES[method.name] * SLOWDOWN[precision]) + extra
            timing, unit = Timing(time - 1, time, time + pause, 1), NANOSECONDS if pause else INSTRUCTIONS
            return Measurement(timing, Memory(900, FLASH[precision] + extra, 100), unit, None)

        def agreement_of(build, *_):
            is_int8 = build.network.precision == "int8"
            median = errors[build.method] + rounding * is_int8
            score = MethodScore(median, 3 * median, 0, 1, 1, median <= 0.05)
            return Agreement(RoundingError(0, 0, 0, moved * is_int8), score)

        def step(step, bundle, log, _):
            if step.name == "quantize":
                return Fitted(quantized[step.to], log)
            if step.name == "refine":
                refined.append(bundle.network.precision)
            return Fitted(replace(bundle, name="guarded") if step.name == "guard" else bundle, log)

        def verify(bundle, target, methods, **_):
            verdicts = {methods[0]: SimpleNamespace(checks=[], unchecked=[], toolchain=None)}
            return SimpleNamespace(passed=agrees, target=target, emulated=True, rows=1, methods=verdicts)

        def audit(_, build, log, __):
            return AuditReport(1), Evidence(Outputs.of(build), log)

        monkeypatch.setattr(search, "measure", measure)
        monkeypatch.setattr(search, "agreement_of", agreement_of)
        monkeypatch.setattr(search, "run_step", step)
        monkeypatch.setattr(search.harness, "verify", verify)
        monkeypatch.setattr(search.Auditor, "run_on_build", audit)
        deadline = Deadline(asked.pop("deadline"), None) if "deadline" in asked else None
        request = Request("host", Budget(deadline, asked.pop("flash", None)), **asked)
        bundle = bundle or bundles.healthy()
        return Search(bundle, screened(bundle, ROWS), request).run(), refined

    return run


@pytest.mark.parametrize(
    ("options", "kept", "refined"),
    [
        ({}, "skew in float32", ["float32"]),
        ({"errors": ERRORS | {"adjoint": 0.011}, "deadline": 350}, "adjoint in float32", ["float32"]),
        ({"flash": 3000}, "skew in float16", ["float16"]),
        ({"largest": 1500}, "skew in int8", ["int8"]),
        ({"deadline": 350}, "skew in int8", ["float32", "int8"]),
        ({"deadline": 350, "moved": 0.1}, "adjoint in float32", ["float32", "int8"]),
        ({"deadline": 205, "rounding": 0.03}, "diagonal in float32", ["float32", "int8"]),
        ({"flash": 4005}, "skew in float16", ["float32", "float16"]),
        ({"method": "adjoint", "precision": "int8"}, "adjoint in int8", ["int8"]),
    ],
)
def test_the_most_accurate_final_build_that_fits_is_kept_and_the_search_then_stops(deploy, options, kept, refined):
    result, tried = deploy(**options)
    assert (result.passed, str(result.best), tried) == (True, kept, refined)
    assert (result.best.bundle.name, result.best.bundle.method) == ("guarded", kept.split()[0])


@pytest.mark.parametrize(
    ("options", "verdict", "remedy"),
    [
        ({"flash": 500}, "Nothing fits the budget. The nearest is diagonal in int8", "would fit with --flash 1010"),
        ({"deadline": 100, "rounding": 0.02}, "diagonal in int8, is too far", "would fit with --deadline 110"),
        ({"flash": 1500, "moved": 0.1}, "in int8, is too far", "would fit with --flash 2010"),
        ({"deadline": 1000, "pause": 9000}, "Nothing fits the budget", "interrupted by the operating system"),
        ({"deadline": 50, "pause": 1}, "Nothing fits the budget", "would fit with --deadline 86ns"),
        ({"largest": 10}, "Nothing could be built for host", "A smaller network"),
        ({"agrees": False}, "does not compute what the reference does", "compiler"),
    ],
)
def test_a_failure_says_what_came_nearest_and_what_would_help(deploy, options, verdict, remedy):
    result, _ = deploy(**options)
    assert not result.passed
    assert verdict in report.verdict(result)
    assert remedy in " ".join(report.remedies(result))


def test_the_page_keeps_users_text_as_text_and_draws_no_chart_of_one_point(deploy):
    result, _ = deploy(method="skew")
    page = deployment_page(result, {"<i>.csv": "0"}, ["edgemp deploy '<u>'"])
    assert all(text not in page for text in ("<i>", "<u>", "<img", "Findings", "Candidates"))
    assert all(text in page for text in ("&lt;i&gt;.csv", "&lt;u&gt;"))


def test_a_bundle_keeps_the_steps_that_it_has_been_through(deploy, quantized):
    result, refined = deploy(quantized["float16"])
    assert (str(result.best), refined, len(result.candidates)) == ("skew in float16", ["float16"], 3)
    assert any("has been through quantize" in note for note in report.notes(result))
