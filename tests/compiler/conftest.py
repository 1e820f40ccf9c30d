import ctypes
import subprocess

import numpy as np
import pytest

from edgemp.compiler.c.header import Header
from tests.toolchains import require

EXPORTS = """
#include "net.h"
static net_workspace work;
static net_workspace *soiled(void) { return memset(&work, 0xFF, sizeof work); }
int predict(const float *x, float *m, float *v) { return net_predict(x, m, v, soiled()); }
#ifndef NET_PREDICT_ONLY
int linearize(const float *x, const float *s, float *m, float *c, float *j) {
    return net_linearize(x, s, m, c, j, soiled());
}
#endif
int batch(int rows, const float *x, float *m, float *v, int *s) {
    return net_predict_batch(rows, x, m, v, s, soiled());
}
int selftest(void) { return net_selftest(soiled()); }
"""


class CompiledHeader:
    """A header's functions, each called on a workspace full of NaNs."""

    def __init__(self, library, bundle):
        self.library, self.d, self.k = library, bundle.inputs, bundle.outputs

    def predict(self, rows):
        return self._each(self.library.predict, rows, [], [(self.k,), (self.k,)])

    def linearize(self, rows, noise=None):
        noise = None if noise is None else np.float32(noise).ctypes
        return self._each(self.library.linearize, rows, [noise], [(self.k,), (self.k, self.k), (self.k, self.d)])

    def _each(self, function, rows, inputs, shapes):
        rows, results = np.float32(rows), [np.zeros((len(rows), *shape), np.float32) for shape in shapes]
        statuses = [function(x.ctypes, *inputs, *(part[i].ctypes for part in results)) for i, x in enumerate(rows)]
        return *results, np.array(statuses)


@pytest.fixture
def build_header(tmp_path_factory):
    def build(bundle, method, instruction_set="scalar", flags=("-O0",), compiler=("gcc",)):
        require("gcc")
        folder = tmp_path_factory.mktemp("header")
        (folder / "net.h").write_text(Header(bundle, method, instruction_set).text)
        (folder / "net.c").write_text(EXPORTS)
        warnings = ["-Wall", "-Wextra", "-pedantic", "-Wdouble-promotion", "-Werror"]
        subprocess.run(
            [*compiler, "-std=c99", *warnings, *flags, "-fPIC", "-c", "net.c", "-o", "net.o"], cwd=folder, check=True
        )
        subprocess.run(["gcc", "-shared", "net.o", "-o", "net.so", "-lm"], cwd=folder, check=True)
        return CompiledHeader(ctypes.CDLL(folder / "net.so"), bundle)

    return build
