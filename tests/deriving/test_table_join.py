import csv
import json
import mmap
import os
import random
import resource
import shlex
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import writers
from episodes import Episode, everything, make_episodes, run

import rl_prep
from rl_prep import Transitions, Windows
from rl_prep.core.errors import DataError, FolderError
from rl_prep.deriving import tables

PLACES = [(episode.id, step) for episode in make_episodes() for step in range(episode.steps + 1)]


def score(episode, step):
    return 100 * episode + step + 0.5


def records(value=score, places=PLACES):
    rows = [{"Episode ID": episode, "frame_index": step, "score": value(episode, step)} for episode, step in places]
    return random.Random(0).sample(rows, len(rows))


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return path


@pytest.fixture
def join(store, tmp_path):
    def joined(rows, suffix="parquet", name="score", **options):
        table = write(tmp_path / f"table.{suffix}", rows)
        derived = rl_prep.derive(store, tmp_path / "out", name=name, table=table, **options)
        return everything(derived, Windows(context=0, obs=[name]))["observations"][:, 0].tolist()

    return joined


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize("value", [score, lambda episode, step: [episode, step]], ids=["numbers", "vectors"])
def test_shuffled_rows_reach_their_steps(join, suffix, value):
    assert join(records(value), suffix) == [value(*place) for place in PLACES]


@pytest.mark.parametrize(
    "words", [["walk", "jump", "öffnen"], ["level_1", "level_2", "3"], ["1st", "2nd", "3rd"], ["1-run", "2_hop", "3"]]
)
def test_text_gets_codes_in_the_order_of_its_words(join, words):
    found = join(records(lambda episode, step: words[step % 3]))
    assert found == [sorted(words).index(words[step % 3]) for _, step in PLACES]


def test_spellings_of_one_label(join, said):
    words = ["\u00f6ffnen", "o\u0308ffnen", "\u00d6ffnen."]
    assert join(records(lambda episode, step: words[step % 3])) == [step % 3 < 2 for _, step in PLACES]
    assert "each spelling gets its own code" in said()


def test_the_only_other_column_is_taken_under_any_name(join):
    assert join(records(), name="value") == [score(*place) for place in PLACES]


def test_among_several_columns_the_name_chooses(join):
    rows = [{"other": 1, **row} for row in records()]
    with pytest.raises(DataError, match=r"no column 'value'.*other, score"):
        join(rows, name="value")
    assert join(rows, name="Score") == [score(*place) for place in PLACES]


def test_other_episodes_are_left_out_with_a_note(join, said):
    rows = [*records(), {"Episode ID": 77, "frame_index": 0, "score": None}]
    assert join(rows) == [score(*place) for place in PLACES]
    assert "1 episode that the store lacks or leaves out (77)" in said()


def test_episodes_that_a_dataset_leaves_out_need_no_rows(store, tmp_path):
    dataset = rl_prep.build(store, tmp_path / "set", Windows(), exclude=[0, 3])
    kept = [place for place in PLACES if place[0] not in (0, 3)]
    out = rl_prep.derive(dataset, tmp_path / "out", name="score", table=write(tmp_path / "t.csv", records(places=kept)))
    assert everything(out, Windows(0, obs="score"))["observations"][:, 0].tolist() == [score(*own) for own in kept]


def with_one(odd, value=score):
    return records(lambda *place: odd if place == (4, 2) else value(*place))


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (records(places=[place for place in PLACES if place != (4, 2)]), "no row for episode 4, step 2"),
        (records(places=[*PLACES, (4, 2)]), "episode 4, step 2 twice"),
        (with_one(float("nan")), "NaN at episode 4, step 2"),
        (with_one(float("inf")), "infinite at episode 4, step 2"),
        (with_one(None), "empty or NaN at episode 4, step 2"),
        (with_one([1.0, float("nan")], lambda *place: [1.0, 2.0]), "NaN at episode 4, step 2"),
        (with_one([1, 2, 3], lambda *place: [1, 2]), "to 3 numbers at episode 4, step 2"),
        (with_one("oops", lambda *place: str(score(*place))), "'oops' among its numbers at episode 4, step 2"),
        (records(places=[(episode, step + 1) for episode, step in PLACES]), "Count the steps from 0"),
        (records(places=[*PLACES, (4, 1.5)]), r"In row \d+ .* step is 1.5"),
        ([{"step": 0, "score": 1}], "no episode column"),
    ],
)
def test_a_bad_row_is_named(join, rows, message, suffix):
    with pytest.raises(DataError, match=message):
        join(rows, suffix)


@pytest.mark.parametrize("form", ["{}%", "${}", "{} ms", "EUR {}", "({})", "{} m/s", "{} points"])
def test_amounts_never_become_codes(join, form):
    with pytest.raises(DataError, match="plain numbers"):
        join(records(lambda *place: form.format(score(*place))), "csv")


def test_a_few_marks_among_flags_do_not_make_them_codes(join):
    with pytest.raises(DataError, match="among its numbers"):
        join(records(lambda episode, step: {(4, 1): "?", (4, 2): "-"}.get((episode, step), str(step % 2))))


