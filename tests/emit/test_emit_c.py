import re
from dataclasses import replace

import pytest

import edgemp
from edgemp.compiler.instruction_sets import host_instruction_set
from tests.networks import mlp


def test_one_header_is_written_and_the_same_bundle_gives_the_same_bytes(tmp_path):
    path = edgemp.emit_c(mlp(name="policy"), tmp_path / "new" / "folder")
    assert list(path.parent.iterdir()) == [tmp_path / "new" / "folder" / "policy.h"] == [path]
    assert '#define POLICY_METHOD "skew"' in path.read_text()
    assert edgemp.emit_c(mlp(name="policy"), str(tmp_path)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("target", "instruction_set"),
    [
        ("generic", "avx512 or avx2 or vector128 or scalar"),
        ("cortex-m4f", "scalar"),
        ("cortex-m55", "helium"),
        ("aarch64", "neon"),
        ("host", None),
    ],
)
def test_the_target_picks_the_instruction_set_and_needs_no_tools(tmp_path, monkeypatch, target, instruction_set):
    monkeypatch.setenv("PATH", "")
    text = edgemp.emit_c(mlp(), tmp_path, method="diagonal", target=target).read_text()
    assert f"Instruction set:  {instruction_set or host_instruction_set().name}\n" in text


def test_the_bundles_method_is_the_default(tmp_path):
    assert '#define NET_METHOD "plain"' in edgemp.emit_c(replace(mlp(), method="plain"), tmp_path).read_text()


def test_a_name_and_samples_can_be_given(tmp_path):
    path = edgemp.emit_c(mlp(), tmp_path, "mc", "cortex-m4f", name="slow-one", samples=200)
    assert path.name == "slow_one.h"
    assert "mc, 200 samples" in path.read_text() and "slow_one_predict(" in path.read_text()


def test_the_build_string_tells_apart_whatever_may_compute_differently(tmp_path, monkeypatch):
    def build(bundle=None, **options):
        options = {"method": "mc", "target": "cortex-m4f"} | options
        text = edgemp.emit_c(bundle or mlp((2, 3, 1)), tmp_path, **options).read_text()
        return re.search(r'#define NET_BUILD "(.*)"', text)[1]

    changes = [{"method": "plain"}, {"samples": 31}, {"target": "cortex-m7"}, {"predict_only": True}]
    builds = [build(), build(mlp((2, 3, 1), seed=1)), build(external_weights=True), *(build(**c) for c in changes)]
    assert build() == builds[0]
    monkeypatch.setattr("edgemp.compiler.c.header.VERSION", "9.9.9")
    assert len({*builds, build()}) == len(builds) + 1


def test_too_few_samples_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="drop nothing") as said:
        edgemp.emit_c(mlp(rate=1e-5), tmp_path, "mc", "cortex-m4f")
    assert said[0].filename == __file__


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    assert edgemp.emit_c(mlp(name="../a */ b"), tmp_path).parent == tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "quick"}, "no method 'quick'"),
        ({"target": "numba"}, "Choose generic, aarch64"),
        ({"target": None}, "Choose generic, aarch64"),
        ({"bundle": "policy.emp"}, "edgemp.load"),
        ({"name": ""}, "name must be"),
        ({"samples": 1}, "samples must be"),
        ({"folder": None}, "folder"),
        ({"folder": __file__}, "Cannot write"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, arguments, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.emit_c(**{"bundle": mlp(), "folder": tmp_path} | arguments)


def test_an_unknown_instruction_set_is_explained(tmp_path):
    (tmp_path / "target.toml").write_text('description = "x"\ninstruction_set = "sve"\ncompiler = "cc"\nrun = "x"')
    with pytest.raises(edgemp.EdgempError, match=r"'sve'.*neon"):
        edgemp.emit_c(mlp(), tmp_path, target=tmp_path)
