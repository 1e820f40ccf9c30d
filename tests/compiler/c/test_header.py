"""The C contract."""

import platform
import re

import numpy as np
import pytest

from edgemp import Status
from edgemp.compiler.c.header import Header, c_name
from edgemp.compiler.instruction_sets import host_instruction_set
from edgemp.graph.layers import Dense, Input
from edgemp.methods import METHODS, Method
from tests.compiler.c.support import STRICT, refusal, run
from tests.networks import activation, bundle_of, calibrated, dropout, every_layer, in_int8, mlp

COMPILERS = {
    "gcc": ["gcc", "-std=c99"],
    "clang": ["clang", "-std=c99"],
    "g++": ["g++", "-std=c++11", "-x", "c++"],
    "clang++": ["clang++", "-std=c++17", "-x", "c++"],
}
MAIN = """
#include <stdlib.h>
#include "net.h"
enum { ROWS = 13 };
static float x[ROWS * NET_INPUTS] = {1}, noise[NET_INPUTS * NET_INPUTS] = {1}, jacobian[NET_OUTPUTS * NET_INPUTS];
static float mean[ROWS * NET_OUTPUTS], variance[ROWS * NET_OUTPUTS], covariance[NET_OUTPUTS * NET_OUTPUTS];
int main(void) {
    float *memory = (float *)malloc(sizeof(float) + sizeof(net_workspace));
    net_workspace *work = (net_workspace *)(memory + 1); /* as badly aligned as can be */
    int failed = net_selftest(work) + net_predict_batch(ROWS, x, mean, variance, NULL, work)
        + net_linearize(x, noise, mean, covariance, jacobian, work)
        + net_linearize(x, NULL, mean, covariance, NULL, work);
    free(memory);
    return failed;
}
"""
PREDICT_ONLY = """
#include "net.h"
int predict(const float *x, float *m, float *v, net_workspace *w) { return net_predict(x, m, v, w); }
"""


def write(folder, bundle, method="skew", instruction_set="scalar", main=MAIN):
    header = Header(bundle, Method(method), instruction_set)
    (folder / f"{header.prefix}.h").write_text(header.text)
    (folder / "main.c").write_text(main)
    return header


@pytest.mark.parametrize("instruction_set", ["scalar", "helium", "neon", "vector128", "avx2", "avx512"])
def test_is_clean_for_every_compiler(tmp_path, instruction_set):
    if instruction_set.startswith("avx") and platform.machine() != "x86_64":
        pytest.skip("needs an x86 compiler")
    for method in ("skew", "mc") if instruction_set in ("scalar", "neon") else ("skew",):
        write(tmp_path, calibrated(every_layer()), method, instruction_set)
        for compiler in COMPILERS.values():
            run(tmp_path, *compiler, *STRICT, "-fsyntax-only", "main.c")


@pytest.mark.parametrize(
    ("method", "compiler"), list(zip(METHODS, ["gcc", "clang", "g++", "gcc", "clang"], strict=True))
)
@pytest.mark.parametrize("vector", [False, True])
def test_is_clean_under_the_sanitizers(tmp_path, method, compiler, vector):
    bundle = every_layer() if method in ("skew", "mc") else mlp(input_rate=0.1)
    write(tmp_path, bundle, method, host_instruction_set().name if vector else "scalar")
    sanitizers = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    run(tmp_path, *COMPILERS[compiler], *STRICT, *sanitizers, "main.c", "-lm")
    run(tmp_path, "./a.out")


def test_a_nan_of_either_sign_overflows_no_sum_in_fixed_point(tmp_path):
    main = """
    #include "net.h"
    int main(void) {
        static net_workspace work;
        float x[5] = {NAN}, y[5] = {-NAN}, mean[3], variance[3];
        return net_predict(x, mean, variance, &work) != 1 || net_predict(y, mean, variance, &work) != 1;
    }"""
    write(tmp_path, in_int8(mlp(kind="sin")), "diagonal", "soft_float", main=main)
    run(tmp_path, "gcc", "-fsanitize=undefined", "-fno-sanitize-recover=all", "main.c", "-lm")
    run(tmp_path, "./a.out")


@pytest.mark.parametrize("level", ["-O0", "-O2", "-O3"])
def test_needs_little_stack_and_no_static_memory_or_library(tmp_path, level):
    write(tmp_path, mlp((16, 512, 40, 3), "silu"), main=PREDICT_ONLY)
    run(tmp_path, "gcc", *STRICT, level, "-Wstack-usage=512", "-fno-stack-protector", "-c", "main.c")
    _, data, bss = run(tmp_path, "size", "main.o").splitlines()[1].split()[:3]
    assert (data, bss) == ("0", "0")
    assert set(run(tmp_path, "nm", "-uj", "main.o").split()) <= {"sqrtf", "memcpy", "memmove", "memset"}


