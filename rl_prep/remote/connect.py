"""From an address to its service. Each client is imported only when it is needed."""

import os
import threading
from dataclasses import replace
from functools import lru_cache

from rl_prep.remote.address import Address, Place
from rl_prep.remote.service import Service

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")

_connecting = threading.Lock()
os.register_at_fork(before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release)


@lru_cache(64)
def _connected(top: Address, process: int, settings: object) -> Service:
    if top.repo:
        from rl_prep.remote.hub import Hub

        return Hub(top)
    from rl_prep.remote.relay import open_bucket

    return open_bucket(top)


def service(address: Address) -> Service:
    """This process's. It keeps its connections for as long as the credentials in the environment stay the same."""
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))
    with _connecting:
        return _connected(replace(address, key=""), os.getpid(), settings)


def pinned(place: Place) -> Place:
    """On the Hub, at the commit that its branch or tag stands for now."""
    if not (isinstance(place, Address) and place.repo):
        return place
    from rl_prep.remote.hub import commit_of

    return replace(place, revision=commit_of(place))


def read_small(place: Place) -> bytes | None:
    """A whole file, or None where there is none."""
    if isinstance(place, Address):
        return service(place).read_whole(place.key)
    return place.read_bytes() if place.is_file() else None
