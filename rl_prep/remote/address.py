"""Where a folder lies that is not on this machine."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from rl_prep.core.errors import OptionError
from rl_prep.core.options import as_path

HUB = "hf://datasets/"
_BUCKETS = ("s3", "gs", "az", "abfs", "abfss")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/+", re.IGNORECASE)  # Path("s3://bucket") has only one slash left
_FORMS = (
    "hf://datasets/owner/name, s3://bucket/folder, gs://bucket/folder, az://container/folder or https://host/folder"
)


@dataclass(frozen=True)
class Address:
    root: str  # a bucket, a host or a Hub data set, with its scheme
    key: str = ""  # the path below that
    revision: str | None = None  # on the Hub

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        key = quote(self.key) if self.is_web or self.repo else self.key
        return f"{self.root}{revision}/{key}".removesuffix("/")

    def __truediv__(self, name: str) -> "Address":
        return replace(self, key=posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return (self.key or self.root).rpartition("/")[2]

    @property
    def parent(self) -> "Address":
        return replace(self, key=posixpath.dirname(self.key))

    @property
    def repo(self) -> str | None:
        return self.root.removeprefix(HUB) if self.root.startswith(HUB) else None

    @property
    def is_web(self) -> bool:
        return self.root.startswith(("http://", "https://"))


Place = Path | Address


def is_address(value: object) -> bool:
    return isinstance(value, Address) or (isinstance(value, str | os.PathLike) and bool(_SCHEME.match(str(value))))


def is_on_hub(text: str) -> bool:
    from huggingface_hub import constants

    site = r"(https?://)?(www\.)?(huggingface|hf)\.co/"
    return bool(re.match(f"hf://|{site}|{re.escape(constants.ENDPOINT)}/datasets/", text))


def _hub_address(text: str) -> Address:
    from huggingface_hub import constants

    from rl_prep.remote.hub_address import parse_address

    if text.startswith("hf://buckets/"):
        raise OptionError(f"{text} is a Hub bucket. Give its s3:// address, with its gateway in AWS_ENDPOINT_URL.")
    if text.startswith("hf://") and not text.startswith(HUB):
        raise OptionError(f"{text} is no data set. Their addresses look like {HUB}owner/name.")
    repo, said = parse_address(text, constants.ENDPOINT)
    return Address(HUB + repo, said.get("subdir", ""), said.get("revision"))


def _parsed(text: str) -> Address:
    if is_on_hub(text):
        return _hub_address(text)
    scheme, _, rest = text.partition("://")
    host, _, key = rest.partition("/")
    if scheme not in (*_BUCKETS, "http", "https") or not host:
        raise OptionError(f"{text} is no address that rl-prep knows. Give a path, or one like {_FORMS}.")
    if "?" in rest or ":" in host.rpartition("@")[0] or ("@" in host and not scheme.startswith("abfs")):
        raise OptionError(
            "An address must not hold a password, a signature or any other query, since it is printed and saved. Give "
            "it without, and put the credentials in the environment."
        )
    return Address(f"{scheme}://{host}", key if scheme in _BUCKETS else unquote(urlsplit(text).path))


def as_address(label: str, value: Any) -> Address:
    if isinstance(value, Address):
        return value
    if not is_address(value):
        raise OptionError(f"{label} must be an address, such as {_FORMS}, not {value!r}.")
    address = _parsed(_SCHEME.sub(lambda found: f"{found[1].lower()}://", str(value), count=1))
    if {".", ".."} & set(parts := [part for part in address.key.split("/") if part]):
        raise OptionError(f"{address} has a dot for a folder. Give the folder's own address.")
    return replace(address, key="/".join(parts))


def as_place(label: str, value: Any) -> Place:
    """A path or an address. Its result may be passed through it again."""
    return as_address(label, value) if is_address(value) else as_path(label, value)
