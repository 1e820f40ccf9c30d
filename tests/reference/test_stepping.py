"""The reference for models with memory, against PyTorch's own runs and masks."""

import numpy as np
import pytest
import torch
from torch import nn

import edgemp
from edgemp import reference
from edgemp.methods import Method
from tests.recurrent import Observer, drifting_run, monte_carlo, stateful, windowed

RUN = drifting_run(40, seed=3)


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_saved_network_steps_as_pytorch_does(cell, tmp_path):
    model = Observer(cell, layers=2, between=0.1).eval()
    stateful(model).save(tmp_path / "net.emp")
    network = edgemp.load(tmp_path / "net.emp").network
    np.testing.assert_allclose(reference.plain(network, RUN), model(torch.tensor(RUN)).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "sensor_std"),
    [
        ({"head": 0.2}, 0),
        ({"ahead": 0.1}, 0),
        ({"cell": nn.LSTM, "layers": 2, "between": 0.2}, 0),
        ({"cell": nn.LSTM}, 0.1),
        ({"cell": nn.RNN, "ahead": 0.05, "head": 0.05}, 0.05),
    ],
)
@pytest.mark.parametrize("method", [Method("skew"), Method("mc", 2000)], ids=["skew", "mc"])
def test_the_carried_std_is_that_of_monte_carlo(shape, sensor_std, method):
    model = Observer(**shape)
    mean, variance = monte_carlo(model, RUN, sensor_std)
    found = reference.expected(stateful(model, sensor_std), RUN, method)
    # So few units are far from normal, and nothing is refined. A state without a covariance is 30% off or more.
    std_limits, mean_limit = ([0.03, 0.09], 0.06) if method.traits.sampled else ([0.07, 0.15], 0.12)
    assert (np.percentile(np.abs(np.sqrt(found.variance / variance) - 1), [50, 95]) < std_limits).all()
    assert np.median(np.abs(found.mean - mean) / np.sqrt(variance)) < mean_limit


def test_a_step_that_is_not_finite_leaves_the_state_alone():
    bundle, spoiled = stateful(Observer(ahead=0.1)), np.insert(RUN, 7, np.nan, axis=0)
    clean, found = (reference.expected(bundle, run, Method()) for run in (RUN, spoiled))
    assert found.status[7] == edgemp.Status.NOT_FINITE
    np.testing.assert_array_equal(np.delete(found.variance, 7, axis=0), clean.variance)


@pytest.mark.parametrize("reverse", [False, True])
def test_noise_between_a_windows_layers_gives_the_std_of_monte_carlo(reverse, tmp_path):
    model = Observer(nn.LSTM, layers=2, between=0.2)
    windowed(model, 12, reverse).save(tmp_path / "net.emp")
    bundle = edgemp.load(tmp_path / "net.emp")
    windows = bundle.test_inputs.reshape(6, 12, -1)[:, :: -1 if reverse else 1]
    mean, variance = np.array([monte_carlo(model, window.copy()) for window in windows])[:, :, -1].swapaxes(0, 1)
    found = reference.expected(bundle, bundle.test_inputs, Method())
    np.testing.assert_allclose(np.sqrt(found.variance), np.sqrt(variance), rtol=0.1)
    assert (np.abs(found.mean - mean) < 0.2 * np.sqrt(variance)).all()


def test_diagonal_is_refused_only_where_noise_reaches_the_memory():
    for bundle in (stateful(Observer(ahead=0.1)), windowed(Observer(layers=2, between=0.1), 4)):
        with pytest.raises(edgemp.EdgempError, match="far too low until `refine`"):
            edgemp.compile(bundle, "diagonal")
    assert stateful(Observer(head=0.1)).refusal("diagonal") is None
