"""Jobs on a file system without locks."""

import errno
import fcntl
import os

import pytest
from episodes import contents

from rl_prep import RlPrepError, Windows, build


def failing(number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    return flock


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_brings_a_warning(store, tmp_path, monkeypatch, said, number):
    expected = contents(build(store, tmp_path / "locked", Windows()))
    assert "no locks" not in said()
    monkeypatch.setattr(fcntl, "flock", failing(number))
    assert contents(build(store, tmp_path / "out", Windows())) == expected
    assert "has no locks" in said()


def test_another_failure_to_lock_is_an_error(store, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.EIO))
    with pytest.raises(RlPrepError, match=os.strerror(errno.EIO)):
        build(store, tmp_path / "out", Windows())
