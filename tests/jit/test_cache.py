import errno
import pickle

import pytest
from numba.core.caching import IndexDataCacheFile

from errbar.jit import cache


def increment(value):
    return value + 1


@pytest.fixture
def create_kernel(tmp_path, monkeypatch):
    """Return a factory of dispatchers that share only the disk cache, as new processes do."""
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)

    def create():
        monkeypatch.setattr(cache, "_kernels", {})
        return cache.kernel(increment)

    return create


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "other pickle": lambda content: pickle.dumps(None),
    "overwritten block": lambda content: content[:200] + b"\xff" * 64 + content[264:],
}


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_recompiled_and_repaired(create_kernel, tmp_path, pattern, corruption):
    create_kernel()(1)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    for expected_hit_count in (0, 1):
        dispatcher = create_kernel()
        assert dispatcher(1) == 2
        assert dispatcher.stats.cache_hits.total() == expected_hit_count


@pytest.mark.parametrize("method", ["_save_index", "_save_data"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_write_failure_does_not_affect_results(create_kernel, tmp_path, monkeypatch, method, code):
    def raise_error(*arguments):
        raise OSError(code, "write failed")

    create_kernel()(1)
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")  # The integer signature's data file remains.
    monkeypatch.setattr(IndexDataCacheFile, method, raise_error)
    assert [create_kernel()(0.5) for _ in range(2)] == [1.5, 1.5]
