"""S3, GCS, Azure and plain web servers, through obstore.

Nothing that a server says is repeated to the user, so that no key or signed address can reach a message.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions, store

from rl_prep.core.arrays import Json
from rl_prep.core.errors import RemoteError
from rl_prep.remote.address import Address
from rl_prep.remote.service import IN_FLIGHT, Service, Stat, request

RETRIES, FIRST_WAIT, SILENCE = 10, timedelta(seconds=0.25), timedelta(seconds=30)
_PART_BYTES, _MOST_PARTS = 16 << 20, 10_000
_HASH = "rlprephash"  # in an uploaded file's metadata, where Azure allows only letters
_KEYS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. For a public bucket, set "
    "AWS_SKIP_SIGNATURE=true.",
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_SERVICE_ACCOUNT. For a public bucket, set "
    "GOOGLE_SKIP_SIGNATURE=true.",
    "az": "Set AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_KEY or "
    "AZURE_USE_AZURE_CLI=true.",
    "http": "A web server must give its files without a login.",
}


class _Refused(RemoteError):
    pass


def _from_aws_files() -> dict[str, Any]:
    """obstore reads only the environment, where most people keep their keys in a profile or sign in."""
    if {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & set(os.environ):
        return {}
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        credentials, profile = (session := Session()).get_credentials(), session.get_scoped_config()
    except BotoCoreError as error:
        raise RemoteError(f"Cannot read your AWS profile ({type(error).__name__}). {_KEYS['s3']}") from None
    names = [name for name in ("region", "endpoint_url") if name in profile]
    config = {name: os.environ.get(f"AWS_{name.upper()}", profile[name]) for name in names}

    def provide() -> dict[str, Any]:
        now = credentials.get_frozen_credentials()  # good for ten minutes at least
        keys = {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token}
        return keys | {"expires_at": datetime.now(UTC) + timedelta(minutes=9)}

    return config | ({"credential_provider": provide} if credentials else {"skip_signature": True})


def _stat(meta: Any) -> Stat:
    return Stat(meta["size"], (meta["e_tag"] or "").strip('"') or meta["last_modified"].isoformat())


class Bucket(Service):
    def __init__(self, top: Address) -> None:
        super().__init__(top)
        self._remedy = _KEYS.get("http" if top.is_web else top.root[:2], _KEYS["az"])
        self._store = self._connect(read_timeout=SILENCE)

    @cached_property
    def _uploads(self) -> Any:
        """A server is silent for as long as an upload takes."""
        return self._connect()

    def _connect(self, **client: Any) -> Any:
        retries = {"max_retries": RETRIES, "backoff": {"init_backoff": FIRST_WAIT}}
        client |= {"allow_http": True, "timeout": 20 * SILENCE}
        settings: dict[str, Any] = {"client_options": client, "retry_config": retries}
        settings |= _from_aws_files() if self.top.root.startswith("s3") else {}
        try:
            return (store.HTTPStore.from_url if self.top.is_web else store.from_url)(self.top.root, **settings)
        except (exceptions.BaseError, ValueError):
            raise RemoteError(f"{self.top} is misspelt, or its settings are incomplete. {self._remedy}") from None

    def _problem(self, error: Exception, verb: str, key: str) -> RemoteError:
        text, place = str(error), self.top / key
        status = found[1] if (found := re.search(r"status code: (\d{3})", text)) else None
        if isinstance(error, exceptions.NotSupportedError) or "non-partial" in text or "Content-Range" in text:
            return self.ignores_ranges()
        if isinstance(error, exceptions.PreconditionError) or status == "416":
            return self.changed(key)
        if isinstance(error, FileNotFoundError) or status == "404":
            return RemoteError(f"{self.top} does not exist. Check its name, or create the bucket first.")
        if "redirect without LOCATION" in text or "AuthorizationHeaderMalformed" in text:
            return RemoteError(f"{self.top} is in another region. Set AWS_REGION to its own.")
        is_denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
        if is_denied or status in ("400", "401", "403") or re.search("token request|TokenRequest", text):
            return _Refused(f"You may not {verb} {place}. Check the address and your credentials. {self._remedy}")
        cause = f"HTTP {status}" if status else "a time-out" if "TimedOut" in text else "no whole answer"
        return RemoteError(
            f"Cannot {verb} {place} ({cause}, also after retries). Check the network and the address, and run the same "
            "command again."
        )

    @contextmanager
    def _trying(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            raise self._problem(error, verb, key) from None

    def _get(self, key: str, **options: Any) -> tuple[Any, bytes] | None:
        """Without an ETag, obstore does not go on after a cut connection."""
        for tries_left in (2, 1, 0):
            meta = None
            try:
                meta = (answer := obstore.get(self._store, key, options=options)).meta  # type: ignore[arg-type]
                return meta, bytes(answer.bytes())
            except FileNotFoundError:
                break
            except (exceptions.BaseError, ValueError) as error:
                if not (meta and tries_left):
                    raise self._problem(error, "read", key) from None
        return None

    def read(self, key: str, start: int, stop: int, stat: Stat) -> bytes:
        found = self._get(key, range=(start, stop))  # some gateways ignore If-Match, so the ETag is compared here
        if not found or _stat(found[0]) != stat or len(found[1]) != stop - start:
            raise self.changed(key)
        return found[1]

    def read_whole(self, key: str) -> bytes | None:
        return found[1] if (found := self._get(key)) else None

    def listing(self, folder: str) -> dict[str, Stat]:
        with self._trying("list", folder):
            return {meta["path"]: _stat(meta) for page in self._store.list(folder or None) for meta in page}

    def _head(self, key: str) -> Stat | None:
        with self._trying("read", key), suppress(FileNotFoundError):
            return _stat(self._store.head(key))
        return None

    def stats(self, folder: str, keys: Collection[str]) -> dict[str, Stat]:
        if len(keys) > IN_FLIGHT and not self.top.is_web:
            with suppress(_Refused):  # a bucket may allow reading and not listing
                return self.listing(folder)
        asked = {key: request(self._head, key) for key in keys}
        return {key: stat for key, answer in asked.items() if (stat := answer.result())}

    def holds(self, key: str, stat: Stat, path: Path, hash: str) -> bool:
        with self._trying("read", key):
            return bool(self._store.get(key, options={"head": True}).attributes.get(_HASH) == hash)

    def put(self, key: str, path: Path, hash: str) -> list[Json]:
        part = max(_PART_BYTES, path.stat().st_size // _MOST_PARTS + 1)
        with self._trying("write", key):
            self._uploads.put(key, path, attributes={_HASH: hash}, chunk_size=part, max_concurrency=4)
        return []

    def _delete(self, key: str) -> None:
        with self._trying("delete", key), suppress(FileNotFoundError):
            self._store.delete(key)

    def delete(self, keys: Collection[str]) -> list[Json]:
        for answer in [request(self._delete, key) for key in keys]:
            answer.result()
        return []
