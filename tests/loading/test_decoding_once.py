"""The cache of decoded frames, and the order "blocks"."""

import os
import pickle
import weakref
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from episodes import PAD, assert_same, make_episodes, read_off
from writers import write_gamengen, write_lerobot

from rl_prep import (
    Chunks,
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    RlPrepError,
    Transitions,
    Windows,
    fetch,
    merge,
    shard,
)
from rl_prep.batches import pool as pools
from rl_prep.batches.executor import Executor
from rl_prep.disk import decoder
from rl_prep.disk.camera import Camera
from rl_prep.loading import caching

LENGTHS = [99, 3, 70, 45, 1, 90, 64, 33] * 4
ROWS, FRAME = sum(LENGTHS), 3 * 16 * 32
SINGLE, SIZE = Windows(context=0), (16, 32)
POOL, CAMERA = 700 * FRAME, "observation.images.front"


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """The video has a key frame every 40, and they fall anywhere in the episodes."""
    folder, episodes = tmp_path_factory.mktemp("encoded"), make_episodes(LENGTHS)
    images = fetch(write_lerobot(folder / "table", episodes, codec=None), folder / "images")
    video = fetch(write_lerobot(folder / "lerobot", episodes, codec="b-frames", each=8), folder / "video")
    return {"images": images, "video": video, "jpeg": shard(images, folder / "jpeg", compact=True, codec="jpeg")}


@pytest.fixture
def decoded(monkeypatch):
    """How often each row was decoded."""
    rows, real = [], Camera.decode
    monkeypatch.setattr(Camera, "decode", lambda camera, wanted: rows.extend(wanted.tolist()) or real(camera, wanted))
    return rows


@pytest.fixture
def given(monkeypatch):
    """The time stamp of each frame that a video's codec gave, wanted or not."""
    stamps, real = [], decoder._reach
    monkeypatch.setattr(
        decoder, "_reach", lambda frames, pts: real((stamps.append(own.pts) or own for own in frames), pts)
    )
    return stamps


def opened(store, recipe=SINGLE):
    return EpisodeDataset(store, recipe, resize=SIZE, dtype="uint8")


def in_blocks(data, batch_size=16, **options):
    return Loader(data, batch_size, **{"order": "blocks", "pool": POOL, "cache": 0, **options})


def indexes(batches):
    return [batch["index"].tolist() for batch in batches]


def flat(batches):
    return torch.cat([batch["index"] for batch in batches]).tolist()


def across(ranks, make):
    """The global batches."""
    return [
        [index for part in parts for index in part]
        for parts in zip(*(indexes(make(rank=rank, world_size=ranks)) for rank in range(ranks)), strict=True)
    ]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", ["images", "video", "jpeg"])
def test_a_set_that_fits_is_decoded_once_in_the_whole_run(kind, workers, stores, decoded):
    loader = Loader(opened(stores[kind], Windows(context=3)), 32, workers=workers)
    for _ in range(2):
        for batch in loader:
            assert read_off(batch["pixel_values"][:, -1]) == torch.stack([batch["episode"], batch["step"]], 1).tolist()
    assert len(decoded) == len(set(decoded)) == ROWS


def test_the_codec_gives_each_frame_of_a_cached_video_once(stores, given):
    list(Loader(opened(stores["video"]), 32, workers=0))
    assert len(given) == ROWS


@pytest.mark.parametrize("order", ["global", "blocks"])
@pytest.mark.parametrize("kind", ["images", "video"])
def test_batches_are_the_same_for_every_cache(kind, order, stores):
    data = EpisodeDataset(stores[kind], Transitions(stack=2, obs=CAMERA), resize=SIZE, shift=2)
    caches = [(0, 0), (1, 2), (100 * FRAME, 3), ("1MB", 0), (None, 2)]
    runs = [islice(Loader(data, 24, order=order, pool=POOL, cache=size, workers=n), 12) for size, n in caches]
    for first, *others in zip(*runs, strict=True):
        for other in others:
            assert_same(other, first)


def test_the_cache_keeps_within_its_size(stores, decoded):
    loader = Loader(opened(stores["images"]), 16, cache=500 * FRAME, workers=2)
    list(loader), decoded.clear(), list(loader)
    assert ROWS - 500 <= len(decoded) <= ROWS - 500 + 16


