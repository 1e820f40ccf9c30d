import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from edgemp.methods import METHODS
from tests.harness.support import ready_target
from tests.networks import mlp


@pytest.fixture
def edgemp(tmp_path):
    """Runs the command in a folder that holds net.emp."""
    mlp().save(tmp_path / "net.emp")

    def run(*arguments, status=0):
        done = subprocess.run(
            [sys.executable, "-m", "edgemp", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return done

    return run


def test_verify_prints_json_for_the_users_rows(edgemp, tmp_path):
    np.savetxt(tmp_path / "x.csv", np.eye(3, 5), delimiter=",")
    report = json.loads(edgemp("verify", "net.emp", "--method", "skew", "--inputs", "x.csv", "--json").stdout)
    assert (report["target"], report["passed"], report["rows"], list(report["methods"])) == ("numba", True, 3, ["skew"])


def test_a_failed_verify_names_the_check_and_exits_with_1(edgemp, tmp_path):
    replace(mlp(), test_outputs=mlp().test_outputs + 1).save(tmp_path / "net.emp")
    output = edgemp("verify", "net.emp", "--method", "plain", status=1).stdout
    assert re.search(r"plain, source model: row \d+, element \d+ is .* but should be", output)


def test_bench_prints_json_with_budgets_and_the_desktop(edgemp):
    ready_target("cortex-m4f")
    report = json.loads(edgemp("bench", "net.emp", "--target", "cortex-m4f", "--json", "--deadline", "1e6").stdout)
    assert (report["unit"], report["emulated"], report["passed"]) == ("instructions", True, True)
    assert "arm-none-eabi-gcc" in report["compiler"]
    assert "-mcpu=cortex-m4" in report["flags"]
    assert tuple(report["methods"]) == tuple(report["desktop"]) == tuple(METHODS)
    for figures in (*report["methods"].values(), *report["desktop"].values()):
        assert figures["median"] <= figures["p99"] <= figures["max"]
    network = mlp().network
    for figures in report["methods"].values():
        assert figures["median"] > network.multiply_adds
        assert figures["flash_bytes"] > 4 * network.parameter_count
        assert figures["workspace_bytes"] > figures["predict_only_workspace_bytes"] > 0


def test_a_missed_deadline_exits_with_1(edgemp):
    ready_target("host")
    output = edgemp("bench", "net.emp", "--target", "host", "--method", "skew", "--deadline", "1ns", status=1).stdout
    assert re.findall(r"^ (\w+) .* missed", output, re.MULTILINE) == ["skew", "mc", "plain"]
    assert "FAILED: the worst case of skew" in output


def test_a_time_is_no_deadline_for_an_instruction_count(edgemp):
    ready_target("cortex-m4f")
    error = edgemp("bench", "net.emp", "--target", "cortex-m4f", "--deadline", "1ms", status=2).stderr
    assert "counts instructions" in error


def test_emit_reports_budgets_from_the_image(edgemp, tmp_path):
    ready_target("cortex-m4f")
    output = edgemp("emit", "net.emp", "-o", "out", "--target", "cortex-m4f").stdout
    assert re.search(r"skew( +[\d,]+){5}", output)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["net.h"]


def test_emit_takes_its_flags_and_mentions_targets(edgemp, tmp_path):
    flags = ["--name", "quick", "--method", "mc", "--samples", "64", "--project", "library", "--external-weights"]
    assert "--target" in edgemp("emit", "net.emp", "-o", "out", *flags).stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"quick.h", "quick.c", "quick.weights"}
    assert "mc, 64 samples" in (tmp_path / "out" / "quick.h").read_text()


def test_without_tools_emit_still_writes_and_targets_gives_install_lines(edgemp, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install gcc-arm" in edgemp("emit", "net.emp", "-o", "out", "--target", "cortex-m55").stderr
    assert (tmp_path / "out" / "net.h").is_file()
    output = edgemp("targets").stdout
    assert re.search(r"numba +yes(?s:.*)cortex-m4f +no", output)
    assert "sudo apt-get install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm\n" in output


def test_methods_that_fit_are_timed_beside_those_that_do_not(edgemp, tmp_path):
    folder = shutil.copytree(ready_target("cortex-m0").folder, tmp_path / "small")
    script = folder / "memory.ld"
    script.write_text(script.read_text().replace("256K", "8K"))
    report = json.loads(edgemp("bench", "net.emp", "--target", "small", "--method", "skew", "--json", status=1).stdout)
    assert "bytes more FLASH" in report["too_large"]["skew"]
    assert "plain" in report["methods"]
