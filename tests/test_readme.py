import re

from tests import toolchains
from tests.snippets import ROOT, run_shell, snippets

SET_UP_LINE = re.compile(r"^(make|pip|git clone) .*$", re.MULTILINE)


def test_every_snippet_runs_in_order(tmp_path, monkeypatch):
    toolchains.require("cc", "arm-none-eabi-gcc", "qemu-system-arm")
    monkeypatch.chdir(tmp_path)
    found = snippets(ROOT / "README.md")
    assert {language for language, _ in found} == {"python", "sh"}
    variables = {"__name__": "__main__"}
    for language, code in found:
        if language == "python":
            exec(code, variables)
        else:
            run_shell(SET_UP_LINE.sub("", code), tmp_path)
