import pytest

from edgemp.compiler.c.header import Header
from edgemp.methods import Method
from tests.compiler.c.support import run
from tests.networks import calibrated, mlp

# Makes the tables writable, and counts the flips of a sign, or of a last bit, that the self-test misses.
FLIPS = """
#include <math.h>
#include <stdio.h>
#include <string.h>
#define const
#include "net.h"
static net_workspace work;
static int missed(void *table, size_t size) {
    int count = 0;
    for (size_t at = 0; at < size; at += at % 4 ? 1 : 3) {
        ((uint8_t *)table)[at] ^= at % 4 ? 0x80 : 1;
        count += net_selftest(&work) == 0;
        ((uint8_t *)table)[at] ^= at % 4 ? 0x80 : 1;
    }
    return count;
}
#define MISSED(table) missed(table, sizeof table)
int main(void) {
    printf("%d %d", net_selftest(&work), MISSED(net_dense2_weights) + MISSED(net_dense1_bias) + MISSED(net_input_low));
}
"""
SELFTEST = '#include "net.h"\nint main(void) { net_workspace work; return net_selftest(&work) == 0; }\n'


def build(folder, text, main):
    (folder / "net.h").write_text(text)
    (folder / "main.c").write_text(main)
    run(folder, "gcc", "main.c", "-lm")


def test_it_notices_any_changed_weight(tmp_path):
    build(tmp_path, Header(calibrated(mlp()), Method(), "scalar").text, FLIPS)
    assert run(tmp_path, "./a.out") == "0 0"


@pytest.mark.parametrize(
    ("sound", "broken"),
    [
        ("return (hidden & 0x7F800000u) != 0x7F800000u;", "return 1;"),
        ("net_not_finite(0x7F800000u)", "0.0f"),
        ("return (a * b) + c;", "return a * b * 1.02f + c;"),
    ],
    ids=["no test for NaN", "no infinite variance", "wrong arithmetic"],
)
def test_it_notices_a_compiler_that_breaks_the_code(tmp_path, sound, broken):
    text = Header(mlp(), Method("diagonal"), "scalar").text
    build(tmp_path, text.replace(sound, broken), SELFTEST)
    run(tmp_path, "./a.out")
