import joblib
import numpy as np
import pytest
from joblib.parallel import ThreadingBackend

import errbar
from errbar.utils.parallel import parallel_map, use_workers

BACKENDS = ["sequential", "threading", "loky", "multiprocessing"]


class NonStreamingBackend(ThreadingBackend):
    supports_return_generator = False


@pytest.mark.parametrize("backend", [*BACKENDS, NonStreamingBackend()])
def test_closures_receive_writable_arrays_on_every_backend(backend):
    array, completed = np.arange(500_000), []  # Above joblib's memory-mapping threshold.
    with joblib.parallel_config(backend), use_workers(2):
        results = parallel_map(
            lambda index: (array[index], array.flags.writeable), range(3), on_done=completed.append
        )
    assert results == completed == [(0, True), (1, True), (2, True)]


def run_fit_predict_and_compare(n_jobs):
    X = np.random.default_rng(0).normal(size=(40_000, 3))
    y = np.sin(X[:60, 0])
    model = errbar.BayesianRegressor("ensemble:epochs=3", random_state=0, n_jobs=n_jobs)
    mean, std = model.fit(X[:60], y).predict(X, return_std=True)
    comparison = errbar.compare(X[:60], y, "pbp:epochs=2", splits=2, study=False, n_jobs=n_jobs)
    return np.concatenate([mean, std, comparison.scores["nll"]])


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_results_do_not_depend_on_the_backend(backend):
    expected = run_fit_predict_and_compare(n_jobs=1)
    with joblib.parallel_config(backend):
        np.testing.assert_array_equal(run_fit_predict_and_compare(n_jobs=2), expected)
