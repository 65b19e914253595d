from pathlib import Path

import pytest
from episodes import run

from rl_prep import Loader, RlPrepError
from rl_prep.remote.address import Address, as_place

ADDRESSES = [
    ("s3://lab/a b/100%/", Address("s3://lab", "a b/100%")),
    (Path("S3://lab//a"), Address("s3://lab", "a")),
    ("gs://lab", Address("gs://lab")),
    ("abfss://lab@acct.dfs.core.windows.net/a", Address("abfss://lab@acct.dfs.core.windows.net", "a")),
    ("https://127.0.0.1:8/a%20b/c", Address("https://127.0.0.1:8", "a b/c")),
    ("hf://datasets/lab/set@refs/pr/3/a%20b", Address("hf://datasets/lab/set", "a b", "refs/pr/3")),
    ("https://huggingface.co/datasets/lab/set/tree/v1/a", Address("hf://datasets/lab/set", "a", "v1")),
]


@pytest.mark.parametrize(("text", "address"), ADDRESSES)
def test_an_address_is_read_and_printed_so_that_it_reads_the_same_again(text, address):
    assert as_place("path", text) == address == as_place("path", str(address))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("ftp://127.0.0.1/a", "no address that rl-prep knows"),
        ("file:///tmp/a", "no address that rl-prep knows"),
        ("s3://lab/a/../b", "dot for a folder"),
        ("hf://buckets/lab/set", "gateway"),
        ("hf://lab/set", "no data set"),
    ],
)
def test_other_addresses_are_refused(text, problem):
    with pytest.raises(RlPrepError, match=problem):
        Loader(text)


@pytest.mark.parametrize(
    "text", ["http://me:s3cret@127.0.0.1/a", "http://127.0.0.1/a?sig=s3cret", "s3://me:s3cret@lab/a"]
)
def test_a_secret_in_an_address_is_refused_and_never_repeated(text, store, tmp_path):
    with pytest.raises(RlPrepError, match="must not hold a password") as raised:
        Loader(text)
    said = [str(raised.value), run("inspect", text, code=2).output, run("push", store, text, code=1).output]
    said += [
        run("fetch", text, "-o", tmp_path / "a", code=1).output,
        run("merge", store, text, "-o", "a", code=2).output,
    ]
    assert "s3cret" not in "".join(said)
