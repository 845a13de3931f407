"""A real scheduler and two workers, each a process of its own on loopback."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config

import errbar
from errbar.cli import main
from errbar.evaluation import dask

distributed = pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
METHODS = "pbp:epochs=5,pvi:epochs=30"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client, and the workers' processes."""
    directory = tmp_path_factory.mktemp("dask")
    file = directory / "scheduler.json"
    with ExitStack() as stack:

        def start_process(program, *options):
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK]
            command += ["--scheduler-file", str(file), *options]
            process = subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start_process("scheduler", "--port", "0")
        options = ("--no-nanny", "--nthreads", "1", "--local-directory", str(directory))
        workers = [start_process("worker", *options) for _ in range(2)]
        deadline = time.monotonic() + 120
        while not file.exists():
            assert time.monotonic() < deadline, "the scheduler did not start"
            time.sleep(0.1)
        client = stack.enter_context(distributed.Client(scheduler_file=str(file), timeout=120))
        client.wait_for_workers(2, timeout=120)
        yield client, workers


def count_completed_tasks(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_command_scores_match_local_run(cluster, tmp_path):
    client, _ = cluster

    def compute_scores(*flags):
        path = tmp_path / "scores.json"
        assert main(["compare", "--methods", METHODS, "--json", str(path), *flags]) == 0
        return [row | {"seconds": 0} for row in json.loads(path.read_text())["scores"]]

    remote = compute_scores("--scheduler", client.scheduler.address)
    assert remote == compute_scores("--jobs", "1")
    assert min(count_completed_tasks(client).values()) > 0


def test_results_match_local_run_after_worker_is_killed(cluster):
    client, workers = cluster
    X = np.random.default_rng(0).standard_normal((100, 3))
    options = {"X": X, "y": np.sin(X).sum(axis=1), "methods": METHODS, "splits": 3}

    def kill_worker(done, total, method):
        if done == 4:  # The first trial after the baselines: the worker has unfinished fits.
            workers[0].kill()

    with parallel_config("dask", client=client):
        remote = errbar.compare(**options, progress=kill_worker)
    assert workers[0].wait() != 0
    assert len(count_completed_tasks(client)) == 1
    local = errbar.compare(**options, n_jobs=1)
    assert remote.tables().keys() == local.tables().keys()
    for name, table in local.tables().items():
        untimed = [column for column in table if not column.endswith("seconds")]
        pd.testing.assert_frame_equal(
            remote.tables()[name][untimed], table[untimed], check_exact=True
        )


def test_unreachable_scheduler_reports_error(monkeypatch, capsys):
    monkeypatch.setattr(dask, "TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        assert (
            main(
                ["compare", "--scheduler", f"tcp://127.0.0.1:{unlistened_socket.getsockname()[1]}"]
            )
            == 1
        )
    assert "Cannot reach a Dask scheduler" in capsys.readouterr().err.splitlines()[-1]


def test_missing_dask_reports_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["compare", "--scheduler", "tcp://127.0.0.1:0"]) == 1
    assert 'pip install ".[dask]" in a clone of errbar' in capsys.readouterr().err
