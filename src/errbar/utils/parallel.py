"""Parallel execution of independent tasks through joblib, and their cancellation."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK_SECONDS = 0.05

_n_jobs: ContextVar[int | None] = ContextVar("n_jobs", default=1)
_enclosing_maps: ContextVar[tuple[str, ...]] = ContextVar("enclosing_maps", default=())
_cancelled_maps: set[str] = set()


@contextmanager
def use_workers(n_jobs: int | None) -> Iterator[None]:
    """Let `parallel_map` use `n_jobs` workers inside the block; -1 means every core."""
    token = _n_jobs.set(n_jobs)
    try:
        yield
    finally:
        _n_jobs.reset(token)


def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    on_done: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order, on threads or the active backend.

    Maps nested in a task run sequentially. The calling thread runs `on_done`, by default a no-op,
    on each result as it arrives.
    """
    items, results, map_id = list(items), [], uuid.uuid4().hex
    is_sequential = _n_jobs.get() == 1 or len(items) < 2
    try:
        for result in map(function, items) if is_sequential else _submit(function, items, map_id):
            on_done(result)
            results.append(result)
    except BaseException:
        _cancelled_maps.add(map_id)
        raise
    return results


def _submit(function: Callable[[Item], Result], items: list[Item], map_id: str) -> Iterable[Result]:
    """Run `function` on `items` with the active joblib backend, or threads for `multiprocessing`.

    That backend cannot pickle closures and forks a new pool for each map. Kernels release the GIL,
    so threads use the same number of cores.
    """
    # Slow to import, and not needed to predict a few rows.
    from joblib.parallel import MultiprocessingBackend, Parallel, delayed, get_active_backend

    backend, _ = get_active_backend(prefer="threads")
    use_threads = isinstance(backend, MultiprocessingBackend)
    can_stream = use_threads or backend.supports_return_generator
    pool = Parallel(
        n_jobs=_n_jobs.get(),
        backend="threading" if use_threads else None,
        prefer="threads",
        return_as="generator" if can_stream else "list",
        max_nbytes=None,  # Memory-mapped arrays are read-only, and kernels need writable ones.
    )
    maps = (*_enclosing_maps.get(), map_id)
    return pool(delayed(_run_task)(function, item, maps) for item in items)


def _run_task(function: Callable[[Item], Result], item: Item, maps: tuple[str, ...]) -> Result:
    token = _enclosing_maps.set(maps)
    try:
        with use_workers(1):
            return function(item)
    finally:
        _enclosing_maps.reset(token)


def iter_interruptible_chunks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Split the steps from `start` to `stop` into ranges that take about `CHUNK_SECONDS` each.

    Compiled code cannot handle SIGINT, and only the main thread receives it, so a worker raises
    `KeyboardInterrupt` here once an enclosing map has been cancelled.
    """
    chunk_size = 4
    while start < stop:
        if not _cancelled_maps.isdisjoint(_enclosing_maps.get()):
            raise KeyboardInterrupt
        end = min(start + chunk_size, stop)
        start_time = time.perf_counter()
        yield start, end
        elapsed = max(time.perf_counter() - start_time, 1e-6)
        chunk_size = max(1, int(chunk_size * min(CHUNK_SECONDS / elapsed, 100)))
        start = end
