"""A folder or a file in a bucket. Its files wait beside the output until the store is finished."""

import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rl_prep.core.errors import OptionError
from rl_prep.core.messages import size_text
from rl_prep.core.progress import note
from rl_prep.disk.manifest import MANIFEST, digest
from rl_prep.disk.remote_file import remote_files
from rl_prep.disk.specs import Origin
from rl_prep.disk.workspace import Workspace
from rl_prep.jobs.engine import Engine
from rl_prep.remote.address import Address
from rl_prep.remote.connect import service
from rl_prep.remote.service import Stat
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.remote import RemoteSource
from rl_prep.sources.places.root import Root

_WORTH_A_NOTE = 10_000_000


@contextmanager
def downloads_for(out: Path | None) -> Iterator[Path]:
    """Beside the output, so that the store can share the videos. After a failure they stay, for the next run."""
    if out is None:
        with tempfile.TemporaryDirectory(prefix="rl-prep-downloads-") as temporary:
            yield Path(temporary)
        return
    folder = out.resolve().with_name(f".{out.resolve().name}.rl-prep-downloads")
    try:
        yield folder
    except BaseException:
        if (size := sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())) >= _WORTH_A_NOTE:
            note(f"{size_text(size)} of downloads stay in {folder}, for the next run.")
            raise
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


def _below(address: Address) -> dict[str, Stat]:
    """A web server lists nothing, so there only a manifest can be found."""
    client, prefix = service(address), f"{address.key}/" if address.key else ""
    found = client.stats(address.key, [prefix + MANIFEST]) if address.is_web else client.listing(address.key)
    parents = {posixpath.dirname(key) for key in found}  # some tools write an empty object for each folder
    return {key.removeprefix(prefix): stat for key, stat in found.items() if key not in parents and key != address.key}


class BucketFiles(RemoteSource):
    _more_room = "write the store to a larger disk"

    def __init__(self, address: Address, options: FetchOptions, out: Path | None, downloads: Path) -> None:
        if options.revision:
            raise OptionError(f"--revision is for the Hub, and {address} has no revisions. Leave it out.")
        inside = Root(downloads).name(options.subdir or ".")
        address = address if inside == "." else address / inside
        self.label, self._name, stats = str(address), address.name, _below(address)
        self.single = not stats and bool(address.key) and not address.is_web
        if self.single:
            found = service(address).stats("", [address.key]).get(address.key)
            address = replace(address, key=posixpath.dirname(address.key))
            stats = _below(address) if found else {}
        if not stats:
            problem = "a web server does not list its files" if address.is_web else "there is nothing at that address"
            remedy = "Download it first, and give its folder" if address.is_web else "Check its spelling"
            raise OptionError(f"Cannot fetch {self.label}: {problem}. {remedy}.")
        super().__init__(
            address, downloads / digest(str(address)), stats, [self._name] if self.single else stats, options, out
        )

    def fingerprint(self, names: Iterable[str], engine: Engine) -> str:
        return digest([(name, self._stats.get(name)) for name in sorted(names)])

    def origin(self, format: str, fingerprint: str) -> Origin:
        return Origin(name=self._name, format=format, fingerprint=fingerprint, license=self.license())

    def _download(self, name: str) -> None:
        """A mark beside the folder says which version a file is."""
        stat, path = self._stats[name], self.root.folder / self.root.name(name)
        mark = self.root.folder.with_suffix(".versions") / digest(name)
        if not (path.exists() and mark.exists() and mark.read_text() == digest(stat)):
            mark.unlink(missing_ok=True)
            Workspace(path.parent).copy(path.name, remote_files(self.address, {name: stat})[name])
            mark.parent.mkdir(exist_ok=True)
            mark.write_text(digest(stat))
