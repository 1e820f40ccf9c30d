import os
import pty
import re
import subprocess
import tty
from pathlib import Path

import numpy as np
import pytest

from edgemp import EdgempError, harness, reference
from edgemp.emit.projects import emission
from edgemp.emit.targets import find_target
from edgemp.harness.processes import child
from edgemp.methods import METHODS, Method
from tests.networks import mlp
from tests.toolchains import require

BUNDLE = mlp(name="policy")
CORE = Path(__file__).with_name("arduino")
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL).stdout


def assert_prints_the_first_prediction(output):
    printed = np.array(re.findall(rb"(\S+) \+- (\S+)", output), float)
    expected = reference.expected(BUNDLE, BUNDLE.test_inputs[:1], Method())
    np.testing.assert_allclose(printed.T, [expected.mean[0], np.sqrt(expected.variance[0])], atol=1e-3)


@pytest.mark.parametrize("external", [False, True])
def test_the_cmake_project_builds_and_runs(tmp_path, external):
    require("cmake", "make", "cc")
    emission(BUNDLE, "skew", find_target("host"), "cmake", not external, external_weights=external).write(tmp_path)
    run(tmp_path, "cmake", "-B", "build", "-DPOLICY_PREDICT_ONLY=ON" if external else "-DPOLICY_PREDICT_ONLY=OFF")
    run(tmp_path, "cmake", "--build", "build")
    assert (tmp_path / "build" / "libpolicy.a").is_file()
    assert b"100% tests passed" in run(tmp_path / "build", "ctest")
    assert_prints_the_first_prediction(run(tmp_path, "build/policy_example"))


@pytest.mark.parametrize(("project", "own"), [("cmake", "CMakeLists.txt"), ("library", "policy.c")])
def test_emitting_again_is_allowed_but_not_over_the_users_own_project(tmp_path, project, own):
    emitted = emission(BUNDLE, "plain", None, project)
    assert emitted.write(tmp_path) == emitted.write(tmp_path)
    (tmp_path / own).write_text("project(robot)")
    with pytest.raises(EdgempError, match="another project"):
        emitted.write(tmp_path)
    assert (tmp_path / own).read_text() == "project(robot)"


def test_two_cmake_projects_join_a_larger_one(tmp_path):
    require("cmake", "make", "cc")
    for name in ("policy", "test"):  # CMake reserves the second for itself
        emission(mlp(name=name), "plain", None, "cmake", harness=False).write(tmp_path / name)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.13)
        project(robot C)
        add_subdirectory(policy)
        add_subdirectory(test)
        add_executable(robot robot.c)
        target_link_libraries(robot edgemp::policy_library edgemp::test)
    """)
    (tmp_path / "robot.c").write_text("""
        #include <policy.h>
        #include <test.h>
        policy_workspace first;
        test_workspace second;
        int main(void) { return policy_selftest(&first) + test_selftest(&second); }
    """)
    run(tmp_path, "cmake", "-B", "build", "-DBUILD_SHARED_LIBS=ON", "-DPOLICY_PREDICT_ONLY=ON")
    run(tmp_path, "cmake", "--build", "build")
    assert [path.name for path in tmp_path.glob("build/*/lib*")] == ["libpolicy.so"]
    assert subprocess.run([tmp_path / "build" / "robot"]).returncode == 0


@pytest.fixture
def library(tmp_path):
    emission(BUNDLE, None, None, "arduino", harness=False).write(tmp_path)
    return tmp_path


def compile_sketch(library, name, c, cpp, *flags):
    """As Arduino does: the sketch as C++, the C files beside it as C, and the library's src on the include path."""
    sketch = library / "examples" / name
    flags = [*flags, *WARNINGS, f"-I{CORE}", f"-I{library / 'src'}", "-c"]
    run(sketch, cpp, *flags, "-std=gnu++11", "-x", "c++", f"{name}.ino")
    for source in sketch.glob("*.c"):
        run(sketch, c, *flags, "-std=gnu11", source)
    return list(sketch.glob("*.o"))


def build_sketch(library, name):
    require("gcc", "g++")
    run(library, "g++", *compile_sketch(library, name, "gcc", "g++"), CORE / "core.cpp", "-o", name)
    return str(library / name)


def test_the_arduino_library_has_the_required_properties(library):
    properties = dict(line.split("=") for line in (library / "library.properties").read_text().splitlines())
    assert properties.keys() >= {"name", "version", "author", "maintainer", "sentence", "paragraph", "url"}
    assert (library / "src" / properties["includes"]).is_file()


def test_the_example_sketch_runs(library):
    output = run(library, build_sketch(library, "Predict"))
    assert output.startswith(b"The self-test passed.")
    assert_prints_the_first_prediction(output)


def test_the_harness_sketch_verifies_every_method(library):
    board, port = pty.openpty()
    tty.setraw(port)
    try:
        with child([build_sketch(library, "Harness")], None, stdin=board, stdout=board):
            result = harness.verify(BUNDLE, f"serial:{os.ttyname(port)}")
    finally:
        os.close(board)
        os.close(port)
    assert result.passed
    assert tuple(result.methods) == tuple(METHODS)


@pytest.mark.parametrize("processor", ["cortex-m4", "cortex-m0plus"])
@pytest.mark.parametrize("sketch", ["Predict", "Harness"])
def test_the_sketches_compile_for_arm(tmp_path, sketch, processor):
    require("arm-none-eabi-gcc", "arm-none-eabi-g++")
    emission(BUNDLE, "diagonal", None, "arduino", harness=False).write(tmp_path)
    assert compile_sketch(tmp_path, sketch, "arm-none-eabi-gcc", "arm-none-eabi-g++", f"-mcpu={processor}", "-Os")


def test_the_sketches_bring_in_tinyusb_where_the_core_has_it(tmp_path):
    require("g++")
    emission(BUNDLE, "plain", None, "arduino").write(tmp_path)
    for sketch in tmp_path.glob("examples/*/*.ino"):
        needed = run(tmp_path, "g++", "-DUSE_TINYUSB", "-M", "-MG", "-x", "c++", sketch)
        assert b"Adafruit_TinyUSB.h" in needed


@pytest.mark.parametrize(
    ("project", "with_harness", "external"), [("library", True, False), (None, True, True), ("arduino", False, True)]
)
def test_projects_that_cannot_work_are_refused(project, with_harness, external):
    with pytest.raises(EdgempError, match="weights"):
        emission(BUNDLE, None, None, project, with_harness, external_weights=external)


def test_a_long_name_still_gives_each_method_its_own_header():
    emitted = emission(mlp(name="n" * 200), None, find_target("cortex-m0"), None, harness=True)
    assert len({header.prefix for header in emitted.headers}) == len(METHODS)
