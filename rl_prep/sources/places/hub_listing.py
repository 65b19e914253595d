"""The list of a repository's files: from the Hub once for each commit, and from the cache after that."""

import json
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, errors, get_cached_repo_tree

from rl_prep.core.progress import warn
from rl_prep.disk.workspace import replacing
from rl_prep.remote import hub_client
from rl_prep.remote.hub_client import Entry
from rl_prep.remote.hub_retries import Unreachable, gated
from rl_prep.sources.places.root import Root


@dataclass(frozen=True)
class Listing:
    commit: str
    folder: str  # every file below it is listed; "" is the top
    entries: dict[str, Entry]  # by their paths from the top

    @property
    def masked(self) -> bool:
        return any(entry.masked for entry in self.entries.values())


def cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / f"datasets--{repo.replace('/', '--')}"


def _upwards(path: str) -> list[str]:
    return [path, *_upwards(posixpath.dirname(path))] if path else [""]


def _saved_at(repo: str, revision: str, folder: str) -> Path:
    return cache_folder(repo) / "rl-prep" / quote(f"{revision}:{folder}" if folder else revision, safe="")


def _save(path: Path, text: str) -> None:
    with suppress(OSError), replacing(path) as file:  # the cache may be read-only
        file.write(text.encode())


def _remember(repo: str, revision: str, listing: Listing) -> None:
    files = {name: [entry.size, entry.oid] for name, entry in listing.entries.items()}
    for name in {revision, listing.commit}:
        _save(_saved_at(repo, name, listing.folder), json.dumps({"commit": listing.commit, "files": files}))


def _remembered(repo: str, revision: str, path: str) -> Listing | None:
    """The newest listing that an earlier fetch left of `path`, or of a folder above it."""
    found = {}
    for folder in _upwards(path):
        with suppress(OSError, ValueError, KeyError):
            file = _saved_at(repo, revision, folder)
            saved = json.loads(file.read_bytes())
            listing = Listing(saved["commit"], folder, {name: Entry(*entry) for name, entry in saved["files"].items()})
            if not listing.masked:
                found[file.stat().st_mtime_ns] = listing
    return found[max(found)] if found else None


def _downloaded(repo: str, revision: str) -> Listing | None:
    """The listing that `hf download` left. It lacks the checksums of large files, but their blobs are named by them."""
    with suppress(OSError, errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        ref = cache_folder(repo) / "refs" / revision
        commit, entries = ref.read_text() if ref.is_file() else revision, {}
        for file in get_cached_repo_tree(repo, repo_type="dataset", revision=commit):
            link = cache_folder(repo) / "snapshots" / commit / file.path
            entries[file.path] = Entry(file.size, link.readlink().name if link.is_symlink() else file.blob_id)
        return Listing(commit, "", entries)
    return None


def _listed(repo: str, commit: str, path: str) -> Listing:
    """Where `path` is a file, or does not exist, the nearest folder above it is listed."""
    for folder in _upwards(path):
        if entries := hub_client.list_files(repo, commit, folder):
            break
    if (listing := Listing(commit, folder, entries)).masked:
        raise gated(repo)
    return listing


def find_listing(repo: str, revision: str, path: str, offline: bool) -> tuple[Listing, bool]:
    """A listing that covers `path`, and whether it came from the cache because the Hub did not answer."""
    try:
        if offline:
            raise Unreachable(f"{repo} at {revision} is not in the cache.")
        commit = hub_client.resolve(repo, revision)
        listing = _remembered(repo, commit, path) or _listed(repo, commit, path)
    except Unreachable:
        if not (known := _remembered(repo, revision, path) or _downloaded(repo, revision)):
            raise
        warn(
            f"Offline: using the cached {repo} at commit {known.commit[:12]}, which may not be the latest {revision!r}."
        )
        return known, True
    _remember(repo, revision, listing)
    return listing, False


def save_ref(repo: str, revision: str, commit: str) -> None:
    """`hf cache prune` deletes a snapshot that no ref names. A ref without its snapshot counts as damage."""
    if revision != commit and (cache_folder(repo) / "snapshots" / commit).is_dir():
        refs = Root(cache_folder(repo) / "refs")
        _save(refs.folder / refs.name(revision), commit)
