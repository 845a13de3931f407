"""Compilation with numba, cached in the user's cache directory."""

import hashlib
import logging
import os
import pickle
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import register_jitable
from platformdirs import user_cache_path

from errbar.jit.inlining import InlineCompiler
from errbar.jit.simd.vector import REGISTER_BYTES

F = TypeVar("F", bound=Callable[..., Any])

# Without numba's allocator a kernel cannot make arrays, and its slices cost no reference counting.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
# Calls pass tuples of arrays field by field, which costs more than small functions do.
INLINED = {**OPTIONS, "forceinline": True, "pipeline_class": InlineCompiler}

# numba does not notice an edit to a callee in another file, so the cache path has their hash.
SHARED_SOURCES = (
    "jit/**/*.py",
    "backends/numba/*.py",
    "likelihoods/*.py",
    "predictive/censoring.py",
    "predictive/densities.py",
    "predictive/special.py",
    "training/adam.py",
    "methods/variational/state.py",
    "methods/pbp/moments.py",
    "methods/pbp/precisions.py",
)

logger = logging.getLogger(__name__)
_lock = threading.Lock()
_kernels: dict[Callable[..., Any], Any] = {}


def jitable(function: F) -> F:
    """Let compiled code call `function`, which remains a plain Python function."""
    return cast(F, register_jitable(**INLINED)(function))


def jitable_view(function: F) -> F:
    """Apply `jitable` to a function that returns a view, for which numba needs its allocator."""
    return cast(F, register_jitable(**{**INLINED, "_nrt": True})(function))


def kernel(function: F) -> F:
    """Return `function` compiled and cached on disk. It releases the GIL and cannot allocate."""
    with _lock:
        if function not in _kernels:
            dispatcher = numba.njit(nogil=True, **OPTIONS)(function)
            _enable_cache(dispatcher)
            _kernels[function] = dispatcher
        return cast(F, _kernels[function])


@cache
def get_cache_directory() -> Path:
    """Return the directory of compiled code: in ERRBAR_CACHE if set, else in the user's cache."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(f"{numba.__version__} {REGISTER_BYTES}".encode())
    for path in sorted(path for pattern in SHARED_SOURCES for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    root = Path(os.environ.get("ERRBAR_CACHE") or user_cache_path("errbar"))
    return root / "compiled" / digest.hexdigest()[:16]


class _VerifiedCacheFile(IndexDataCacheFile):
    """Stores each entry with its key and a checksum; corrupt machine code would crash the process.

    The key detects a data file of another signature, which a rebuilt index can refer to.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((key, data))
        super().save(key, (zlib.crc32(payload), payload))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        if entry is None or entry[0] != zlib.crc32(entry[1]):
            return None
        stored_key, data = pickle.loads(entry[1])
        return data if stored_key == key else None

    def _load_index(self) -> Any:
        """Treat an unreadable index as empty, so that the next `save` replaces it."""
        try:
            return super()._load_index()
        except Exception:  # Unpickling corrupt bytes can raise any exception type.
            return {}


class _KernelCache(FunctionCache):
    """A disk cache in which a failed read is a miss and a failed write is skipped."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _VerifiedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load without the base class's import of numba's compiler, which takes half a second."""
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)
        except Exception as error:  # Unpickling corrupt bytes can raise any exception type.
            logger.debug("Cannot read the compile cache in %s: %r", self.cache_path, error)
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            self._save_overload(sig, data)
        except (OSError, ValueError) as error:  # ValueError: a corrupt file name in the index.
            logger.debug("Cannot write the compile cache in %s: %r", self.cache_path, error)


def _enable_cache(dispatcher: Any) -> None:
    settings: Any = numba.config
    original_directory, settings.CACHE_DIR = settings.CACHE_DIR, str(get_cache_directory())
    try:
        with suppress(RuntimeError):  # No writable directory: compile in every process.
            dispatcher._cache = _KernelCache(dispatcher.py_func)
    finally:
        settings.CACHE_DIR = original_directory


class _CompilationListener(event.Listener):
    """Logs one message when the first kernel starts to compile."""

    has_reported = False

    def on_start(self, start_event: Any) -> None:
        if not self.has_reported and start_event.data["dispatcher"].py_func in _kernels:
            self.has_reported = True
            logger.info("Compiling for this machine. Later runs of this job use the cache.")

    def on_end(self, end_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())
