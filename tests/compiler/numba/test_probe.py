import numpy as np

from edgemp.compiler.numba.probe import Probe
from edgemp.compiler.plan.methods import monte_carlo
from edgemp.compiler.plan.request import Request
from edgemp.methods import Method
from tests.trust import bundles


def test_a_salt_gives_each_row_its_own_masks():
    def plan(builder, x, salt):
        estimate = monte_carlo.sample(builder, bundles.proportional().network, [], Method("mc"), Request(x, salt=salt))
        return [x, estimate.spread.values]

    salts = np.random.default_rng(0).integers(2**16, size=(1000, 2))
    x = np.tile([2.0, 0, 1], (1000, 1))
    inputs, variances = np.hsplit(Probe([3, 2], plan)(x, salts), [3])
    np.testing.assert_array_equal(inputs, x)
    np.testing.assert_allclose(variances.mean(0), 4 * bundles.RATE / (1 - bundles.RATE) / bundles.HIDDEN, rtol=0.03)
