"""Resumable benchmark runs: one JSON file for each finished run."""

import hashlib
import json
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed
from rich.console import Console
from rich.progress import track

import errbar
from errbar.utils.files import write_atomically

Scores = dict[str, float]


def collect_scores(
    runs: Sequence[Any],
    score_run: Callable[[Any], Scores],
    cache_directory: Path,
    *,
    peers: Container[str],
    jobs: int,
    ignore_cache: bool,
) -> dict[Any, Scores]:
    """Return the scores of `runs`, calling `score_run` for those that are not cached.

    Args:
        runs: Named tuples with the field `method`, which hold all that the scores depend on.
        score_run: Fits and scores one run.
        cache_directory: The directory of the cache, which is created if needed.
        peers: The methods whose cached scores survive a change to errbar's source.
        jobs: The number of concurrent runs.
        ignore_cache: Whether to repeat cached runs.
    """
    sources = sorted(Path(errbar.__file__).parent.rglob("*.py"))
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    cache_directory.mkdir(parents=True, exist_ok=True)
    keys = {run: repr(("" if run.method in peers else source_hash, run)).encode() for run in runs}
    paths = {
        run: cache_directory / f"{hashlib.sha256(key).hexdigest()[:24]}.json"
        for run, key in keys.items()
    }
    pending = [run for run, path in paths.items() if ignore_cache or not path.exists()]
    tasks = (delayed(_score_and_cache)(score_run, run, paths[run]) for run in pending)
    finished = Parallel(jobs, return_as="generator_unordered")(tasks)
    console = Console(stderr=True)
    quiet = not console.is_terminal
    for _ in track(finished, "Fitting", len(pending), console=console, disable=quiet):
        pass
    return {run: json.loads(path.read_text())["scores"] for run, path in paths.items()}


def _score_and_cache(score_run: Callable[[Any], Scores], run: Any, path: Path) -> None:
    record = json.dumps({"run": run._asdict(), "scores": score_run(run)})
    with write_atomically(path) as temporary:
        temporary.write_text(record)
