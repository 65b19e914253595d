import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from episodes import EXAMPLES, assert_same, contents, encode, everything, frame, make_episodes
from writers import save_table, write_gamengen, write_lerobot

import rl_prep
from rl_prep import Critic, EpisodeDataset, Goals, Loader, RlPrepError, Transitions, Windows, build, fetch, shard
from rl_prep.disk import decoder, images

RECIPES = [Windows(context=3, keep="state"), Critic(), Transitions(n_step=2), Goals(), Goals(obs="state")]


def saved(folder, split="train"):
    return [
        batch
        for file in sorted(folder.glob(f"{split}/*.pt"))
        for batch in torch.load(file, weights_only=True, mmap=True)
    ]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_ready_made_shards_are_the_loaders_epoch_0_and_compact_ones_load_the_same(recipe, dtype, store, tmp_path):
    dataset, pixels = (
        build(store, tmp_path / "set", recipe, val=0.3, seed=1),
        {"resize": (6, 8), "normalize": "imagenet", "dtype": dtype},
    )
    ready = shard(dataset, tmp_path / "ready", batch_size=4, seed=7, shard_size="20kB", **pixels)
    compact = shard(dataset, tmp_path / "compact", compact=True, batch_size=4, shard_size="1kB", **pixels)
    again = shard(compact, tmp_path / "again", seed=7)
    for split in ("train", "val"):
        order = {"seed": 7, "split": split, "shuffle": split == "train"}
        for expected, *others in zip(
            Loader(dataset, 4, **order, **pixels),
            saved(ready, split),
            Loader(compact, **order),
            saved(again, split),
            strict=True,
        ):
            for other in others:
                assert_same(other, expected)
                assert all(tensor.is_contiguous() for tensor in other.values())


def test_shards_open_without_rl_prep(store, tmp_path):
    shard(store, tmp_path / "ready", batch_size=40)
    script = (
        "import sys; sys.modules['rl_prep'] = None; import torch; print(list(torch.load(sys.argv[1], "
        "weights_only=True)[0]['pixel_values'].shape))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "ready/train/shard-00000.pt"], text=True)
    assert output.strip() == "[33, 10, 3, 16, 32]"


def test_compact_shards_stand_alone_and_the_context_can_change(store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "store")
    compact = shard(copy, tmp_path / "compact", compact=True, shard_size="10kB")
    shutil.rmtree(copy)
    assert_same(everything(compact, Windows(context=4, stride=2)), everything(store, Windows(context=4, stride=2)))
    frames = torch.cat([torch.load(file, weights_only=True) for file in sorted(compact.rglob("*.pt"))])
    assert torch.equal(frames, everything(store, Windows(context=0))["pixel_values"][:, 0])


@pytest.mark.parametrize(
    "options", [{"compact": True}, {}, {"max_samples": 2, "context": 2}, {"max_samples": 5, "context": 0}]
)
def test_each_frame_that_is_used_is_decoded_once(options, tmp_path, monkeypatch):
    store, decoded = fetch(write_gamengen(tmp_path, make_episodes()), tmp_path / "store"), Counter()
    decode = images.decode
    monkeypatch.setattr(images, "decode", lambda data, *how: decoded.update([bytes(data)]) or decode(data, *how))
    out = shard(store, tmp_path / "out", workers=1, dtype="uint8", **options)
    used = {
        window[slot].numpy().tobytes()
        for batch in saved(out)
        for window, valid in zip(batch["pixel_values"], batch["valid"], strict=True)
        for slot in valid.nonzero()
    }
    assert set(decoded.values()) == {1} and len(decoded) == (27 if options.get("compact") else len(used))
    assert not list(out.glob(".*")) and not list(out.glob("scratch"))


def test_video_is_decoded_once_and_in_order(tmp_path, monkeypatch):
    store, stamps = (
        fetch(
            write_lerobot(tmp_path / "source", make_episodes([7] * 50), codec="b-frames", each=50), tmp_path / "store"
        ),
        [],
    )
    reach = decoder._reach
    monkeypatch.setattr(
        decoder, "_reach", lambda frames, pts: reach((stamps.append(frame.pts) or frame for frame in frames), pts)
    )
    out = shard(store, tmp_path / "out", compact=True, workers=1)
    assert len(list(out.rglob("*.pt"))) > 1
    assert stamps == sorted(set(stamps)) and len(stamps) == 350


def test_any_number_of_workers_gives_the_same_bytes(tmp_path):
    results = []
    for workers in (1, 3):
        store = fetch(EXAMPLES / "doom", tmp_path / f"{workers}/store", workers=workers)
        shard(store, store.with_name("ready"), resize=16, shard_size="1MB", workers=workers)
        shard(store, store.with_name("compact"), compact=True, resize=16, workers=workers)
        results.append(contents(store.parent))
    assert results[0] == results[1]


def test_the_size_is_told_first_and_refused_if_it_cannot_fit(doom, tmp_path, said, monkeypatch):
    out = shard(doom, tmp_path / "out", resize=64)
    assert "Size: 73.3 MB for 149 samples, and 1.8 MB of decoded frames" in said()
    assert sum(map(len, contents(out).values())) == pytest.approx(73.3e6, rel=0.002)
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=74_000_000))
    with pytest.raises(RlPrepError, match=r"would not fit.*With compact=True it would take 1\.8 MB"):
        shard(doom, tmp_path / "other", resize=64)
    assert not (tmp_path / "other").exists()


