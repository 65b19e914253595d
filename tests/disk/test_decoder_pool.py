import gc
import os
from collections import Counter

import psutil
import pytest
import torch
from episodes import everything, make_episodes, read_off
from writers import write_lerobot

from rl_prep import Chunks, EpisodeDataset, Goals, Loader, Transitions, Windows, fetch
from rl_prep.disk import decoder, decoder_pool


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Six videos, with reordered frames and few key frames."""
    folder = tmp_path_factory.mktemp("videos")
    return fetch(write_lerobot(folder / "source", make_episodes([9] * 12), codec="b-frames", each=2), folder / "store")


@pytest.fixture
def opened(monkeypatch):
    paths, real = [], decoder.OpenVideo
    monkeypatch.setattr(decoder, "OpenVideo", lambda path: paths.append(path) or real(path))
    return paths


@pytest.fixture
def decoded(monkeypatch):
    """How often the codec gave each time stamp."""
    stamps, real = Counter(), decoder._reach
    monkeypatch.setattr(
        decoder, "_reach", lambda frames, pts: real((stamps.update([frame.pts]) or frame for frame in frames), pts)
    )
    return stamps


def open_videos(store):
    return sum(file.path.startswith(str(store)) for file in psutil.Process().open_files())


def check_epoch(loader):
    for batch in loader:
        assert read_off(batch["pixel_values"][:, -1]) == torch.stack([batch["episode"], batch["step"]], 1).tolist()


def test_each_video_is_opened_once_and_closed_with_its_dataset(videos, opened):
    loader = Loader(videos, 8, dtype="uint8", workers=0, cache=0)
    check_epoch(loader), check_epoch(loader)
    assert len(opened) == len(set(opened)) == open_videos(videos) == 6
    del loader
    gc.collect()
    assert open_videos(videos) == 0


@pytest.mark.parametrize(("bound", "value"), [("MOST_DECODERS", 2), ("MOST_BYTES", 5 << 20)])
def test_the_pool_keeps_within_its_bounds(videos, monkeypatch, bound, value):
    monkeypatch.setattr(decoder_pool, bound, value)
    check_epoch(loader := Loader(videos, 8, dtype="uint8", workers=3))
    assert open_videos(videos) == 2 and len(loader)


@pytest.mark.parametrize(
    "recipe",
    [
        Windows(context=3),
        Transitions(stack=3, obs="observation.images.front"),
        Chunks(history=2),
        Goals("future=0.5,random=0.5", "ogbench", subgoal_steps=2, actor_mix="future=1"),
        Goals(),
        Goals(reward_fn=lambda achieved, goal, batch: (batch["step"], (achieved == goal).all((1, 2, 3)))),
    ],
    ids=lambda recipe: recipe.name,
)
def test_no_frame_is_decoded_twice_for_one_batch(videos, decoded, recipe):
    for _ in Loader(EpisodeDataset(videos, recipe, episodes=[0, 1]), 6, workers=0, cache=0):
        assert set(decoded.values()) == {1}
        decoded.clear()


def test_batches_in_order_go_on_where_the_last_one_stopped(videos, decoded):
    data = EpisodeDataset(videos, Windows(context=0), episodes=[0, 1], dtype="uint8")
    check_epoch(Loader(data, 2, shuffle=False, workers=0, cache=0))
    assert list(decoded.values()) == [1] * 18


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_opens_videos_of_its_own(videos, opened):
    data, expected = EpisodeDataset(videos, dtype="uint8"), everything(videos)["pixel_values"]
    data[:]
    opened.clear()
    if not (child := os.fork()):
        try:
            os._exit(int(len(opened) or (data[:]["pixel_values"].numpy() != expected.numpy()).any() or not opened))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(data[:]["pixel_values"], expected) and not opened
