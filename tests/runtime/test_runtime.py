"""The hand-written C that runs on devices. To fuzz for longer, set EDGEMP_FUZZ_RUNS."""

import os
import subprocess
from pathlib import Path

import pytest

from edgemp.emit.firmware import Coverage, harness_files
from edgemp.harness import frames
from edgemp.harness.link import VERSION, Command
from tests.harness.support import toy_model
from tests.toolchains import require

SOURCES = ["edgemp_frame.c", "edgemp_harness.c"]
STRICT = ["-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic", "-Wdouble-promotion", "-Wshadow", "-Werror"]


def write_harness(folder, coverage):
    for name, content in harness_files([toy_model()], coverage).items():
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("coverage", Coverage)
@pytest.mark.parametrize("compiler", ["gcc", "clang", "arm-none-eabi-gcc"])
def test_it_compiles_without_a_warning(tmp_path, compiler, coverage):
    require(compiler)
    write_harness(tmp_path, coverage)
    subprocess.run([compiler, *STRICT, "-include", "edgemp_cycles.h", "-c", *SOURCES], cwd=tmp_path, check=True)


@pytest.mark.parametrize("coverage", [Coverage.PREDICT_ONLY, Coverage.WITH_INPUT_COVARIANCE])
def test_no_stream_of_bytes_breaks_or_jams_it(tmp_path, coverage):
    require("clang")
    write_harness(tmp_path, coverage)
    sanitizers = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    driver = Path(__file__).with_name("fuzz_harness.c")
    subprocess.run(["clang", "-O1", "-g", "-I.", *sanitizers, driver, *SOURCES, "-o", "fuzz"], cwd=tmp_path, check=True)

    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for command in Command:
        for floats in (0, 2, 6):
            request = bytes([VERSION, command, 0, 0, 2, 0, 0, 0]) + bytes(4 * floats)
            (corpus / f"{command}-{floats}-raw").write_bytes(frames.encode(request))
            (corpus / f"{command}-{floats}-framed").write_bytes(bytes([len(request) // 4]) + request)
    runs = os.environ.get("EDGEMP_FUZZ_RUNS", "20000")
    command = ["./fuzz", "-seed=1", f"-runs={runs}", "-max_len=256", "-detect_leaks=0", "corpus"]
    fuzzed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert fuzzed.returncode == 0, fuzzed.stderr[-3000:]
