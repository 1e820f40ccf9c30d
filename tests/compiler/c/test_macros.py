"""What a user's macros and compiler change in a header."""

import platform
import re
from dataclasses import replace

import pytest

from edgemp.compiler.c.header import GENERIC, Header
from edgemp.fitting.quantization.layers import Quantizer
from edgemp.methods import Method
from tests.compiler.c.support import M4F, STRICT, refusal, run
from tests.networks import mlp

BUNDLE = mlp((16, 32, 32, 4))
SELFTEST = '#include "net.h"\nnet_workspace work;\nint main(void) { return net_selftest(&work); }\n'


@pytest.fixture(scope="module")
def header():
    return Header(BUNDLE, Method("diagonal"), GENERIC)


@pytest.fixture
def folder(tmp_path, header):
    (tmp_path / "net.h").write_text(header.text)
    (tmp_path / "main.c").write_text(SELFTEST)
    return tmp_path


def sections(folder, *flags):
    run(folder, *M4F, *flags, "-c", "main.c")
    listed = re.findall(r"^(\.\S+) +(\d+)", run(folder, "arm-none-eabi-size", "-A", "main.o"), re.MULTILINE)
    return {name: int(size) for name, size in listed if int(size)}


@pytest.mark.parametrize(
    ("flag", "section"),
    [('-DNET_WEIGHTS_ATTRIBUTE=__attribute__((section(".qspi")))', ".qspi"), ("-D__IMXRT1062__", ".progmem")],
)
def test_every_table_goes_where_it_is_sent(folder, header, flag, section):
    found = sections(folder, flag)
    assert found[section] > 4 * BUNDLE.network.parameter_count
    assert ".rodata" not in found
    assert found[".bss"] == header.workspace_bytes


def test_predict_only_needs_two_layers_of_workspace_and_has_no_linearize(folder, header):
    assert sections(folder, "-DNET_PREDICT_ONLY")[".bss"] == header.predict_workspace_bytes <= 4 * (4 * 32 + 16 + 8)
    (folder / "main.c").write_text('#include "net.h"\nvoid *linearize = (void *)net_linearize;\n')
    assert "net_linearize" in refusal(folder, "gcc", "-DNET_PREDICT_ONLY", "-fsyntax-only", "main.c")


def test_a_predict_only_header_is_as_small_without_the_macro(folder, header):
    small = Header(BUNDLE, Method("diagonal"), GENERIC, predict_only=True)
    (folder / "net.h").write_text(small.text)
    assert sections(folder)[".bss"] == small.workspace_bytes == header.predict_workspace_bytes
    assert "linearize" not in small.text
    run(folder, "gcc", "-std=c99", *STRICT, "-DNET_PREDICT_ONLY", "main.c", "-lm")
    run(folder, "./a.out")


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_inline_assembly_can_be_switched_off(folder, precision):
    def has_assembly(*flags):
        return '__asm__("' in run(folder, *M4F, *flags, "-E", "main.c").partition("net_workspace")[2]

    quantizer = Quantizer(BUNDLE.network, BUNDLE.test_inputs)
    small = replace(BUNDLE, network=quantizer.network(quantizer.layers if precision == "float16" else []))
    bundle = BUNDLE if precision == "float32" else small
    (folder / "net.h").write_text(Header(bundle, Method("diagonal"), "scalar").text)
    assert has_assembly() and not has_assembly("-DNET_NO_ASM")
    run(folder, "clang", *STRICT, "-fsyntax-only", "main.c")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_the_flags_pick_the_vector_width_but_not_the_size_of_the_workspace(folder):
    chosen = []
    for flag in ("-march=skylake-avx512", "-march=haswell", "-march=x86-64", "-DNET_NO_VECTORS"):
        macros = dict(re.findall(r"#define NET_(\w+) (\d+)\n", run(folder, "gcc", flag, "-dM", "-E", "main.c")))
        chosen.append((int(macros["LANES"]), macros["FLOATS"]))
    assert chosen == [(lanes, chosen[0][1]) for lanes in (16, 8, 4, 1)]


@pytest.mark.parametrize("flag", ["-march=native", "-O0", "-DNET_NO_VECTORS"])
def test_each_body_of_the_generic_header_agrees_with_the_reference(folder, flag):
    run(folder, "gcc", "-std=c99", *STRICT, flag, "main.c", "-lm")
    run(folder, "./a.out")


def test_the_bodies_share_their_weights(header):
    assert len(re.findall(r"static const float net_dense2_weights\w*\[", header.text)) == 2  # forward and backward
