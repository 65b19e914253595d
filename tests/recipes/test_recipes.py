"""The worked examples of docs/recipes.md, and each recipe against a slow loop."""

import io
import json
from collections import Counter
from contextlib import nullcontext

import numpy as np
import oracle
import pyarrow.parquet as pq
import pytest
import torch
from episodes import EXAMPLES, Episode, encode, everything, frame, make_episodes, run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from varied import EPISODES, LACKS, batch_of, stored
from writers import save_table, write_crafter

import rl_prep
from rl_prep import Critic, EpisodeDataset, RlPrepError, Transitions, Windows, build, fetch


@pytest.fixture
def table(tmp_path):
    def make(**columns):
        columns.setdefault("state", [float(row) for row in range(len(columns["episode"]))])
        source, alignment = save_table(tmp_path / "t.parquet", columns), None if "next.reward" in columns else "into"
        return fetch(source, tmp_path / "store", alignment=alignment, overwrite=True)

    return make


@given(EPISODES, LACKS, st.integers(0, 4), st.integers(1, 3), st.booleans(), st.sampled_from(["into", "from"]))
def test_windows_match_the_loop(episodes, lacks, context, stride, pad, actions):
    expected = oracle.windows(episodes, lacks, context, stride, pad, actions, -1)
    recipe = Windows(context, stride, pad, -1, actions)
    if expected:
        oracle.check(batch_of(episodes, lacks, recipe), expected)
    else:
        with pytest.raises(RlPrepError, match="Lower `context`"):
            batch_of(episodes, lacks, recipe)


@given(EPISODES, LACKS, st.sampled_from(["binary", "ramp", "discounted"]), st.integers(1, 6))
def test_labels_match_the_loop(episodes, lacks, labels, ramp):
    batch = batch_of(episodes, lacks, Critic(labels=labels, ramp=ramp, gamma=0.5, oversample=False))
    oracle.check(batch, oracle.critic(episodes, lacks, labels, ramp, 0.5))


@given(EPISODES, LACKS, st.integers(1, 9), st.sampled_from([0, 0.5, 1]))
def test_transitions_match_the_loop(episodes, lacks, n_step, gamma):
    batch = batch_of(episodes, lacks, Transitions(n_step, gamma))
    oracle.check(batch, oracle.transitions(episodes, lacks, n_step, gamma))


def test_windows_example(table, tmp_path, said):
    store = table(episode=[0, 0, 0, 1, 1, 1, 1], state=[10, 11, 12, 20, 21, 22, 23])
    windows = [[0, 0, 10], [0, 10, 11], [10, 11, 12], [0, 0, 20], [0, 20, 21], [20, 21, 22], [21, 22, 23]]
    assert everything(store, Windows(context=2))["observations"].tolist() == windows
    assert everything(store, Windows(context=2, pad=False))["observations"].tolist() == [windows[2], *windows[5:]]
    assert everything(store, Windows(context=2, stride=2))["observations"][-1].tolist() == [0, 21, 23]
    build(store, tmp_path / "full", Windows(context=3, pad=False))
    assert "Too short for a full window: 1 episode (0)" in said()


