import socket
import subprocess
import sys

import numpy as np
import pytest
from episodes import make_episodes
from writers import gamengen_rows, save_table

from rl_prep import EpisodeDataset, RlPrepError, fetch
from rl_prep.sources.account import accounting
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.folder import LocalFiles
from rl_prep.sources.places.splits import select_split


def choose(folder, names, card="", **options):
    (folder / "README.md").write_text(card)
    return select_split(LocalFiles(folder, None), names, FetchOptions(**options))


def test_a_backup_beside_a_split_is_left_out_with_a_warning(tmp_path, caplog):
    for name in ("data/train-00000-of-00001.parquet", "train_backup.parquet"):
        save_table(tmp_path / "source" / name, gamengen_rows(make_episodes([3])))
    assert len(EpisodeDataset(fetch(tmp_path / "source", tmp_path / "store"))) == 3
    assert "Leaving out train_backup.parquet: in no split" in caplog.text


@pytest.mark.parametrize(
    ("names", "options", "chosen"),
    [
        (["a.csv", "val.csv", "test/b.csv"], {}, ["a.csv"]),
        (["a.csv", "val.csv", "test/b.csv"], {"split": "dev"}, ["val.csv"]),
        (["a.csv", "train.csv"], {}, ["train.csv"]),
        (["a/train/0000.parquet", "b/train/0000.parquet"], {"config": "b"}, ["b/train/0000.parquet"]),
        (["data/a-b-00000-of-00001.csv", "c.csv"], {"split": "a-b"}, ["data/a-b-00000-of-00001.csv"]),
        (["data/a1-00000-of-00001.csv", "data/a2-00000-of-00001.csv"], {"split": "a2"}, ["data/a2-00000-of-00001.csv"]),
        (["train/[1] é?.csv", "test/1.csv"], {}, ["train/[1] é?.csv"]),
    ],
)
def test_each_file_is_chosen_or_accounted_for(names, options, chosen, tmp_path):
    with accounting() as left_out:
        assert choose(tmp_path, names, **options) == chosen
    assert sorted(chosen + [name for entry in left_out for name in entry.names]) == sorted(names)


def test_every_word_of_datasets_is_worth_asking_it(tmp_path):
    from datasets.data_files import SPLIT_KEYWORDS

    for split, words in SPLIT_KEYWORDS.items():
        for name in (f"run2{word}.csv" for word in words):
            assert choose(tmp_path, ["a.csv", name], split=str(split)) == [name]


def test_a_card_leads_nowhere_outside_the_source(tmp_path, hub, monkeypatch):
    paths = [f"{hub.url}/b.csv", f"zip://b.csv::{hub.url}/b.zip", "hf://datasets/lab/set/*", f"{tmp_path}/*", "./a.csv"]
    card = f"---\r\nconfigs:\r\n- config_name: x\r\n  data_files: {paths}\r\n---\r\n"
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    assert choose(tmp_path, ["a.csv", "b.csv"], card) == ["a.csv"]


@pytest.mark.parametrize(
    "header", ["configs: [", "configs: [{data_dir: x}]", "configs: [{config_name: x, data_files: 3}]"]
)
def test_a_card_that_is_not_understood_is_named(header, tmp_path):
    with pytest.raises(RlPrepError, match=r"`configs` in the README\.md"):
        choose(tmp_path, ["a.csv"], f"---\n{header}\n---\n")


def test_datasets_is_not_imported_where_there_is_no_choice(tmp_path):
    save_table(tmp_path / "source/latest.parquet", gamengen_rows(make_episodes([3])))
    (tmp_path / "source/README.md").write_text("---\nlicense: mit\n---\n")
    code = "import sys, rl_prep; rl_prep.fetch(*sys.argv[1:]); sys.exit('datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "source", tmp_path / "store"], check=True)


@pytest.mark.parametrize("source", [np.zeros((3, 2)), ["a.csv"], {"state": np.zeros(3)}, {}, None, b"a.csv"])
def test_what_is_no_source_is_refused(source, tmp_path):
    with pytest.raises(RlPrepError, match=r"must be a.*dicts? of arrays"):
        fetch(source, tmp_path / "new/store")
    assert not (tmp_path / "new").exists()
