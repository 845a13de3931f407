import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import uci_data

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run_script(name, *arguments, blocked_packages=()):
    """Run the benchmark `name` in a subprocess in which `blocked_packages` cannot be imported."""
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked_packages!r}));"
        f"runpy.run_path({name!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=BENCHMARKS)


def test_speed_skips_and_reports_missing_peers(tmp_path):
    info = uci_data.DATASETS["concrete"]
    directory = tmp_path / "uci" / info.directory / "data"
    directory.mkdir(parents=True)
    table = np.random.default_rng(0).normal(size=(1000, 3))
    files = dict(zip(uci_data.TABLE_FILES, (table, [0, 1], [2]), strict=True))
    for split in range(info.split_count):
        files[f"index_train_{split}.txt"] = np.arange(900)
        files[f"index_test_{split}.txt"] = np.arange(900, 1000)
    for name, array in files.items():
        np.savetxt(directory / name, array)

    arguments = "--methods=pbp", "--networks=1x50", f"--data={tmp_path}"
    process = run_script("speed.py", *arguments, blocked_packages=("jax", "bensemble"))
    assert process.returncode == 0, process.stderr
    assert "Skipping JAX" in process.stdout
    assert "Skipping bensemble" in process.stdout
    assert "| Network | Method | errbar |\n|---|---|---|\n| 1x50 | pbp |" in process.stdout


def test_laplace_peer_reads_from_data_option(tmp_path):
    pytest.importorskip("torch")
    process = run_script("laplace_peer.py", f"--data={tmp_path}")
    assert process.stderr.startswith(f"error: The data file {tmp_path}")
