"""What rl-prep asks of a place that keeps files, and the threads on which it waits for the answers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rl_prep.core.arrays import Json
from rl_prep.core.errors import Changed, RemoteError
from rl_prep.core.tasks import T
from rl_prep.remote.address import Address

IN_FLIGHT = 128  # requests of one process. At 30 ms each, that allows about 4,000 a second


class Stat(NamedTuple):
    size: int
    version: str  # differs after the file was written again


class Service(ABC):
    """One bucket, host or revision of a data set. Each call retries within limits, and then raises a RemoteError."""

    def __init__(self, top: Address) -> None:
        self.top = top

    @abstractmethod
    def read(self, key: str, start: int, stop: int, stat: Stat) -> bytes:
        """Exactly these bytes of exactly that version."""

    @abstractmethod
    def read_whole(self, key: str) -> bytes | None:
        """None where there is no such file."""

    @abstractmethod
    def listing(self, folder: str) -> dict[str, Stat]:
        """Every file below the folder, by its key."""

    def stats(self, folder: str, keys: Collection[str]) -> dict[str, Stat]:
        """At least those of the keys that exist."""
        return self.listing(folder)

    @abstractmethod
    def holds(self, key: str, stat: Stat, path: Path, hash: str) -> bool:
        """Whether the file there has the bytes of `path`, which have this hash."""

    @abstractmethod
    def put(self, key: str, path: Path, hash: str) -> list[Json]:
        """Upload a file. Where it only appears with a commit, this gives the changes to commit."""

    @abstractmethod
    def delete(self, keys: Collection[str]) -> list[Json]:
        """As `put`."""

    def create(self, public: bool) -> None:
        """Make a Hub repository, unless it exists."""
        return

    def commit(self, changes: list[Json]) -> None:
        return

    def tag(self, name: str) -> None:
        """On the Hub, make this tag stand for the latest commit."""
        return

    def changed(self, key: str) -> Changed:
        return Changed(
            f"{self.top / key} was changed, cut short or removed after it was first seen, so it is not read. Open the "
            "folder again. If it is a linked video, restore it, or fetch again with --overwrite."
        )

    def ignores_ranges(self) -> RemoteError:
        return RemoteError(
            f"The server of {self.top} does not answer a request for a range of bytes with just those. Use one that "
            "does, or copy the folder to this machine."
        )


@cache
def _threads(job: str, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(IN_FLIGHT, f"rl-prep-{job}")


def request(call: Callable[..., T], *args: Any) -> Future[T]:
    """Start a call that makes one request, when its turn comes."""
    return _threads("request", os.getpid()).submit(call, *args)


def soon(call: Callable[..., T], *args: Any) -> Future[T]:
    """Start a call that may itself wait for requests."""
    return _threads("ahead", os.getpid()).submit(call, *args)


def together(call: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """For calls that mostly wait, and that may nest."""
    with ThreadPoolExecutor(IN_FLIGHT, "rl-prep-waiting") as threads:
        return list(threads.map(call, items))
