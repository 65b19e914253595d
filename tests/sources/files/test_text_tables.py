"""The values that CSV and JSON files give, as people and their programs write them."""

import gzip
import json
import random
from functools import partial

import pytest
from episodes import encode, everything, frame, read_off, refused

import rl_prep
from rl_prep import EpisodeDataset, RlPrepError, Transitions, Windows
from rl_prep.sources.files.tables import table_batches
from rl_prep.sources.files.text_options import TextOptions

fetch = partial(rl_prep.fetch, alignment="into")


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **options):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = {}
        for _, columns in table_batches(path, name, text=TextOptions(**options)):
            for column, values in columns.items():
                found.setdefault(column, []).extend(values.to_pylist())
        return found

    return read


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("rl_prep.sources.files.text_bytes.BATCH_BYTES", 64)


@pytest.mark.parametrize(
    ("text", "column", "values"),
    [
        ("episode,step,0,1,action\n0,0,0.1,0.2,1\n", "1", [0.2]),
        ("game,0,1,button\n0,0.1,0.2,1\n", "0", [0.1]),
        ("Exported,2024\n\nobs,action\n1,2\n", "action", [2]),
        ("obs,reward\n0,False\n1,10\n2,-1\n3,True\n", "reward", [0, 10, -1, 1]),
        ("obs,reward\n0,0.5\n1,True\n", "reward", [0.5, 1.0]),
        ("obs,done\n0,0\n1,TRUE\n", "done", [False, True]),
        ("obs,time\n0,1700000000000000001\n1,\n", "time", [1700000000000000001, None]),
        ("obs,seed\n0,18446744073709551615\n", "seed", [2**64 - 1]),
        ("obs,action\n0,NaN\n1,+2\n2,NA\n", "action", [None, 2, None]),
        ("obs,action\n0,\n1,2.0\n", "action", [None, 2.0]),
        ("episode,obs\n1.1,0\n1.10,1\n", "episode", ["1.1", "1.10"]),
        ("episode,obs\n1.0,0\n2.0,1\n", "episode", [1.0, 2.0]),
        ('{"episode":1.1}\n{"episode":1.10}\n', "episode", ["1.1", "1.10"]),
        ('{"day":"2024-01-02"}\n{"day":"2024-01-03"}\n', "day", ["2024-01-02", "2024-01-03"]),
        ('{"reward":true}\n{"reward":10}\n', "reward", [1, 10]),
        ('{"obs":[null,1]}\n{"obs":[2,3]}\n', "obs", [[None, 1], [2, 3]]),
        ("obs;reward\n0,5;1.250\n", "reward", [1250]),
        ("obs;reward\n0,5;1 250,5\n", "reward", [1250.5]),
        ('obs,keys\n0.5,"2,1"\n1.5,"2,10"\n', "keys", ["2,1", "2,10"]),
        ('obs, task\n0, "go, now"\n1, None\n', "task", ["go, now", "None"]),
        ('obs,task\n0,a 5" nail\n1,"two\nlines"\n', "task", ['a 5" nail', "two\nlines"]),
        ("obs,task\n0,(left)\n1,[a] b [c]\n", "task", ["(left)", "[a] b [c]"]),
        ("obs,action,\r0,1\r1,2,,\r", "action", [1, 2]),
        ("obs,action\n0,1\n\ufeffobs,action\n1,2\n\x1a", "action", [1, 2]),
    ],
)
def test_cells_keep_their_values_and_types(text, column, values, read):
    assert repr(read(text)[column]) == repr(values)


@pytest.mark.parametrize(
    "cell",
    [
        "[0.5, -2.0]",
        "(0.5, -2)",
        "0.5 -2",
        "0.5,-2",
        "0.5;-2",
        "[ 0.5\n -2. ]",
        "[5.e-01 -2.e+00]",
        "tensor([ 0.5000, -2.0000], device='cuda:0', grad_fn=<AddBackward0>)",
        "array([ 0.5, -2. ], dtype=float32)",
        "[np.float32(0.5), np.float32(-2.0)]",
        "(np.float64(0.5), np.int64(-2))",
    ],
)
def test_vector_cells(cell, read):
    assert read(f'state,action\n"{cell}",1\n,2\n')["state"] == [[0.5, -2], None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs\treward\tkeys\n0\t1.250\t3,4\n", "line 2: 'reward' is '1.250'.*--decimal"),
        ('obs,action\n0.5,"2,1"\n1.5,"2,10"\n', "line 2: 'action'.*pair.*--decimal"),
        ("obs;action\n0;2,1\n1;2,10\n", "line 2: 'action'.*pair.*--decimal"),
        ("state,action\n10 200,1\n", "one number or several"),
        ('obs,task\n0,go\n1,"go left\n2,go\n', "line 3, opens a quote"),
        ('obs,task\n0,"go left\n1,go\n2,"go right\n', "line 2, opens a quote"),
        ('obs,task\n0,go\n1,"go', "line 3, opens a quote"),
        ("state,action\n[1 2],0\n[1 ... 2],0\n", "line 3: 'state'.*not a whole vector"),
        ("/x/a.jpg,/x/b.jpg,0,1.4E-06\n", "no header.*--names"),
        ("a.jpg,left\nb.jpg,right\n", "no header.*--names"),
        ('{"obs":1}\nnull\n', "line 2, is not a JSON object"),
    ],
)
def test_doubts_are_refused_with_the_place(text, message, read):
    with refused(RlPrepError, match=message):
        read(text)


