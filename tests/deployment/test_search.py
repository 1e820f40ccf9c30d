"""The choice among candidates, on made-up costs and errors, so that nothing is compiled."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import edgemp
from edgemp.deployment import Budget, Search, search
from edgemp.deployment.candidates import Errors
from edgemp.harness.benchmark import Measurement
from edgemp.harness.building import DoesNotFitError
from edgemp.harness.device import INSTRUCTIONS, NANOSECONDS, Memory
from edgemp.harness.timing import Deadline, Timing
from edgemp.report import deployment as report
from edgemp.report.deployment_html import deployment_page
from edgemp.trust.outputs import Outputs
from edgemp.trust.results import AuditReport, Evidence
from tests import toolchains
from tests.trust import bundles

ROWS = bundles.rows(50)
TIMES = {"plain": 50, "diagonal": 100, "adjoint": 200, "skew": 400}
ERRORS = {"plain": 0, "diagonal": 0.04, "adjoint": 0.02, "skew": 0.01}
FLASH = {"float32": 4000, "float16": 2000, "int8": 1000}
SLOWDOWN = {"float32": 1, "float16": 1.25, "int8": 0.75}
LATER_STEPS = 10
"""What they add to the time and the flash."""


@pytest.fixture
def deploy(monkeypatch):
    toolchains.require("cc")

    def run(bundle=None, rounding=0.005, largest=4010, agrees=True, deadline=None, pause=0, **budget):
        refined = []

        def measure(bundle, target, method, deadline):
            precision, extra = bundle.network.precision, LATER_STEPS * (bundle.name == "guarded")
            if FLASH[precision] + extra > largest:
                raise DoesNotFitError("The model does not fit.")
            time = int(TIMES[method.name] * SLOWDOWN[precision]) + extra
            memory = Memory(900, FLASH[precision] + extra, 100, predict_workspace=300)
            return Measurement(
                Timing(time - 1, time, time + pause, 1), memory, NANOSECONDS if pause else INSTRUCTIONS, None
            )

        def judge(bundle, method):
            median = ERRORS[method] + rounding * (bundle.network.precision == "int8")
            return Errors(median, 3 * median, 0, median <= 0.05)

        def refiner(bundle, *_, **__):
            refined.append(bundle.network.precision)
            return SimpleNamespace(run=lambda _: bundle)

        def verify(bundle, target, methods):
            verdicts = {methods[0]: SimpleNamespace(checks=[], unchecked=[])}
            return SimpleNamespace(passed=agrees, target=target, emulated=True, rows=1, methods=verdicts)

        monkeypatch.setattr(search, "measure", measure)
        monkeypatch.setattr(search, "judge_for", lambda *_: judge)
        monkeypatch.setattr(search, "Refiner", refiner)
        monkeypatch.setattr(search, "fit_guard", lambda bundle, *_: replace(bundle, name="guarded"))
        monkeypatch.setattr(search.harness, "verify", verify)
        monkeypatch.setattr(
            search.Auditor, "run", lambda it, _: (AuditReport(True, 1, []), Evidence(Outputs.of(it.bundle)))
        )
        limits = Budget(deadline and Deadline(deadline, None), **budget)
        return Search(bundle or bundles.healthy(), ROWS, None, "host", limits).run(), refined

    return run


@pytest.mark.parametrize(
    ("options", "kept", "refined"),
    [
        ({}, "skew in float32", ["float32", "int8"]),
        ({"rounding": 0.001}, "skew in int8", ["float32", "int8"]),
        ({"flash": 3000}, "skew in float16", ["float16", "int8"]),
        ({"largest": 1500}, "skew in int8", ["int8"]),
        ({"deadline": 350}, "skew in int8", ["float32", "int8"]),
        ({"deadline": 205, "rounding": 0.03}, "diagonal in float32", ["float32", "int8"]),
        ({"flash": 4005}, "skew in float16", ["float32", "float16", "int8"]),
    ],
)
def test_the_most_accurate_final_build_that_fits_is_kept(deploy, options, kept, refined):
    result, tried = deploy(**options)
    assert (result.passed, str(result.best), tried) == (True, kept, refined)
    assert result.best.bundle.name == "guarded"
    assert len(result.candidates) + len(result.skipped) == 9


@pytest.mark.parametrize(
    ("options", "verdict", "remedy"),
    [
        ({"flash": 500}, "Nothing fits the budget. The nearest is diagonal in int8", "would fit with --flash 1010"),
        ({"deadline": 100, "rounding": 0.02}, "diagonal in int8, is outside", "would fit with --deadline 110"),
        ({"deadline": 1000, "pause": 9000}, "Nothing fits the budget", "interrupted by the operating system"),
        ({"deadline": 50, "pause": 1}, "Nothing fits the budget", "would fit with --deadline 86ns"),
        ({"largest": 10}, "too large for host", "A smaller network"),
        ({"agrees": False}, "does not compute what the reference does", "compiler"),
    ],
)
def test_a_failure_says_what_came_nearest_and_what_would_help(deploy, options, verdict, remedy):
    result, _ = deploy(**options)
    page = deployment_page(result, ["edgemp freeze '<b>'"])
    assert not result.passed
    assert verdict in report.verdict(result)
    assert remedy in page.partition("Candidates")[0]
    assert "<b>'" not in page


@pytest.mark.parametrize(("ram", "used"), [(1000, 1000), (999, 400)])
def test_linearize_is_left_out_only_to_fit_the_ram(deploy, ram, used):
    result, _ = deploy(ram=ram)
    assert (result.passed, result.best.cost.used["ram"]) == (True, used)
    assert result.header("net").startswith("#ifndef NET_PREDICT_ONLY\n#define NET_PREDICT_ONLY") == (used == 400)


def test_a_bundle_keeps_the_steps_that_it_has_been_through(deploy):
    result, refined = deploy(edgemp.quantize(bundles.healthy(), ROWS, "float16"))
    assert (str(result.best), refined, len(result.candidates)) == ("skew in float16", ["float16"], 3)
    assert any("has been through quantize" in note for note in report.notes(result))
