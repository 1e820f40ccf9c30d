"""The moments of feature maps against PyTorch's dropout, and against every mask."""

import numpy as np
import pytest

from edgemp import reference
from edgemp.graph import neighbours
from edgemp.graph.network import Network
from edgemp.methods import Method
from tests.convolutional import Maps
from tests.oracles import double, exhaustive_moments, run_in_torch, torch_moments


def noisy_map(rate=0.2):
    return Maps(3, 20).convolve(10, 3).activate().drop(rate)


NETWORKS = {
    "groups": lambda: noisy_map().convolve(12, 3, groups=2).activate().drop().convolve(12, 3, groups=12).activate(),
    "global maximum": lambda: noisy_map().convolve(12, 3).activate().drop().pool_to("max"),
    "mean, then dropout": lambda: noisy_map(0.5).convolve(12, 5).activate("elu").pool("mean", 7).drop(0.5),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_skew_agrees_with_pytorch_dropout(name):
    bundle = NETWORKS[name]().bundle(4, rows=3)
    found = reference.expected(bundle, bundle.test_inputs, Method())
    means, covariances = zip(*(torch_moments(bundle.network, x, 4000) for x in bundle.test_inputs), strict=True)
    std = np.sqrt(np.diagonal(covariances, 0, 1, 2))
    assert np.median(np.abs(np.sqrt(found.variance) / std - 1)) < 0.04
    assert np.median(np.abs(found.mean - means) / std) < 0.15


EXACT = {
    "signed values ahead of a maximum": lambda: Maps(1, 7).convolve(2, 2).drop(0.3).pool("max", 2),
    "overlapping means": lambda: Maps(1, 6).convolve(2, 2).drop(0.3).pool("mean", 3, 1),
    "whole channels": lambda: Maps(1, 9).convolve(4, 2).drop(0.3, channels=True).pool("max", 2).convolve(3, 2),
}


@pytest.mark.parametrize("name", EXACT)
def test_one_dropout_ahead_of_a_pool_is_exact(name):
    bundle = EXACT[name]().bundle(2, rows=3)
    found = reference.expected(bundle, bundle.test_inputs, Method())
    for row, mean, covariance in zip(bundle.test_inputs, found.mean, found.covariance, strict=True):
        true_mean, truth, _ = exhaustive_moments(bundle.network, row)
        np.testing.assert_allclose(mean, true_mean, atol=1e-6)
        np.testing.assert_allclose(covariance, truth, atol=1e-6)


def test_the_correlation_of_neighbours_is_that_of_filtered_noise():
    maps = Maps(1, 16, 40).convolve(1, (2, 5), stride=(1, 2)).pool("mean", (3, 2), 1).convolve(1, (1, 2), dilation=3)
    network = Network(maps.node)
    noise = np.random.default_rng(0).normal(size=(4000, network.input.width))
    samples = run_in_torch(network, double(noise)).numpy().reshape(-1, *maps.size)
    across = neighbours.correlations(neighbours.noisy_layers_up_to(network, maps.node))[1]
    assert across[1:4] == pytest.approx(np.corrcoef(samples[:, 0, :4].T)[0, 1:], abs=0.1)
