import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import uci
import uci_data
from scipy import stats

import errbar


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """A directory with a small synthetic set with an integer target, registered as yacht."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2))
    table = np.column_stack([np.round(3 * x[:, 0] + rng.normal(size=120)), x])
    arrays = {"uci": dict(zip(uci_data.TABLE_FILES, (table, [1, 2], [0]), strict=True))}
    orders = {"uci": [rng.permutation(120) for _ in range(2)], "uci-gap": [np.argsort(x[:, 1])]}
    checksums = []
    for kind, splits in orders.items():
        files = arrays.setdefault(kind, {})
        for i, order in enumerate(splits):
            files |= {f"index_train_{i}.txt": order[30:], f"index_test_{i}.txt": order[:30]}
        directory = tmp_path / "published" / kind / "yacht" / "data"
        directory.mkdir(parents=True)
        for name, array in files.items():
            np.savetxt(directory / name, array)
        checksums.append(
            uci_data.compute_checksum([(directory / name).read_bytes() for name in files])
        )
    monkeypatch.setitem(uci_data.DATASETS, "yacht", uci_data.DatasetInfo("yacht", 2, 1, *checksums))
    monkeypatch.setenv("ERRBAR_UCI", "")
    monkeypatch.setenv("ERRBAR_CACHE", "")
    monkeypatch.setattr(uci_data, "user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "published"


@pytest.fixture
def requests(data_directory, monkeypatch):
    """The paths requested from a loopback server that replaces the download sources."""
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requested_paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=data_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for kind in uci_data.SOURCES:
            monkeypatch.setitem(
                uci_data.SOURCES, kind, f"http://127.0.0.1:{server.server_port}/{kind}"
            )
        yield requested_paths
        server.shutdown()


def test_files_are_downloaded_once_and_again_if_corrupted(data_directory, requests):
    root = uci_data.ensure_data(["yacht"], gap=True)
    assert len(requests) == 9
    for actual, expected in zip(
        *(
            uci_data.load_split(directory, "yacht", 0, gap=True)
            for directory in (root, data_directory)
        ),
        strict=True,
    ):
        np.testing.assert_array_equal(actual, expected)
    uci_data.ensure_data(["yacht"], gap=True)
    assert len(requests) == 9

    corrupted = "uci-gap/yacht/data/index_test_0.txt"
    (root / corrupted).write_text("1\n")
    uci_data.ensure_data(["yacht"], gap=True)
    assert (root / corrupted).read_bytes() == (data_directory / corrupted).read_bytes()


def test_download_with_wrong_checksum_writes_no_files(data_directory, requests, tmp_path):
    (data_directory / "uci/yacht/data/index_target.txt").write_text("1\n")
    with pytest.raises(errbar.ErrbarError, match="checksum"):
        uci_data.ensure_data(["yacht"])
    assert not list(tmp_path.glob("cache/**/*.txt"))


def test_error_names_missing_file(data_directory, requests):
    (data_directory / "uci/yacht/data/index_test_1.txt").unlink()
    with pytest.raises(errbar.ErrbarError, match=r"index_test_1\.txt"):
        uci_data.ensure_data(["yacht"], data_directory)
    assert not requests


def test_run_scores_estimator_and_resumes_from_cache(data_directory, tmp_path, capsys):
    results = tmp_path / "results"
    command = [
        "pbp",
        "--sets=yacht",
        f"--data={data_directory}",
        f"--results={results}",
        "--jobs=1",
    ]
    uci.main([*command, "--splits=1"])
    (cache_file,) = results.iterdir()
    modification_time = cache_file.stat().st_mtime_ns

    x_train, y_train, x_test, y_test = uci_data.load_split(data_directory, "yacht", 0)
    model = errbar.BayesianRegressor("pbp", random_state=0).fit(x_train, y_train)
    normal = stats.norm(*model.predict(x_test, return_std=True))
    scores = json.loads(cache_file.read_text())["scores"]
    assert scores["log_likelihood"] == pytest.approx(normal.logpdf(y_test).mean(), abs=1e-4)
    mass = normal.cdf(y_test + 0.5) - normal.cdf(y_test - 0.5)
    assert scores["rounded"] == pytest.approx(np.log(mass).mean(), abs=1e-4)
    assert f"| yacht | 1 | {scores['log_likelihood']:.3f} | -1.63 |" in capsys.readouterr().out

    uci.main(command)
    assert len(list(results.iterdir())) == 2
    assert cache_file.stat().st_mtime_ns == modification_time
