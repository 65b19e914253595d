"""Writing an output folder so that a kill at any moment loses nothing.

    OUT/.rl-prep-unfinished/
        lock           held while a writer lives
        job            the hash of the input and options that the files below belong to
        command        the name of the command that is writing
        files/         finished files, under their final names
        receipts/      one for each finished task
        old.json       the files of the output that is being replaced
        manifest.json  appears when all tasks are done; from then on the job only moves files into place

An earlier output stays whole until that last stage.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from rl_prep.core.errors import DataError, FolderError, NoRoom, OptionError, Unanswered
from rl_prep.core.messages import count, size_text
from rl_prep.core.progress import note, track, warn
from rl_prep.disk.folder import checked_reading, size_faults
from rl_prep.disk.manifest import (
    MANIFEST,
    RECORDING,
    WORK,
    Listing,
    Manifest,
    is_output,
    own_files,
    read_manifest,
    seal,
)
from rl_prep.disk.workspace import SCRATCH, Send, Workspace, replacing
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.output import check_command, command_of, replace_files, sync_folders

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ANY_JOB = "unanswered"  # an answer changes the options, so then only each task's own `inputs` say what is kept
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Task:
    """`call(workspace)` writes files and returns a struct or plain values. They come back as JSON's types.

    The name stands for the files that it writes. Where a job runs one name in several ways, `inputs` tells them apart.
    """

    name: str
    weight: int
    call: Callable[[Workspace], Any]
    inputs: str = ""


class _Receipt(msgspec.Struct):
    result: Any
    files: Listing
    inputs: str = ""


def _parsed(receipt: bytes) -> _Receipt:
    return msgspec.convert(json.loads(receipt), _Receipt)


def _perform(work: Path, send: Send | None, task: Task) -> _Receipt:
    if not work.is_dir():
        what = "RL_PREP_CACHE" if send else "the output"
        raise FolderError(f"A worker cannot see {work.parent}. Put {what} on a file system that all nodes share.")
    space = Workspace(work / "files", send)
    (work / "receipts" / task.name).unlink(missing_ok=True)
    with checked_reading():
        receipt = json.dumps(msgspec.to_builtins(_Receipt(task.call(space), space.written, task.inputs))).encode()
    with replacing(work / "receipts" / task.name, sync=False) as file:
        file.write(receipt)
    return _parsed(receipt)


class Job:
    def __init__(self, out: Path, key: str, command: str) -> None:
        self.out, self.label, self.key, self._command = out, str(out), key, command
        self.work = out.absolute() / WORK
        self.space = Workspace(self.work / "files")
        self.linked: Listing = {}  # files that the output lists, but that stay at their source
        self._seen: set[str] = set()  # the tasks that this run has come to before

    def _receipt(self, task: Task) -> _Receipt | None:
        try:
            receipt = _parsed((self.work / "receipts" / task.name).read_bytes())
        except (FileNotFoundError, ValueError, msgspec.ValidationError):
            return None
        return None if receipt.inputs != task.inputs or self.is_missing(receipt.files) else receipt

    def is_missing(self, files: Listing) -> bool:
        return bool(size_faults(self.space.root, files))

    def is_kept(self, task: Task) -> bool:
        return self._receipt(task) is not None

    def run(self, engine: Engine, label: str, unit: str, tasks: Sequence[Task]) -> list[Any]:
        """The results of the tasks, of which only those without a receipt are run."""
        receipts = {task.name: receipt for task in tasks if (receipt := self._receipt(task))}
        left = [task for task in tasks if task.name not in receipts]
        if receipts and label and self._seen.isdisjoint(receipts):
            note(f"{label}: keeping {count(len(receipts), 'finished task')} of {len(tasks):,} from an earlier run.")
        self._seen.update(task.name for task in tasks)
        with track(label, sum(task.weight for task in left) if label else 0, unit) as advance:
            fresh = engine.map(
                [(partial(_perform, self.work, self.space.send, task), task.weight) for task in left], advance
            )
        receipts.update(zip((task.name for task in left), fresh, strict=True))
        for receipt in receipts.values():
            self.space.written.update(receipt.files)
        return [receipts[task.name].result for task in tasks]

    def need_room(self, size: int, remedy: str) -> None:
        """Refuse unless the disk can hold `size` bytes, less what this job has already written."""
        done = sum(file.stat().st_size for file in self.space.root.rglob("[!.]*") if file.is_file())
        free = shutil.disk_usage(self.out).free
        if size - done > free:
            raise NoRoom(
                f"The output would not fit: it needs {size_text(size - done)}, and the disk of {self.out} has "
                f"{size_text(free)} free. {remedy}"
            )

    @property
    def files(self) -> Listing:
        """The size and hash of each file of the output so far."""
        files = self.space.written | self.linked
        return {name: files[name] for name in sorted(files) if not name.startswith(SCRATCH)}

    def sealed(self, manifest: Manifest) -> bytes:
        return seal(msgspec.structs.replace(manifest, job=self.key, files=self.files))

    def finish(self, manifest: Manifest) -> None:
        self.put_in_place(self.sealed(manifest), self.files.keys() - self.linked)

    def put_in_place(self, manifest: bytes, files: Iterable[str]) -> None:
        old = own_files(read_manifest(self.out)) if (self.out / MANIFEST).exists() else {}
        if taken := [name for name in sorted(files) if name not in old and os.path.lexists(self.out / name)]:
            raise FolderError(f"{self.out / taken[0]} is in the way, and rl-prep did not write it. Move it elsewhere.")
        with replacing(self.work / "old.json") as file:
            file.write(json.dumps(list(old)).encode())
        with replacing(self.work / MANIFEST) as file:
            file.write(manifest)
        self.move_into_place()

    def move_into_place(self) -> None:
        """Every step here can be repeated after a kill."""
        old = json.loads((self.work / "old.json").read_bytes())
        replace_files(self.space.root, self.out, own_files(read_manifest(self.work)), old)
        os.replace(self.work / MANIFEST, self.out / MANIFEST)
        sync_folders([self.out])
        self.clear()

    def clear(self) -> None:
        shutil.rmtree(self.work / "receipts", ignore_errors=True)
        shutil.rmtree(self.space.root, ignore_errors=True)
        (self.work / "job").unlink(missing_ok=True)

    @property
    def has_work(self) -> bool:
        return (self.work / MANIFEST).exists() or any((self.work / "receipts").glob("[!.]*"))

    def check_command(self, overwrite: bool) -> None:
        """The command that fetched a store has nothing to do there, also once episodes were recorded into it."""
        if (self.out / MANIFEST).exists():
            manifest = read_manifest(self.out)
            if overwrite or manifest.job != self.key or size_faults(self.out, own_files(manifest)):
                check_command(self.out, command_of(manifest), self._command)
        elif (self.work / RECORDING).exists():
            check_command(self.out, "record", self._command)
        elif self.has_work and (self.work / "command").exists():
            check_command(self.out, (self.work / "command").read_text(), self._command)

    def is_finished(self, overwrite: bool) -> bool:
        if overwrite or not (self.out / MANIFEST).exists():
            return False
        manifest = read_manifest(self.out)
        if manifest.job != self.key:
            raise FolderError(
                f"{self.out} already holds {manifest.title} made from another input or with other options. "
                "Add --overwrite to replace it, or choose another folder."
            )
        return not size_faults(self.out, own_files(manifest))

    def mark(self, key: str) -> None:
        with replacing(self.work / "job") as file:
            file.write(key.encode())

    def begin(self, overwrite: bool) -> None:
        owner = unfinished_key(self.out)
        if owner not in (self.key, _ANY_JOB):
            if self.has_work and not overwrite:
                raise FolderError(
                    f"{self.out} holds unfinished work from another input or other options. Run that command again "
                    "to finish it, or add --overwrite to start afresh."
                )
            self.clear()
        if owner != self.key:
            with replacing(self.work / "command") as file:
                file.write(self._command.encode())
            self.mark(self.key)
        for leftover in self.work.rglob(".*.tmp"):
            leftover.unlink(missing_ok=True)


def unfinished_key(out: Path) -> str | None:
    """That of the job whose work waits in `out`."""
    marker = out / WORK / "job"
    return marker.read_text() if marker.exists() else None


def check_output(out: Path, inputs: Iterable[Path]) -> None:
    for path in inputs:
        if path.resolve().is_relative_to(out.resolve()):
            raise FolderError(f"The output {out} is, or holds, this command's own input. Choose another folder.")
    if out.exists() and not (out.is_dir() and (is_output(out) or not any(out.iterdir()))):
        raise FolderError(
            f"{out} holds data that rl-prep did not write, which not even --overwrite replaces. "
            "Choose a new or empty folder."
        )
    if (out / MANIFEST).exists():
        read_manifest(out)


def _take_lock(lock: BinaryIO, out: Path) -> bool:
    """Whether this command may write. The last holder removes the file, so it must still be the one at its path."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        warn(f"The file system of {out} has no locks. Make sure that no other rl-prep command writes there meanwhile.")
        return True


