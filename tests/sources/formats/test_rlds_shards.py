"""RLDS: finding the records, and naming the ones that are damaged."""

import json

import oracle
import pytest
from episodes import everything, make_episodes, refused
from writers_rlds import example, header, record, rlds_episode, save_rlds, write_rlds

from rl_prep import RlPrepError, Transitions, fetch

EPISODES = make_episodes([1, 2, 1, 3, 1])
RECORDS = [rlds_episode(episode) for episode in EPISODES]
SHARD = "set-train.tfrecord-0000{}-of-00003"


@pytest.fixture
def source(tmp_path):
    return save_rlds(tmp_path / "source", {"train": RECORDS, "val": RECORDS[:1]})


def check(source, tmp_path, expected=EPISODES, **options):
    store = fetch(source, tmp_path / "store", overwrite=True, **options)
    oracle.check(everything(store, Transitions()), oracle.transitions(expected, None))


def edit_info(source, **fields):
    path = source / "dataset_info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_checksum_is_that_of_tensorflow():
    assert record(b"") == bytes.fromhex("0000000000000000 29039807 d8ea82a2")


@pytest.mark.parametrize(
    ("options", "ids", "shards"), [({"max_episodes": 3}, [0, 1, 2], [0, 1]), ({"episodes": "3"}, [3], [1])]
)
def test_only_the_needed_shards_are_downloaded(options, ids, shards, tmp_path, hub):
    hub.publish("lab/set", write_rlds(tmp_path / "source", EPISODES))
    check("lab/set", tmp_path, [EPISODES[id] for id in ids], **options)
    names = ["dataset_info.json", "features.json", *map(SHARD.format, shards)]
    assert hub.downloads == [f"set/1.0.0/{name}" for name in names]


def test_splits(source, tmp_path, said):
    check(source, tmp_path)
    assert "set-val.tfrecord-00000-of-00001: in another split" in said()
    check(source, tmp_path, EPISODES[:1], split="validation")
    with pytest.raises(RlPrepError, match=r"no split 'test'.*train, val"):
        check(source, tmp_path, split="test")


@pytest.mark.parametrize(
    "template", ["{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}", "{SPLIT}/{SHARD_INDEX}.{FILEFORMAT}"]
)
def test_the_template_names_the_shards(template, tmp_path):
    check(save_rlds(tmp_path / "source", {"train": RECORDS}, template=template), tmp_path)


def test_shards_are_found_under_other_names_and_without_the_info(source, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.sources.formats.rlds._UNIT_BYTES", 1)
    (source / SHARD.format(1)).rename(source / "set-train.tfrecord-00001")
    edit_info(source, name="renamed")
    check(source, tmp_path)
    (source / "dataset_info.json").unlink()
    check(source, tmp_path, EPISODES[:3], max_episodes=3)


def test_the_newest_version_of_the_chosen_config_is_read(tmp_path, said):
    for folder, episodes in {"easy/1.9.0": 1, "easy/1.10.0": 2, "hard/1.0.0": 3}.items():
        save_rlds(tmp_path / "source/set" / folder, {"train": RECORDS[:episodes]})
    with refused(RlPrepError, match=r"3 RLDS data sets.*--subdir: set/easy/1\.9\.0"):
        check(tmp_path / "source", tmp_path)
    with pytest.raises(RlPrepError, match=r"no configuration 'mild'.*easy, hard"):
        check(tmp_path / "source", tmp_path, config="mild")
    check(tmp_path / "source", tmp_path, EPISODES[:2], config="easy")
    assert "set/easy/1.10.0/ is read instead" in said()


def test_an_absent_shard_is_named_unless_it_is_not_needed(source, tmp_path):
    check(source, tmp_path, [EPISODES[id] for id in (0, 1, 4)], ignore=[SHARD.format(1)])
    (source / SHARD.format(1)).unlink()
    with refused(RlPrepError, match=rf"lacks 1 shard.*{SHARD.format(1)}.*--episodes 0-1,4"):
        check(source, tmp_path)
    check(source, tmp_path, EPISODES[:2], max_episodes=2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fileFormat": "array_record"}, "array_record files"),
        ({"splits": [{"name": "train", "shardLengths": ["1"], "filepathTemplate": "../other"}]}, "leads outside"),
        ({"splits": [{"name": "train", "shardLengths": ["2000000000"]}]}, "more than the files can hold"),
    ],
)
def test_an_info_that_cannot_be_followed_is_refused(fields, message, source, tmp_path):
    for path in source.glob("*.tfrecord*"):
        path.rename(str(path).replace(".tfrecord", ".array_record"))
    edit_info(source, **fields)
    with pytest.raises(RlPrepError, match=message):
        check(source, tmp_path)


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-9], ", record 2 is truncated: it claims"),
        (lambda data: data[:5], ", record 2 is truncated: the file ends"),
        (lambda data: b"", " has 1 record, but dataset_info.json states 2"),
        (lambda data: data * 2, " has 3 records, but dataset_info.json states 2"),
        (lambda data: flipped(data, 1), ", record 2 is damaged: its length"),
        (lambda data: flipped(data, 200), r", record 2 \(episode 3\) is damaged: its data fails the CRC"),
        (lambda data: header(2**60) + data[12:], ", record 2 claims a length of .* beyond the limit"),
        (lambda data: record(b"\x0a\x7f"), r", record 2 \(episode 3\): "),
    ],
)
def test_a_damaged_record_is_named(spoil, message, source, tmp_path):
    first, second = (record(example(episode)) for episode in RECORDS[2:4])
    (source / SHARD.format(1)).write_bytes(first + spoil(second))
    with pytest.raises(RlPrepError, match=SHARD.format(1) + message):
        check(source, tmp_path)


def test_the_records_before_a_cut_can_be_fetched(source, tmp_path):
    (path := source / SHARD.format(1)).write_bytes(path.read_bytes()[:-9])
    check(source, tmp_path, EPISODES[:3], max_episodes=3)
