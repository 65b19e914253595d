"""Writing a folder at an address so that a kill loses little, and so that nobody else's file is touched.

A mark there names the job and the files that it may write. It comes first, the manifest comes last, and then the mark
goes. This machine has only a lock, the receipts and the files that are under way, in rl-prep's cache folder.
"""

import fcntl
import json
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from rl_prep.core.arrays import Json
from rl_prep.core.errors import FolderError, OptionError, RemoteError
from rl_prep.core.messages import listing
from rl_prep.disk.disk_cache import cache_home
from rl_prep.disk.folder import checked_reading, read_state
from rl_prep.disk.journal import JOURNAL
from rl_prep.disk.manifest import (
    MANIFEST,
    UPLOAD,
    FileEntry,
    Listing,
    Manifest,
    carried_name,
    digest,
    entry_of,
    is_manifest,
    parents_of,
    read_manifest,
)
from rl_prep.disk.workspace import SCRATCH, Workspace, replacing
from rl_prep.jobs.job import Job, explaining, locked, say_finished
from rl_prep.jobs.output import check_command, command_of
from rl_prep.remote.address import Address
from rl_prep.remote.connect import read_small, service
from rl_prep.remote.service import Stat, together

# The Hub limits both the files of a commit and the commits of an hour.
COMMIT_FILES, _COMMIT_SECONDS = 100, 120


class _Mark(msgspec.Struct):
    job: str
    command: str
    claims: list[str]  # names, or patterns with *
    old: list[str]  # what an earlier job wrote, and this one may replace or delete


def _among(names: Collection[str], claims: Collection[str]) -> set[str]:
    patterns, exact = [claim for claim in claims if "*" in claim], set(claims)
    return {name for name in names if name in exact or any(fnmatchcase(name, pattern) for pattern in patterns)}


def listed_at(address: Address) -> Listing:
    """Every file of a finished folder, with its manifest and with the stores that it took along."""
    manifest, journal = read_state(address)
    files = manifest.files | {MANIFEST: entry_of(read_small(address / MANIFEST) or b"")}
    files |= {JOURNAL: entry_of(journal.entries.tobytes())} if journal else {}

    def carried(folder: str) -> Listing:
        return listed_at(address / folder) if read_small(address / folder / MANIFEST) else {}

    folders = list(map(carried_name, parents_of(manifest)))
    for folder, own in zip(folders, together(carried, folders), strict=True):
        files |= {f"{folder}/{name}": entry for name, entry in own.items()}
    return files


