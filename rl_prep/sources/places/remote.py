"""A source whose files are downloaded when they are first needed."""

import shutil
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path

from rl_prep.core.errors import DataError, NoRoom
from rl_prep.core.messages import size_text
from rl_prep.core.progress import track
from rl_prep.disk.manifest import MANIFEST, Linked, LinkedFile, is_export, is_manifest
from rl_prep.disk.system import nearest_existing
from rl_prep.jobs.engine import Threads
from rl_prep.remote.address import Address
from rl_prep.remote.service import Stat
from rl_prep.sources.account import is_video
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.root import Root

_DOWNLOADS = 8
_TEXT = (".csv", ".tsv", ".txt", ".json", ".jsonl")


class RemoteSource(Files):
    remote = True
    _more_room: str  # how to give the downloads a larger disk

    def __init__(
        self,
        address: Address,
        folder: Path,
        stats: dict[str, Stat],
        names: Iterable[str],
        options: FetchOptions,
        out: Path | None,
    ) -> None:
        """`stats` has all that lies below the address, and `names` are those of them that the user chose."""
        self.address, self._stats, self._options, self._out = address, stats, options, out
        left = {name: stat for name, stat in stats.items() if options.link and is_video(name)}
        self.root = Root(folder, address, left)
        super().__init__({name: stats[name].size for name in names})

    @abstractmethod
    def _download(self, name: str) -> None: ...

    @cached_property
    def is_prepared(self) -> bool:
        """Whether rl-prep wrote it for itself."""
        manifest = self.path(MANIFEST).read_bytes() if MANIFEST in self.sizes else b""
        if is_export(manifest):
            del self.sizes[MANIFEST]
        return is_manifest(manifest) and not is_export(manifest)

    def has(self, name: str) -> bool:
        return name in self._stats

    def shares_with(self, out: Path) -> bool:
        return nearest_existing(self.root.folder).stat().st_dev == nearest_existing(out).stat().st_dev

    def link(self, names: dict[str, str], out: Path) -> Linked:
        return Linked(
            str(self.address), {own: LinkedFile(name, self._stats[name].version) for own, name in names.items()}
        )

    def _in_store(self, name: str, shares: bool) -> bool:
        """Whether the store is sure to take about the file's size. Text shrinks, and a choice may keep little."""
        options = self._options
        if is_video(name):
            return not (shares or options.link)
        return not (options.selects or options.camera or options.column or name.lower().endswith(_TEXT))

    def check_room(self, names: Iterable[str]) -> None:
        wanted = {
            name: self._stats[name].size for name in names if name in self._stats and name not in self.root.linked
        }
        if not (absent := sum(size for name, size in wanted.items() if not (self.root.folder / name).exists())):
            return
        disks = {nearest_existing(self.root.folder): absent}
        if self._out:
            shares = self.shares_with(self._out)
            disk = nearest_existing(self.root.folder if shares else self._out)
            disks[disk] = disks.get(disk, 0) + sum(
                size for name, size in wanted.items() if self._in_store(name, shares)
            )
        for disk, needed in disks.items():
            if needed > (free := shutil.disk_usage(disk).free):
                link = "--link, which leaves the videos where they are, " * any(map(is_video, wanted))
                raise NoRoom(
                    f"The files and the store would not fit: they need {size_text(needed)} on the disk of {disk}, "
                    f"which has {size_text(free)} free. Use {link}--max-episodes or --camera, or {self._more_room}."
                )

    def get(self, names: Iterable[str]) -> None:
        wanted = [name for name in dict.fromkeys(names) if name not in self.used]
        if missing := [name for name in wanted if name not in self._stats]:
            raise DataError(f"{self.label} has no file {missing[0]}, which its own data names. Leave that episode out.")
        self.check_room(wanted)
        work = [
            (partial(self._download, name), self._stats[name].size) for name in wanted if name not in self.root.linked
        ]
        total = sum(size for _, size in work)
        with track("Downloading", total if total > 1 << 20 or len(work) > 1 else 0, "B") as advance:
            Threads(_DOWNLOADS).map(work, advance)
        super().get(wanted)