def test_a_frame_that_fails_only_in_decoding_is_named(tmp_path):
    good = encode(frame(0, 0, (64, 64)), "JPEG")
    store = fetch(
        save_table(tmp_path / "run.parquet", {"episode": [4, 4], "image": [good, good[:-40] + good[-2:]]}),
        tmp_path / "store",
    )
    with pytest.raises(RlPrepError, match=r"episode 4, step 1, from run\.parquet"):
        shard(store, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_loader_only_reorders_ready_made_batches(store, tmp_path):
    ready = shard(store, tmp_path / "ready", batch_size=4, shard_size="600kB", shuffle=False)
    batches, loader = [batch["index"].tolist() for batch in saved(ready)], Loader(ready, 4, dtype=torch.float32)
    assert [index for batch in batches for index in batch] == list(range(33))
    epochs = [[batch["index"].tolist() for batch in loader] for _ in range(2)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == batches
    assert sorted(batch["index"].tolist() for batch in Loader(ready, drop_last=True)) == batches[:-1]
    for options in (
        {"batch_size": 5},
        {"resize": 8},
        {"normalize": "unit"},
        {"weights": [1] * 33},
        {"sample_by": "episode"},
    ):
        with pytest.raises(RlPrepError, match="compact=True"):
            Loader(ready, **options)
    with pytest.raises(RlPrepError, match="compact=True"):
        EpisodeDataset(ready)


def test_options_that_cannot_apply_are_refused(store, tmp_path):
    transitions = build(store, tmp_path / "transitions", Transitions())
    for options, message in [
        ({"context": 2}, "for windows"),
        ({"val": 0.1}, "already has its split"),
        ({"size": 3}, "no option 'size'"),
        ({"resize": "big"}, "height by width"),
        ({"shard_size": "lots"}, "256MB"),
    ]:
        with pytest.raises(RlPrepError, match=message):
            shard(transitions, tmp_path / "out", **options)


def test_folders_can_move_and_hold_no_absolute_path(store, tmp_path):
    build(shutil.copytree(store, tmp_path / "a/store"), tmp_path / "a/set", Transitions())
    shard(tmp_path / "a/set", tmp_path / "a/ready")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert_same(everything(moved / "set"), everything(store, Transitions()))
    assert not any(str(tmp_path.parent).encode() in data for data in contents(moved).values())
    assert json.loads((moved / "ready/manifest.json").read_text())["source"]["name"] == "source"


def test_compact_shards_take_only_the_large_columns_in_use(crafter, tmp_path, said):
    latents = rl_prep.derive(
        crafter, tmp_path / "z", name="z", function=lambda batch: batch["pixel_values"][:, 0, 0, 0]
    )
    dataset = rl_prep.build(latents, tmp_path / "set", rl_prep.Windows(obs="z"))
    compact = rl_prep.shard(dataset, tmp_path / "compact", compact=True)
    assert "does not use them: image, semantic." in said()
    assert sum(file.stat().st_size for file in compact.rglob("*")) < 1505 * 1000
    assert rl_prep.EpisodeDataset(compact).table("player_pos")["player_pos"].shape == (1505, 2)
    for name, recipe in {
        "kept": rl_prep.Transitions(keep=["semantic"]),
        "success": rl_prep.Critic(labels="outcome", success="max(semantic[2081]) > 13", oversample=False),
    }.items():
        kept = rl_prep.shard(
            rl_prep.build(crafter, tmp_path / name, recipe), tmp_path / f"{name}-compact", compact=True
        )
        assert rl_prep.EpisodeDataset(kept).table("semantic")["semantic"].shape[1:] == (64, 64)
