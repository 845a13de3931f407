"""Two gloo processes on the loopback interface, compared with one process."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

SCRIPT = Path(__file__).with_name("distributed_worker.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, SCRIPT, output_directory, r], env=environment)
        for r in "01"
    ]
    try:
        expected = runpy.run_path(str(SCRIPT))["compute_results"]()
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return expected, *(torch.load(output_directory / f"{rank}.pt") for rank in "01")


@pytest.mark.parametrize("name", ["classification", "regression", "diagonal", "full", "layers"])
def test_two_ranks_equal_one_process(results, name):
    expected, first, second = (result[name] for result in results)
    torch.testing.assert_close(first, expected, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(second, expected, rtol=1e-5, atol=1e-7)


def test_gradients_are_synchronized_under_independent_noise(results):
    _, first, second = (result["independent noise"] for result in results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