def test_loaders_without_a_size_share_one_cache_and_give_it_back(stores, decoded, monkeypatch):
    monkeypatch.setattr(caching, "memory", lambda: 4 * (ROWS + 10) * FRAME)

    def second_epoch(loader):
        list(loader), decoded.clear(), list(loader)
        return len(decoded)

    first = Loader(opened(stores["images"]), 16, workers=0)
    assert second_epoch(first) == 0
    assert second_epoch(Loader(opened(stores["images"]), 16, workers=0)) >= ROWS - 10
    del first
    assert second_epoch(Loader(opened(stores["images"]), 16, workers=0)) == 0
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert ROWS / 2 - 10 <= second_epoch(Loader(opened(stores["images"]), 16, workers=0)) <= ROWS / 2 + 16


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", ["images", "video", "jpeg"])
def test_an_epoch_in_blocks_has_each_sample_and_decodes_each_frame_once(kind, workers, stores, decoded):
    batches = list(in_blocks(opened(stores[kind]), workers=workers))
    assert sorted(flat(batches)) == list(range(ROWS))
    assert sorted(decoded) == sorted(set(decoded)) and len(decoded) == ROWS
    for batch in batches:
        assert read_off(batch["pixel_values"][:, 0]) == torch.stack([batch["episode"], batch["step"]], 1).tolist()


@pytest.mark.parametrize("kind", ["images", "video"])
def test_four_ranks_decode_each_block_once_but_for_the_three_between_them(kind, stores, decoded):
    data, by_rank = opened(stores[kind]), []
    for rank in range(4):
        list(in_blocks(data, 4, rank=rank, world_size=4, workers=2))
        assert len(decoded) == len(set(decoded))
        by_rank += decoded
        decoded.clear()
    bounds = in_blocks(data)._supply._blocks.bounds
    numbers = {row: number for number, row in enumerate(sorted(set(by_rank)))}
    twice = [numbers[row] for row, times in Counter(by_rank).items() if times > 1]
    assert len(numbers) == ROWS and max(Counter(by_rank).values()) <= 2
    assert len(set(bounds.searchsorted(twice, side="right"))) <= 3


def test_a_blocks_context_begins_at_a_key_frame(tmp_path, given):
    """So a group is not decoded again for the few rows that the next block needs of it."""
    source = write_lerobot(tmp_path / "source", make_episodes([99] * 8), codec="b-frames", each=1)
    data = opened(fetch(source, tmp_path / "store"), Windows(context=2))
    given.clear()
    list(in_blocks(data, pool=300 * FRAME, workers=0))
    assert len(given) == 8 * (99 + 2 + 2)


RECIPES = [
    Windows(context=3, stride=2),
    Critic(context=1),
    Critic(oversample=False),
    Transitions(stack=3, n_step=2, obs=CAMERA),
    Chunks(history=2),
    Goals("future=0.7,current=0.3", obs=CAMERA),
]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_every_recipe_gives_its_own_samples_in_blocks(recipe, stores, monkeypatch):
    """And all their frames come from the pool."""
    data = opened(stores["images"], recipe)
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "decode", lambda *_: pytest.fail("a batch decoded frames of its own"))
        batches = list(in_blocks(data, pool=1000 * FRAME))
    assert sorted(flat(batches)) == list(range(len(data)))
    for batch in batches[::7]:
        if recipe.name == "goals":
            assert [episode for episode, _ in read_off(batch["goals"])] == batch["episode"].tolist()
        else:
            assert_same(batch, data[batch["index"]])


def test_padding_is_black_in_blocks(stores):
    batch = next(iter(in_blocks(opened(stores["video"], Windows(context=2)), shuffle=False)))
    assert read_off(batch["pixel_values"][:3]) == [[PAD, PAD, [0, 0]], [PAD, [0, 0], [0, 1]], [[0, 0], [0, 1], [0, 2]]]


def test_the_order_of_blocks_never_changes(stores):
    """Saved states rely on it."""
    batches = indexes(islice(in_blocks(opened(stores["images"]), 8, seed=3), 200))
    assert batches[::199] == [
        [404, 1389, 858, 1493, 1340, 389, 1278, 1024],
        [572, 1207, 1282, 1551, 1073, 588, 1056, 239],
    ]


