"""A Hub repository at one commit. Files are downloaded into the user's usual cache when they are first needed."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rl_prep.core.errors import HubError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.progress import note
from rl_prep.disk.manifest import digest
from rl_prep.disk.specs import Origin
from rl_prep.jobs.engine import Engine
from rl_prep.remote import hub_client
from rl_prep.remote.address import HUB, Address
from rl_prep.remote.hub_client import Entry
from rl_prep.remote.hub_retries import NoRevision, Unreachable
from rl_prep.remote.service import Stat
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.hub_listing import cache_folder, find_listing, save_ref
from rl_prep.sources.places.remote import RemoteSource
from rl_prep.sources.places.root import Root


class HubFiles(RemoteSource):
    _more_room = "set HF_HOME to a larger disk"

    def __init__(self, repo: str, options: FetchOptions, out: Path | None, offline: bool = False) -> None:
        self.label, self._revision, self._subdir = repo, (revision := options.revision), (subdir := options.subdir)
        inside = Root(cache_folder(repo)).name(subdir or ".")
        inside = "" if inside == "." else inside
        listed, self._offline = find_listing(repo, revision or "main", inside, offline)
        self._commit, entries = listed.commit, listed.entries
        self.single = inside in entries
        folder = posixpath.dirname(inside) if self.single else inside
        self._prefix = f"{folder}/" if folder else ""
        stats = {
            name.removeprefix(self._prefix): Stat(entry.size, entry.oid)
            for name, entry in entries.items()
            if name.startswith(self._prefix)
        }
        if subdir and not stats:
            folders = sorted({posixpath.dirname(name) for name in entries} - {""})
            raise OptionError(f"{repo} has no folder {subdir!r}. Give --subdir one of: {listing(folders, 30)}.")
        address, cached = (
            Address(HUB + repo, folder, self._commit),
            cache_folder(repo) / "snapshots" / self._commit / folder,
        )
        super().__init__(address, cached, stats, [posixpath.basename(inside)] if self.single else stats, options, out)

    def fingerprint(self, names: Iterable[str], engine: Engine) -> str:
        return digest([self._commit, self._prefix])

    def origin(self, format: str, fingerprint: str) -> Origin:
        return Origin(
            name=self.label,
            format=format,
            fingerprint=fingerprint,
            revision=self._revision or "main",
            commit=self._commit,
            subdir=self._subdir,
            license=self.license(),
        )

    def at_tag(self, tag: str) -> Files:
        if self._revision is None:
            with suppress(NoRevision, *([Unreachable] if self._offline else [])):
                tagged = HubFiles(self.label, replace(self._options, revision=tag), self._out, self._offline)
                if tagged._commit != self._commit:
                    note(f"Reading the tag {tag}, as LeRobot does. It differs from main, which --revision main reads.")
                    return tagged
                if not self._offline:
                    save_ref(self.label, tag, self._commit)
        return self

    def _download(self, name: str) -> None:
        entry, path = Entry(*self._stats[name]), self.root.folder / self.root.name(name)
        if not self._offline:
            hub_client.download(self.label, self._commit, self._prefix + name, entry, path)
        elif not (path.exists() and entry.matches(path)):
            raise HubError(
                f"Offline, and the cache has no sound copy of {name}. Run the same command with the network up."
            )

    def get(self, names: Iterable[str]) -> None:
        is_first = not self.used
        super().get(names)
        if is_first and self.used and not self._offline:
            save_ref(self.label, self._revision or "main", self._commit)
