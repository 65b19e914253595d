import pytest
from writers_webdataset import save_tar

from rl_prep import RlPrepError
from rl_prep.sources.files.tars import tar_batches


def rows(tmp_path, members, most=100):
    batches = tar_batches(save_tar(tmp_path / "a.tar", members), "a.tar", lambda field: field != "no.json", most)
    return [row for batch in batches for row in batch.to_pylist()]


@pytest.mark.parametrize(
    ("key", "prefix", "number"),
    [
        ("17", None, 17),
        ("000017", None, 17),
        ("0", None, 0),
        ("sample17", None, 17),
        ("sample_17", "sample", 17),
        ("0003_0017", "0003", 17),
        ("v1.0/run_3/step_17", "v1.0/run_3", 17),
        ("f3a1", None, None),
        ("3a1", None, None),
        ("17a", None, None),
        ("1" * 19, None, None),
    ],
)
def test_a_key_gives_its_prefix_and_number(key, prefix, number, tmp_path):
    assert rows(tmp_path, [(f"{key}.cls", b"1")]) == [{"cls": 1, "key.prefix": prefix, "key.number": number}]


@pytest.mark.parametrize("most", [1, 100])
def test_members_are_grouped_and_decoded(most, tmp_path):
    fields = {"a.JSON": b'{"x": [1]}', "txt": "é".encode(), "cls": b"3\n", "png": b"p", "pkl": b"x", "no.json": b"{"}
    members = [(f"{key}.{field}", data) for key in "12" for field, data in fields.items()]
    members.insert(1, ("._1.txt", b"left by macOS"))
    values = {"a.JSON": {"x": [1]}, "txt": "é", "cls": 3, "png": b"p", "pkl": b"", "no.json": b"", "key.prefix": None}
    assert rows(tmp_path, members, most) == [values | {"key.number": number} for number in (1, 2)]


def test_a_member_that_comes_twice_is_refused(tmp_path):
    with pytest.raises(RlPrepError, match=r"a\.tar holds 1\.cls twice"):
        rows(tmp_path, [("1.cls", b"1"), ("1.cls", b"2")])
