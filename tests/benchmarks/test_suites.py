import numpy as np
import pandas as pd
import pytest
import suites
from scipy import stats
from suite_data import TableSplit, load_split

from errbar.errors import ErrbarError


@pytest.fixture
def directory(tmp_path):
    x = np.random.default_rng(0).normal(size=(3500, 2))
    table = pd.DataFrame({"x": x[:, 0], "target": np.expm1(x.sum(axis=1))})
    table.to_csv(tmp_path / "line.tsv.gz", sep="\t", index=False)
    # The CRPS of the true distribution, N(x, 1), is 1 / √π.
    references = {f"crps_fold{fold}": np.pi**-0.5 for fold in range(5)}
    manifest = pd.DataFrame([{"table": "line", "transform": "log1p"} | references])
    manifest.to_csv(tmp_path / "scoringbench.csv", index=False)
    return tmp_path


def test_scoringbench_folds_are_limited_and_disjoint(directory):
    first, second = (load_split(directory, "scoringbench", "line", fold) for fold in (0, 1))
    assert (len(first.x_train), len(first.x_test)) == (2400, 600)
    assert first.x_test.index.intersection(first.x_train.index.union(second.x_test.index)).empty


def test_run_reports_the_ratio_and_resumes_from_the_cache(directory, capsys, monkeypatch):
    arguments = f"scoringbench {directory} --methods map:epochs=20 --splits 1 --jobs 1".split()
    arguments += ["--results", str(directory / "results")]
    suites.main(arguments)
    output = capsys.readouterr().out
    assert float(output.split("Geometric mean ")[1].split()[0]) == pytest.approx(1, abs=0.07)
    monkeypatch.setattr(suites, "load_split", None)
    suites.main(arguments)
    assert capsys.readouterr().out == output
    with pytest.raises(ErrbarError, match="Unknown name 'circle'"):
        suites.main([*arguments, "--tables", "circle"])


def test_pinball_loss_converges_to_the_crps():
    levels, split = np.arange(0.0005, 1, 0.001), TableSplit("regression", *[pd.Series([0.7])] * 4)
    expected = 0.7 * (2 * stats.norm.cdf(0.7) - 1) + 2 * stats.norm.pdf(0.7) - np.pi**-0.5
    loss = suites.compute_loss(split, stats.norm.ppf(levels)[:, None], levels)
    assert loss == pytest.approx(expected, rel=1e-3)
