"""`Writer`: adding episodes to a store, so that a kill or a full disk loses only the one under way."""

import json
import os
import shutil
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import xxhash

from rl_prep.core.arrays import as_bytes
from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.messages import count
from rl_prep.core.options import StrPath, as_path, number
from rl_prep.disk.episode_table import EPISODES_FILE
from rl_prep.disk.folder import Folder
from rl_prep.disk.journal import CHECK_BYTES, FOLDER, JOURNAL, check_seed, entry_type, segment_files
from rl_prep.disk.manifest import MANIFEST, RECORDING, Recording, StoreManifest, hash_state, seal
from rl_prep.disk.specs import Origin
from rl_prep.disk.system import start_writing
from rl_prep.disk.workspace import replacing
from rl_prep.jobs.job import DISK_FULL, Job, check_output, explaining, locked, settle
from rl_prep.jobs.output import sync_folders
from rl_prep.recording.episode import Episode, Rows

SEGMENT_BYTES = 1 << 30  # once a file has so many, the next episode begins new ones
_FIRST_IS_UNDER_WAY = f"{FOLDER}/unfinished"  # only then may recorded files go that the manifest does not know of


@dataclass(frozen=True)
class _Tail:
    """The part of a file that counts. Whatever lies behind it is left over from an episode that was not finished."""

    name: str
    size: int
    state: Any  # the hash after those bytes

    def after(self, data: Any) -> "_Tail":
        (state := self.state.copy()).update(data)
        return _Tail(self.name, self.size + len(data), state)


def _append(path: Path, parts: list[tuple[_Tail, Any]]) -> None:
    """The disk works on all the files at once, and then each is synced."""
    with ExitStack() as stack:
        files = []
        for tail, data in (part for part in parts if len(part[1]) or not part[0].size):
            files.append(file := os.open(path / tail.name, os.O_WRONLY | os.O_CREAT, 0o666))
            stack.callback(os.close, file)
            done = 0
            while done < len(data):
                done += os.pwrite(file, data[done:], tail.size + done)
            start_writing(file, tail.size, done)
        for file in files:
            os.fsync(file)


