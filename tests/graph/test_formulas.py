import numpy as np
import pytest

from edgemp import EdgempError, reference
from edgemp.graph.formulas import fused
from edgemp.graph.layers import Formula, Input
from edgemp.graph.network import Network
from tests.networks import CURVES, Layers, activation, dropout, every_formula, every_layer, op, part, summed
from tests.oracles import double, run_in_torch

NOISY = Layers().dense(dropout(Input(size=4)), 2)


def test_fusing_keeps_the_function():
    bundle = every_formula()
    truth = run_in_torch(bundle.network, double(bundle.test_inputs), lambda _, values: values)
    for network in (bundle.network, fused(bundle.network)):
        np.testing.assert_allclose(reference.plain(network, bundle.test_inputs), truth, rtol=1e-9)


def test_a_network_without_formulas_is_left_alone():
    network = every_layer().network
    assert fused(network).nodes == network.nodes


@pytest.mark.parametrize("name", CURVES)
def test_jumps_that_cancel_leave_a_curve(name):
    [formula] = fused(Network(CURVES[name](NOISY))).every(Formula)
    assert formula.is_curve
    assert formula.sources == (NOISY,)


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        (op("log", NOISY), "log"),
        (op("remainder", NOISY, 6.28), "remainder"),
        (op("reciprocal", summed(NOISY)), "reciprocal"),
        (op("atan2", part(NOISY, 0, 1), part(NOISY, 1, 2)), "atan2"),
        (op("multiply", NOISY, op("greater", NOISY, 1)), "greater"),
    ],
)
def test_dropout_is_refused_ahead_of_a_jump_or_a_pole(output, kind):
    with pytest.raises(EdgempError, match=rf"a jump, a pole or an end to its domain \({kind}\)"):
        fused(Network(output))


def test_a_length_may_follow_dropout():
    assert not fused(Network(op("sqrt", summed(activation(NOISY, "square"))))).output.is_curve
