"""Hub ids, and URLs as they are copied from the browser."""

import re
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfUri, parse_hf_uri
from huggingface_hub.errors import HfUriError

from rl_prep.core.errors import OptionError

_Said = tuple[str, dict[str, str | None]]

_VIEWER = re.compile(r"(/datasets/[^/]+/[^/]+)/viewer(?:/([^/]+))?(?:/([^/]+))?")
_COMMIT = re.compile(r"^(/datasets/[^/]+/[^/]+)/commit/")
_NO_OWNER = "no-owner/"


def _data_set(uri: str, endpoint: str) -> HfUri | None:
    try:
        parsed = parse_hf_uri(uri, endpoint)
    except HfUriError:
        return None
    return parsed if parsed.type == "dataset" else None


def _from_id(source: str, endpoint: str) -> _Said:
    name = source.removeprefix("hf://datasets/")
    # The library would also take /missing/folder for an id.
    if not (re.match(r"\w", name) and (uri := _data_set(f"hf://datasets/{name}", endpoint))):
        raise OptionError(
            f"{source} is neither a file or folder here, nor a Hub id such as owner/name. Check the path."
        )
    return uri.id, {"revision": uri.revision, "subdir": unquote(uri.path_in_repo)}


def _page(site: str, path: str, endpoint: str) -> _Said | None:
    """The library does not know the viewer's pages or a commit's page."""
    viewer = _VIEWER.fullmatch(path)
    path, config, split = viewer.groups("") if viewer else (_COMMIT.sub(r"\1/tree/", path), "", "")
    if not (uri := _data_set(site + path, endpoint)):
        return None
    subdir = uri.path_in_repo.replace("%2F", "/")
    return uri.id, {"revision": uri.revision, "subdir": subdir, "config": unquote(config), "split": unquote(split)}


def _from_url(source: str, endpoint: str) -> _Said:
    url = urlsplit(source)
    site, path = f"{url.scheme}://{url.netloc}", url.path.rstrip("/")
    if address := _page(site, path, endpoint):
        return address
    # The Hub's oldest data sets have no owner, and the library insists on one.
    if address := _page(site, path.replace("/datasets/", f"/datasets/{_NO_OWNER}", 1), endpoint):
        return address[0].removeprefix(_NO_OWNER), address[1]
    raise OptionError(
        f"{url.hostname}{url.path} is not a data set on the Hub, whose addresses look like "
        "https://huggingface.co/datasets/owner/name. Download other data first, and give its folder."
    )


def parse_address(source: str, endpoint: str) -> tuple[str, dict[str, str]]:
    """The repository's id, and those of `fetch`'s options that the address gives."""
    source = re.sub(r"^(https?://)?(www\.)?(?=(huggingface|hf)\.co/)", "https://", source.strip())
    repo, parts = (_from_url if source.startswith(("http://", "https://")) else _from_id)(source, endpoint)
    return repo, {name: value for name, value in parts.items() if value}