@dataclass(frozen=True)
class Sender:
    """Uploads files, from any thread or process. On the Hub they wait for a commit, as lines in `staged`."""

    address: Address
    staged: Path

    def __call__(self, name: str, path: Path, entry: FileEntry) -> None:
        self.stage(service(self.address).put((self.address / name).key, path, entry.hash))
        with suppress(FileNotFoundError):  # another worker has just committed them
            times = [file.stat().st_mtime for file in self.staged.glob("*.json")]
            if len(times) >= COMMIT_FILES or (times and time.time() - min(times) > _COMMIT_SECONDS):
                self.commit()

    def put(self, name: str, data: bytes) -> None:
        Workspace(self.staged.with_name("small"), self).put(name, data)

    def stage(self, changes: Sequence[Json]) -> None:
        for change in changes:
            with replacing(self.staged / f"{time.time_ns()}-{uuid.uuid4().hex}.json", sync=False) as file:
                file.write(json.dumps(change).encode())

    def commit(self) -> None:
        self.staged.mkdir(exist_ok=True)
        with open(self.staged / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            files = sorted(self.staged.glob("*.json"))
            for start in range(0, len(files), COMMIT_FILES):
                some = files[start : start + COMMIT_FILES]
                service(self.address).commit([json.loads(file.read_bytes()) for file in some])
                for file in some:
                    file.unlink()


class Upload(Job):
    """A job whose files leave this machine as they are finished."""

    under_way = 0  # the bytes of the files that its tasks write at once

    def __init__(self, address: Address, key: str, command: str) -> None:
        super().__init__(cache_home() / "uploads" / digest(str(address)), key, command)
        self.address, self.label, self.send = address, str(address), Sender(address, self.work / "staged")
        self.space.send = self.send
        self.there: dict[str, Stat] = {}  # what the address held when the job began
        self.finished: Manifest | None = None  # and the folder among that, with its files
        self.listed: Listing = {}
        self.old: set[str] = set()

    def _listing(self) -> dict[str, Stat]:
        prefix = f"{self.address.key}/" if self.address.key else ""
        return {key.removeprefix(prefix): stat for key, stat in service(self.address).listing(self.address.key).items()}

    def look(self) -> None:
        try:
            self.send.commit()  # what an interrupted run had sent
        except (RemoteError, ValueError):  # the Hub may have discarded that by now
            shutil.rmtree(self.send.staged)
        self.there = self._listing()
        if MANIFEST in self.there and is_manifest(read_small(self.address / MANIFEST) or b""):
            self.finished, self.listed = read_manifest(self.address), listed_at(self.address)

    def is_missing(self, files: Listing) -> bool:
        local = {name: entry for name, entry in files.items() if name.startswith(SCRATCH)}
        return super().is_missing(local) or any(self.size_at(name) != files[name].size for name in files.keys() - local)

    def size_at(self, name: str) -> int | None:
        return self.there[name].size if name in self.there else None

    def _mark(self) -> _Mark | None:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(read_small(self.address / UPLOAD) or b"", type=_Mark)
        return None

    def in_the_way(self, names: Collection[str]) -> FolderError:
        return FolderError(
            f"{self.address} already has {listing(sorted(names), 3)}, which rl-prep did not write, and which not even "
            "--overwrite replaces. Choose another address."
        )

    def is_done(self, is_same: bool) -> bool:
        """`is_same` says that the finished folder there is the one that this job would write."""
        if is_done := is_same and not self.is_missing(self.listed):
            if (mark := self._mark()) and mark.job == self.key:
                self._unmark()
            say_finished(self.address)
        return is_done

    def claim(self, claims: Collection[str], overwrite: bool) -> None:
        """Before the first file. From here until `publish`, the folder is unfinished."""
        mark, commands = self._mark(), {"record": "fetch"}
        if owner := command_of(self.finished) if self.finished else mark and mark.command:
            check_command(self.address, commands.get(owner, owner), commands.get(self._command, self._command))
        is_resumed = bool(mark and mark.job == self.key)
        if self.finished and not (overwrite or is_resumed):
            raise FolderError(
                f"{self.address} already holds {self.finished.title} made from another input or with other options. "
                "Add --overwrite to replace it, or choose another address."
            )
        if mark and not (overwrite or is_resumed):
            raise FolderError(
                f"{self.address} holds unfinished work from another input or other options. Run that command again to "
                "finish it, or add --overwrite to start afresh."
            )
        begun = _among(self.there, mark.claims) - {MANIFEST} if mark else set()
        self.old = {*self.listed, *(mark.old if mark else ()), *(() if is_resumed else begun)} & self.there.keys()
        if foreign := _among(self.there, [*claims, MANIFEST]) - self.old - begun:
            raise self.in_the_way(foreign)
        if not is_resumed:
            self.clear()  # the receipts are of files that are not there
            self.send.put(
                UPLOAD, msgspec.json.encode(_Mark(self.key, self._command, [*claims], sorted(self.old - {MANIFEST})))
            )
        if self.finished:
            self._delete([MANIFEST])
        self.send.commit()
        self.begin(overwrite=True)

    def _delete(self, names: Collection[str]) -> None:
        self.send.stage(service(self.address).delete([(self.address / name).key for name in names]))

    def publish(self, manifest: bytes, files: Listing) -> None:
        self.send.commit()
        self.there, mark = self._listing(), self._mark()
        if not mark or mark.job != self.key or self.is_missing(files):
            raise FolderError(f"Something else has changed {self.address} meanwhile. Run the same command again.")
        self._delete(self.old.intersection(self.there) - files.keys())
        self.send.put(MANIFEST, manifest)
        self._unmark()

    def _unmark(self) -> None:
        self._delete([UPLOAD])
        self.send.commit()
        self.clear()

    def finish(self, manifest: Manifest) -> None:
        self.publish(self.sealed(manifest), self.files)

    @property
    def has_work(self) -> bool:
        return super().has_work or any(self.send.staged.glob("*.json"))

    def need_room(self, size: int, remedy: str) -> None:
        """Only the files that are under way lie here."""
        remedy = "Use a smaller --shard-size or fewer --workers, or name a folder on another disk in RL_PREP_CACHE."
        super().need_room(min(size, self.under_way), remedy)


@contextmanager
def open_upload(address: Address, key: str, command: str, public: bool = False) -> Iterator[Upload]:
    """With a look at what the address holds. A Hub repository that is missing is created."""
    if address.is_web:
        raise OptionError(f"{address} is on a web server, which can only be read. Write to a bucket or to the Hub.")
    job = Upload(address, key, command)
    with explaining(job.out), locked(job), checked_reading():
        service(address).create(public)
        job.look()
        yield job
