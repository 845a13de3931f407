import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sweep reads /proc")


def test_peak_memory_excludes_earlier_allocations():
    from sweep_measurement import measure_call

    assert measure_call(lambda: np.ones(100 * 2**17).sum())[0].megabytes == pytest.approx(
        100, abs=15
    )
    assert measure_call(lambda: np.ones(10).sum())[0].megabytes < 15


def test_sweep_measures_every_estimator_feature():
    script = Path(__file__).parents[2] / "benchmarks" / "sweep.py"
    command = [sys.executable, script, "--shapes=50", "--methods=pbp", "--faces=reading,estimator"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for feature in ("read", "encode", "fit", "predict", "CRPS", "calibrate", "load", "one row"):
        assert f"| {feature} |" in output
