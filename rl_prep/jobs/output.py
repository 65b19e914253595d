"""Replacing a finished output: which command may do so, and moving the new files over the old."""

import errno
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from rl_prep.core.errors import FolderError
from rl_prep.disk.manifest import MANIFEST, Manifest, StoreManifest

_PRODUCTS = {
    "fetch": "a fetched store",
    "record": "a store with recorded episodes",
    "derive": "a derived store",
    "merge": "a merged store",
    "edit": "an edited store",
    "build": "a dataset",
    "shard": "shards",
    "export": "an export",
}
_ARRIVING = ".rl-prep-new"


def command_of(manifest: Manifest) -> str:
    """The command that writes such a folder."""
    if isinstance(manifest, StoreManifest) and manifest.recording:
        return "record"
    if isinstance(manifest, StoreManifest):
        return "merge" if manifest.merge else "edit" if manifest.edit else "derive" if manifest.parents else "fetch"
    return {"dataset": "build", "export": "export"}.get(manifest.kind, "shard")


def check_command(out: object, owner: str, command: str) -> None:
    """A slip in -o must not cost a store its frames."""
    if owner != command:
        raise FolderError(
            f"{out} holds {_PRODUCTS.get(owner, owner)}, and not even --overwrite replaces that with another kind of "
            f"folder, such as {_PRODUCTS[command]}. Choose another folder, or delete this one first."
        )


def sync_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
        os.close(descriptor)


def _can_rename(source: Path, target: Path) -> bool:
    """Only trying tells: two mounts of one disk have the same device number, and still refuse."""
    target.mkdir(parents=True, exist_ok=True)
    (source / _ARRIVING).touch()
    try:
        os.replace(source / _ARRIVING, target / _ARRIVING)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    (target / _ARRIVING).unlink()
    return True


def _within_reach(new: Path, out: Path, names: Collection[str]) -> dict[str, Path]:
    """For each file, a path from which a rename puts it in place. Behind a link to another disk, that is a copy."""
    far = {folder for folder in sorted({(out / name).parent for name in names}) if not _can_rename(new, folder)}
    copies = {name: out / f"{name}{_ARRIVING}" for name in names if (out / name).parent in far}
    try:
        for name, copy in copies.items():
            with open(shutil.copyfile(new / name, copy), "rb") as file:
                os.fsync(file.fileno())
    except BaseException:
        for copy in copies.values():
            copy.unlink(missing_ok=True)
        raise
    return {name: copies.get(name, new / name) for name in names}


def replace_files(new: Path, out: Path, names: Collection[str], old: Collection[str]) -> None:
    """Move the files from `new` to `out`, and remove the `old` ones with their manifest.

    Whatever may fail comes before the old output is touched. Every step can be repeated after a kill.
    """
    sources = _within_reach(new, out, [name for name in names if (new / name).exists()])
    if any(name in sources or name not in names for name in old):  # else the old manifest holds until its turn
        (out / MANIFEST).unlink(missing_ok=True)
    for name, source in sources.items():
        os.replace(source, out / name)
    for name in old:
        if name not in names:
            (out / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (out / parent).rmdir()
    sync_folders({(out / name).parent for name in names})
