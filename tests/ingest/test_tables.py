"""Tables as people write them give the same store as a clean one, or a message that settles the doubt."""

import base64
import csv
import gzip
import io
import json
import random
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from episodes import assert_same, encode, everything, frame, make_episodes, read_off, refused
from PIL import Image
from writers import save_table, step_rows

import rl_prep
from rl_prep import EpisodeDataset, RlPrepError, Transitions, Windows

ROWS = step_rows(make_episodes(), "into")
fetch = partial(rl_prep.fetch, alignment="into")


def pixels(row):
    return np.asarray(Image.open(io.BytesIO(row["frame"])))


def changed(**changes):
    return [row | {name: change(row) for name, change in changes.items()} for row in ROWS]


def without(*names, rows=ROWS):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def b64(row):
    return base64.b64encode(row["frame"]).decode()


@pytest.fixture
def same_as_clean(tmp_path):
    clean = fetch(save_table(tmp_path / "clean.parquet", ROWS), tmp_path / "clean")

    def check(source, **options):
        store = fetch(source, tmp_path / "store", **options)
        for recipe in (Windows(context=2, keep="state"), Transitions()):
            assert_same(everything(store, recipe), everything(clean, recipe))

    return check


SPELLINGS = {
    "upper case": [{name.upper(): value for name, value in row.items()} for row in ROWS],
    "base64": changed(frame=b64),
    "data URL": changed(frame=lambda row: f"data:image/png;base64,{b64(row)}"),
    "struct": changed(frame=lambda row: {"bytes": row["frame"], "path": "../ignored.png"}),
    "lists": changed(frame=lambda row: pixels(row).tolist()),
    "lists, channels first": changed(frame=lambda row: pixels(row).transpose(2, 0, 1).tolist()),
    "list of bytes": changed(frame=lambda row: list(row["frame"])),
    "float ids": changed(episode_id=lambda row: float(row["episode_id"]), step=lambda row: float(row["step"])),
    "text ids": changed(episode_id=lambda row: f"{row['episode_id']:03d}", step=lambda row: str(row["step"])),
    "named ids": changed(episode_id=lambda row: f"run-{5 * row['episode_id']}"),
    "steps from 1": changed(step=lambda row: row["step"] + 1),
    "interleaved": sorted(ROWS, key=lambda row: row["step"]),
    "shuffled": random.Random(0).sample(ROWS, len(ROWS)),
    "shuffled named ids": random.Random(0).sample(
        changed(episode_id=lambda row: f"run-{5 * row['episode_id']}"), len(ROWS)
    ),
    "no ids": without("episode_id"),
    "no steps": without("step"),
    "only flags": without("episode_id", "step"),
    "a global counter": without("episode_id", rows=[row | {"step": number} for number, row in enumerate(ROWS)]),
    "ids that restart": changed(episode_id=lambda row: row["episode_id"] % 2),
    "ids for each rank": sorted(
        changed(episode_id=lambda row: row["episode_id"] % 3, rank=lambda row: row["episode_id"] // 3),
        key=lambda row: row["step"],
    ),
    "scalars in lists": changed(reward=lambda row: [row["reward"]], action=lambda row: [row["action"]]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, tmp_path, same_as_clean):
    same_as_clean(save_table(tmp_path / "table.parquet", SPELLINGS[spelling]))


@pytest.mark.parametrize("spelling", ["upper case", "shuffled", "no steps", "no ids", "only flags"])
def test_episodes_span_files_among_empty_and_stray_ones(spelling, tmp_path, same_as_clean):
    rows, folder = SPELLINGS[spelling], tmp_path / "source"
    for number, start in enumerate(range(0, len(rows), 2)):
        save_table(folder / f"part-{number:05d}-of-00014.parquet", rows[start : start + 2])
    save_table(folder / "empty.parquet", {name: [] for name in rows[0]})
    save_table(folder / "a summary.parquet", [{"episode_id": 0, "return": 3.0}])
    for name, text in {
        "zero.parquet": "",
        "README.md": "# Hi",
        "._part.parquet": "junk",
        "log.csv": "a,b\n1,2\n",
    }.items():
        (folder / name).write_text(text)
    same_as_clean(folder)


def as_csv(rows=ROWS, delimiter=",", decimal=".", newline="\n"):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator=newline)
    writer.writerow(rows[0])
    writer.writerows(
        (row | {"frame": b64(row), "reward": str(row["reward"]).replace(".", decimal)}).values() for row in rows
    )
    return file.getvalue()


JSONL = "".join(json.dumps(row) + "\n" for row in changed(frame=b64))
TEXTS = {
    "plain.csv": as_csv().encode(),
    "bom.csv": as_csv(newline="\r\n").encode("utf-8-sig"),
    "utf16.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "semicolons.csv": as_csv(delimiter=";", decimal=",").encode(),
    "quoted commas.csv": as_csv(decimal=",").encode(),
    "blank rows.csv": as_csv(newline="\n\n,,,,,,,\n").encode(),
    "title.csv": f"Régime 7, exported by hand\n\n{as_csv()}".encode("cp1252"),
    "sep.csv": f"sep=;\n{as_csv(delimiter=';')}".encode(),
    "numpy.csv": as_csv(changed(state=lambda row: str(np.array(row["state"])))).encode(),
    "packed.csv.gz": gzip.compress(as_csv().encode()),
    "PACKED.CSV.GZ": gzip.compress(as_csv().encode()),
    "plain.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "strings.jsonl": "".join(
        json.dumps(row) + "\n" for row in changed(frame=b64, reward=lambda row: str(row["reward"]))
    ).encode(),
    "array.json": json.dumps(changed(frame=b64), indent=1).encode(),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_files(name, tmp_path, same_as_clean):
    (tmp_path / name).write_bytes(TEXTS[name])
    same_as_clean(tmp_path / name)


def test_an_ambiguous_number_needs_the_decimal_option(tmp_path):
    (path := tmp_path / "steps.csv").write_text("episode;state;action;reward\n0;1;1;1,250\n0;2;1;0\n")
    with refused(RlPrepError, match=r"line 2: 'reward' is '1,250'.*--decimal"):
        fetch(path, tmp_path / "store")
    for mark, value in (("comma", 1.25), ("point", 1250)):
        assert everything(fetch(path, tmp_path / mark, decimal=mark), Windows(context=0))["rewards"][0] == value


def test_commas_in_another_column_do_not_turn_a_fraction_into_thousands(tmp_path):
    (path := tmp_path / "steps.csv").write_text('state,reward,keys\n1,1.250,"3,4"\n')
    assert everything(fetch(path, tmp_path / "store"), Windows(context=0))["rewards"].item() == 1.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode,state,action,reward\n0,1,1,0,5\n", "line 2, has 5 cells"),
        ("episode,state,action,reward\n0,1,1,0\n0,2,1\n", "line 3, has 3 cells"),
        ("episode,state,action,reward\n0,1,1,0\n0,2,1,oops\n", "row 2.*'oops'"),
        ("episode,state,action,reward\n0,1,1,0\n0,oops,1,0\n", "line 3.*'oops'"),
        ("episode,state,action,reward\n0,1,1,0\n,2,1,0\n", "row 2.*is empty"),
        ("episode;state;action;reward\n0;1;1;0,5\n0;2;1;0.5\n", "one way"),
        ("episode,state,action\n0,1,1\n1,2,1\nTotal,3,2\n", "except for 'Total'"),
        ("", "is empty"),
        ("1,2,3\n4,5,6\n", "no header"),
    ],
)
def test_broken_text_names_the_place(text, message, tmp_path):
    (path := tmp_path / "steps.csv").write_text(text)
    with pytest.raises(RlPrepError, match=message):
        fetch(path, tmp_path / "store")


