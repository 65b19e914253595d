"""Statistics, refusals, cards, pushing, and the samples of a linked export."""

import json
import pickle
import re

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from episodes import contents, everything, frame, make_episodes, read_off, refused, run
from writers import write_lerobot

from rl_prep import Chunks, EpisodeDataset, RlPrepError, Windows, build, edit, export, fetch, merge, push, shard, verify
from rl_prep.exporting import statistics
from rl_prep.exporting.items import Items
from rl_prep.remote.address import as_place

CAMERA, STATE = "observation.images.front", "observation.state"
QUANTILES = {"min": 0, "q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99, "max": 1}


def robot(path, seed=0, actions=3, cameras=("front",), fps=10, **columns):
    rng = np.random.default_rng(seed)

    def episode(id, steps):
        frames = {name: np.stack([frame(id, step) for step in range(steps + 1)]) for name in cameras}
        return (
            frames | {"state": rng.normal(size=(steps + 1, 2)), "action": rng.normal(size=(steps, actions))} | columns
        )

    return fetch([episode(id, steps) for id, steps in enumerate((5, 9, 3))], path, fps=fps)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return robot(tmp_path_factory.mktemp("arm") / "arm")


def figures(values, axis=0):
    found = {name: np.quantile(values, share, axis) for name, share in QUANTILES.items()}
    return found | {"mean": values.mean(axis), "std": values.std(axis)}


def assert_figures(stated, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(np.ravel(stated[name]), values, atol=1e-9, err_msg=name)


def test_the_statistics_are_those_of_the_rows_that_are_written(arm, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "MOST_EXACT_VALUES", 34)  # two dimensions at a time
    monkeypatch.setattr("rl_prep.sets.statistics.MOST_EXACT_VALUES", 4)
    monkeypatch.setattr(statistics, "_FEWEST_FRAMES", 5)
    monkeypatch.setattr(statistics, "_SAMPLED_PIXELS", 1)
    out, batch = export(arm, tmp_path / "out", format="lerobot"), everything(arm, Chunks(horizon=1))
    stated = json.loads((out / "meta/stats.json").read_text())
    actions, pixels = batch["actions"][:, 0].double().numpy(), batch["pixel_values"][:, 0].numpy() / 255
    assert_figures(stated["action"], figures(actions) | {"count": [17]})
    assert_figures(stated[STATE], figures(batch["observations"][:, 0].double().numpy()))
    assert_figures(stated[CAMERA], figures(pixels, (0, 2, 3)) | {"count": [17]})
    assert np.shape(stated[CAMERA]["mean"]) == (3, 1, 1)
    second = pq.read_table(out / "meta/episodes").to_pylist()[1]
    assert_figures({name: second[f"stats/action/{name}"] for name in figures(actions)}, figures(actions[5:14]))
    linked = export(arm, tmp_path / "linked", format="lerobot", link=True)
    assert json.loads((linked / "meta/stats.json").read_text())[CAMERA]["count"] == [5]


def test_each_episode_is_a_row_group_and_files_follow_each_other(arm, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.exporting.parquet._SMALLEST_FILE_BYTES", 400)
    monkeypatch.setattr("rl_prep.exporting.video._FEWEST_VALUES", 1)
    out = export(arm, tmp_path / "out", format="lerobot")
    files = [pq.read_metadata(file) for file in sorted((out / "data").rglob("*.parquet"))]
    assert [[own.row_group(at).num_rows for at in range(own.num_row_groups)] for own in files] == [[5, 9], [3]]
    assert len(list(out.rglob("*.mp4"))) == 3
    shown = read_off(everything(fetch(out, tmp_path / "back"), Windows(0))["pixel_values"][:, 0])
    assert shown == [[id, step] for id, steps in enumerate((5, 9, 3)) for step in range(steps)]


def test_names_that_a_reader_would_mistake_get_a_prefix(tmp_path):
    texts = {"observation/instruction": "go", "index": 7, "is_last": False, "grip/force": 0.5}
    store = robot(tmp_path / "store", cameras=("observations/images/top left",), **texts)
    features = json.loads((export(store, tmp_path / "out", format="lerobot") / "meta/info.json").read_text())[
        "features"
    ]
    assert {"observation.images.top_left", "extra.observation.instruction", "extra.index", "grip.force"} <= {*features}
    assert "is_last" not in features and features["extra.observation.instruction"]["dtype"] == "string"


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({"fps": None}, {}, "no rate. State it, as with --fps 30"),
        ({"fps": 12.5}, {}, "add --fps 12"),
        ({}, {"fps": 30}, "only states a rate. Leave it out"),
        ({}, {"fps": 5}, "rl-prep edit --fps 5"),
        ({}, {"format": None}, "--format lerobot or --format parquet"),
        ({}, {"format": "parquet", "link": True}, "--link is for --format lerobot"),
        ({}, {"link": True, "codec": "png"}, "Leave one of them out"),
    ],
)
def test_refusals(made, options, message, tmp_path):
    with refused(RlPrepError, message):
        export(robot(tmp_path / "store", **made), tmp_path / "out", **{"format": "lerobot"} | options)
    assert not (tmp_path / "out").exists()


def test_a_rate_that_is_nearly_whole_is_rounded(tmp_path, said):
    out = export(robot(tmp_path / "store", fps=29.97), tmp_path / "out", format="lerobot")
    assert json.loads((out / "meta/info.json").read_text())["fps"] == 30 and "29.97 steps a second" in said()


def test_without_actions_only_parquet_will_do(arm, tmp_path):
    store = edit(arm, tmp_path / "store", drop=["action"])
    with refused(RlPrepError, "edit --select action=NAME.*--format parquet"):
        export(store, tmp_path / "out", format="lerobot")
    assert pq.read_table(export(store, tmp_path / "out", format="parquet") / "data").num_rows == 20


def test_nan_is_refused_with_the_episodes_to_leave_out(tmp_path):
    episodes = [{"state": [[1.0], [value], [3]], "action": [[1.0], [2]]} for value in (2, np.nan)]
    store = fetch(episodes, tmp_path / "store", fps=5)
    with refused(RlPrepError, "--exclude 1"):
        export(store, tmp_path / "out", format="lerobot")
    export(store, tmp_path / "out", format="lerobot", exclude=1)


def test_a_padded_mix_goes_to_lerobot_a_source_at_a_time_and_to_parquet_with_masks(arm, tmp_path):
    cart = robot(tmp_path / "cart", seed=1, actions=2, cameras=(), fps=20)
    mix = merge([arm, cart], tmp_path / "mix", pad=True, mix_rates=True)
    with refused(RlPrepError, """(?s)differ in action, front.*--where 'first\\(source\\) == "arm"'"""):
        export(mix, tmp_path / "out", format="lerobot")
    out = export(mix, tmp_path / "cart-out", format="lerobot", where='first(source) == "cart"', link=True)
    assert json.loads((out / "meta/info.json").read_text())["fps"] == 20
    actions = torch.stack([item["action"] for item in Items(out).take(range(17))])
    assert torch.equal(actions, everything(cart, Chunks(horizon=1))["actions"][:, 0])
    rows = pq.read_table(export(mix, tmp_path / "out", format="parquet") / "data").to_pydict()
    assert rows["action_mask"] == [[True] * 3] * 20 + [[True, True, False]] * 20
    assert rows["front_mask"] == [source == "arm" for source in rows["source"]] and "state_mask" not in rows


def test_two_rates_are_refused(arm, tmp_path):
    mix = merge([arm, robot(tmp_path / "fast", seed=1, fps=50)], tmp_path / "mix", mix_rates=True)
    with refused(RlPrepError, "10, 50 steps a second"):
        export(mix, tmp_path / "out", format="lerobot", fps=10)
    with pytest.raises(RlPrepError, match="LeRobot takes one rate"):
        export(edit(mix, tmp_path / "edited", cut="0:1:2"), tmp_path / "out", format="lerobot", fps=10)


def test_what_others_wrote_into_an_export_is_kept(arm, tmp_path):
    out = export(arm, tmp_path / "out", format="lerobot")
    (out / "README.md").write_text("My own card")
    assert verify(export(arm, out, format="lerobot", codec="png", overwrite=True)) == 5
    assert (out / "README.md").read_text() == "My own card" and not list(out.rglob("*.mp4"))
    (out / "meta/info.json").write_text("{}")
    with refused(RlPrepError, "changed after it was exported: meta/info.json"):
        export(arm, out, format="lerobot", codec="png")
    with refused(RlPrepError, "holds a fetched store"):
        export(robot(tmp_path / "other", seed=2), robot(tmp_path / "store"), format="parquet", overwrite=True)


def test_other_commands_say_what_an_export_is(arm, tmp_path):
    out = export(arm, tmp_path / "out", format="parquet")
    for command in (["inspect"], ["preview", "-o", tmp_path / "a.png"], ["shard", "-o", tmp_path / "shards"]):
        assert "rl-prep fetch" in run(command[0], out, *command[1:], code=1).output
    with refused(RlPrepError, "is an export"):
        EpisodeDataset(out)


def test_a_push_has_lerobots_card_and_moves_its_tag(arm, hub, tmp_path):
    out = export(arm, tmp_path / "out", format="lerobot")
    assert "--dataset.repo_id=lab/arm" in run("push", out, "hf://datasets/lab/arm").output
    card = hub.files("lab/arm")["README.md"].decode()
    assert "- LeRobot\n" in card and "path: data/*/*.parquet" in card and "--dataset.repo_id=lab/arm" in card
    assert str(tmp_path) not in card + (out / "README.md").read_text()
    export(arm, out, format="lerobot", episodes=1, overwrite=True)
    hub.fail("/tag/", 403)
    with pytest.raises(RlPrepError):
        push(out, "hf://datasets/lab/arm", overwrite=True)
    push(out, "hf://datasets/lab/arm")
    assert hub.repos["lab/arm"]["v3.0"] == hub.repos["lab/arm"]["main"]
    assert len(EpisodeDataset(fetch("lab/arm", tmp_path / "back"), Windows(0))) == 9


def test_a_pushed_table_keeps_an_edited_card_and_is_fetched_as_episodes(arm, hub, buckets, tmp_path, monkeypatch):
    out = export(build(arm, tmp_path / "set", Windows(), val_episodes=2), tmp_path / "out", format="parquet")
    (out / "README.md").write_text(card := (out / "README.md").read_text() + "Recorded on Monday.\n")
    for number, address in enumerate(("hf://datasets/lab/arm", "s3://lab/arm")):
        assert len(EpisodeDataset(fetch(push(out, address), tmp_path / f"{number}", split="val"), Windows(0))) == 4
    assert hub.files("lab/arm")["README.md"].decode() == card and "v3.0" not in hub.repos["lab/arm"]
    assert datasets.load_dataset(str(out), cache_dir=tmp_path / "cache")["val"][3]["action"] is None


def test_the_line_for_a_table_in_a_repositorys_folder_loads_that_folder(arm, hub, tmp_path):
    for id in (0, 1):
        out = export(arm, tmp_path / "lab/arm" / f"part-{id}", format="parquet", episodes=id)
        printed = run("push", out, f"hf://datasets/lab/arm/part-{id}").output
    line = re.search(r"datasets.load_dataset\(.*\)", printed)[0].replace("'lab/arm'", repr(str(tmp_path / "lab/arm")))
    assert set(eval(f"{line[:-1]}, cache_dir=tmp_path / 'cache')")["train"]["episode_index"]) == {1}


@pytest.fixture(scope="module")
def linked(arm):
    dataset = build(arm, arm.with_name("set"), Windows(), val_episodes=0)
    compact = shard(dataset, arm.with_name("compact"), compact=True)
    return export(compact, arm.with_name("linked"), format="lerobot", link=True)


def test_a_link_has_only_metadata_and_prints_the_training_command(arm, tmp_path):
    printed = run("export", arm, "-o", out := tmp_path / "my arm", "--format", "lerobot", "--link").output
    assert f"--dataset.root='{out}' --dataset.discover_packages_path=rl_prep.lerobot" in printed
    assert {name.partition("/")[0] for name in contents(out)} == {"meta", "samples", "manifest.json", "README.md"}
    with refused(RlPrepError, "needs no fetching"):
        fetch(out, tmp_path / "back")


def test_a_links_samples_repeat_the_edges_of_their_episode(linked, arm):
    offsets = {CAMERA: [-2, 0], STATE: [-1, 0], "action": [-1, 0, 1, 2]}
    items = pickle.loads(pickle.dumps(Items(linked, offsets=offsets, as_uint8=True))).take(range(12))
    actions = everything(arm, Chunks(horizon=1), exclude=0)["actions"][:, 0]
    places = [(1, 9, 0, step) for step in range(9)] + [(2, 3, 9, step) for step in range(3)]
    for item, (id, steps, first, step) in zip(items, places, strict=True):
        assert read_off(item[CAMERA]) == [[id, max(step - 2, 0)], [id, step]]
        wanted = [step + offset for offset in offsets["action"]]
        assert torch.equal(item["action"], actions[[first + min(max(at, 0), steps - 1) for at in wanted]])
        assert item["action_is_pad"].tolist() == [not 0 <= at < steps for at in wanted]
        assert (item["episode_index"], item["index"], item["frame_index"]) == (id - 1, first + step, step)


def test_a_link_serves_chosen_episodes_and_its_validation(linked):
    chosen = Items(linked, episodes=[1])
    assert [int(item["index"]) for item in chosen.take([0, -1])] == [9, 11] and chosen.take([]) == []
    with pytest.raises(IndexError):
        chosen.take([3])
    (last,) = Items(linked / "val").take([4])
    assert read_off((last[CAMERA] * 255).round()) == [0, 4]
    with refused(RlPrepError, "has no next.reward"):
        Items(linked, offsets={"next.reward": [0]})


def test_a_pushed_link_takes_its_store_along(linked, buckets, tmp_path):
    address = push(linked, "s3://lab/linked")
    for root in (as_place("root", address), fetch(address, tmp_path / "copy")):
        assert read_off(Items(root / "val", as_uint8=True).take([2])[0][CAMERA]) == [0, 2]


def test_a_link_notices_that_it_or_its_store_was_made_again(tmp_path):
    store = fetch(write_lerobot(tmp_path / "source", make_episodes()), tmp_path / "store")
    out = export(store, tmp_path / "out", format="lerobot", link=True, resize=8)
    assert Items(out).take([0])[0][CAMERA].shape == (3, 8, 8)
    waiting = pickle.dumps(Items(out))
    export(store, out, format="lerobot", link=True, overwrite=True)
    with refused(RlPrepError, "exported again"):
        pickle.loads(waiting).take([0])
    fetch(tmp_path / "source", store, max_episodes=2, overwrite=True)
    with refused(RlPrepError, "has changed since"):
        Items(out)
