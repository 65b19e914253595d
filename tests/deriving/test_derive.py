import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import writers
from episodes import Episode, assert_same, everything, make_episodes, read_off, run

from rl_prep import (
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    RlPrepError,
    Transitions,
    Windows,
    build,
    derive,
    fetch,
    shard,
)
from rl_prep.disk import images


def encode_frames(frames):
    """[..., C, H, W] to [..., 2, 4]. Black does not give zeros."""
    return frames[..., :2, 8, 4::8] * 3 + 1


def encoder(batch):
    assert torch.is_inference_mode_enabled()
    return encode_frames(batch["pixel_values"][:, -1])


def places(batch):
    return torch.stack([batch["episode"], batch["step"]], 1)


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        *(
            (recipe, dtype)
            for recipe in (Windows(3), Critic(), Transitions(), Goals())
            for dtype in ("bfloat16", "int16")
        ),
        *((Windows(3), dtype) for dtype in ("float32", "float16")),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_latents_equal_the_function_of_the_frames_padding_included(recipe, dtype, tmp_path):
    store = fetch(writers.write_episode_table(tmp_path, make_episodes()), tmp_path / "store")  # it lacks last states
    latents = derive(
        store, tmp_path / "latents", name="z", function=encoder, dtype=dtype, normalize="none", batch_size=4
    )
    frames = everything(build(store, tmp_path / "frames", recipe), normalize="none", dtype="float32")
    dataset = build(latents, tmp_path / "set", type(recipe)(**{**recipe.saved(), "obs": "z"}))
    compact = shard(dataset, tmp_path / "compact", compact=True)
    assert not list(latents.glob("frames")) and not list(compact.glob("frames"))
    for folder in (dataset, compact, shard(dataset, tmp_path / "ready", shuffle=False, batch_size=64)):
        (batch,) = Loader(folder, 64, shuffle=False)
        for key in (key for key, tensor in frames.items() if tensor.ndim > 3):
            expected = encode_frames(frames[key]).to(getattr(torch, dtype))
            torch.testing.assert_close(batch[key.replace("pixel_values", "observations")], expected, rtol=0, atol=0)
        if dtype == "bfloat16":
            run("preview", folder, "-o", tmp_path / "sheet.png")


@pytest.mark.parametrize("format", ["write_npz", "write_null_first_table"])
def test_a_reward_arrives_with_its_frame_in_either_alignment(format, tmp_path):
    store = fetch(getattr(writers, format)(tmp_path / "source", [Episode(0, [7.0] * 3, True)] * 1), tmp_path / "store")
    values = torch.tensor([9.0, 0, 5, 1])
    out = derive(store, tmp_path / "out", name="score", function=lambda batch: values[batch["step"]], role="reward")
    for folder in (out, shard(out, tmp_path / "compact", compact=True)):
        assert everything(folder, Transitions())["rewards"].tolist() == [0, 5, 1]
        window = everything(folder, Windows(context=3, keep="score"))
        assert [window[key][-1].tolist() for key in ("rewards", "score")] == [[0, 0, 5, 1], [9, 0, 5, 1]]
        assert everything(folder, Critic(oversample=False))["labels"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("write", [writers.write_gamengen, writers.write_npz])
def test_the_function_gets_windows_in_order_and_each_frame_is_decoded_once(write, tmp_path, monkeypatch):
    store, seen, decoded = fetch(write(tmp_path / "source", make_episodes()), tmp_path / "store"), [], Counter()
    decode = images.decode
    monkeypatch.setattr(images, "decode", lambda data, *how: decoded.update([bytes(data)]) or decode(data, *how))
    out = derive(
        store,
        tmp_path / "out",
        name="p",
        function=lambda batch: seen.append(batch) or places(batch),
        context=2,
        batch_size=2,
    )
    assert set(decoded.values()) <= {1} and len(list(out.glob("columns/*"))) > 1
    assert_same(
        {key: torch.cat([batch[key] for batch in seen]) for key in seen[0]}, EpisodeDataset(store, Windows(2))[:]
    )
    window = everything(out, Windows(context=1, obs=["p"]))
    assert window["observations"][:2].tolist() == [[[0, 0], [0, 0]], [[0, 0], [0, 1]]]
    assert torch.equal(window["observations"][:, -1], places(window))


def test_video_and_a_second_stream_and_fillers(tmp_path, crafter):
    store = fetch(
        writers.write_lerobot(tmp_path / "source", make_episodes([9] * 8), codec="b-frames"), tmp_path / "store"
    )
    first = derive(
        store,
        tmp_path / "first",
        name="seen",
        function=lambda batch: np.array(read_off(batch["pixel_values"][:, 0].byte())),
        normalize="none",
        batch_size=5,
    )
    second = derive(
        first, tmp_path / "second", name="twice", function=lambda batch: 2 * batch["observations"][:, 0], obs="seen"
    )
    batch = everything(second, Windows(context=0, keep=["seen", "twice"]))
    assert torch.equal(batch["seen"][:, 0], places(batch)) and torch.equal(batch["twice"], 2 * batch["seen"])
    moved = derive(
        crafter, tmp_path / "moved", name="p", function=lambda batch: batch["observations"][:, 0], obs="player_pos"
    )
    assert_same(everything(moved, Transitions(obs="p")), everything(crafter, Transitions(obs="player_pos")))


def test_a_datasets_split_and_choice_are_handed_on(store, tmp_path):
    def picky(batch):
        assert not {0, 3, 5} & set(batch["episode"].tolist())
        return places(batch)

    dataset = build(store, tmp_path / "set", Windows(), exclude=[0, 3, 5], val_episodes=[2])
    out = derive(dataset, tmp_path / "out", name="p", function=picky, batch_size=2, context=1)
    for split, episodes in {"train": {1, 4}, "val": {2}}.items():
        batch = everything(out, Windows(context=0, obs="p"), split=split)
        assert set(batch["episode"].tolist()) == episodes and torch.equal(batch["observations"][:, 0], places(batch))
    with pytest.raises(RlPrepError, match="another input"):
        derive(store, out, name="p", function=places, batch_size=2, context=1)


def spoiled(how):
    def function(batch):
        values, here = places(batch).float(), (batch["episode"] == 5) & (batch["step"] == 7)
        return how(values, here) if here.any() else values

    return function


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda values, here: 1 / 0, "ZeroDivisionError.*episode 5, step 7"),
        (lambda values, here: values / ~here[:, None], "NaN, infinity.*episode 5, step 7"),
        (lambda values, here: values[1:], r"shape \[1, 2\] for the batch from episode 5, step [67]"),
        (lambda values, here: values[:, :1], r"float32 \[1\] for the batch from episode 5, step [67]"),
        (lambda values, here: values.tolist(), "gave list"),
    ],
)
def test_a_failure_names_its_place(how, message, store, tmp_path):
    with pytest.raises(RlPrepError, match=message):
        derive(store, tmp_path / "out", name="p", function=spoiled(how), batch_size=2)


