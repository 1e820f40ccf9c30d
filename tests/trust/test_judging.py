import numpy as np
import pytest

from edgemp import reference
from edgemp.graph.layers import Add, Softmax
from edgemp.graph.stages import staged
from edgemp.methods import Method
from edgemp.trust.judging import as_judged
from tests.networks import bundle_of, mlp, unit_length

NETWORK = mlp((3, 12, 3)).network
DIRECTION = unit_length(NETWORK.output)


def test_a_state_plus_a_unit_vector_keeps_its_variances():
    bundle = bundle_of(Add(sources=(NETWORK.input, DIRECTION)))
    shipped, judged = (
        reference.expected(each, bundle.test_inputs, Method()) for each in (bundle, as_judged(bundle, False))
    )
    np.testing.assert_allclose(judged.variance, shipped.variance, rtol=1e-6)


@pytest.mark.parametrize("log", [False, True])
def test_a_norm_ahead_of_a_softmax_is_still_swept(log):
    assert staged(as_judged(bundle_of(Softmax(sources=(DIRECTION,), log=log)), False).network).tail is None