def test_options_settle_the_doubts(read):
    pairs = 'obs,action\n1,"2,1"\n2,"2,10"\n'
    assert read(pairs, decimal="point")["action"] == [[2, 1], [2, 10]]
    assert read(pairs, decimal="comma")["action"] == [2.1, 2.1]
    assert read("game,obs\n1.1,0\n1.10,1\n", roles=(("episode", ("Game",)),))["game"] == ["1.1", "1.10"]
    for text in ("1;2\n3;4\n", "My run\n1,2\n3,4\n", "obs,action\n1,2\n3,4\n"):
        assert read(text, names=("a", "b")) == {"a": [1, 3], "b": [2, 4]}
    with refused(RlPrepError, match="line 1, has 3 cells, but --names has 2"):
        read("1,2,3\n4,5\n", names=("a", "b"))


@pytest.mark.parametrize("rows", [1, 2, 51])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_unicode_and_western_text_need_no_option(encoding, rows, read):
    for task in ("ouvre la fenêtre à gauche", "25 °C", "pegue a maçã vermelha", "Größe", "take the “cube” for 5 €"):
        assert read(("obs,task\n" + f"0,{task}\n" * rows).encode(encoding))["task"] == [task] * rows


@pytest.mark.parametrize(
    ("task", "encoding"),
    [
        ("взять куб", "cp1251"),
        ("赤い箱を取る", "cp932"),
        ("πάρε τον κύβο", "cp1253"),
        ("pusť", "cp1250"),
        ("go", "utf-16-le"),
        ("é", "utf-16-be"),
    ],
)
def test_other_code_pages_need_the_encoding(task, encoding, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(f"obs,task\n0,{task}\n".encode(encoding))
    with refused(RlPrepError, match=r"a\.csv.*--encoding"):
        fetch(path, tmp_path / "store")
    assert list(EpisodeDataset(fetch(path, tmp_path / "store", encoding=encoding)).texts["task"]) == [task]


@pytest.mark.parametrize(
    "task", ["≠", "ab△", "\u2212", "\u200b", "Ü", "да", "🚜", "✓✓", "pickもup", "coding: cp1252 é"]
)
def test_utf8_is_never_taken_for_western_text(task, read):
    assert read(f"obs,task\n0,{task}\n")["task"] == [task]
    assert read(json.dumps({"obs": [[1], [2]], "task": task}, ensure_ascii=False), "a.jsonl")["task"] == [task]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_block_may_end_within_the_first_letter_that_is_not_ascii(encoding, read, small_pieces):
    for length in range(48, 56):
        tasks = ["a" * length + "🚜é", *["go"] * 40]
        text = "obs,task\n" + "".join(f"0,{task}\n" for task in tasks)
        assert read(text.encode(encoding))["task"] == tasks


def test_a_late_byte_of_another_encoding_is_refused(read):
    with refused(RlPrepError, match="--encoding"):
        read(("obs,task\n" + "0,é\n" * 20_000).encode() + "0,é\n".encode("cp1252"))


def test_a_western_reading_is_told(tmp_path, said):
    (path := tmp_path / "a.csv").write_bytes("obs,task\n0,café\n".encode("cp1252"))
    fetch(path, tmp_path / "store")
    assert "Reading a.csv as Western Windows text" in said()


@pytest.mark.parametrize(
    "document",
    [
        {"obs": {"0": [1, 2], "1": [3, 4]}, "action": {"0": 5, "1": 6}},
        {"0": {"obs": [1, 2], "action": 5}, "1": {"obs": [3, 4], "action": 6}},
        {"columns": ["obs", "action"], "index": [0, 1], "data": [[[1, 2], 5], [[3, 4], 6]]},
        {"schema": {}, "data": [{"obs": [1, 2], "action": 5}, {"obs": [3, 4], "action": 6}]},
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_the_tables_that_pandas_writes_as_json(document, indent, read):
    assert read(json.dumps(document, indent=indent), "a.json") == {"obs": [[1, 2], [3, 4]], "action": [5, 6]}


@pytest.mark.parametrize("seed", range(6))
def test_no_value_depends_on_where_a_piece_ends(seed, read, small_pieces):
    pick = random.Random(seed).choice
    tasks = [pick(["go", "a;b", "two\nlines", 'say "hi"']) for _ in range(40)] + ["café"]
    rewards = [pick([1, -20]) for _ in range(40)] + [0.5]
    lines = [
        '{};"{}"'.format(str(reward).replace(".", ","), task.replace('"', '""')) + pick(["", "\n", ";"])
        for reward, task in zip(rewards, tasks, strict=True)
    ]
    text = pick(["\n", "\r\n"]).join(["reward;task", *lines])
    assert read(text.encode(pick(["utf-8", "utf-16", "cp1252"]))) == {"reward": rewards, "task": tasks}


def test_short_rows_that_expand_beyond_the_limit_are_refused_unparsed(read, monkeypatch):
    monkeypatch.setattr("rl_prep.sources.files.limits.ANY_RATIO_BYTES", 1 << 20)
    with pytest.raises(RlPrepError, match="would expand"):
        read(gzip.compress(b"no header\n" + b"0,1\n" * 100_000), "a.csv.gz")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("name", ["a.jsonl", "manifest.json"])
def test_a_column_that_appears_late_is_read(name, tmp_path, small_pieces):
    rows = [{"obs": step, "action": 1} for step in range(40)]
    rows[-1] |= {"terminated": True}
    (folder := tmp_path / "source").mkdir()
    (folder / name).write_text(lines(rows))
    batch = everything(fetch(folder, tmp_path / "store"), Transitions())
    assert batch["terminals"].tolist() == [False] * 38 + [True]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_columns_come_from_all_files(order, tmp_path):
    rows = [{"obs": step, "action": 1, "goal": None} for step in range(40)]
    (folder := tmp_path / "source").mkdir()
    (folder / f"{order[0]}.jsonl").write_text(lines(rows[:2]))
    (folder / f"{order[1]}.jsonl").write_text(
        lines([*rows, rows[-1] | {"obs": 40, "goal": [1, 2], "terminated": True}])
    )
    batch = everything(fetch(folder, tmp_path / "store"), Windows(context=0, keep=["goal", "terminated"]))
    assert batch["goal"][batch["terminated"]].tolist() == [[1, 2]]


def test_strays_and_columns_without_a_name_are_named(tmp_path, said):
    (folder := tmp_path / "source").mkdir()
    (folder / "run.csv").write_text(",obs,action,reward\n0,1,1,0\n1,2,1,0\n")
    (folder / "notes.csv").write_text("who,what\nme,this\n")
    fetch(folder, tmp_path / "store")
    output = said()
    assert "Leaving out notes.csv: other columns" in output and "Leaving out column 1" in output


@pytest.mark.parametrize("prefix", ["/home/me/data/", "C:\\Users\\me\\"])
def test_absolute_paths_are_found_by_their_longest_tail(prefix, tmp_path):
    (folder := tmp_path / "source" / "IMG").mkdir(parents=True)
    for step in range(2):
        (folder / f"{step}.png").write_bytes(encode(frame(3, step)))
        (folder.parent / f"{step}.png").write_bytes(encode(frame(7, step)))
    (log := folder.parent / "log.csv").write_text(f"{prefix}IMG/0.png,0\n{prefix}IMG/1.png,1\n")
    store = fetch(folder.parent, tmp_path / "store", names="center,action")
    assert read_off(everything(store, Windows(context=0))["pixel_values"][:, 0]) == [[3, 0], [3, 1]]
    log.write_text(f"{prefix}a/0.png,0\n{prefix}b/0.png,1\n")
    with pytest.raises(RlPrepError, match="names both"):
        fetch(folder.parent, tmp_path / "other", names="center,action")


@pytest.mark.parametrize("flagged", [0, 1, 2])
def test_a_flag_that_only_one_file_has_is_used(flagged, tmp_path):
    (folder := tmp_path / "source").mkdir()
    for number in range(3):
        text = "obs,action,terminated\n0,1,0\n1,1,1\n" if number == flagged else "obs,action\n0,1\n1,1\n"
        (folder / f"{number}.csv").write_text(text)
    batch = everything(fetch(folder, tmp_path / "store"), Transitions())
    assert batch["terminals"].tolist() == [number == flagged for number in range(3)]
