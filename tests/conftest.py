import gc
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """The compiler makes many small objects, and each collection would walk all of PyTorch's too."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Tests neither depend on the user's cache nor fill it. Parallel workers share one."""
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEMP_CACHE_DIR", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def cold_predictors():
    """Most tests never call `linearize`, so `edgemp.compile` leaves each call to be compiled on first use."""
    from edgemp import Predictor  # only now, so that NumPy starts with the threads set above

    with pytest.MonkeyPatch.context() as patch:
        warm_up = Predictor._warm_up
        patch.setattr(Predictor, "_warm_up", lambda _: None)
        yield warm_up


@pytest.fixture
def warm_predictors(cold_predictors, monkeypatch):
    """`edgemp.compile` does what it does for users."""
    monkeypatch.setattr("edgemp.Predictor._warm_up", cold_predictors)