def image_folder(folder):
    (folder / "images").mkdir(parents=True)
    for number, row in enumerate(ROWS):
        (folder / f"images/{number}.png").write_bytes(row["frame"])
    rows = [row | {"file_name": f"images/{number}.png"} for number, row in enumerate(without("frame"))]
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_an_image_folder_on_the_hub(tmp_path, hub, same_as_clean):
    hub.publish("lab/pictures", image_folder(tmp_path / "source" / "train").parent)
    same_as_clean("lab/pictures")


@pytest.mark.parametrize("how", ["image folder", "selected", "saved", "saved dict", "arrays"])
def test_datasets_objects_and_folders(how, tmp_path, same_as_clean):
    import datasets

    source = datasets.Dataset.from_list(changed(frame=lambda row: {"bytes": row["frame"], "path": None})).cast_column(
        "frame", datasets.Image()
    )
    if how == "image folder":
        source = datasets.load_dataset(
            "imagefolder", data_dir=image_folder(tmp_path / "source"), cache_dir=tmp_path / "cache"
        )
    elif how == "selected":
        source = datasets.concatenate_datasets([source, source]).select(range(len(ROWS))).shuffle(0)
    elif how == "arrays":
        source = datasets.Dataset.from_list(SPELLINGS["lists"]).cast_column(
            "frame", datasets.Array3D((16, 32, 3), "uint8")
        )
    else:
        (source if how == "saved" else datasets.DatasetDict(train=source, other=source.select([0]))).save_to_disk(
            tmp_path / "saved"
        )
        source = tmp_path / "saved"
    same_as_clean(source)


def test_columns_can_be_named_and_a_file_is_known_by_its_content(tmp_path, same_as_clean):
    names = {
        "episode_id": "game",
        "step": "tick",
        "frame": "view",
        "action": "button",
        "reward": "score",
        "terminated": "dead",
        "truncated": "late",
    }
    path = save_table(
        tmp_path / "table.bin", [{names.get(name, name): value for name, value in row.items()} for row in ROWS]
    )
    same_as_clean(
        path,
        column=[
            "episode=game",
            "step=tick",
            "frames=view",
            "action=button",
            "reward=score",
            "terminal=dead",
            "truncated=late",
        ],
    )


