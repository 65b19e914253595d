"""A Hub data set as a service: ranges of its files at one commit, and uploads to a branch."""

import base64
import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlsplit

from huggingface_hub import CommitOperationAdd, HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from rl_prep.core.arrays import Json
from rl_prep.core.progress import note, warn
from rl_prep.core.tasks import T
from rl_prep.remote import hub_client
from rl_prep.remote.address import Address
from rl_prep.remote.hub_client import Entry
from rl_prep.remote.hub_retries import NoRepo, NoRevision, retrying
from rl_prep.remote.service import Service, Stat

_IN_FLIGHT = 64  # the client's pool has 100 connections
_EXPIRED = (400, 401, 403)
_COMMIT_TIMEOUT = 120


def commit_of(address: Address) -> str:
    revision = address.revision or "main"
    return revision if re.fullmatch("[0-9a-f]{40,64}", revision) else hub_client.resolve(str(address.repo), revision)


def _own_headers() -> dict[str, str]:
    return build_hf_headers(library_name="rl-prep")


class Hub(Service):
    def __init__(self, top: Address) -> None:
        super().__init__(top)
        self._repo, self._revision = str(top.repo), top.revision or "main"
        self._signed: dict[str, str | None] = {}
        self._signing: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._turns = threading.Semaphore(_IN_FLIGHT)

    def _retrying(self, call: Callable[[], T], what: str, verb: str = "get") -> T:
        return retrying(call, what, self._repo, self._revision, verb)

    def _url(self, key: str) -> str:
        return hf_hub_url(self._repo, key, repo_type="dataset", revision=self._revision, endpoint=constants.ENDPOINT)

    def _signed_url(self, key: str) -> str | None:
        """The Hub limits the requests to itself, so each large file is then asked for where it redirects to."""
        with self._signing[key]:
            if key not in self._signed:
                timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
                answer = get_session().head(
                    self._url(key), headers=_own_headers(), follow_redirects=False, timeout=timeout
                )
                hf_raise_for_status(answer)
                target = answer.headers.get("Location", "")
                self._signed[key] = (
                    target if urlsplit(target).netloc not in ("", urlsplit(self._url(key)).netloc) else None
                )
            return self._signed[key]

    def _range(self, key: str, start: int, stop: int, size: int, may_renew: bool = True) -> bytes:
        signed = self._signed_url(key)
        headers = ({} if signed else _own_headers()) | {
            "Range": f"bytes={start}-{stop - 1}",
            "Accept-Encoding": "identity",
        }
        url, timeout = signed or self._url(key), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            self._turns,
            get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as answer,
        ):
            if answer.status_code == 200 and (start, stop) != (0, size):
                raise self.ignores_ranges()
            data = answer.read()
        if signed and answer.status_code in _EXPIRED and may_renew:
            with self._signing[key]:
                self._signed = {name: own for name, own in self._signed.copy().items() if own != signed}
            return self._range(key, start, stop, size, may_renew=False)
        if answer.status_code != 416:
            hf_raise_for_status(answer)
        is_whole = (
            answer.status_code == 200 or answer.headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{size}"
        )
        if not is_whole or len(data) != stop - start:
            raise self.changed(key)
        return data

    def read(self, key: str, start: int, stop: int, stat: Stat) -> bytes:
        return self._retrying(partial(self._range, key, start, stop, stat.size), key)

    def read_whole(self, key: str) -> bytes | None:
        def attempt() -> bytes | None:
            try:
                return hub_client.get(self._url(key)).content
            except errors.RemoteEntryNotFoundError:
                return None

        return self._retrying(attempt, key)

    def listing(self, folder: str) -> dict[str, Stat]:
        entries = hub_client.list_files(self._repo, commit_of(self.top), folder)
        return {key: Stat(entry.size, entry.oid) for key, entry in entries.items()}

    def holds(self, key: str, stat: Stat, path: Path, hash: str) -> bool:
        return Entry(*stat).matches(path)

    def create(self, public: bool) -> None:
        url = f"{constants.ENDPOINT}/api/datasets/{self._repo}/revision/{quote(self._revision, safe='')}"
        try:
            is_public = self._retrying(lambda: not hub_client.get(url).json().get("private"), self._repo)
        except NoRepo:
            create = partial(HfApi(constants.ENDPOINT).create_repo, repo_type="dataset", exist_ok=True)
            self._retrying(lambda: create(self._repo, private=not public), self._repo, "write")
            note(f"Created {self._repo}, which is {'public' if public else 'private'}.")
        else:
            if is_public != public:
                warn(f"{self._repo} is {'public' if is_public else 'private'}, which its page on the Hub can change.")

    def put(self, key: str, path: Path, hash: str) -> list[Json]:
        """The client's own commit needs the files, or its objects for them, so the changes are written here."""

        def attempt() -> Json:
            file, api = CommitOperationAdd(key, path), HfApi(constants.ENDPOINT)
            size = file.upload_info.size
            api.preupload_lfs_files(
                self._repo, [file], repo_type="dataset", revision=self._revision, gitignore_content=""
            )
            if file.path_or_fileobj == b"":  # which is how it marks a large file as sent
                large = {"algo": "sha256", "oid": file.upload_info.sha256.hex(), "size": size}
                return {"key": "lfsFile", "value": {"path": key, **large}}
            content = base64.b64encode(path.read_bytes()).decode()
            return {"key": "file", "value": {"path": key, "content": content, "encoding": "base64"}}

        return [self._retrying(attempt, key, "write")]

    def delete(self, keys: Collection[str]) -> list[Json]:
        return [{"key": "deletedFile", "value": {"path": key}} for key in keys]

    def tag(self, name: str) -> None:
        api, commit = HfApi(constants.ENDPOINT), commit_of(self.top)

        def move() -> None:
            with suppress(errors.RevisionNotFoundError):
                api.delete_tag(self._repo, tag=name, repo_type="dataset")
            api.create_tag(self._repo, tag=name, revision=commit, repo_type="dataset", exist_ok=True)

        with suppress(NoRevision):
            if hub_client.resolve(self._repo, name) == commit:
                return
        self._retrying(move, f"the tag {name}", "write")

    def commit(self, changes: list[Json]) -> None:
        url = f"{constants.ENDPOINT}/api/datasets/{self._repo}/commit/{quote(self._revision, safe='')}"
        headers = _own_headers() | {"Content-Type": "application/x-ndjson"}
        tries: list[None] = []

        def attempt() -> None:
            left = changes
            if tries and any(
                change["key"] == "deletedFile" for change in changes
            ):  # only its answer may have been lost
                there = self.listing("")
                left = [
                    change for change in changes if change["key"] != "deletedFile" or change["value"]["path"] in there
                ]
            tries.append(None)
            lines = [{"key": "header", "value": {"summary": "Upload with rl-prep", "description": ""}}, *left]
            if left:
                body = "".join(json.dumps(line) + "\n" for line in lines)
                hf_raise_for_status(get_session().post(url, headers=headers, content=body, timeout=_COMMIT_TIMEOUT))

        self._retrying(attempt, f"a commit of {self._repo}", "write")
