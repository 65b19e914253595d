import pytest

from rl_prep import RlPrepError
from rl_prep.remote.hub_address import parse_address

ENDPOINT = "http://127.0.0.1:1"
WEB = "https://huggingface.co/datasets"
ADDRESSES = [
    ("lab/set", "lab/set", {}),
    ("lab/set@v1/a%20b/c/", "lab/set", {"revision": "v1", "subdir": "a b/c"}),
    ("lab/set/viewer", "lab/set", {"subdir": "viewer"}),
    ("hf://datasets/lab/set@refs/pr/3/data", "lab/set", {"revision": "refs/pr/3", "subdir": "data"}),
    ("www.huggingface.co/datasets/lab/set", "lab/set", {}),
    (f"{ENDPOINT}/datasets/lab/set/resolve/a%2Fb/c%20d.csv", "lab/set", {"revision": "a/b", "subdir": "c d.csv"}),
    (f"{WEB}/lab/set/commit/abc123", "lab/set", {"revision": "abc123"}),
    (f"{WEB}/lab/set/tree/main/viewer/commit/x", "lab/set", {"revision": "main", "subdir": "viewer/commit/x"}),
    (f"{WEB}/lab/set/viewer/", "lab/set", {}),
    (f"{WEB}/lab/set/viewer/a%20b/test?row=1", "lab/set", {"config": "a b", "split": "test"}),
    (f"{WEB}/lab/viewer", "lab/viewer", {}),
    (f"{WEB}/lab/commit/tree/v1", "lab/commit", {"revision": "v1"}),
    (f"{WEB}/old", "old", {}),
    (f"{WEB}/old/tree/v1/data", "old", {"revision": "v1", "subdir": "data"}),
    (f"{WEB}/old/viewer/default/test", "old", {"config": "default", "split": "test"}),
]
REFUSED = [
    ("/missing/folder", "neither a file"),
    ("./missing/folder", "neither a file"),
    ("missing", "neither a file"),
    ("hf://models/lab/set", "neither a file"),
    ("https://huggingface.co/lab/model", "not a data set"),
    ("https://huggingface.co/datasets", "not a data set"),
    (f"{WEB}/lab/set/discussions", "not a data set"),
    ("https://example.invalid/datasets/lab/set", "not a data set"),
]


@pytest.mark.parametrize(("address", "repo", "options"), ADDRESSES)
def test_what_an_address_says(address, repo, options):
    assert parse_address(address, ENDPOINT) == (repo, options)


@pytest.mark.parametrize(("address", "problem"), REFUSED)
def test_other_addresses_are_refused(address, problem):
    with pytest.raises(RlPrepError, match=problem):
        parse_address(address, ENDPOINT)
