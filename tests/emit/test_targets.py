import shutil

import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.emit.targets import find_target, shipped_names
from edgemp.harness.building import is_ready, running
from tests.harness.support import EMULATED, ready_target, toy_model

MINIMAL = 'description = "x"\ninstruction_set = "scalar"\ncompiler = "cc"\nrun = "{image}"\n'


def test_the_tests_cover_every_shipped_target():
    assert shipped_names() == sorted([*EMULATED, "host"])


def test_a_copy_of_a_target_works_from_any_folder(tmp_path):
    folder = shutil.copytree(ready_target("cortex-m4f").folder, tmp_path / "my board; $(x)")
    with running(find_target(folder), toy_model()) as device:
        assert device.predict(np.array([1, 2], np.float32)).mean.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["cortex-m4", "common", "", "a\0b"])
def test_an_unknown_target_is_refused(name):
    with pytest.raises(EdgempError):
        find_target(name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("= 3", "line 1"),
        ('description = "x"', "lacks instruction_set, compiler, run"),
        (MINIMAL + "flag = '-O2'", "no setting 'flag'"),
        (MINIMAL + "flags = ['-O2']", "flags must be a string"),
        (MINIMAL + "sources = 'port.c'", "sources must be a list"),
        (MINIMAL + "flags = '\"'", "quotation"),
    ],
)
def test_a_faulty_description_is_explained(tmp_path, text, message):
    (tmp_path / "target.toml").write_text(text)
    with pytest.raises(EdgempError, match=message):
        find_target(tmp_path)


def test_missing_programs_come_with_the_install_line(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    target = find_target("cortex-m4f")
    assert not is_ready(target)
    with pytest.raises(EdgempError, match=r"arm-none-eabi-gcc and qemu-system-arm.*apt-get install gcc-arm-none-eabi"):
        target.require_programs()
