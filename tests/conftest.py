import gc
import os

import pytest

# Threads that spin while another test worker holds their core run several times slower than one.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure():
    # With torch, numba and pandas imported, frequent garbage collection takes 5% of the run.
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """Run the notebooks first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("notebook") is None)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def short_training(monkeypatch):
    """Shorten default runs, for tests of code paths that do not depend on convergence."""
    from errbar.methods import auto
    from errbar.training import schedules

    monkeypatch.setattr(schedules, "compute_time_budget", lambda *arguments: 0.0)
    monkeypatch.setattr(schedules, "MIN_STEP_COUNT", 150)
    monkeypatch.setattr(auto, "choose_sample_count", lambda row_count: 12)


@pytest.fixture
def gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda", 0)
