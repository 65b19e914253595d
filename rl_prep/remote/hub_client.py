"""Calls to the Hub: a revision's commit, a folder's files, and a download that is checked and can be stopped."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, errors, get_session, hf_hub_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, tqdm  # type: ignore[attr-defined]
from huggingface_hub.utils._xet import abort_xet_session  # nothing else stops hf_xet

from rl_prep.core.progress import Advance, warn
from rl_prep.core.tasks import tick
from rl_prep.remote.hub_retries import WrongBytes, retrying, stoppable

_API_TIMEOUT = 20


def _hash(path: Path, algorithm: str, start: bytes) -> str:
    state = hashlib.new(algorithm, start, usedforsecurity=False)
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            state.update(chunk)
            tick()
    return state.hexdigest()


@dataclass(frozen=True)
class Entry:
    size: int
    oid: str  # SHA-256 for a large file, else git's id of the blob, which is SHA-1 or SHA-256

    @property
    def masked(self) -> bool:
        """Without access, a gated repository is listed with asterisks for its checksums."""
        return "*" in self.oid

    def matches(self, path: Path) -> bool:
        blob = b"blob %d\0" % self.size
        ways = [("sha256", b""), ("sha256", blob)] if len(self.oid) == 64 else [("sha1", blob)]
        return path.stat().st_size == self.size and any(_hash(path, *way) == self.oid for way in ways)


def get(url: str) -> httpx.Response:
    """The client's own listing has no time-out, so API calls go through its session directly."""
    timeout = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _API_TIMEOUT)
    headers = build_hf_headers(library_name="rl-prep")
    response = get_session().get(url, headers=headers, timeout=timeout, follow_redirects=True)
    hf_raise_for_status(response)
    return response


def resolve(repo: str, revision: str) -> str:
    """The commit that a branch or tag stands for."""
    url = f"{constants.ENDPOINT}/api/datasets/{repo}/revision/{quote(revision, safe='')}"
    return retrying(lambda: bytes.fromhex(get(url).json()["sha"]).hex(), repo, repo, revision)


def _page(url: str) -> tuple[dict[str, Entry], str]:
    try:
        response = get(url)
    except errors.RemoteEntryNotFoundError:
        return {}, ""
    files = (item for item in response.json() if item["type"] == "file")
    entries = {item["path"]: Entry(item["size"], (item.get("lfs") or item)["oid"]) for item in files}
    return entries, response.links.get("next", {}).get("url", "")


def list_files(repo: str, commit: str, folder: str) -> dict[str, Entry]:
    """Every file below the folder, which is "" for the top. Nothing if there is no such folder."""
    api = f"{constants.ENDPOINT}/api/datasets/{repo}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
    found: dict[str, Entry] = {}
    query: str | None = "recursive=true"
    while query:
        url = f"{api}?{query}"  # only the query of a next page is used, so the token goes to no other host
        entries, following = retrying(partial(_page, url), f"the file list of {repo}", repo, commit)
        query = following.partition("?")[2] if following != url else None
        found |= entries
    return {name: entry for name, entry in found.items() if not folder or name.startswith(f"{folder}/")}


def _bar(advance: Advance) -> type[tqdm]:
    """A progress bar for the client that passes its progress on."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **{**settings, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(max(int(n or 0), 0))

        def update_transfer(self, n: float | None = 1) -> None:
            """Without this, the client opens a second bar for Xet, which counts the same bytes."""

        def set_transfer_postfix_str(self, *args: Any, **settings: Any) -> None:
            pass

    return Bar


def download(repo: str, commit: str, name: str, entry: Entry, path: Path) -> None:
    """Bring a file into the cache at `path`, unless it is there with the right checksum."""
    if path.exists():
        if entry.matches(path):
            return
        warn(f"The cached copy of {name} is corrupt, so it is fetched again.")

    def transfer(advance: Advance) -> None:
        settings: dict[str, Any] = {"repo_type": "dataset", "revision": commit, "endpoint": constants.ENDPOINT}
        hf_hub_download(repo, name, force_download=path.exists(), tqdm_class=_bar(advance), **settings)

    def attempt() -> None:
        stoppable(transfer, abort_xet_session)
        if not entry.matches(path):
            path.resolve().unlink()  # no other program should take it for good
            path.unlink(missing_ok=True)
            raise WrongBytes

    retrying(attempt, name, repo, commit)