def test_an_uncalled_function_costs_no_flash_and_weights_are_stored_once(tmp_path):
    bundle = mlp((64, 128, 128, 4))
    header = write(tmp_path, bundle, main=PREDICT_ONLY)
    run(tmp_path, "gcc", "-O2", "-c", "main.c")
    assert not re.search("linearize|selftest|zeros|inputs\\.", run(tmp_path, "nm", "main.o"))
    assert header.weight_bytes == 4 * bundle.network.parameter_count
    assert len(re.findall(r"static const float net_dense\d_weights", header.text)) == 3


def test_two_models_in_two_files_link_as_c_and_cpp(tmp_path):
    write(tmp_path, mlp(name="first"))
    write(tmp_path, mlp(name="second", kind="tanh"), "mc", host_instruction_set().name)
    both = '#include "first.h"\n#include "second.h"\n#include "first.h"\n'
    (tmp_path / "other.cpp").write_text(
        both + 'extern "C" int other() { first_workspace w; return first_selftest(&w); }'
    )
    (tmp_path / "main.c").write_text(
        both + "int other(void);\nint main(void) { second_workspace w; return other() + second_selftest(&w); }"
    )
    run(tmp_path, "gcc", *STRICT, "main.c", "other.cpp", "-lm")
    run(tmp_path, "./a.out")


@pytest.mark.parametrize("other", [(mlp(), "diagonal"), (mlp(seed=1), "skew"), (mlp(name="NET"), "skew")])
def test_two_headers_with_one_prefix_do_not_compile(tmp_path, other):
    (tmp_path / "other").mkdir()
    prefix = write(tmp_path / "other", *other).prefix
    write(tmp_path, mlp(), main=f'#include "net.h"\n#include "other/{prefix}.h"\n')
    assert "--name" in refusal(tmp_path, "gcc", "-fsyntax-only", "main.c")


@pytest.mark.parametrize("name", ["main", "int", "3d-car", "math", "*/ #error", 'a"b\n\\', "模型", "_"])
def test_any_name_gives_valid_c(tmp_path, name):
    hostile = ["*/ #error", "line\n#error", "tail\\", "??/", "/*"]
    bundle = mlp(name=name, input_names=hostile)
    prefix = c_name(name)
    write(tmp_path, bundle, main=f'#include "{prefix}.h"\n{prefix}_workspace w;\nint main(void) {{ return 0; }}\n')
    run(tmp_path, "gcc", "-std=c99", *STRICT, "-I.", "-fsyntax-only", "main.c")


def test_weights_are_exact_and_bytes_repeat(build_header):
    weights = np.float32([[1 / 3], [1e-30], [16777217 / 7]])
    layer = Dense(sources=(dropout(Input(size=1)),), weight=weights, bias=np.zeros(3))
    bundle = bundle_of(activation(layer, "clip", (0, np.inf)))
    assert np.array_equal(build_header(bundle, Method("plain")).predict([[1]])[0][0], weights[:, 0])
    assert Header(every_layer(), Method(), "neon").text == Header(every_layer(), Method(), "neon").text


@pytest.mark.parametrize("method", METHODS)
def test_bad_values_fail_safe(build_header, method):
    header = build_header(mlp(kind="tanh"), Method(method))
    mean, variance, status = header.predict([[0] * 5, [np.nan, 0, 0, 0, 0], [0, 0, 0, 0, -np.inf]])
    assert list(status) == [0, Status.NOT_FINITE, Status.NOT_FINITE]
    assert np.isnan(mean[1:]).all() and np.isposinf(variance[1:]).all()
    if method != "plain":
        for noise in (-np.eye(5), np.where(np.eye(5), 1, np.nan)):
            _, covariance, jacobian, status = header.linearize([[0] * 5], noise)
            assert status == Status.NOT_FINITE
            assert np.isposinf(np.diag(covariance[0])).all() and np.isnan(jacobian).all()


def test_a_model_without_noise_says_so(build_header):
    bundle = mlp(rate=0)
    header = build_header(bundle, Method())
    mean, variance, status = header.predict(bundle.test_inputs)
    np.testing.assert_allclose(mean, bundle.test_outputs, atol=1e-5)
    assert (status == Status.NO_UNCERTAINTY).all() and np.isposinf(variance).all()
    assert header.linearize([[0] * 5], np.zeros((5, 5)))[3] == Status.NO_UNCERTAINTY
    assert header.linearize([[0] * 5], np.eye(5))[3] == 0
    assert header.library.selftest() == 0
