"""Values keep their meaning across files, and a column that cannot be stored is named."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_prep import RlPrepError, fetch
from rl_prep.disk.manifest import read_manifest

STEPS = {"obs": [0.5, 1.5], "action": [1, 1]}


@pytest.fixture
def fetched(tmp_path):
    def run(*tables, out="store", alignment="into", **options):
        (tmp_path / "source").mkdir(exist_ok=True)
        for number, table in enumerate(tables):
            pq.write_table(pa.table(table), tmp_path / f"source/run{number}.parquet", compression="zstd")
        store = read_manifest(fetch(tmp_path / "source", tmp_path / out, alignment=alignment, **options)).store
        return store, {column.name: np.load(tmp_path / out / column.files[0].file) for column in store.columns}

    return run


def test_start_flags_start_episodes_and_keep_the_first_action(fetched):
    store, columns = fetched({"obs": range(5), "action": [0, 1, 2, 3, 4], "episode_starts": [1, 0, 0, 1, 0]})
    assert store.episodes == 2 and columns["action"].tolist() == [0, 1, 2, 3, 4]


def test_files_that_each_say_episode_0_are_episodes_of_their_own(fetched):
    assert fetched(*[STEPS | {"episode": [0, 0]}] * 3)[0].episodes == 3
    assert fetched(out="joined", set="bounds=continued")[0].episodes == 1


@pytest.mark.parametrize("ids", [["1.1", "1.10"], ["1.0", "1.1"], pa.array([2**63, 2**63 + 1], pa.uint64())])
def test_ids_stay_distinct(fetched, ids):
    assert fetched(STEPS | {"episode": ids})[0].episodes == 2


def test_a_flag_that_a_file_lacks_is_false_there(fetched, said):
    assert fetched(STEPS | {"terminated": [False, True]}, STEPS)[1]["terminated"].tolist() == [0, 1, 0, 0]
    assert "'terminated' is missing from run1.parquet, and counts as false" in said()


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ({}, "it is missing from"),
        ({"x": [[1, 2], [3]]}, "it is not text or numbers"),
        ({"x": ["a", "b"]}, "it changes"),
    ],
)
def test_a_column_that_is_left_out_is_named_with_the_reason(fetched, said, later, reason):
    assert "x" not in fetched(STEPS | {"x": [1, 2]}, STEPS | later)[1]
    assert f"Leaving out x: {reason}" in said()


@pytest.mark.parametrize(
    ("actions", "kind"), [([None, 1, 2], "i"), ([None, 1.0, 2.0], "i"), ([0.0, 1.0, 2.0], "f"), ([None, 1.0, 2.5], "f")]
)
def test_a_null_does_not_make_floats_of_actions(fetched, actions, kind):
    stored = fetched({"obs": range(3), "action": actions})[1]["action"]
    assert stored.dtype.kind == kind and stored.tolist() == [0, *actions[1:]]


def test_integers_from_two_to_the_63_are_never_wrapped_silently(fetched, said):
    huge = pa.array([1, 2**63], pa.uint64())
    assert fetched(STEPS | {"hash": huge})[1]["hash"].tolist() == [1, 2**63]
    assert "'hash' has integers from 2^63 on" in said()
    with pytest.raises(RlPrepError, match=r"row 2: the action .* from 2\^63 on"):
        fetched(STEPS | {"action": huge}, out="other")


def test_signed_and_unsigned_files_give_exact_integers(fetched):
    columns = fetched(STEPS | {"n": pa.array([1, 2**60 + 1], pa.uint64())}, STEPS | {"n": [-1, 0]})[1]
    assert columns["n"].tolist() == [1, 2**60 + 1, -1, 0]


def test_times_get_the_finest_unit_of_any_file(fetched):
    tables = [STEPS | {"time": pa.array([1, 2], pa.timestamp(unit))} for unit in ("ms", "ns")]
    assert fetched(tables[0], out="one")[1]["time"].tolist() == [1, 2]
    assert fetched(*tables)[1]["time"].tolist() == [10**6, 2 * 10**6, 1, 2]


def test_floats_that_float32_would_ruin_keep_their_64_bits(fetched):
    times = [1.7e9, 1.7e9 + 0.033]
    assert fetched(STEPS | {"time": times})[1]["time"].tolist() == times


def test_long_text_on_many_rows_is_read_as_codes(fetched, tmp_path):
    fetched(STEPS, out="imports")
    rows, words = 20_000, ["a" * 60_000, "b" * 60_000]
    task = pa.DictionaryArray.from_arrays(np.arange(rows, dtype=np.int32) % 2, words)
    table = pa.table({"obs": np.zeros(rows), "action": np.ones(rows, int), "task": task})
    pq.write_table(table, tmp_path / "source/run0.parquet", store_schema=False)
    tracemalloc.start()
    try:
        store, columns = fetched()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert store.columns[-1].texts == tuple(words) and columns["task"].tolist() == [0, 1] * (rows // 2)
    assert peak < 50 << 20


def test_small_files_that_share_a_task_keep_their_own_rows_and_faults(fetched):
    tables = [{"obs": [number] * (1 + number % 3), "action": [1] * (1 + number % 3)} for number in range(70)]
    tables = [table | {"x": table["obs"]} for table in tables[:-1]] + tables[-1:]
    store, columns = fetched(*tables, max_episodes=69)
    assert store.episodes == 69 and columns["x"].tolist() == [obs for table in tables[:-1] for obs in table["obs"]]


def episode_table(last_states):
    lengths = [3, 1, 2, 4]
    return {
        "observations": [[[at, step] for step in range(n + last_states[at])] for at, n in enumerate(lengths)],
        "actions": [list(range(n)) for n in lengths],
        "rewards": [[0.5] * n for n in lengths],
        "words": [["go"] * n for n in lengths],
        "task": ["a", "b", "a", "c"],
        "done": [True] * 4,
    }


@pytest.mark.parametrize("last_states", [[0, 0, 0, 0], [1, 1, 1, 1], [1, 0, 1, 0]])
def test_episodes_read_at_once_equal_those_read_one_by_one(fetched, last_states):
    table = pa.table(episode_table(last_states))
    store, columns = fetched(table, alignment=None)
    assert store.episodes == 4 and len(columns["task"]) == 10 + sum(last_states)
    assert columns["done"].sum() == 4
    one_by_one = fetched(*(table[at : at + 1] for at in range(4)), out="slowly", alignment=None)[1]
    assert {name: own.tolist() for name, own in one_by_one.items()} == {
        name: columns[name].tolist() for name in columns
    }


def test_an_irregular_episode_in_a_later_batch_is_read_once(fetched, tmp_path):
    table = pa.table(episode_table([0] * 4) | {"x": [[1] * 3, [1], [1] * 2, [1] * 9]})
    (tmp_path / "source").mkdir()
    pq.write_table(table, tmp_path / "source/a.parquet", row_group_size=2)
    assert fetched(alignment=None)[1]["actions"].tolist() == [0, 1, 2, 0, 0, 1, 0, 1, 2, 3]


def test_episode_tables_take_their_columns_from_every_file(fetched, said):
    first = {"observations": [[0.5, 1.5]], "actions": [[1, 1]], "rewards": [[0, 1]]}
    columns = fetched(first, first | {"terminated": [[False, True]], "x": [[1, 2]]}, alignment=None)[1]
    assert columns["terminated"].tolist() == [0, 0, 0, 1]
    text = said()
    assert "'terminated' is missing from run0.parquet" in text and "Leaving out x: it is missing from run0" in text


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("column", [{"reward": [0, 1]}, {"frame": [np.zeros((8, 8, 3), int).tolist()] * 2}])
def test_a_reward_or_camera_that_a_file_lacks_is_an_error_in_any_order(fetched, order, column):
    with pytest.raises(RlPrepError, match=rf"run{int(order > 0)}\.parquet.*'{next(iter(column))}'"):
        fetched(*[STEPS | column, STEPS][::order])
