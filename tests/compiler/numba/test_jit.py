"""The compile cache may be shared, stale, damaged or out of reach, and costs at most a compile."""

import runpy
import subprocess
import sys

import numba
import numpy as np
import pytest

import edgemp
from edgemp.compiler.numba import jit
from tests.networks import mlp

SCRIPT = "import edgemp; print(*edgemp.compile(edgemp.load('net.emp'), 'plain')([1, 2])[0])"
BUNDLE = mlp((2, 3, 1))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEMP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_predicts(bundle):
    predictor = edgemp.compile(bundle, "plain")
    np.testing.assert_allclose(predictor(bundle.test_inputs)[0], bundle.test_outputs, atol=1e-5)
    return predictor


def test_two_processes_fill_it_at_once_and_new_weights_give_new_results(cache):
    BUNDLE.save(cache.parent / "net.emp")
    command = [sys.executable, "-c", SCRIPT]
    processes = [subprocess.Popen(command, cwd=cache.parent, stdout=subprocess.PIPE) for _ in range(2)]
    printed = [float(process.communicate()[0]) for process in processes]
    predictor = assert_predicts(BUNDLE)
    assert printed == pytest.approx([predictor([1, 2])[0][0]] * 2)
    assert predictor.kernel.stats.cache_hits
    assert assert_predicts(mlp((2, 3, 1), seed=1)).kernel.stats.cache_hits


@pytest.mark.usefixtures("warm_predictors")
def test_damaged_files_are_replaced(cache):
    assert_predicts(BUNDLE)
    truncated, flipped, swapped = sorted(cache.iterdir())
    swapped.write_bytes(flipped.read_bytes())
    truncated.write_bytes(truncated.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 4] ^= 1
    flipped.write_bytes(content)
    assert not assert_predicts(BUNDLE).kernel.stats.cache_hits
    assert assert_predicts(BUNDLE).kernel.stats.cache_hits


def test_a_folder_that_cannot_be_made_is_no_error(cache):
    cache.write_text("a file in the way stops root too, unlike permissions")
    assert_predicts(BUNDLE)


def test_a_numba_without_a_private_part_is_named(monkeypatch):
    monkeypatch.delattr(jit.CompileResult, "_rebuild")
    with pytest.raises(edgemp.EdgempError, match=r"Numba .* lacks a part .*_rebuild"):
        runpy.run_path(jit.__file__)


def test_a_disabled_jit_is_refused(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(edgemp.EdgempError, match="NUMBA_DISABLE_JIT"):
        edgemp.compile(BUNDLE, "plain")
