"""What a command refuses to replace, and what is left when replacing fails."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from episodes import contents, everything, make_episodes, run
from writers import write_npz

from rl_prep import EpisodeDataset, RlPrepError, Windows, build, derive, fetch, merge, shard


@pytest.fixture
def source(tmp_path):
    return write_npz(tmp_path / "source", make_episodes((3, 2)))


@pytest.fixture
def commands(source, store, tmp_path):
    other = fetch(write_npz(tmp_path / "more", make_episodes((5,))), tmp_path / "other")
    return {
        "fetch": lambda out: fetch(source, out, overwrite=True),
        "derive": lambda out: derive(store, out, name="n", function=lambda batch: batch["step"], overwrite=True),
        "merge": lambda out: merge([store, other], out, overwrite=True),
        "build": lambda out: build(store, out, Windows(), overwrite=True),
        "shard": lambda out: shard(store, out, compact=True, overwrite=True),
    }


def test_a_command_replaces_only_its_own_kind_of_folder(commands, tmp_path):
    for name, write in commands.items():
        before = contents(out := write(tmp_path / name))
        for other in commands.keys() - {name}:
            with pytest.raises(RlPrepError, match="another kind of folder"):
                commands[other](out)
        assert contents(out) == before and contents(write(out)) == before


def test_unfinished_work_is_safe_from_other_commands_too(commands, store, tmp_path):
    def failing(batch):
        return batch["step"] / (batch["episode"] != 5)

    with pytest.raises(RlPrepError, match="NaN"):
        derive(store, tmp_path / "out", name="n", function=failing, batch_size=2)
    before = contents(tmp_path / "out")
    with pytest.raises(RlPrepError, match="another kind of folder"):
        commands["build"](tmp_path / "out")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("address", ["s3://bucket/x", "gs://bucket", "hf://datasets/owner/name"])
def test_an_address_is_never_a_folder(address, commands, store, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for write in (write for name, write in commands.items() if name != "shard"):
        for out in (address, Path(address)):
            with pytest.raises(RlPrepError, match="is an address"):
                write(out)
    assert "is an address" in run("preview", store, "-o", f"{address}/sheet.png", code=2).output
    assert not os.listdir()


@pytest.fixture
def linked(source, tmp_path):
    """A store of one episode, whose frames are on another file system."""
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("There is no second file system.")
    out = fetch(source, tmp_path / "out", max_episodes=1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        (out / "frames").symlink_to(shutil.move(out / "frames", far))
        yield out


def test_frames_on_another_disk_are_replaced_there(linked, source, tmp_path):
    fetch(source, linked, overwrite=True)
    clean = fetch(source, tmp_path / "clean")
    assert (linked / "frames").is_symlink() and contents(linked / "frames") == contents(clean / "frames")
    assert len(everything(linked)["step"]) == 7


def test_the_old_store_stays_where_that_disk_is_full(linked, source, monkeypatch):
    def cut_short(_, target):
        target.write_bytes(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(linked / "frames")
    with monkeypatch.context() as patch, pytest.raises(RlPrepError, match="disk is full"):
        patch.setattr(shutil, "copyfile", cut_short)
        fetch(source, linked, overwrite=True)
    assert contents(linked / "frames") == before and len(EpisodeDataset(linked)) == 4
    assert len(EpisodeDataset(fetch(source, linked, overwrite=True))) == 7