@pytest.mark.parametrize("resize", [None, (64, 64), (100, 37), (300, 400)])
def test_doom_windows_equal_a_plain_pillow_loop(resize, doom):
    data, index = EpisodeDataset(doom, resize=resize, dtype=torch.uint8), 0
    for id in (0, 1, 2, 10):
        rows = pq.read_table(EXAMPLES / f"doom/episode_{id}.parquet").to_pylist()
        images = [Image.open(io.BytesIO(row["frames"])).convert("RGB") for row in rows]
        frames = [
            np.asarray(image.resize(resize[::-1], Image.BILINEAR) if resize else image).transpose(2, 0, 1)
            for image in images
        ]
        frames, actions = [np.zeros_like(frames[0])] * 9 + frames, [0] * 9 + [row["actions"] for row in rows]
        for step in [*range(0, len(rows), 9), len(rows) - 1]:  # together they hold every frame
            sample = data[index + step]
            errors = np.abs(sample["pixel_values"].numpy().astype(np.int16) - frames[step : step + 10])
            assert errors.max() <= bool(resize) and sample["input_ids"].tolist() == actions[step : step + 10]
        index += len(rows)
    assert (index, data.num_actions) == (len(data), 12)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGB", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("RGB", "WEBP"), ("RGB", "BMP")],
)
def test_encoded_images_become_pillows_rgb(mode, format, table):
    noise = np.random.default_rng(0).integers(0, 256, (71, 93, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), format)
    got = everything(table(episode=[0], image=[file.getvalue()]), Windows(context=0))["pixel_values"][0, 0]
    assert np.array_equal(got.permute(1, 2, 0), Image.open(file).convert("RGB"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("normalize", ["symmetric", "unit", "imagenet", "none"])
def test_every_level_and_the_padding_are_normalized(normalize, dtype, table):
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    x = np.stack([np.zeros((3, 16, 16)), levels.transpose(2, 0, 1)])
    mean, std = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    expected = {"symmetric": (x / 255 - 0.5) / 0.5, "unit": x / 255, "imagenet": (x / 255 - mean) / std, "none": x}[
        normalize
    ]
    got = EpisodeDataset(
        table(episode=[0], image=[encode(levels)]), Windows(context=1), normalize=normalize, dtype=dtype
    )[0]["pixel_values"]
    assert got.dtype == dtype and got.is_contiguous()
    np.testing.assert_allclose(
        got.double(), expected, atol=1e-6, rtol=0 if dtype == torch.float32 else torch.finfo(dtype).eps
    )


def test_frames_of_different_sizes_need_a_resize(table):
    store = table(episode=[0, 1], image=[encode(frame(0, 0)), encode(frame(1, 0, (8, 8)))])
    with pytest.raises(RlPrepError, match=r"different sizes \(8x8, 16x32\).*resize"):
        EpisodeDataset(store)
    assert everything(store, resize="4x6")["pixel_values"].shape == (2, 10, 3, 4, 6)


def test_ramp_example(table):
    store = table(episode=[0] * 10 + [1] * 2, reward=[0, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 1])
    labels = everything(store, Critic(labels="ramp", oversample=False))["labels"]
    assert labels.tolist() == pytest.approx([0, 0, 0.2, 0.4, 0.6, 0.8, 1, 0.5, 1, 0, 0.5, 1])


@pytest.mark.parametrize(
    ("options", "events"),
    [
        ({"target": "hp", "when": "increase"}, [2]),
        ({"target": "hp", "when": "decrease"}, [1, 5]),
        ({"target": "hp", "when": "decrease", "threshold": 1}, [5]),
        ({"target": "hp", "threshold": 5}, [3, 4]),
        ({"when": "last"}, [2, 5]),
        ({"threshold": 0.1}, [5]),
        ({"target": "next.success"}, [1, 5]),
    ],
)
def test_events(options, events, table):
    columns = {
        "hp": np.array([3, 2, 4, 9, 9, 1], np.uint8),
        "next.reward": np.array([0.1, 0, 0, 0, 1, 1], np.float32),
        "next.success": [1, 0, 0, 0, 0, 1],
    }
    labels = everything(table(episode=[0, 0, 0, 1, 1, 1], **columns), Critic(**options, oversample=False))["labels"]
    assert labels.nonzero()[:, 0].tolist() == events


@pytest.mark.parametrize(("positives", "size", "repeats"), [(2, 50_000, {49}), (3, 50_000, {32, 33}), (30, 21, {1})])
def test_binary_oversampling_is_even(positives, size, repeats, table):
    batch = everything(table(episode=[0] * 100, reward=[1] * positives + [0] * (100 - positives)), Critic(size=size))
    each, counts = min(100 - positives, size // 2), Counter(batch["step"][batch["labels"] == 1].tolist())
    assert len(batch["labels"]) == 2 * each == 2 * counts.total()
    assert len(set(batch["step"][batch["labels"] == 0].tolist())) == each
    assert set(counts.values()) == repeats


def test_bands_put_three_tenths_low_and_seven_tenths_high(table, tmp_path):
    dataset = build(
        table(episode=[0] * 10, reward=[0] * 9 + [1]), tmp_path / "set", Critic(labels="ramp", ramp=10, size=37)
    )
    assert Counter(everything(dataset)["step"].tolist()) == {step: 4 if step < 6 else 3 for step in range(10)}
    classes = json.loads((dataset / "manifest.json").read_text())["selection"]["splits"]["train"]["classes"]
    assert [entry["natural_share"] for entry in classes.values()] == [0.3, 0.3, 0.4]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Critic(target="gold"), "no column 'gold'.*reward, hp"),
        (Critic(threshold=5), "no positives.*hp.*when='decrease'"),
        (Critic(threshold=-1), "class 'negative'"),
        (Critic(labels="ramp", ramp=1), "class 'middle'.*`ramp`"),
        (Windows(keep="hp", keep_with_action="hp"), "already has that key"),
        (Windows(keep="action_valid"), "the mask of the actions"),
        (Critic(when="last", target="hp"), "when='last' makes no use of `target`"),
        (Critic(when="last", target="gold", threshold=1), "no use of `target` or `threshold`"),
        (Critic(labels="progress", target="hp"), "no use of `target`"),
        (Critic(labels="return", when="increase"), "no use of `when`"),
        (Windows(pad_action=0.5), "must be one too"),
    ],
)
def test_errors_name_a_remedy(recipe, message, table):
    with pytest.raises(RlPrepError, match=message):
        everything(
            table(episode=[0] * 4, action=[1] * 4, reward=[0, 0, 1, 0], hp=[2, 2, 1, 1], action_valid=[1] * 4), recipe
        )


