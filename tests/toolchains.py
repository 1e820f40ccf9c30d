"""Tests that need a program outside Python say so here."""

import os
import shutil

import pytest


def find(program):
    """The program's path, or None. Servers such as sshd live outside an ordinary user's PATH."""
    return shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


def require(*programs):
    """Skip the test unless all of `programs` are installed. In CI, fail instead."""
    missing = [program for program in programs if not find(program)]
    if missing:
        unavailable(", ".join(missing))


def unavailable(what):
    reason = f"needs {what}; run .ci/toolchains"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
