"""Each finding on exact moments: cases that provoke it, and near misses that must not."""

import numpy as np
import pytest

from edgemp import reference
from edgemp.graph.layers import Add, Softmax
from edgemp.methods import Method
from edgemp.trust import findings
from edgemp.trust.judging import as_judged
from edgemp.trust.moments import Predictions, Rows
from edgemp.trust.outputs import Outputs
from tests.networks import Layers, activation, ensemble
from tests.trust import bundles

INPUTS = bundles.rows(400)


def kinds(bundle, inputs=INPUTS, truth=None, scale=1, shift=0):
    mean, variance = bundles.exact_moments(bundle, inputs)
    moments = Predictions(scale * mean + shift, scale**2 * variance)
    outputs = Outputs.of(bundles.rescaled(bundle, scale, shift))
    found = [*findings.collapse(outputs, moments, truth), *findings.following_size(outputs, moments)]
    return [finding.kind for finding in found]


@pytest.mark.parametrize("last_scale", [0, 1e-4, 0.005, (1, 1e-4)])
def test_a_bias_that_carries_the_output_is_a_collapse(last_scale):
    assert kinds(bundles.healthy(last_scale, last_bias=(0.5, 0.5))) == ["variance_collapsed"]


def test_true_values_settle_whether_a_flat_output_has_collapsed():
    around_zero, around_300 = bundles.healthy(1e-4), bundles.healthy(last_bias=(300, 300))
    assert kinds(around_zero) == []
    assert kinds(around_zero, truth=bundles.rows(400, seed=1)[:, :2]) == ["variance_collapsed"]
    assert kinds(around_300, truth=bundles.observed(around_300, INPUTS, 1, 0.1)) == []


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (0.5, 300)])
def test_a_healthy_network_has_no_findings_in_any_units(scale, shift):
    assert kinds(bundles.healthy(), scale=scale, shift=shift) == []


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (-2, 0), (10, -5)])
def test_a_std_proportional_to_the_output_is_found_in_any_units(scale, shift):
    assert kinds(bundles.proportional(), np.abs(INPUTS), scale=scale, shift=shift) == ["variance_follows_output"]


def test_a_few_rows_make_no_trend():
    assert kinds(bundles.proportional(), np.abs(INPUTS[:5])) == []


def test_probabilities_may_be_certain_and_follow_their_size():
    outputs = Outputs.of(bundles.bundle_of(Softmax(sources=(bundles.healthy().network.output,))))
    small = np.maximum(INPUTS[:, :1], 0) / 100
    moments = Predictions(np.hstack([small, 1 - small]), np.hstack([small, small]) ** 2)
    assert [*findings.collapse(outputs, moments, None), *findings.following_size(outputs, moments)] == []


class Reference:
    """Stands in for a predictor, so that nothing is compiled."""

    def __init__(self, bundle):
        self.expect = lambda x: reference.expected(bundle, x, Method("diagonal"))

    def unchecked(self, x, *_):
        result = self.expect(x)
        return result.mean, result.variance, result.status


@pytest.mark.parametrize(
    ("kind", "gain", "found"),
    [("clip", 0.001, True), ("tanh", 5, True), ("sigmoid", 10, True), ("tanh", 0.01, False), ("softplus", 5, False)],
)
def test_a_clamp_always_saturates_and_a_smooth_end_does_if_stretched_rows_lose_their_std(kind, gain, found):
    bundle = bundles.bundle_of(activation(bundles.proportional(gain).network.output, kind))
    result = findings.saturation(Outputs.of(bundle), Rows(np.abs(INPUTS[:16]) / 3), Reference(bundle))
    assert [finding.kind for finding in result] == ["saturating_output"] * found


def test_an_ensemble_loses_only_the_offset_that_its_members_share():
    members = [bundles.rescaled(bundles.healthy(), 1, 1e6 + own) for own in (0, 2)]
    first, second = (reference.plain(each, INPUTS) for each in as_judged(ensemble(*members), False).network.members)
    np.testing.assert_allclose([first, second - 2], [reference.plain(bundles.healthy().network, INPUTS)] * 2, atol=1e-9)


def test_a_state_that_is_added_to_its_change_is_an_offset_unless_it_is_noisy():
    change = bundles.healthy(last_bias=(3, 4)).network
    state = Layers().dense(change.input, 2)
    bundle = bundles.bundle_of(Add(sources=(state, change.output)))
    quiet, noisy = (reference.plain(as_judged(bundle, noise).network, INPUTS) for noise in (False, True))
    np.testing.assert_allclose(quiet, reference.plain(change, INPUTS) - [3, 4], atol=1e-9)
    np.testing.assert_allclose(noisy, quiet + INPUTS @ state.weight.T, atol=1e-5)
