import io

import numpy as np
import pytest
import torch
from episodes import encode, everything, frame, make_episodes, read_off
from writers_webdataset import save_tar, write_webdataset

from rl_prep import RlPrepError, Windows, fetch
from rl_prep.disk.folder import Folder
from rl_prep.sets.store import open_store


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_keys_give_the_episodes_and_nothing_is_unpickled(tmp_path, said, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    members = []
    for episode, step in [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]:
        fields = {"front.png": encode(frame(episode, step)), "action.npy": npy([0.5, step]), "extra.pth": b"x"}
        fields["info.npy"] = npy(np.array([{}]))
        members += [(f"run_{episode}/step_{step}.{field}", data) for field, data in fields.items()]
    batch = everything(
        fetch(save_tar(tmp_path / "steps.tar.gz", members), tmp_path / "store", alignment="into"), Windows(context=1)
    )
    assert read_off(batch["pixel_values"][:, 0]) == [[-1, -1], [0, 0], [-1, -1], [1, 0], [1, 1]]
    assert batch["actions"][:, 1, 1].tolist() == [0, 1, 0, 1, 2]
    assert "Leaving out extra.pth, info.npy" in said()


@pytest.mark.parametrize("camera", [True, False])
def test_arrays_keep_their_type_and_frames_are_not_needed(camera, tmp_path):
    members = []
    for episode, step in [(0, 0), (0, 1), (1, 0)]:
        fields = {"action": np.array([0.1, step], ">f4"), "grid": np.asfortranarray(np.int16([[1, 2], [3, step]]))}
        fields |= {"front": frame(episode, step)} if camera else {}
        members += [(f"{episode:04}_{step:04}.{field}.npy", npy(array)) for field, array in fields.items()]
    found = open_store(
        Folder(fetch(save_tar(tmp_path / "steps.tar", members), tmp_path / "store", alignment="into"))
    ).set
    actions, grids = (found.columns[name].take(np.arange(3)) for name in ("action.npy", "grid.npy"))
    assert (actions.dtype, grids.dtype) == (np.float32, np.int16) and found.episodes.stops.tolist() == [2, 3]
    assert np.array_equal(actions, np.float32([[0.1, 0], [0.1, 1], [0.1, 0]]))
    assert grids.tolist() == [[[1, 2], [3, step]] for step in (0, 1, 0)]
    assert list(found.cameras) == ["front.npy"] * camera


@pytest.mark.parametrize("size", [2048, 2300, 2600])
def test_a_cut_tar_is_named(size, tmp_path):
    file = write_webdataset(tmp_path / "source", make_episodes()) / "shard-0001.tar"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(RlPrepError, match=r"shard-0001\.tar: it is truncated"):
        fetch(file.parent, tmp_path / "store")


def test_another_archive_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(RlPrepError, match="Unpack it"):
        fetch(save_tar(tmp_path / "data.tar", [("episode_0.npz", b"x"), ("episode_1.npz", b"x")]), tmp_path / "store")
