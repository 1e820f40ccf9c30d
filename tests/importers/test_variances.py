"""`freeze` warns of a variance that will be zero without good reason."""

import warnings

import numpy as np
import pytest
from torch import nn

import edgemp
from tests.importers.models import ROWS, Model


@pytest.mark.parametrize("end", [nn.Hardtanh(), nn.ReLU(), lambda y: 2 * y.clamp(max=1) + 1])
def test_an_output_that_ends_in_a_clamp_is_named_with_a_remedy(end):
    model = Model(lambda m, x: (m.mlp(x), end(m.mlp(x)[:, :1])))
    with pytest.warns(UserWarning, match=r"clamp or a ReLU: torque. .*variance is zero.*guard"):
        edgemp.freeze(model, ROWS, output_names=["a", "b", "c", "torque"])


@pytest.mark.parametrize(
    ("factor", "options"),
    [
        (1, {"output_scaler": (0, [1, 1e-25, 1])}),
        (1, {"output_scaler": (5, [1, 1e-25, 1])}),
        (1, {"output_scaler": (0, [1, 1e-25, 1]), "dropout": {"drop": 0}, "allow_deterministic": True}),
        ([1, 1e-25, 1], {}),
    ],
)
def test_a_scale_that_underflows_the_variance(factor, options):
    model = Model(lambda m, x: m.mlp(x) * x.new_tensor(factor))
    with pytest.raises(edgemp.EdgempError, match=r"underflows in float32.*: 1. Give them in smaller units"):
        edgemp.freeze(model, ROWS, **options)


def test_a_tanh_and_a_small_scale_get_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        edgemp.freeze(Model(lambda m, x: m.mlp(x).tanh()), ROWS, output_scaler=(0, np.float32(1e-12)))


def test_an_output_without_dropout_is_named_though_the_model_is_undefined_at_zero():
    model = Model(lambda m, x: (m.mlp(x.log()), x.log().sum(1, keepdim=True)))
    with pytest.warns(UserWarning, match="exactly zero: 3"):
        edgemp.freeze(model, np.abs(ROWS) + 0.1)
