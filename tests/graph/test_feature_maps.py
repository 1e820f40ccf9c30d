"""Convolutions, pools and gathers give what PyTorch's own do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import edgemp
from edgemp import EdgempError, reference
from edgemp.graph import windows
from edgemp.graph.fold import fold_into_convolutions
from edgemp.graph.layers import Dropout, Gather, Input, Scale, Slice
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.reference.sampling import run
from tests.convolutional import Maps, image, sensors, sequence


def assert_gives(maps, function, shape):
    x = np.random.default_rng(0).normal(size=(2, *shape))
    ours = reference.plain(Network(maps.node), x.reshape(2, -1))
    np.testing.assert_allclose(ours, function(torch.tensor(x)).movedim(1, -1).flatten(1), atol=1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions_and_pools_match_pytorch(seed):
    rng, axes = np.random.default_rng(seed), 1 + seed % 2
    size, kernel, stride, gap, margin = (
        rng.integers(*ends, axes).tolist() for ends in ((8, 13), (2, 5), (1, 4), (1, 3), (0, 2))
    )
    groups, ceil_mode, counted = int(rng.integers(1, 4)), bool(seed & 2), bool(seed & 4)
    shape = groups * int(rng.integers(1, 3)), *size

    def in_torch(name):
        return getattr(F, f"{name}{axes}d")

    maps, weight, bias = (
        Maps(*shape),
        rng.normal(size=(2 * groups, shape[0] // groups, *kernel)),
        rng.normal(size=2 * groups),
    )
    mode, theirs = [("constant",) * 2, ("edge", "replicate"), ("reflect",) * 2, ("wrap", "circular")][seed // 2 % 4]
    maps.then(
        windows.convolved(maps.node, size, weight, bias, stride, [(2, each) for each in margin], gap, groups, mode)
    )
    sides = [side for each in margin[::-1] for side in (2, each)]
    parameters = torch.tensor(weight), torch.tensor(bias), stride, 0, gap, groups
    assert_gives(maps, lambda x: in_torch("conv")(F.pad(x, sides, theirs), *parameters), shape)

    maps = Maps(*shape).pool("max", kernel, stride, padding=margin, dilation=gap, ceil_mode=ceil_mode)
    assert_gives(maps, lambda x: in_torch("max_pool")(x, kernel, stride, margin, gap, ceil_mode), shape)
    maps = Maps(*shape).pool("mean", kernel, stride, padding=margin, ceil_mode=ceil_mode, count_padding=counted)
    assert_gives(maps, lambda x: in_torch("avg_pool")(x, kernel, stride, margin, ceil_mode, counted), shape)
    assert_gives(Maps(*shape).pool_to("max", kernel), lambda x: in_torch("adaptive_max_pool")(x, kernel), shape)
    assert_gives(Maps(*shape).pool_to("mean", stride), lambda x: in_torch("adaptive_avg_pool")(x, stride), shape)


def test_a_gather_is_as_small_as_its_index_allows():
    x, units = Input(size=60), np.arange(60).reshape(3, 4, 5)
    assert windows.gathered(x, units) is x
    assert isinstance(windows.gathered(x, units[1]), Slice)
    padded = np.pad(units.transpose(2, 0, 1)[::-1], 1, constant_values=-1)
    shuffled = np.random.default_rng(0).permutation(60).reshape(6, 10)
    for index, entries in ((padded, 7 + 5 + 6), (shuffled, 60), (np.full((2, 2), -1), 4)):
        node = windows.gathered(x, index, fill=-1)
        assert sum(map(len, node.offsets)) == entries
        assert np.array_equal(reference.plain(Network(node), [np.arange(60)])[0], index.ravel())


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: Maps(2, 4).convolve(3, 5), "kernel is larger"),
        (lambda: Maps(2, 4).pool("max", 5), "window is larger"),
        (lambda: Maps(4, 9).convolve(3, 2, groups=2), "do not make 2 groups"),
        (lambda: Maps(1, 4, 4, 4).convolve(3, 2), "one or two axes"),
        (lambda: Maps(1, 1000, 1000).convolve(8, 3), "is outside 1 to 2,097,152"),
        (lambda: Maps(1, 9).convolve(1, 3, padding=10**9), "more than the limit"),
        (lambda: Maps(1, 400, 400).convolve(13, 40).pool_to("mean").bundle(), "multiply-adds, and the limit"),
        (lambda: Gather(sources=(Input(size=4),), offsets=((0, 2), (0, 2))), "reads beyond"),
        (lambda: Dropout(sources=(Input(size=4),), rate=0.1, channels=3), "do not make 3 channels"),
    ],
)
def test_what_cannot_work_is_refused(build, problem):
    with pytest.raises(EdgempError, match=problem):
        build()


def test_a_bundle_keeps_its_feature_maps(tmp_path):
    bundle = image()
    bundle.save(tmp_path / "net.emp")
    loaded = edgemp.load(tmp_path / "net.emp")
    assert loaded.sha256 == bundle.sha256
    assert np.array_equal(
        reference.plain(loaded.network, bundle.test_inputs), reference.plain(bundle.network, bundle.test_inputs)
    )


def test_only_a_scaling_of_whole_channels_is_folded():
    maps = Maps(2, 9).convolve(3, 2).normalise().convolve(3, 2)
    bundle = maps.then(maps.scale(maps.node)).bundle()
    folded = fold_into_convolutions(bundle.network)
    assert folded.every(Scale) == [folded.output]
    np.testing.assert_allclose(reference.plain(folded, bundle.test_inputs), bundle.test_outputs, atol=1e-5)


def around_a_pool(kind, channels):
    maps = Maps(2, 12).convolve(3, 3).drop(0.3, channels).activate(kind).pool("max", 2)
    return maps.drop(0.2, channels).pool("max", 2).activate(kind).drop(0.2, channels).pool("mean", 2).bundle(2)


@pytest.mark.parametrize(
    "bundle", [image(), sequence(), sensors(), around_a_pool("sigmoid", False), around_a_pool("elu", True)]
)
def test_moving_layers_around_pools_keeps_each_masks_result(bundle):
    def under_masks(network):
        def drop(site, values):
            kept = (
                np.random.default_rng(network.every(Dropout).index(site)).random((len(values), site.masks)) > site.rate
            )
            return values * np.tile(kept, site.width // site.masks) / (1 - site.rate)

        return run(network, bundle.test_inputs, drop)

    np.testing.assert_allclose(under_masks(staged(bundle.network).trunk), under_masks(bundle.network), atol=1e-5)
