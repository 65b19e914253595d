"""Reaching a bucket from a forked process, such as a DataLoader's worker.

obstore's threads do not survive a fork, and it would wait for them for ever. So the child starts a fresh Python that
makes its requests, and that ends with it.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from functools import cache
from multiprocessing.managers import BaseManager
from typing import Any

from rl_prep.core.errors import RemoteError
from rl_prep.remote.address import Address
from rl_prep.remote.service import Service

_forks: list[bool] = []  # for each that led to this process, whether obstore was loaded by then
os.register_at_fork(after_in_child=lambda: _forks.append("obstore" in sys.modules))


def _bucket(top: Address) -> Service:
    from rl_prep.remote.bucket import Bucket

    return Bucket(top)


class _Manager(BaseManager):
    bucket: Any


_Manager.register("bucket", _bucket)


@cache
def _relay(process: int) -> tuple[_Manager, object]:
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
    relay = subprocess.Popen([sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert relay.stdout
    if not (answer := relay.stdout.read()):
        raise RemoteError('A forked process cannot reach the bucket. Give DataLoader multiprocessing_context="spawn".')
    (manager := _Manager(*pickle.loads(answer))).connect()
    return manager, relay


def open_bucket(top: Address) -> Service:
    bucket: Service = _relay(os.getpid())[0].bucket(top) if any(_forks) else _bucket(top)
    return bucket


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server = _Manager(authkey=(key := os.urandom(32))).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.write(1, pickle.dumps((server.address, key)))
    os.dup2(2, 1)
    sys.stdin.read()