@pytest.mark.parametrize(
    "options", [{"context": -1}, {"context": 1.5}, {"stride": 0}, {"actions": "to"}, {"pad": "no"}, {"obs": 3}]
)
def test_options_are_checked_when_a_recipe_is_made(options):
    with pytest.raises(RlPrepError, match=next(iter(options))):
        Windows(**options)


@pytest.mark.parametrize(("val", "held"), [(0.01, 1), (0.25, 2), (0.41, 2), (0.42, 3), (0.99, 5)])
def test_the_split_holds_out_whole_episodes(val, held, store, tmp_path):
    dataset = build(store, tmp_path / "set", Windows(), val=val)
    train, validation = (set(everything(dataset, split=split)["episode"].tolist()) for split in ("train", "val"))
    assert len(validation) == held and sorted([*train, *validation]) == list(range(6))


def test_the_split_comes_before_oversampling_and_depends_on_ids_and_seed(store, tmp_path):
    other = stored(tmp_path, make_episodes([2] * 6), "last")

    def held(store, recipe, seed):
        return everything(build(store, tmp_path / "set", recipe, val=0.5, seed=seed, overwrite=True), split="val")

    validation = held(store, Critic(), 3)
    ids = sorted(set(validation["episode"].tolist()))
    oracle.check(validation, oracle.critic([make_episodes()[id] for id in ids], None))
    assert not set(ids) & set(everything(tmp_path / "set")["episode"].tolist())
    assert held(other, Windows(), 3)["episode"].unique().tolist() == ids
    assert len({tuple(held(store, Windows(), seed)["episode"].tolist()) for seed in range(4)}) > 1


@pytest.mark.parametrize("terminal", [False, True])
def test_n_step_example(terminal, tmp_path):
    batch = everything(
        stored(tmp_path, [Episode(0, [1, 2, 4], terminal)], None), Transitions(n_step=3, gamma=0.5, obs="state")
    )
    assert batch["rewards"].tolist() == [3, 4, 4]
    assert batch["discounts"].tolist() == ([0, 0, 0] if terminal else [0.125, 0.25, 0.5])
    assert batch["next_observations"][:, 1].tolist() == [3, 3, 3]


def test_dropped_steps_are_counted_and_their_rewards_reported(tmp_path, said):
    store = stored(tmp_path, [Episode(0, [0, 1], False), Episode(1, [1, 0], False), Episode(2, [0, 1], True)], "last")
    manifest = json.loads((build(store, tmp_path / "set", Transitions()) / "manifest.json").read_text())
    assert manifest["selection"]["splits"]["train"]["dropped_last_steps"] == 2
    assert "Dropped 1 step that carried a reward" in said()


