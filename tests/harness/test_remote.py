import shlex
import subprocess

import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.emit.firmware import Coverage
from edgemp.harness.remote import Board, ssh_command, target_from_macros
from tests.harness.support import toy_model
from tests.toolchains import require

X = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("address", "ending"),
    [
        ("ssh://orin", ["--", "orin"]),
        ("ssh://ada@orin.local:2222", ["-l", "ada", "-p", "2222", "--", "orin.local"]),
        ("ssh://[::1]:22/", ["-p", "22", "--", "::1"]),
    ],
)
def test_an_address_becomes_separate_arguments(address, ending):
    *command, script = ssh_command(address, "echo 'a b'")
    assert command[-len(ending) :] == ending
    assert shlex.split(script) == ["sh", "-c", "echo 'a b'"]


@pytest.mark.parametrize("rest", ["", "-oProxyCommand=x", "-a@b", "a;b", "$(a)", "a b", "a\n", "a:0", "a:70000", "a/b"])
def test_an_address_that_could_be_an_option_or_a_command_is_refused(rest):
    with pytest.raises(EdgempError, match="Cannot read the target"):
        ssh_command(f"ssh://{rest}", "true")


@pytest.mark.parametrize(
    ("triple", "flags", "instruction_set"),
    [
        ("aarch64-linux-gnu", [], "neon"),
        ("x86_64-linux-gnu", ["-march=skylake-avx512"], "avx512"),
        ("x86_64-linux-gnu", ["-march=haswell"], "avx2"),
        ("x86_64-linux-gnu", [], "vector128"),
        ("riscv64-linux-gnu", [], "scalar"),
    ],
)
def test_the_instruction_set_follows_the_boards_compiler(triple, flags, instruction_set):
    require("clang")
    macros = subprocess.check_output(["clang", "-target", triple, *flags, "-dM", "-E", "-"], input="", text=True)
    target, _ = target_from_macros("ssh://board", macros)
    assert target.instruction_set == instruction_set


@pytest.mark.parametrize(("body", "message"), [("no_such_name;", "no_such_name"), ("__builtin_trap();", "ended early")])
def test_a_failure_is_reported_and_leaves_nothing_on_the_board(ssh_board, body, message):
    running = Board(ssh_board.address).running(toy_model(body), Coverage.PREDICT_ONLY, 10)
    with pytest.raises(EdgempError, match=message), running as device:
        device.predict(X)
    assert not list(ssh_board.scratch.iterdir())


def test_the_sources_stay_only_while_they_run(ssh_board):
    with Board(ssh_board.address).running(toy_model(), Coverage.PREDICT_ONLY, 10) as device:
        assert device.predict(X).mean.tolist() == [1, 1]
        assert list(ssh_board.scratch.glob("*/toy.h"))
    assert not list(ssh_board.scratch.iterdir())


def test_a_refused_login_is_explained(ssh_board):
    ssh_board.user_key.unlink()
    with pytest.raises(EdgempError, match=r"(?s)ssh-copy-id.*Permission denied"):
        Board(ssh_board.address)
