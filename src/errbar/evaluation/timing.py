"""A clock that excludes numba's compilation time, which only the first fit would incur."""

import threading
import time

from numba.core import event


class _CompilationTimer(threading.local, event.Listener):
    """The seconds that this thread has held, or waited for, numba's reentrant compiler lock."""

    seconds = 0.0
    depth = 0
    start_time = 0.0

    def on_start(self, lock_event: event.Event) -> None:
        if self.depth == 0:
            self.start_time = time.perf_counter()
        self.depth += 1

    def on_end(self, lock_event: event.Event) -> None:
        if self.depth == 1:
            self.seconds += time.perf_counter() - self.start_time
        self.depth = max(0, self.depth - 1)


_timer = _CompilationTimer()
event.register("numba:compiler_lock", _timer)


def read_clock() -> float:
    """Return `time.perf_counter()` minus this thread's compilation time, in seconds."""
    return time.perf_counter() - _timer.seconds
