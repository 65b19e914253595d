"""The cache of compiled code. Each `compiled` of one function stands for another process."""

import errno
import os
import runpy

import numba
import numpy as np
import pytest

SOURCE = """
from rl_prep.core.compiled import compiled

@compiled
def fill(out):
    out[0] = 3
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def first_call(cache, tmp_path):
    """What a new process gets for a type, and whether it had to compile."""
    (tmp_path / "loop.py").write_text(SOURCE)

    def call(dtype):
        fill = runpy.run_path(str(tmp_path / "loop.py"), run_name="__main__")["fill"]
        fill(out := np.zeros(1, dtype))
        return out[0], bool(fill.stats.cache_misses)

    return call


def test_two_first_runs_at_once_keep_their_own_code(first_call, cache):
    """Both find the cache empty. Then one is the last to write an index, and the other the last to write code."""
    first_call(np.float32)
    indexes = {path: path.read_bytes() for path in cache.rglob("*.nbi")}
    for path in indexes:
        path.unlink()
    first_call(np.int32)
    for path, index in indexes.items():
        path.write_bytes(index)
    assert [first_call(np.float32), first_call(np.int32)] == [(3, False), (3, False)]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_an_empty_file_in_the_cache_is_replaced(first_call, cache, pattern):
    first_call(np.float32)
    (file,) = cache.rglob(pattern)
    file.write_bytes(b"")
    assert [first_call(np.float32), first_call(np.float32)] == [(3, True), (3, False)]


def test_a_full_cache_is_done_without(first_call, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full)
    assert first_call(np.float32) == (3, True)
    assert not list(cache.rglob("*.nb?"))
