"""An episode keeps its side of the split."""

import random
import shutil
from itertools import count

import pytest
from days import day_store, side, sides
from episodes import ROOT, everything, run

from rl_prep import RlPrepError, Transitions, Windows, build, derive, merge, shard
from rl_prep.sets.dataset import open_dataset
from rl_prep.sets.split import held_out

RECIPE = Windows(context=0)


def labelled(path, out, name="label"):
    return derive(path, out, name=name, function=lambda batch: batch["step"].float(), obs="state")


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    return [day_store(folder, day, episodes) for day, episodes in enumerate([10, 7, 3])]


@pytest.mark.parametrize("compact", [False, True], ids=["a dataset", "compact shards"])
@pytest.mark.parametrize("command", ["derive", "merge", "build"])
def test_the_split_and_the_choice_are_inherited(command, compact, days, tmp_path):
    first = build(days[0], tmp_path / "first", RECIPE, val=0.3, seed=4, exclude="2,3")
    train, val = sides(first)
    assert (len(train), len(val)) == (6, 2)
    first = shard(first, tmp_path / "first-compact", compact=True) if compact else first
    if command == "merge":
        made, train = merge([days[1], first], tmp_path / "made"), train | side(days[1], "train")
    else:
        made = labelled(first, tmp_path / "made") if command == "derive" else build(first, tmp_path / "made", RECIPE)
    again = labelled(made, tmp_path / "again", "other")
    for path in (
        made,
        again,
        build(again, tmp_path / "set", Transitions(), seed=9),
        shard(made, tmp_path / "c", compact=True),
    ):
        assert sides(path) == (train, val)


def test_a_named_split_replaces_the_old_one_and_says_so(days, tmp_path):
    first = build(days[0], tmp_path / "first", RECIPE, val_episodes=[1, 4], exclude=0)
    assert side(first, "val") == {(0, 1), (0, 4)}
    output = run("build-chunks", first, "-o", tmp_path / "named", "--val-episodes", "4-6").output
    assert (
        "--val-episodes replaces the split" in output and "2 episodes from training to validation, and 1 the" in output
    )
    assert sides(tmp_path / "named") == ({(0, id) for id in (1, 2, 3, 7, 8, 9)}, {(0, 4), (0, 5), (0, 6)})
    assert sides(build(first, tmp_path / "none", RECIPE, val=0)) == ({(0, id) for id in range(1, 10)}, set())
    run("shard", days[0], "-o", tmp_path / "compact", "--compact", "--val-episodes", 7)
    assert side(tmp_path / "compact", "val") == {(0, 7)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--val-episodes", "1", "--val", "0.5"], "Give one of them"),
        (["--val-episodes", "77"], "no episode 77. Give --val-episodes"),
        (["--val-episodes", "0-9"], "Every chosen episode would be in validation"),
        (["--val-episodes", "1", "--exclude", "1"], "only episodes that are left out"),
        (["--val", "1"], "must be below 1"),
    ],
)
def test_bad_splits(flags, message, days, tmp_path):
    assert message in run("build-windows", days[0], "-o", tmp_path / "set", *flags, code=1).output
    assert not (tmp_path / "set").exists()


def test_a_merge_holds_out_what_its_parts_would(days, tmp_path):
    merged = merge(days[1::-1], tmp_path / "merged")
    compact = shard(merged, tmp_path / "compact", compact=True)
    for seed in range(5):
        first, second, both, sharded = (
            side(build(path, tmp_path / f"{path.name}-{seed}", RECIPE, val=0.2, seed=seed), "val")
            for path in (*days[:2], merged, compact)
        )
        assert both == sharded == first | second


def test_small_parts_keep_the_share_overall(tmp_path):
    stores = [day_store(tmp_path, day, 1 + day % 2) for day in range(10)]
    half, whole = (open_dataset(merge(stores[:days], tmp_path / f"first-{days}")) for days in (5, 10))
    held = [whole.with_split(0.3, seed).val_ids for seed in range(200)]
    for seed, ids in enumerate(held):
        assert len(ids) and set(ids[ids < len(half.set.episodes)]) <= set(held_out(half.store.origins.table, 0.3, seed))
    assert sum(map(len, held)) / (200 * 15) == pytest.approx(0.3, abs=0.03)


def test_what_release_2_merged_splits_as_it_did(tmp_path):
    for name in ("from", "into", "merged"):
        shutil.copytree(ROOT / "tests/format_v2" / name, tmp_path / name)

    def held(path):
        made = build(path, tmp_path / f"{path.name}-set", Windows(context=0, keep="source"), val=0.4, seed=1)
        return everything(made, split="val")["episode"].unique().tolist()

    old = tmp_path / "merged"
    assert held(old) == held(shard(old, tmp_path / "compact", compact=True)) == [0, 1]
    with pytest.raises(RlPrepError, match="twice"):
        merge([old, tmp_path / "into"], tmp_path / "twice")


class Chain:
    """Random commands, each on what the last one made. It remembers what was trained on."""

    def __init__(self, folder, seed):
        self.random, self.folder, self.numbers = random.Random(seed), folder, count()
        self.split = {"val": self.random.choice([0.1, 0.3]), "seed": seed}
        self.trained, self.trained_by_share, self.excluded = set(), set(), set()
        self.path, self.merged = self.by_share(self.fetch(least=3)), None

    def out(self):
        return self.folder / f"made-{next(self.numbers)}"

    def fetch(self, least=1):
        return day_store(self.folder, next(self.numbers), self.random.randint(least, 9))

    def by_share(self, path):
        """The same --val and --seed as ever. They are a new split only to episodes that got their side otherwise."""
        train, val = sides(made := build(path, self.out(), RECIPE, **self.split))
        assert val and not val & self.trained_by_share
        self.trained_by_share |= train
        self.trained = self.trained - val | train
        return made

    def merge(self):
        new = self.random.choice([self.fetch, lambda: self.by_share(self.fetch(least=2))])()
        new = shard(new, self.out(), compact=True) if self.random.random() < 0.3 else new
        if self.path == self.merged:
            return merge([new, self.path], self.path, overwrite=True)
        self.merged = merge(self.random.sample([self.path, new], 2), self.out())
        return self.merged

    def exclude(self):
        if len(train := everything(self.path, RECIPE)["episode"].unique().tolist()) < 3:
            return self.path
        made = build(self.path, self.out(), RECIPE, exclude=self.random.choice(train))
        ((day, episode),) = side(self.path, "train") - side(made, "train")
        self.excluded.add((day, episode))
        self.trained_by_share = {own for own in self.trained_by_share if own[0] != day}  # its share is another now
        return made

    def step(self):
        self.path = self.random.choice(
            [
                self.merge,
                self.merge,
                self.merge,
                self.exclude,
                lambda: self.by_share(self.path),
                lambda: labelled(self.path, out := self.out(), out.name),
                lambda: build(self.path, self.out(), Transitions(), seed=self.random.randrange(9)),
                lambda: shard(self.path, self.out(), compact=True),
            ]
        )()
        train, val = sides(self.path)
        assert val and not val & self.trained and not (train | val) & self.excluded
        self.trained |= train


@pytest.mark.parametrize("seed", range(5))
def test_no_chain_of_commands_moves_an_episode_from_training_to_validation(seed, tmp_path):
    chain = Chain(tmp_path, seed)
    for _ in range(12):
        chain.step()
