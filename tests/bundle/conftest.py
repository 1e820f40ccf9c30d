import pytest

from tests import networks


@pytest.fixture(scope="session")
def bundle():
    """One with every field filled."""
    full = networks.every_layer(input_names=list("abcdef"), output_names=list("vwxyz"), input_variance=[0.01] * 6)
    return networks.calibrated(full, variance_heads=((0, 1),))


@pytest.fixture
def saved(bundle, tmp_path):
    path = tmp_path / "model.emp"
    bundle.save(path)
    return path
