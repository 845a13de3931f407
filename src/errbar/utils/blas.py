"""A limit of one BLAS thread, because the thread count changes the rounding of sums."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

_lock = threading.Lock()
_limit = ExitStack()
_reference_count = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread. The limit is process-wide, so it lasts until the last block exits."""
    global _reference_count
    with _lock:
        if not _reference_count:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _limit.close()
