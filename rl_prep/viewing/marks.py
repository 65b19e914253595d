"""The episodes to drop and the spans to keep. They lie with the user's own files, and never in the data."""

import fcntl
import os
from pathlib import Path

import msgspec

from rl_prep.core.arrays import Json
from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import shell_path
from rl_prep.disk.manifest import Parent, digest
from rl_prep.disk.workspace import replacing
from rl_prep.remote.address import Place
from rl_prep.sets.dataset import Dataset

Span = tuple[int, int]


class Mark(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    drop: bool = False
    spans: list[Span] = []  # each from its first row to the first that is not kept


def _key(dataset: Dataset) -> str:
    """The same for a store, for its datasets and compact shards, after it was moved, and as it grows."""
    store = dataset.store.as_it_was(Parent("", "")) or dataset.store
    if journal := store.folder.journal:
        return digest(journal.manifest.store.fingerprint if journal.manifest.store.episodes else journal.fingerprint(1))
    return digest(store.spec.fingerprint)


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start < joined[-1][1]:
            start, stop = joined[-1][0], max(stop, joined.pop()[1])
        joined.append((start, stop))
    return joined


class Marks:
    """Each change reads the file again, so several pages and processes can mark one store."""

    def __init__(self, dataset: Dataset, path: Place) -> None:
        home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser().absolute()
        self._folder, self._path = home / "rl-prep/marks" / _key(dataset), path
        self._file, episodes = self._folder / "marks.json", dataset.set.episodes
        self._lengths = dict(zip(episodes.ids.tolist(), episodes.lengths.tolist(), strict=True))
        # Two recordings can begin alike and go on differently, so an id alone does not name an episode.
        origins = dataset.store.origins.of(episodes.ids)[["id", "recording"]].tolist()
        self._names = {id: f"{id}-{recording:016x}" for id, recording in origins}

    def _saved(self) -> dict[str, Mark]:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=dict[str, Mark])
        except FileNotFoundError:
            return {}
        except msgspec.DecodeError as error:
            raise FolderError(
                f"Cannot read the marks in {self._file}: {error}. Repair that file, or move it away."
            ) from None

    def read(self) -> dict[int, Mark]:
        """Those of this folder's own episodes."""
        saved = self._saved()
        return {id: saved[name] for id, name in sorted(self._names.items()) if name in saved}

    def put(self, id: int, body: bytes) -> Mark:
        try:
            mark = msgspec.json.decode(body, type=Mark)
        except msgspec.DecodeError as error:
            raise OptionError(f"That is no mark: {error}.") from None
        if not all(0 <= start < stop <= self._lengths[id] for start, stop in mark.spans):
            raise OptionError(f"A span must lie within the rows 0 to {self._lengths[id]} of episode {id}.")
        mark.spans = _joined(mark.spans)
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            marks = {name: own for name, own in (self._saved() | {self._names[id]: mark}).items() if own != Mark()}
            with replacing(self._file) as file:
                file.write(msgspec.json.encode(marks))
        return mark

    def spans_file(self) -> bytes:
        """`edit --spans` drops what is not listed, so an episode without a mark is listed whole."""
        marks, lines = self.read(), ["episode,start,stop"]
        for id, length in self._lengths.items():
            if not (mark := marks.get(id, Mark())).drop:
                lines += [f"{id},{start},{stop}" for start, stop in mark.spans or [(0, length)]]
        return "\n".join([*lines, ""]).encode()

    def summary(self) -> Json:
        """The command names a file that is never written again, so it means the same whenever it is run."""
        marks = self.read()
        listed = [{"id": str(id), "drop": mark.drop, "spans": mark.spans} for id, mark in marks.items()]
        summary: Json = {"marks": listed, "exclude": ids_text(id for id, mark in marks.items() if mark.drop)}
        if not marks:
            return summary
        spans = self.spans_file()
        with replacing(file := self._folder / f"spans-{digest(spans.decode())[:8]}.csv") as written:
            written.write(spans)
        local = self._path.resolve() if isinstance(self._path, Path) else Path(self._path.name)
        fetching = (
            [] if isinstance(self._path, Path) else [f"rl-prep fetch {shell_path(self._path)} -o {shell_path(local)}"]
        )
        editing = f"rl-prep edit {shell_path(local)} -o {shell_path(f'{local}-kept')} --spans {shell_path(file)}"
        return summary | {"command": "\n".join([*fetching, editing])}