def test_blocks_mix_episodes_and_differ_by_epoch_and_seed(stores):
    loader = in_blocks(data := opened(stores["images"]))
    first, second, other = list(loader), list(loader), list(in_blocks(data, seed=1))
    assert np.mean([len(batch["episode"].unique()) for batch in first[:-1]]) > 10
    assert len({str(indexes(epoch)) for epoch in (first, second, other)}) == 3


@pytest.mark.parametrize("options", [{}, {"sample_by": "episode"}], ids=["step", "episode"])
@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 2), (3, 1)])
def test_blocks_resume_on_another_number_of_ranks(before, after, options, stores):
    data = opened(stores["images"])
    whole = list(in_blocks(data, 24, drop_last=True, **options))
    stopped = in_blocks(data, 24 // before, drop_last=True, rank=before - 1, world_size=before, **options)
    list(islice(stopped, 29))

    def resumed(**ranks):
        loader = in_blocks(data, 24 // after, drop_last=True, **ranks, **options)
        loader.load_state_dict(stopped.state_dict())
        return loader

    assert across(after, resumed) == indexes(whole[29:])
    assert torch.equal(
        next(iter(resumed(rank=0, world_size=after)))["pixel_values"], whole[29]["pixel_values"][: 24 // after]
    )


def test_ranks_fill_their_last_batch_with_marked_repeats(stores):
    batches = [batch for rank in range(3) for batch in in_blocks(opened(stores["images"]), 7, rank=rank, world_size=3)]
    assert {len(batch["index"]) for batch in batches} == {7}
    assert sorted(torch.cat([batch["index"][~batch["repeat"]] for batch in batches]).tolist()) == list(range(ROWS))


def test_a_state_is_refused_under_another_order_pool_or_size(stores):
    data = opened(stores["images"])
    for other, message in [
        (Loader(data, 16), "order='blocks', not 'global'"),
        (in_blocks(data, pool=2 * POOL), "pool="),
        (in_blocks(EpisodeDataset(stores["images"], SINGLE, resize=8)), "other blocks"),
    ]:
        with pytest.raises(RlPrepError, match=message):
            other.load_state_dict(in_blocks(data).state_dict())


def test_blocks_keep_to_shares_and_weigh_episodes_alike(stores, tmp_path):
    small = fetch(write_lerobot(tmp_path / "table", make_episodes([20] * 5), codec=None), tmp_path / "small")
    data = opened(merge([stores["images"], small], tmp_path / "both"))
    loader = in_blocks(data, sample_by="source", shares={"images": 1, "small": 3})
    drawn = np.bincount(flat(loader), minlength=len(data))
    assert abs(drawn[ROWS:].sum() - 0.75 * len(data)) <= 1
    assert drawn[:ROWS].max() == 1 and np.ptp(drawn[ROWS:]) == 1
    batches = in_blocks(opened(stores["images"]), sample_by="episode")
    episodes = torch.cat([batch["episode"] for batch in batches]).bincount()
    assert set(episodes.tolist()) == {ROWS // len(LENGTHS), ROWS // len(LENGTHS) + 1}


def test_a_share_too_small_for_one_epoch_reaches_all_its_samples_in_time(stores):
    loader, seen = (
        in_blocks(EpisodeDataset(stores["video"], Chunks(obs="observation.state")), 256, sample_by="episode"),
        set(),
    )
    for _ in range(20):
        seen.update(flat(loader))
    assert len(seen) == len(loader.dataset)


def test_no_more_frames_are_held_than_the_pool_takes(stores, monkeypatch):
    held, most, real = weakref.WeakValueDictionary(), [0], pools._taken

    def taken(camera, rows):
        found = real(camera, rows)
        held[id(found.owners[0])] = found.owners[0]
        most.append(sum(frames.nbytes for frames in list(held.values())))
        return found

    monkeypatch.setattr(pools, "_taken", taken)
    list(islice(in_blocks(opened(stores["images"]), 4, pool=400 * FRAME, workers=0, infinite=True), ROWS // 2))
    assert 200 * FRAME < max(most) <= 400 * FRAME


@pytest.mark.parametrize("options", [{}, {"order": "blocks", "cache": 0}, {"order": "blocks"}])
def test_a_damaged_frame_does_not_fail_its_whole_block(options, tmp_path):
    """Small batches are made up to eight at a time."""
    store = fetch(write_gamengen(tmp_path / "table", make_episodes([40])), tmp_path / "store")
    file = next((store / "frames/0").glob("0*"))
    data = bytearray(file.read_bytes())
    start = int(np.frombuffer(data[-8 * 41 :], "<i8")[20])
    data[start : start + 8] = bytes(8)
    file.write_bytes(data)
    batches = iter(Loader(opened(store), 1, shuffle=False, **options))
    assert indexes(islice(batches, 16)) == [[index] for index in range(16)]
    with pytest.raises(RlPrepError, match="Cannot decode 'frame' at episode 0, step 20"):
        list(islice(batches, 5))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("order", ["global", "blocks"])
def test_a_fork_and_a_pickle_go_on_without_the_parents_frames(order, stores):
    loader = Loader(opened(stores["images"]), 16, order=order, pool=POOL)
    expected = list(islice(Loader(loader.dataset, 16, order=order, pool=POOL), 2))
    assert_same(next(batches := iter(loader)), expected[0])
    if not (child := os.fork()):
        try:
            os._exit(
                int(next(batches)["pixel_values"].numpy().tobytes() != expected[1]["pixel_values"].numpy().tobytes())
            )
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    pickled = pickle.dumps(loader)
    assert len(pickled) < 10 * FRAME
    (copy := pickle.loads(pickled)).load_state_dict(loader.state_dict())
    assert_same(next(iter(copy)), expected[1])


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (SINGLE, {"order": "block"}, "global.*blocks"),
        (SINGLE, {"cache": "much"}, 'cache must be a size in bytes, or one such as "4GB"'),
        (SINGLE, {"cache": "900TB"}, r'cache would take 900.* TB, and there is .* Give cache="\d+.*B" or less'),
        (SINGLE, {"order": "blocks", "pool": 0}, "pool must be a size"),
        (SINGLE, {"order": "blocks", "weights": np.ones(ROWS)}, 'Use order="global"'),
        (Goals("future=0.5,random=0.5"), {"order": "blocks"}, "`random` goals. Leave that kind out"),
    ],
)
def test_bad_options(recipe, options, message, stores):
    with pytest.raises(RlPrepError, match=message):
        Loader(opened(stores["images"], recipe), 16, **options)


@pytest.mark.parametrize("batch_size", [1, 300])
def test_the_pool_that_an_error_names_is_enough(batch_size, stores):
    data = opened(stores["video"], Windows(context=1))
    with pytest.raises(RlPrepError, match="too small") as raised:
        in_blocks(data, batch_size, pool=20 * FRAME)
    named = str(raised.value).split('pool="')[1].split('"')[0]
    assert len(next(iter(in_blocks(data, batch_size, pool=named)))["index"]) == batch_size


def test_ready_made_shards_refuse_blocks(store, tmp_path):
    with pytest.raises(RlPrepError, match=r"order.*compact=True"):
        Loader(shard(store, tmp_path / "shards"), order="blocks")


def test_blocks_are_advised_once_and_only_where_they_would_help(stores, said):
    for kind, recipe, options in [
        ("images", SINGLE, {"cache": 0}),
        ("video", SINGLE, {}),
        ("video", SINGLE, {"cache": 0, "shuffle": False}),
        ("video", Goals("random=1", obs=CAMERA), {"cache": 0}),
    ]:
        next(iter(Loader(opened(stores[kind], recipe), 4, **options)))
    assert "blocks" not in said()
    for kind, recipe in ("video", SINGLE), ("images", Windows(context=5)):
        loader = Loader(opened(stores[kind], recipe), 4, cache=0)
        next(iter(loader)), next(iter(loader))
    assert said().count('order="blocks" would decode each frame once') == 2


def test_ranks_that_must_share_blocks_are_told_the_pool_that_would_do(stores, said):
    data = opened(stores["images"])
    next(iter(in_blocks(data, 2, pool=130 * FRAME, rank=0, world_size=8)))
    named = said().split('pool="')[1].split('"')[0]
    next(iter(in_blocks(data, 2, pool=named, rank=0, world_size=8)))
    assert said().count("several decode the same") == 1