def test_rewards_on_last_steps_are_never_lost_unasked(tmp_path, said):
    rows = {"episode": np.arange(12) // 4, "state": np.arange(12.0), "action": [1] * 12}
    source = save_table(tmp_path / "t.parquet", rows | {"reward": [0.0, 0, 0, 1] * 3, "done": [0, 0, 0, 1] * 3})
    store = fetch(source, tmp_path / "store", alignment="from")
    dataset = build(store, tmp_path / "windows", Windows(1))
    assert "no `rewards`" in said() and "--actions from" in said()
    for folder in (store, dataset, rl_prep.shard(store, tmp_path / "shards", compact=True)):
        assert "rewards" not in everything(folder)
    assert everything(store, Windows(0, actions="from"))["rewards"].sum() == 3
    assert "--done terminal" in run("build-transitions", store, "-o", tmp_path / "steps", code=1).output
    assert not (tmp_path / "steps").exists()
    ended = fetch(source, tmp_path / "ended", alignment="from", done="terminal")
    assert everything(ended, Transitions())["rewards"].sum() == 3


@pytest.mark.parametrize(
    ("rewards", "lost"),
    [([0, 1, 0, 1], False), ([0, 0, 0, 0], False), ([1, 1, 1, 4], False), ([-0.1, -0.1, -0.1, 10], True)],
)
@pytest.mark.parametrize("lacks", ["first", "last"])
def test_a_loss_of_over_half_counts_at_either_end(rewards, lost, lacks, tmp_path):
    rewards = [float(reward) for reward in (rewards if lacks == "last" else rewards[::-1])]
    store = stored(tmp_path, [Episode(0, rewards, False)], lacks)
    losing, keeping = ("into", "from") if lacks == "last" else ("from", "into")
    assert ("rewards" not in everything(store, Windows(actions=losing))) == lost
    assert everything(store, Windows(0, actions=keeping))["rewards"].sum() == pytest.approx(sum(rewards))
    with pytest.raises(RlPrepError, match=f"whose {lacks} state") if lost else nullcontext():
        everything(store, Transitions())


def test_a_stride_loses_no_reward(tmp_path):
    dataset = build(stored(tmp_path, [Episode(0, [1.0] * 12, True)]), tmp_path / "set", Windows(3, stride=4))
    assert everything(dataset)["rewards"][-1].tolist() == [0, 4, 4, 4]
    assert json.loads((dataset / "manifest.json").read_text())["format_version"] == 3


def test_kept_columns_follow_the_observation_or_the_action(table):
    store = table(episode=[0] * 3, action=[4, 5, 6], logits=[[4.0, 0], [5, 0], [6, 0]], hp=[9, 8, 7])
    kept = {"keep": "hp", "keep_with_action": "logits"}
    steps, windows = (
        everything(store, Transitions(**kept)),
        everything(store, Windows(context=1, actions="from", **kept)),
    )
    assert (steps["hp"].tolist(), steps["logits"][:, 0].tolist(), steps["actions"].tolist()) == ([9, 8], [5, 6], [5, 6])
    assert windows["hp"].tolist() == [[0, 9], [9, 8], [8, 7]]
    assert windows["logits"][..., 0].tolist() == windows["actions"].tolist() == [[0, 5], [5, 6], [6, 0]]
    assert (steps["logits"].dtype, steps["hp"].dtype, "rewards" in steps) == (torch.float32, torch.int64, False)


@pytest.mark.parametrize("option", ["keep", "keep_with_action", "keep_exact"])
def test_time_stamps_keep_their_64_bits(option, table, tmp_path):
    stamps = [1.7e9 + 0.05 * step for step in range(4)]
    store = table(episode=[0] * 4, action=[1] * 4, stamp=stamps, speed=[0.1] * 4)
    dataset = build(store, tmp_path / "set", Windows(0, **{option: ["stamp", "speed"]}))
    for folder in (dataset, rl_prep.shard(dataset, tmp_path / "ready", shuffle=False)):
        batch = next(iter(rl_prep.Loader(folder, shuffle=False)))
        assert batch["stamp"][:, 0].tolist() == stamps
        assert batch["speed"].dtype == (torch.float64 if option == "keep_exact" else torch.float32)


def test_a_kept_column_has_one_type_in_every_part(table, tmp_path):
    store = table(episode=[0, 0, 1, 1], stamp=[0.0, 1, 1.7e9, 1.7e9 + 1])
    dataset = build(store, tmp_path / "set", Windows(0, keep="stamp"), val=0.5)
    assert {everything(dataset, split=split)["stamp"].dtype for split in ("train", "val")} == {torch.float64}
    assert everything(store, Windows(0, keep="stamp", scale={"stamp": "minmax"}))["stamp"].dtype == torch.float32


def test_what_stands_for_a_missing_value_is_masked(tmp_path):
    store = fetch(write_crafter(tmp_path / "source", [Episode(0, [0.0, 1.0], True)]), tmp_path / "store")
    windows = everything(store, Windows(1, keep="ainventory_health"))
    assert windows["valid"].tolist() == [[False, True], [True, True], [True, True]]
    assert windows["action_valid"].tolist() == [[False, False], [False, True], [True, True]]
    assert torch.equal(windows["ainventory_health_valid"], windows["ainventory_health"] == 9)
    critic = everything(store, Critic(oversample=False, keep="ainventory_health", keep_with_action="action"))
    assert critic["action_valid"].tolist() == critic["ainventory_health_valid"].tolist() == [False, True, True]


def test_text_is_never_the_default_observation(tmp_path):
    source = save_table(tmp_path / "t.parquet", {"state": ["open", "shut"], "action": [0, 1]})
    store = fetch(source, tmp_path / "store", column="state=state", alignment="into")
    with pytest.raises(RlPrepError, match=r"no column of numbers.*`obs`"):
        everything(store)
    assert everything(store, Windows(0, obs="state"))["observations"].tolist() == [[0], [1]]


def test_a_command_refuses_an_unused_option_also_with_its_default_value(table, tmp_path):
    store = table(episode=[0] * 4, action=[1] * 4, reward=[0, 0, 1, 0])
    arguments = ["build-critic", store, "-o", tmp_path / "set", "--when", "last"]
    assert "makes no use of --target" in run(*arguments, "--target", "reward", code=1).output
    run(*arguments)
