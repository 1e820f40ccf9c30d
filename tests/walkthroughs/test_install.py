"""Install as a user would, into a new environment without PyTorch. pip fetches the dependencies."""

import subprocess
import sys
import venv

import pytest

from tests import toolchains
from tests.deployment.policy import write_policy
from tests.snippets import ROOT, run_shell


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def install(programs, *arguments):
    pip("--python", programs / "python", "install", "--no-compile", *arguments)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of an environment that has edgemp's wheel."""
    toolchains.require("cc", "arm-none-eabi-gcc", "qemu-system-arm")
    folder = tmp_path_factory.mktemp("install")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    venv.create(folder / "environment", symlinks=True)
    install(folder / "environment" / "bin", *folder.glob("edgemp-*.whl"))
    return folder / "environment" / "bin"


@pytest.fixture(autouse=True)
def checkout_out_of_reach(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def check_deploy(programs, folder):
    assert run_shell("python -c 'import edgemp; print(edgemp.__file__)'", folder, programs).startswith(
        str(programs.parent)
    )
    write_policy(folder)
    printed = run_shell(f"sh '{ROOT}/examples/policy_to_chip/run.sh' policy.onnx x.npy", folder, programs)
    assert "Yes: plain in float32" in printed
    assert b"control_step" in (folder / "chip" / "control_step.o").read_bytes()


def test_the_wheel_runs_the_demo_and_deploy(programs, tmp_path):
    printed = run_shell("edgemp demo", tmp_path, programs)
    assert "PyTorch is not installed" in printed
    assert "PASSED: the C header" in printed
    assert (tmp_path / "edgemp-demo" / "uncertainty.png").is_file()
    check_deploy(programs, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_a_git_url_runs_deploy(programs, tmp_path):
    """This sees only what is committed."""
    toolchains.require("git")
    install(programs, "--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}")
    check_deploy(programs, tmp_path)
