"""`push`: copy a folder, with all that it points to, to a bucket or to the Hub."""

from functools import partial

from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count
from rl_prep.core.options import StrPath
from rl_prep.core.progress import note, track
from rl_prep.disk.folder import Folder, read_state
from rl_prep.disk.manifest import MANIFEST, ExportManifest, StoreManifest, digest
from rl_prep.disk.workspace import SCRATCH, Workspace
from rl_prep.jobs.engine import Threads
from rl_prep.jobs.output import command_of
from rl_prep.jobs.upload import Upload, open_upload
from rl_prep.remote.address import as_address
from rl_prep.remote.connect import service
from rl_prep.sets.carrying import Carried, carried_files
from rl_prep.sharing.card import write_card
from rl_prep.sources.formats.lerobot_meta import VERSION

_UPLOADS = 4


def _has_grown_from(folder: Folder, job: Upload) -> bool:
    """Whether the address holds this store as it was before its latest episodes were recorded."""
    if not (folder.journal and isinstance(job.finished, StoreManifest)):
        return False
    then, journal = read_state(job.address)
    assert isinstance(then, StoreManifest)
    recorded = len(journal.entries) if journal else 0
    if recorded > len(folder.journal.entries):
        return False
    own = folder.journal.fingerprint(recorded) if recorded else folder.journal.manifest.store.fingerprint
    return then.store.fingerprint == own


def _send(job: Upload, name: str, file: Carried) -> bool:
    """Returns whether it was not there yet."""
    is_whole = job.size_at(name) == file.entry.size
    if is_whole and job.listed.get(name) == file.entry:
        return False
    copy = job.space.root / SCRATCH / name
    holds = partial(service(job.address).holds, (job.address / name).key)
    try:
        path = file.on_disk(Workspace(job.space.root), SCRATCH + name)
        if is_whole and holds(job.there[name], path, file.entry.hash):
            return False
        if name in job.there and name not in job.old:
            raise job.in_the_way([name])
        job.send(name, path, file.entry)
        return True
    finally:
        copy.unlink(missing_ok=True)


def _upload(job: Upload, folder: Folder, files: dict[str, Carried], overwrite: bool, is_same: bool) -> None:
    manifest = files.pop(MANIFEST).source
    assert isinstance(manifest, bytes)
    job.claim(files, overwrite or is_same or _has_grown_from(folder, job))
    if overwrite and is_same:  # the way to mend a file that `verify` finds changed
        job.listed, job.there = {}, {}
    work = [(partial(_send, job, name, file), file.entry.size) for name, file in files.items()]
    with track("Uploading", sum(size for _, size in work), "B") as advance:
        sent = Threads(_UPLOADS).map(work, advance)
    if not all(sent):
        note(f"{count(sent.count(False), 'file')} of {len(sent):,} had already been uploaded.")
    write_card(job, folder.path)
    job.publish(manifest, {name: file.entry for name, file in files.items()})


def push(folder: StrPath, url: str, *, public: bool = False, overwrite: bool = False) -> str:
    """Upload a store, a dataset, shards or an export, with all that it points to. Returns its address.

    A new Hub repository is private unless `public` is given. Calling it again resumes.
    """
    address, opened = as_address("The place to push to", url), Folder(folder)
    if public and not address.repo:
        raise OptionError("--public is for the Hub. A bucket's own settings say who may read it.")
    files = carried_files(opened)
    planned = {name: file.entry for name, file in files.items()}
    with open_upload(address, digest(["push", planned]), command_of(opened.manifest), public) as job:
        is_same = job.listed == planned
        if not job.is_done(is_same and not overwrite):
            _upload(job, opened, files, overwrite, is_same)
        if isinstance(opened.manifest, ExportManifest) and opened.manifest.layout == "lerobot":
            service(address).tag(VERSION)  # LeRobot reads this tag, and would else go on giving what was pushed before
    return str(address)