@pytest.mark.parametrize("value", [score, lambda episode, step: 10 * step - episode])
def test_numbers_that_were_saved_as_text_are_numbers(join, value):
    assert join(records(lambda *place: str(value(*place)))) == [value(*place) for place in PLACES]


@pytest.mark.parametrize("reward", [-float("inf"), 1e300])
def test_a_reward_is_finite(join, reward, tmp_path):
    with pytest.raises(DataError, match=r"episode 4, step 2.*finite"):
        join(with_one(reward), role="reward", alignment="from")
    assert not (tmp_path / "out").exists()


def test_the_options_that_errors_about_text_name_exist(store, tmp_path):
    (table := tmp_path / "t.csv").write_text("".join(f"{episode};{step};1.{step:03d}\n" for episode, step in PLACES))
    options = ["--names", "episode,step,score", "--decimal", "comma", "--encoding", "cp1251"]
    run("derive", store, "-o", tmp_path / "out", "--name", "score", "--table", table, *options)
    found = everything(tmp_path / "out", Windows(context=0, obs="score"))["observations"][:, 0]
    assert found.tolist() == [1000 + step for _, step in PLACES]


def rewards_table(tmp_path, values):
    rows = [{"episode": 0, "step": step, "r": value} for step, value in enumerate(values)]
    return write(tmp_path / "my rewards.csv", rows)


def one_episode(format, tmp_path):
    return rl_prep.fetch(
        getattr(writers, format)(tmp_path / "source", [Episode(0, [0, 5.0, 1], True)]), tmp_path / "store"
    )


@pytest.mark.parametrize("format", ["write_npz", "write_null_first_table"])
@pytest.mark.parametrize(
    ("alignment", "values"),
    [("from", [2, 3, 4, 9]), ("from", [2, 3, 4]), ("into", [9, 2, 3, 4]), ("into", [None, 2, 3, 4])],
)
def test_the_alignment_says_which_action_earned_a_reward(format, alignment, values, tmp_path):
    options = {"name": "r", "table": rewards_table(tmp_path, values), "role": "reward", "alignment": alignment}
    out = rl_prep.derive(one_episode(format, tmp_path), tmp_path / "out", **options)
    assert everything(out, Transitions())["rewards"].tolist() == [2, 3, 4]


def test_the_suggested_command_keeps_a_size_for_each_camera(tmp_path):
    episode = {"front": np.zeros((4, 8, 8, 3), np.uint8), "action": [1.0, 2, 3]}
    (tmp_path / "f.py").write_text("def reward(batch):\n    return batch['observations'][:, 0]\n")
    flags = "--name", "r", "--role", "reward", "--obs", "action", "--obs", "front", "--resize", "front=4x6"
    store = rl_prep.fetch([episode], tmp_path / "store")
    said = run("derive", store, "-o", tmp_path / "out", "--function", f"{tmp_path}/f.py:reward", *flags, code=1)
    (command,) = (line for line in said.output.splitlines() if line.endswith(" --alignment from"))
    run(*shlex.split(command)[1:])
    assert everything(tmp_path / "out", Transitions())["rewards"].tolist() == [1, 2, 3]


def test_rewards_beside_the_next_action_are_asked_about(tmp_path):
    store, table = one_episode("write_npz", tmp_path), rewards_table(tmp_path, [0, 5, 1, 0])
    said = run("derive", store, "-o", tmp_path / "out", "--name", "r", "--table", table, "--role", "reward", code=1)
    (command,) = (line for line in said.output.splitlines() if line.endswith(" --alignment from"))
    run(*shlex.split(command)[1:])
    assert everything(tmp_path / "out", Transitions())["rewards"].tolist() == [0, 5, 1]
    with pytest.raises(rl_prep.RlPrepError, match="alignment='from'"):
        options = {"name": "r", "obs": "reward", "role": "reward"}
        rl_prep.derive(store, tmp_path / "twice", function=lambda batch: 2 * batch["observations"][:, 0], **options)


def test_a_full_disk_is_the_usual_error(store, tmp_path):
    table, limits = write(tmp_path / "table.csv", records()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(FolderError, match="The disk is full"):
            rl_prep.derive(store, tmp_path / "out", name="score", table=table)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["table.csv"]


def test_the_joined_values_get_their_room_before_they_are_mapped(join, monkeypatch):
    """Writing to a hole in a mapped file is fatal on a full disk."""
    taken, real = [], mmap.mmap

    def mapping(descriptor, *arguments, **options):
        if options.get("access") == mmap.ACCESS_WRITE:
            taken.append(512 * os.fstat(descriptor).st_blocks >= os.fstat(descriptor).st_size)
        return real(descriptor, *arguments, **options)

    monkeypatch.setattr(mmap, "mmap", mapping)
    join(records(lambda episode, step: [episode, step] * 500))
    assert taken == [True, True]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_kill_during_the_join_leaves_nothing(join, tmp_path):
    if (child := os.fork()) == 0:
        try:
            tables._check_complete = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            join(records(), "csv")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert os.listdir(tmp_path) == ["table.csv"]
