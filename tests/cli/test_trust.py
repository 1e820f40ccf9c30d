import base64
import inspect
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import edgemp
from edgemp import cli
from edgemp.cli import audit, steps
from tests.trust import bundles

INPUTS = bundles.rows(300)
NAMES = ("<b>$left$ & [red]", "右")
QUICK = ("--inputs", "x.npy", "--masks", bundles.QUICK_MASKS)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in a folder that holds x.npy, y.csv and model.emp. Returns the exit status and both streams."""
    monkeypatch.chdir(tmp_path)
    bundle = bundles.healthy(output_names=NAMES)
    bundle.save("model.emp")
    np.save("x.npy", INPUTS)
    truth = bundles.observed(bundle, INPUTS, 3, 0.2)
    np.savetxt("y.csv", truth[:, ::-1], delimiter=",", header=",".join(NAMES[::-1]), comments="", encoding="utf-8")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["edgemp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", ["audit", "quantize", "refine", "guard", "calibrate"])
def test_every_keyword_has_a_flag_with_its_default(name):
    keywords, flags = (
        inspect.signature(getattr(owner, name)).parameters for owner in (edgemp, audit if name == "audit" else steps)
    )
    for keyword in list(keywords)[1:]:
        assert flags[keyword].default == keywords[keyword].default


def test_audit_prints_json_and_writes_a_self_contained_page(run):
    status, output, _ = run("audit", "model.emp", *QUICK, "--truth", "y.csv", "--json", "--html", "report.html")
    document, page = json.loads(output), Path("report.html").read_text(encoding="utf-8")
    assert status == 0
    assert document["methods"]["skew"]["median_error"] < document["methods"]["skew"]["p95_error"] < 0.2
    assert [finding["kind"] for finding in document["findings"]] == ["poor_coverage"]
    assert NAMES[0] in document["findings"][0]["message"]

    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 4 + 2
    assert all(base64.b64decode(source.removeprefix("data:image/png;base64,"))[1:4] == b"PNG" for source in sources)
    assert NAMES[0] not in page
    assert "&lt;b&gt;$left$ &amp; [red]" in page


def test_audit_exits_1_when_the_default_is_outside_tolerance(run):
    bundles.two_saturating_layers().save("model.emp")
    status, output, _ = run("audit", "model.emp", *QUICK, "--input-variance", "4,4,4")
    assert status == 1
    assert "disagrees_with_mc" in output
    assert "Recommended: mc with" in output


def test_audit_says_when_its_masks_are_too_few_to_choose_by(run):
    assert "So few masks" in " ".join(run("audit", "model.emp", *QUICK)[1].split())


def test_audit_exits_1_without_any_uncertainty(run):
    bundles.two_saturating_layers().save("model.emp")
    status, output, _ = run("audit", "model.emp", *QUICK, "--html", "report.html")
    assert status == 1
    assert "no_uncertainty" in output
    assert "no_uncertainty" in Path("report.html").read_text(encoding="utf-8")


def test_calibrate_writes_the_bundle_and_reports_before_and_after(run):
    status, output, _ = run("calibrate", "model.emp", "--inputs", "x.npy", "--truth", "y.csv", "-o", "new.emp")
    expected = edgemp.calibrate(edgemp.load("model.emp"), INPUTS, bundles.observed(bundles.healthy(), INPUTS, 3, 0.2))
    assert status == 0
    assert edgemp.load("new.emp").sha256 == expected.sha256
    assert all(text in output for text in ("60 held-out rows", "before", "after", "[red]"))


@pytest.mark.parametrize("columns", [1, 2])
def test_a_heads_column_is_optional_in_a_file(run, columns):
    bundles.with_variance_head().save("model.emp")
    np.save("y.npy", INPUTS[:, :columns])
    options = ("--variance-output", 1, "--noise-variance", 0.25, "--coverage", 0.8)
    status, *_ = run("calibrate", "model.emp", "--inputs", "x.npy", "--truth", "y.npy", "-o", "new.emp", *options)
    calibration = edgemp.load("new.emp").calibration
    assert (status, calibration.variance_heads, calibration.coverage) == (0, ((0, 1),), 0.8)
    assert calibration.fits["skew"].noise_variance[0] == 0.25


def test_heads_may_be_listed_with_commas(run):
    options = ("--truth", "y.csv", "-o", "new.emp", "--variance-output", "0,1")
    assert "names 2 of the 2 outputs" in run("calibrate", "model.emp", "--inputs", "x.npy", *options)[2]


def test_bad_input_exits_2_and_writes_nothing(run):
    status, output, errors = run("calibrate", "model.emp", "--inputs", "x.npy", "--truth", "x.npy", "-o", "new.emp")
    assert (status, output) == (2, "")
    assert "x.npy" in errors
    assert not Path("new.emp").exists()


def test_the_short_audit_gives_the_error_and_the_findings(capsys):
    audit.print_short_audit(bundles.proportional(), np.abs(INPUTS))
    output = capsys.readouterr().out
    assert re.search(r"skew is off by [0-3]\.\d% \(median\)", output)
    assert "variance_follows_output" in output


def test_quantize_says_the_size_and_what_moved(run):
    status, out, _ = run("quantize", "model.emp", "--inputs", "x.npy", "-o", "small.emp")
    assert status == 0
    assert re.search(r"(?s)bytes with int8 weights.*mean's RMS error.* \d\.\d+%.*skew's std.*without an FPU", out)
    assert edgemp.load("small.emp").sha256 == edgemp.quantize(edgemp.load("model.emp"), INPUTS).sha256
    assert "int8 weights" in run("inspect", "small.emp")[1]


def test_compare_fails_only_a_bundle_that_the_truth_shows_to_be_worse(run):
    bundles.healthy(last_bias=(3, 0), output_names=NAMES).save("new.emp")
    logs = ("--inputs", "x.npy", "--truth", "y.csv")
    status, output, _ = run("compare", "model.emp", "new.emp", *logs)
    assert status == 1 and f"RMSE of {NAMES[0]} rose" in output
    status, output, _ = run("compare", "new.emp", "model.emp", *logs, "--json")
    assert status == 0 and json.loads(output)["passed"]
    assert json.loads(output)["outputs"][NAMES[0]]["mean_change"] == pytest.approx(3)
    status, output, _ = run("compare", "model.emp", "new.emp", *logs[:2])
    assert status == 0 and "PASSED" not in output