class Writer:
    """Adds episodes to a new store, or to one that was fetched or recorded. Others can read it all the while."""

    def __init__(self, path: StrPath, *, fps: float | None = None) -> None:
        self.path, self._process, self._turn = as_path("path", path), os.getpid(), threading.Lock()
        self._fps = None if fps is None else number("fps", fps, 1e-9, float("inf"))
        self._place = self.path.absolute()  # the working folder may change
        check_output(self.path, [])
        settle(self.path)
        with explaining(self.path), ExitStack() as stack:
            stack.enter_context(locked(job := Job(self._place, "", "record")))
            if job.has_work:
                raise FolderError(f"{self.path} holds unfinished work. Run the command that was writing it again.")
            self._open()
            self._drop_leftovers()
            (job.work / RECORDING).touch()
            self._close = weakref.finalize(self, stack.pop_all().close)

    def _open(self) -> None:
        self._manifest: StoreManifest | None = None  # as it is, or will be, on disk
        self._tails: list[_Tail] = []
        self._recorded = self._num_actions = 0
        self._segment, self._codes = -1, dict[str, dict[str, int]]()
        if not (self._place / MANIFEST).exists():
            return
        now = (folder := Folder(self._place)).manifest
        if not isinstance(now, StoreManifest) or now.parents:
            raise FolderError(
                f"{self.path} was made from other stores, so it cannot take episodes. Record into one of those or into "
                "a new one, and run its command again."
            )
        if depth := [camera.name for camera in now.store.cameras if camera.files[0].depth]:
            raise FolderError(
                f"{self.path} has the depth camera {depth[0]!r}, which a writer cannot add to. Record into a new store."
            )
        if self._fps not in (None, now.store.fps):
            raise OptionError(f"{self.path} has the rate {now.store.fps}, not fps={self._fps:g}. Leave out `fps`.")
        self._codes, self._num_actions = _codes_of(now), now.store.num_actions or 0
        if not (journal := folder.journal):
            recording = Recording(first_id=int(folder.array(EPISODES_FILE)["id"].max()) + 1, fetched=now.checksum)
            self._manifest = msgspec.structs.replace(now, format_version=3, recording=recording)
            return
        self._manifest, self._recorded = journal.manifest, len(journal.entries)
        self._segment = int(journal.entries["segment"][-1])
        for name, entry in journal.segments()[-1][1].items():
            self._tails.append(_Tail(name, entry.size, hash_state(self._place / name, entry.size)))
            if self._tails[-1].state.hexdigest() != entry.hash:
                raise FolderError(f"{self.path} is damaged: {name} has changed. Restore it from a copy.")
        self._journal = self._empty_journal(journal.manifest).after(as_bytes(journal.entries))

    @staticmethod
    def _empty_journal(manifest: StoreManifest) -> _Tail:
        return _Tail(JOURNAL, 0, xxhash.xxh3_64(seed=check_seed(manifest.store)))

    def _drop_leftovers(self) -> None:
        if not self._recorded:
            if any((self._place / FOLDER).glob("*")) and not (self._place / _FIRST_IS_UNDER_WAY).exists():
                raise FolderError(f"{self.path / FOLDER} is in the way, and no manifest lists it. Move it elsewhere.")
            shutil.rmtree(self._place / FOLDER / "00000", ignore_errors=True)
            for name in (JOURNAL, _FIRST_IS_UNDER_WAY):  # the mark goes last
                (self._place / name).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                (self._place / FOLDER).rmdir()
            return
        (self._place / _FIRST_IS_UNDER_WAY).unlink(missing_ok=True)
        for tail in (self._journal, *self._tails):
            os.truncate(self._place / tail.name, tail.size)
        shutil.rmtree(self._place / FOLDER / f"{self._segment + 1:05d}", ignore_errors=True)

    @property
    def names(self) -> list[str] | None:
        """Those of the store's columns and cameras. None before its first episode."""
        return self._manifest.store.names if self._manifest else None

    def __len__(self) -> int:
        return self._recorded + (self._manifest.store.episodes if self._manifest else 0)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Writer of {self.path}: {count(len(self), 'episode')}{'' if self._close.alive else ', closed'}>"

    def add(self, arrays: Mapping[str, Any], *, terminal: bool | None = None) -> int:
        """Add an episode, with one more observation than actions, and give its id. It is then safe on the disk.

        `terminal` says that the task ended. By default the episode's own flags say so, and without any it timed out.
        """
        if not self._close.alive or self._process != os.getpid():
            raise OptionError("This writer is closed, or belongs to another process. Open a new one.")
        with self._turn:
            episode = Episode(arrays, terminal, self._manifest.store if self._manifest else None)
            manifest = self._manifest or StoreManifest(
                format_version=3,
                source=Origin(name="episodes from Python", format="recorded", fingerprint=""),
                options={},
                store=episode.new_store(self._fps),
                recording=Recording(first_id=0),
            )
            codes = self._codes if self._manifest else _codes_of(manifest)
            rows = episode.as_rows(manifest.store, codes)
            try:
                self._write(manifest, rows, codes)
            except BaseException as error:
                self._recover()
                if not isinstance(error, OSError):
                    raise
                cause = "The disk is full" if error.errno in DISK_FULL else error.strerror
                raise FolderError(
                    f"{cause}: cannot add the episode to {self.path}, which has {count(len(self), 'episode')}. "
                    "Put that right, and add it again."
                ) from error
            assert manifest.recording
            return manifest.recording.first_id + self._recorded - 1

    def _recover(self) -> None:
        """Whatever failed, the disk says which episodes there are. An entry that readers may have seen stays."""
        try:
            self._open()
            self._drop_leftovers()
        except BaseException:
            self._close()
            raise

    def _write(self, manifest: StoreManifest, rows: Rows, codes: dict[str, dict[str, int]]) -> None:
        """First the rows, then the entry that makes them count, and for the first episode the manifest."""
        if not self._recorded:
            (self._place / FOLDER).mkdir()
            (self._place / _FIRST_IS_UNDER_WAY).touch()
            self._journal = self._empty_journal(manifest)
        begins = not self._tails or max(tail.size for tail in self._tails) >= SEGMENT_BYTES
        segment, tails = self._segment + begins, self._tails
        if begins:
            tails = [_Tail(name, 0, xxhash.xxh3_128()) for name in segment_files(manifest.store, segment)]
            (self._place / tails[0].name).parent.mkdir(parents=True, exist_ok=True)
        texts = "".join(f"{json.dumps(pair)}\n" for pair in rows.texts).encode()
        _append(self._place, parts := list(zip(tails, [*map(as_bytes, rows.streams), texts], strict=True)))
        if begins:
            sync_folders([(self._place / tails[0].name).parent, self._place / FOLDER])
        tails, num_actions = [tail.after(data) for tail, data in parts], max(self._num_actions, rows.num_actions)
        hashes = [np.frombuffer(tail.state.digest(), np.uint8) for tail in tails]
        facts = len(rows.streams[0]), segment, num_actions, tails[-1].size, rows.terminal, rows.has_filler, hashes, 0
        entry = np.array([facts], entry_type(manifest.store))
        entry["check"] = self._journal.after(as_bytes(entry)[:-CHECK_BYTES]).state.intdigest()
        _append(self._place, [(self._journal, as_bytes(entry))])
        if not self._recorded:
            sync_folders([self._place / FOLDER, self._place])
            with replacing(self._place / MANIFEST) as file:
                file.write(seal(manifest))
            sync_folders([self._place, self._place.parent])
            (self._place / _FIRST_IS_UNDER_WAY).unlink()
        for column, text in rows.texts:
            codes[column][text] = len(codes[column])
        self._manifest, self._codes, self._journal = manifest, codes, self._journal.after(as_bytes(entry))
        self._tails, self._segment, self._num_actions = tails, segment, num_actions
        self._recorded += 1

    def close(self) -> None:
        """Let another writer have the store. Dropping this one does the same."""
        with self._turn:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _codes_of(manifest: StoreManifest) -> dict[str, dict[str, int]]:
    """A text that a source lists twice keeps its first number. The second stays taken, under a key that is no text."""
    codes: dict[str, dict[Any, int]] = {column.name: {} for column in manifest.store.columns}
    for column in manifest.store.columns:
        for code, text in enumerate(column.texts):
            codes[column.name][(text, code) if text in codes[column.name] else text] = code
    return codes
