import re
import warnings

import numpy as np
import pytest

import edgemp
from edgemp import reference
from edgemp.graph.layers import Input
from edgemp.methods import Method
from edgemp.reference.masks import warn_of_idle_dropout
from tests.networks import Layers, bundle_of, dropout, mlp

RARE = bundle_of(Layers().dense(dropout(Input(size=4), 0.01), 1))


def warning(bundle, method):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        warn_of_idle_dropout(bundle.network, method, stacklevel=1)
    return str(said[0].message) if said else None


def variance(method):
    return reference.expected(RARE, RARE.test_inputs[:1], method).variance.item()


def test_it_warns_exactly_when_the_variance_is_zero_and_names_enough_samples():
    methods = [Method("mc", seed=seed) for seed in range(12)]
    idle = [method for method in methods if variance(method) < 1e-20]
    assert [method for method in methods if warning(RARE, method)] == idle and 0 < len(idle) < len(methods)
    enough = int(re.search(r"Use ([\d,]+) samples", warning(RARE, idle[0]))[1].replace(",", ""))
    assert np.sqrt(variance(Method("mc", enough, idle[0].seed)) / variance(Method())) == pytest.approx(1, abs=0.35)


def test_one_idle_site_is_enough():
    assert "1 of 3 dropout sites" in warning(mlp(input_rate=1e-5), Method("mc"))
    assert "No number" in warning(mlp(input_rate=1e-9), Method("mc"))
    assert not warning(mlp(input_rate=1e-5), Method("skew"))


def test_compile_warns_its_caller(monkeypatch):
    monkeypatch.setattr("edgemp.predictor.calls._warm", lambda *_: None)
    with pytest.warns(UserWarning, match="drop nothing") as said:
        edgemp.compile(mlp(rate=1e-5), "mc")
    assert said[0].filename == __file__
