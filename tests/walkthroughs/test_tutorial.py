import re

import edgemp
from tests import toolchains
from tests.snippets import ROOT, run_shell, snippets

PAGE = ROOT / "docs" / "tutorial.md"


def without_figures(text):
    return re.sub(r"-?\d[\d,]*(\.\d+)?", "N", " ".join(text.split()))


def test_its_commands_print_what_it_shows(tmp_path):
    toolchains.require("cc", "arm-none-eabi-gcc", "qemu-system-arm")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = "".join(run_shell(commands, tmp_path) for _, commands in snippets(PAGE))
    shown = re.findall(r"^```text\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    for line in "".join(shown).splitlines():
        assert without_figures(line) in without_figures(printed)
    assert edgemp.load(tmp_path / "out" / "pendulum.emp").output_names == ("acceleration",)
    assert re.findall(r"^status \d+", printed, re.MULTILINE) == re.findall(r"status \d+", shown[-1])
