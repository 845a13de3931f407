"""The training jobs in errbar, and a measurement of the core's peak FLOP rate."""

import time
from unittest import mock

import numpy as np
from harness import time_call
from speed_jobs import DROPOUT_RATE, LEARNING_RATE, RENYI_ALPHA, RENYI_SAMPLE_COUNT, Job, Timing

import errbar
from errbar.backends.numba.objective import Workspace
from errbar.core.data import ArrayData
from errbar.jit.cache import kernel
from errbar.jit.simd.fusion import fused
from errbar.methods.base import Method, ModelConfig

ACCUMULATOR_COUNT, UPDATES_PER_ACCUMULATOR = 12, 64


def _create_method(job: Job) -> Method:
    shared = {"epochs": job.epochs, "batch_size": job.batch_size, "learning_rate": LEARNING_RATE}
    variational = {"prior_std": 1.0, "ceiling": 1.0, **shared}
    return {
        "map": errbar.MAP(prior_precision=1.0, **shared),
        "dropout": errbar.Dropout(rate=DROPOUT_RATE, prior_precision=1.0, **shared),
        "pvi": errbar.PVI(**variational),
        "renyi": errbar.Renyi(alpha=RENYI_ALPHA, samples=RENYI_SAMPLE_COUNT, **variational),
        "pbp": errbar.PBP(epochs=job.epochs, stochastic_ep=False),
        "pbp with stochastic EP": errbar.PBP(epochs=job.epochs, stochastic_ep=True),
    }[job.method]


def fit(job: Job) -> tuple[float, np.ndarray]:
    """Return the CPU seconds of one fit of `job`, and the predicted means of the test rows."""
    method, start_time = _create_method(job), time.process_time()
    rows, request = ArrayData.from_arrays(job.x, job.y), ModelConfig(hidden_layer_sizes=job.hidden)
    posterior = method.fit_table(rows, request, np.random.default_rng(0))
    seconds = time.process_time() - start_time
    return seconds, posterior.compute_outputs(job.x_test).values.mean(axis=0)[:, 0]


def time_job(job: Job) -> Timing:
    """Fit `job` twice: the first fit includes loading the compiled code, the second times steps."""
    fit_seconds, predictions = fit(job)
    run_steps, timings = Workspace.run, []

    def run_timed(workspace, loop, start, stop, *state):
        timings.append(
            (time_call(run_steps, workspace, loop, start, stop, *state)[1], stop - start)
        )

    with mock.patch.object(Workspace, "run", run_timed):
        fit(job)
    seconds, step_count = np.sum(timings, axis=0)
    assert step_count == job.step_count
    return Timing(seconds / step_count, fit_seconds, predictions)


@fused(updates=1)
def _accumulate_products(value):
    sums = [value + offset for offset in range(ACCUMULATOR_COUNT)]
    for _ in range(UPDATES_PER_ACCUMULATOR):
        # Adding a constant instead reaches only a third of the peak on AVX2.
        sums = [total * value + value for total in sums]
    return 1e-3 * sum(sums)


@kernel
def _repeat_multiply_add(values, repeat_count):
    for _ in range(repeat_count):
        _accumulate_products(values)


def measure_peak_flops() -> float:
    """Return float32 FLOP/s for independent vector multiply-adds on registers."""
    values, repeat_count = np.full(1024, 0.5, np.float32), 4000
    seconds = min(time_call(_repeat_multiply_add, values, repeat_count)[1] for _ in range(5))
    return 2 * ACCUMULATOR_COUNT * UPDATES_PER_ACCUMULATOR * len(values) * repeat_count / seconds
