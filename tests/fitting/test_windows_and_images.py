"""On a long window or an image, the guard watches each channel's range and the features."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import edgemp
from edgemp import Status, reference
from edgemp.graph import guarded_layer, structure
from edgemp.graph.input_channels import InputChannels
from edgemp.graph.layers import Concat, Input, Slice
from edgemp.methods import Method
from edgemp.predictor import Predictor
from tests import recurrent
from tests.convolutional import Maps
from tests.networks import activation


def pictures(count, side, seed):
    """Two channels of smooth blobs, in units that are far apart."""
    blobs = gaussian_filter(np.random.default_rng(seed).normal(size=(count, 2, side, side)), (0, 0, 2, 2), mode="wrap")
    return np.float32(blobs / blobs.std() * np.array([1, 0.05])[:, None, None]).reshape(count, -1)


@pytest.mark.parametrize(("side", "positions"), [(12, 1), (26, 24**2)])
def test_an_image_is_guarded_by_channel_and_by_its_features(side, positions, tmp_path):
    bundle = Maps(2, side, side).convolve(6, 3).activate().drop(0.1).bundle(8, 2)
    log, fresh = pictures(800, side, 0), pictures(200, side, 1)
    log[5, 77] = 65535
    with pytest.warns(UserWarning, match="1 row where the channel that starts at input column 0"):
        edgemp.guard(bundle, log).save(tmp_path / "a.emp")
    guarded = edgemp.load(tmp_path / "a.emp")
    assert guarded.guard.inputs is None and guarded.guard.hidden.positions == positions
    assert guarded.guard.held_out["found"] == [1, 1] and not guarded.guard.faults
    assert len(np.unique(guarded.input_range)) == 4

    one_pixel, grainy = fresh[:2].copy(), np.random.default_rng(0).permuted(fresh.reshape(200, 2, -1), axis=2)
    one_pixel[0, -1] = one_pixel[1, side**2] = 1
    predictor, grainy = Predictor(guarded, Method("diagonal")), grainy.reshape(200, -1)
    assert np.mean(predictor.status(fresh) != 0) <= 0.02
    assert (predictor.status(one_pixel) & Status.INPUT_OUT_OF_RANGE).all()
    assert np.mean(predictor.status(grainy) & Status.UNFAMILIAR != 0) > 0.9
    rows = np.vstack([fresh[:2], one_pixel, grainy[:2]])
    np.testing.assert_array_equal(predictor.status(rows), reference.expected(guarded, rows, Method("diagonal")).status)


def test_a_recurrent_window_has_its_channels_last():
    bundle = recurrent.windowed(recurrent.Observer(), 50)
    np.testing.assert_array_equal(InputChannels.of(bundle.network).of_input, np.arange(150) % 3)


@pytest.mark.parametrize("steps", [5, 50])
def test_windows_with_their_axes_swapped_are_refused(steps):
    with pytest.raises(edgemp.EdgempError, match=rf"shape \(3, {steps}\), but the model takes its 3 channels last"):
        edgemp.guard(recurrent.windowed(recurrent.Observer(), steps), np.zeros((20, 3, steps)))


def test_inputs_beside_a_window_keep_their_own_ranges_and_reach_the_watched_layer():
    maps, x = Maps(1, 200), Input(size=203)
    maps.then(Slice(sources=(x,), start=0, stop=200)).convolve(4, 3).activate().pool_to("mean")
    joined = Concat(sources=(activation(maps.dense(maps.node, 6)), Slice(sources=(x,), start=200, stop=203)))
    network = maps.then(joined).bundle(16, 2).network
    assert InputChannels.of(network).of_input.tolist() == [0] * 200 + [1, 2, 3]
    assert structure.readable_layers(network)[guarded_layer.chosen(network)[0]].width == 9


def test_a_network_with_no_dense_layer_is_not_watched_at_its_pixels():
    network = Maps(1, 20, 20).convolve(4, 3, stride=2).activate().convolve(3, 1).pool_to("mean").bundle().network
    assert structure.readable_layers(network)[guarded_layer.chosen(network)[0]].width == 4 * 9 * 9