def _leave_locks() -> None:
    """A forked child would keep a lock for as long as it lives, also after its parent was killed."""
    while _held:
        _held.popitem()[1].close()


_held: dict[Path, BinaryIO] = {}
os.register_at_fork(after_in_child=_leave_locks)


def is_recorded_elsewhere(path: Path) -> bool:
    """Whether another process has a writer on this store, or had one when it was killed."""
    return (path / WORK / RECORDING).exists() and path.resolve() not in _held


@contextmanager
def locked(job: Job) -> Iterator[None]:
    """Hold the folder's lock. On the way out, remove all traces unless there is finished work to keep."""
    created, place = not job.out.exists(), job.out.resolve()
    job.work.mkdir(parents=True, exist_ok=True)
    with open(job.work / "lock", "ab") as lock:
        if not _take_lock(lock, job.out):
            other = (
                "Another writer is recording into"
                if (job.work / RECORDING).exists()
                else "Another rl-prep command is writing"
            )
            raise FolderError(f"{other} {job.label}. Wait for it, or choose another folder.")
        _held[place] = lock
        try:
            yield
        finally:
            if _held.pop(place, None) and not job.has_work:
                job.clear()
                shutil.rmtree(job.work, ignore_errors=True)
                if created:
                    with suppress(OSError):
                        job.out.rmdir()