def spoiled(place, **changes):
    return [row | changes if (row["episode_id"], row["step"]) == place else row for row in ROWS]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (spoiled((5, 4), frame=None), r"table\.parquet.*episode 5, step 4: it is null"),
        (spoiled((0, 0), frame=b"junk"), r"table\.parquet.*episode 0, step 0"),
        (spoiled((4, 2), frame=ROWS[0]["frame"][:-25]), r"table\.parquet.*episode 4, step 2"),
        (spoiled((5, 3), reward=float("nan")), "NaN or infinite at episode 5, step 3"),
        (spoiled((5, 0), reward=None), "NaN or infinite at episode 5, step 0"),
        (spoiled((5, 3), action=None), "action is null or NaN at episode 5, step 3"),
        (spoiled((5, 3), state=[1.0]), "'state'"),
        (ROWS[:2] + ROWS[3:], "episode 0 has a gap in its steps, where step 3 follows step 1"),
        (ROWS[:3] + ROWS[2:], "episode 0 has a repeat"),
        (without("step", rows=SPELLINGS["interleaved"][:17]), "--column step=none"),
    ],
)
def test_bad_rows_are_never_dropped_or_bridged(rows, message, tmp_path):
    with refused(RlPrepError, match=message):
        fetch(save_table(tmp_path / "table.parquet", rows), tmp_path / "store")
    assert not (tmp_path / "store/manifest.json").exists()


def test_one_null_action_at_an_end_is_no_basis_for_the_alignment(tmp_path):
    with refused(RlPrepError, match=r"(?s)--alignment from.*--alignment into"):
        rl_prep.fetch(save_table(tmp_path / "table.parquet", spoiled((5, 10), action=None)), tmp_path / "store")


def test_the_remedies_work(tmp_path, same_as_clean):
    same_as_clean(
        save_table(tmp_path / "a.parquet", without("step", rows=SPELLINGS["interleaved"])), column="step=none"
    )
    broken = save_table(tmp_path / "b.parquet", spoiled((5, 4), frame=None, reward=float("nan"), step=70))
    assert len(EpisodeDataset(fetch(broken, tmp_path / "b", episodes="0-4"))) == 16


def test_a_file_is_an_episode_where_nothing_else_tells(tmp_path, said):
    for number in (2, 10):
        save_table(
            tmp_path / f"source/run_{number}.parquet", {"frame": [encode(frame(number, step)) for step in range(2)]}
        )
    batch = everything(fetch(tmp_path / "source", tmp_path / "store"), Windows(context=1))
    assert read_off(batch["pixel_values"][:, 0]) == [[-1, -1], [2, 0], [-1, -1], [10, 0]]
    assert "an episode is a file" in said()


def test_done_trim_and_alignment(tmp_path, said):
    rows = {"episode": [0, 0, 0, 1], "state": [0.0, 1, 2, 9], "action": [4, 5, 6, 7], "done": [False, True, True, True]}
    source = save_table(tmp_path / "table.parquet", rows)

    def steps(**options):
        batch = everything(fetch(source, tmp_path / "store", overwrite=True, **options), Transitions())
        return [batch[name].tolist() for name in ("observations", "actions", "terminals")]

    assert steps() == [[0, 1], [5, 6], [False, True]]
    assert "lone flag 'done' is taken as terminal" in said()
    assert steps(done="truncated") == [[0, 1], [5, 6], [False, False]]
    assert steps(alignment="from") == [[0, 1, 2, 9], [4, 5, 6, 7], [False, False, True, True]]
    assert steps(trim_end=1) == [[0], [5], [True]]
    assert "leaves nothing of 1 episode (1)" in said()


def test_text_columns_become_codes(tmp_path):
    save_table(tmp_path / "source/a.parquet", {"state": [0.0, 1], "task": ["wipe", "open"]})
    save_table(tmp_path / "source/b.parquet", {"state": [2.0], "task": pa.array(["lift"]).dictionary_encode()})
    data = EpisodeDataset(fetch(tmp_path / "source", tmp_path / "store"), Windows(context=0, keep="task"))
    assert [data.texts["task"][code] for code in data[:]["task"][:, 0]] == ["wipe", "open", "lift"]


def test_large_integers_and_small_files(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.ingest.columns.FILE_BYTES", 40)
    monkeypatch.setattr("rl_prep.ingest.frames.FILE_BYTES", 300)
    store = fetch(
        save_table(tmp_path / "t.parquet", changed(action=lambda row: 2**60 + row["step"])), tmp_path / "store"
    )
    batch = everything(store, Windows(context=0, keep="state"))
    assert len(list(store.glob("frames/0/*"))) > 5 and len(list(store.glob("columns/000-*"))) > 5
    assert read_off(batch["pixel_values"]) == batch["state"].tolist()
    assert (batch["actions"][:, 0] - 2**60).tolist() == batch["step"].tolist()