def test_a_function_may_fill_the_same_tensor_again(store, tmp_path):
    buffer = torch.empty(4, 2, 4)

    def reusing(batch):
        return buffer[: len(batch["step"])].copy_(encoder(batch))

    options = {"name": "z", "batch_size": 4}
    outs = [derive(store, tmp_path / own.__name__, function=own, **options) for own in (reusing, encoder)]
    assert_same(*(everything(out, Windows(context=1, obs="z")) for out in outs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "State"}, "already has 'state'"),
        ({"name": None}, "a name"),
        ({"alignment": "from"}, "role=.reward."),
        ({"decimal": "comma"}, "does not apply to a function"),
        ({"table": "t.csv"}, "exactly one"),
        ({"role": "reward"}, r"one number a row.*int64 \[2\]"),
        ({"function": "nowhere.py:f"}, "no file nowhere.py"),
        ({"function": lambda batch: batch["step"] + 0.5, "dtype": "int8"}, "int8 cannot hold"),
    ],
)
def test_bad_input(options, message, store, tmp_path):
    with pytest.raises(RlPrepError, match=message):
        derive(store, tmp_path / "out", **{"name": "p", "function": places, **options})
    assert not list(tmp_path.iterdir())


def test_verify_and_inspect_follow_the_parent(store, tmp_path):
    parent = shutil.copytree(store, tmp_path / "store")
    (tmp_path / "label.py").write_text("def step(batch):\n    return batch['step']\n")
    command = [
        "derive",
        parent,
        "-o",
        out := tmp_path / "out",
        "--name",
        "n",
        "--function",
        f"{tmp_path}/label.py:step",
    ]
    assert "Size: 264 B for 33 rows" in run(*command).output and "Nothing to do" in run(*command).output
    summary = json.loads(run("inspect", out, "--json").stdout)
    assert (
        summary["parents"] == [str(parent)] and summary["columns"]["n"]["max"] == 11 and "image" in summary["cameras"]
    )
    assert "own input" in run("build-windows", out, "-o", parent, "--overwrite", code=1).output
    frames = next(parent.glob("frames/0/*.u8"))
    frames.write_bytes(b"\1" + frames.read_bytes()[1:])
    assert "has changed" in run("verify", out, code=1).output
    fetch(writers.write_npz(tmp_path / "other", make_episodes([2])), parent, overwrite=True)
    assert "has changed since" in run("inspect", out, code=1).output
    shutil.rmtree(parent)
    assert "is not there" in run("verify", out, code=1).output


def test_a_stack_of_bfloat16_keeps_its_type(store, tmp_path):
    out = derive(store, tmp_path / "out", name="p", function=places, dtype="bfloat16")
    ready = shard(build(out, tmp_path / "set", Transitions(obs="p", stack=2)), tmp_path / "ready", shuffle=False)
    for batch in (everything(tmp_path / "set"), next(iter(Loader(ready)))):
        assert batch["observations"].dtype == torch.bfloat16 and batch["observations"][1].tolist() == [0, 0, 0, 1]