@contextmanager
def explaining(out: Path) -> Iterator[None]:
    """Give the system's errors over writing `out` their remedy."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in DISK_FULL
        remedy = "Make room, then run" if is_full else "Put that right, then run"
        cause = "The disk is full" if is_full else f"{error.strerror or error} ({error.filename or out})"
        raise FolderError(
            f"{cause}: cannot finish {out}. {remedy} the same command; it keeps the finished files."
        ) from error


def settle(out: Path) -> None:
    """If a job was stopped while it moved its files into place, finish that, so that `out` can be read."""
    job = Job(out, key="", command="")
    if (job.work / MANIFEST).exists():
        with explaining(out), locked(job):
            if (job.work / MANIFEST).exists():
                job.move_into_place()


def say_finished(out: object) -> None:
    note(f"{out} is already finished, with this input and these options. Nothing to do.")


@contextmanager
def start_job(out: Path, key: str, overwrite: bool, command: str, afresh: bool = False) -> Iterator[Job | None]:
    """Give the job to carry out, or None where `out` already holds its result. Call `check_output` first.

    `afresh` goes with `overwrite`, and also discards the work of an earlier run with the same key.
    """
    job = Job(out, key, command)
    with explaining(out):
        job.check_command(overwrite)
        if not job.work.exists() and job.is_finished(overwrite):
            say_finished(out)
            yield None
            return
        with locked(job), checked_reading():
            if (job.work / MANIFEST).exists():
                job.move_into_place()
                overwrite = overwrite and (afresh or read_manifest(out).job != key)
            job.check_command(overwrite)  # another writer may have finished meanwhile
            if job.is_finished(overwrite):
                job.clear()
                say_finished(out)
                yield None
                return
            if afresh:
                job.clear()
            job.begin(overwrite)
            resumed = job.has_work
            try:
                yield job
            except Unanswered:
                job.mark(_ANY_JOB)
                raise
            except (DataError, OptionError, NoRoom) as error:
                # The remedy is another input or option, for which these files would be of no use.
                if isinstance(error, DataError) or not resumed:
                    job.clear()
                raise
