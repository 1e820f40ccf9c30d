import re
from pathlib import Path

import pytest

from edgemp.compiler.c.header import Header
from edgemp.methods import Method
from tests.compiler.c.support import STRICT, refusal, run
from tests.networks import calibrated, mlp

CALLER = """
#include "net.h"
#ifdef __cplusplus
extern "C"
#endif
int check(net_workspace *work) { return net_selftest(work); }
"""
OWNER = """
#include "net.h"
int check(net_workspace *work);
int main(void) { net_workspace work; return check(&work); }
"""


def write(folder, bundle, method="skew", **options):
    for name, text in zip(
        ("net.h", "net.c"), Header(bundle, Method(method), "scalar", **options).library(), strict=True
    ):
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """The library, a file that calls it, and one that only owns the workspace: each with and without PREDICT_ONLY."""
    folder = tmp_path_factory.mktemp("library")
    write(folder, mlp())
    (folder / "caller.cpp").write_text(CALLER)
    (folder / "owner.c").write_text(OWNER)
    for source in ("net.c", "caller.cpp", "owner.c"):
        run(folder, "clang", *STRICT, "-c", source, "-o", f"{Path(source).stem}.o")
        run(folder, "gcc", *STRICT, "-DNET_PREDICT_ONLY", "-c", source, "-o", f"{Path(source).stem}-small.o")
    return folder


@pytest.mark.parametrize("kind", ["", "-small"])
def test_callers_share_the_one_copy(objects, kind):
    run(objects, "gcc", f"net{kind}.o", f"caller{kind}.o", f"owner{kind}.o", "-lm")
    run(objects, "./a.out")
    assert "weights" in run(objects, "nm", f"net{kind}.o") and "weights" not in run(objects, "nm", f"caller{kind}.o")


@pytest.mark.parametrize("names", ["net-small caller owner", "net caller-small owner", "net caller owner-small"])
def test_files_that_disagree_on_predict_only_fail_to_link(objects, names):
    assert "PREDICT_ONLY" in refusal(objects, "gcc", *(f"{name}.o" for name in names.split()), "-lm")


def test_a_stale_header_does_not_compile(objects, tmp_path):
    write(tmp_path, mlp(seed=1))
    (tmp_path / "net.h").write_text((objects / "net.h").read_text())
    assert "not emitted together" in refusal(tmp_path, "gcc", "-fsyntax-only", "net.c")


@pytest.mark.parametrize(("method", "external"), [("skew", False), ("mc", True)])
def test_the_docs_list_every_misra_rule_that_cppcheck_finds_broken(tmp_path, method, external):
    write(tmp_path, calibrated(mlp((2, 8, 3, 1))), method, external_weights=external)
    checking = "cppcheck --addon=misra --enable=style --platform=unix32 -DNET_NO_ASM --output-file=found net.c"
    run(tmp_path, *checking.split())
    found = set(re.findall(r"\[misra-c2012-([\d.]+)\]", (tmp_path / "found").read_text()))
    deviations = (Path(__file__).parents[3] / "docs" / "c.md").read_text().partition("## MISRA")[2]
    listed = {rule for cell in re.findall(r"^\| ([\d., ]+) \|", deviations, re.MULTILINE) for rule in cell.split(", ")}
    assert found and found <= listed
