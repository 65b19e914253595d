"""The real Hub client against a server on loopback."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
from episodes import contents, everything, make_episodes, refused, run
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download
from writers import gamengen_rows, save_table, write_lerobot, write_npz

from rl_prep import EpisodeDataset, RlPrepError, Windows, build, fetch, shard
from rl_prep.disk.manifest import read_manifest
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.folder import LocalFiles
from rl_prep.sources.places.splits import select_split

TRAIN = [f"data/train-0000{number}-of-00004.parquet" for number in range(4)]
TOKEN = "hf_" + "s3cret" * 6
through_xet = pytest.mark.parametrize("commit", ["xet"], indirect=True)
both_ways = pytest.mark.parametrize("commit", ["http", "xet"], indirect=True)


@pytest.fixture
def commit(hub, tmp_path, request):
    """Episodes 0, 4 and 5 each span two files."""
    hub.xet = getattr(request, "param", None) == "xet"
    rows = gamengen_rows(make_episodes())
    for name, span in zip(TRAIN, [slice(4), slice(4, 14), slice(14, 20), slice(20, None)], strict=True):
        save_table(tmp_path / "repo" / name, rows[span])
    save_table(tmp_path / "repo/data/test-00000-of-00001.parquet", rows[:2])
    (tmp_path / "repo/README.md").write_text("---\nlicense: mit\n---\n# Episodes\n")
    return hub.publish("lab/set", tmp_path / "repo")


def check(store):
    oracle.check(everything(store, Windows(context=4)), oracle.windows(make_episodes(), "first", 4))


def test_one_split_is_downloaded_and_the_commit_recorded(hub, commit, tmp_path):
    check(store := fetch("lab/set", tmp_path / "store"))
    assert hub.downloads == ["README.md", *TRAIN]
    assert json.loads((store / "manifest.json").read_text())["source"]["commit"] == commit
    assert len(EpisodeDataset(fetch("lab/set", tmp_path / "test", split="test"))) == 2


def test_a_few_episodes_need_only_the_first_files(hub, commit, tmp_path):
    store = fetch("lab/set", tmp_path / "store", max_episodes=1)
    oracle.check(everything(store, Windows(context=1)), oracle.windows(make_episodes()[:1], "first", 1))
    assert hub.downloads == ["README.md", *TRAIN[:3]]


@pytest.mark.parametrize(
    ("address", "rows"),
    [
        ("https://huggingface.co/datasets/lab/set", 27),
        ("huggingface.co/datasets/lab/set/", 27),
        ("https://hf.co/datasets/lab/set/tree/main/data?x=1#top", 27),
        ("https://huggingface.co/datasets/lab/set/viewer/default/test?row=1", 2),
        (f"https://huggingface.co/datasets/lab/set/blob/main/{TRAIN[0]}", 4),
        ("https://huggingface.co/datasets/lab/set/tree/refs%2Fconvert%2Fparquet", 3),
        ("hf://datasets/lab/set@refs/convert/parquet", 3),
    ],
)
def test_addresses(address, rows, hub, commit, tmp_path):
    save_table(tmp_path / "converted/default/train/0000.parquet", gamengen_rows(make_episodes([3])))
    hub.publish("lab/set", tmp_path / "converted", "refs/convert/parquet")
    assert len(EpisodeDataset(fetch(address, tmp_path / "store"))) == rows


def test_a_path_wins_over_an_id(hub, commit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "lab/set", make_episodes([2]))
    assert len(EpisodeDataset(fetch("lab/set", "store"))) == 3
    assert not hub.requests


CARD = """---
configs:
- config_name: pong
  data_files:
  - split: train
    path: pong/train-*
  - split: held
    path: [pong/other/*.parquet]
- config_name: breakout
  data_dir: breakout
---
"""


@pytest.mark.parametrize(
    ("names", "card", "asks"),
    [
        (
            ["pong/train-1", "pong/other/a", "breakout/train", "breakout/test"],
            CARD,
            [("pong", "train"), ("pong", "held"), ("breakout", "test")],
        ),
        (
            ["data/train-00000-of-00001", "data/hard-00000-of-00002", "data/hard-00001-of-00002"],
            "",
            [(None, "train"), (None, "hard")],
        ),
        (["train/a", "train/b", "val/a", "eval_eps/a"], "", [(None, "train"), (None, "validation"), (None, "test")]),
        (["my-train.1", "my_dev", "contest-test"], "", [(None, "train"), (None, "validation"), (None, "test")]),
        (["data/train-00000-of-00001", "train_backup"], "", [(None, "train")]),
        (["train/test_1", "train_2", "test/train_1"], "", [(None, "train"), (None, "test")]),
        (["episode_1", "deep/latest"], "", [(None, "train")]),
    ],
)
def test_splits_agree_with_datasets(names, card, asks, tmp_path):
    import datasets

    for name in names:
        save_table(tmp_path / f"repo/{name}.parquet", {"state": [1.0]})
    (tmp_path / "repo/README.md").write_text(card)
    for config, split in asks:
        theirs = datasets.load_dataset_builder(
            str(tmp_path / "repo"), config, cache_dir=tmp_path / "cache"
        ).config.data_files[split]
        ours = select_split(
            LocalFiles(tmp_path / "repo", None),
            [f"{name}.parquet" for name in names],
            FetchOptions(config=config, split=split),
        )
        assert sorted(ours) == sorted(Path(file).relative_to(tmp_path / "repo").as_posix() for file in theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lab/nothing"], "lab/nothing was not found"),
        (["lab/set", "--revision", "v9"], "no revision 'v9'"),
        (["lab/set", "--split", "dev"], "--split one of: test, train"),
        (["lab/set", "--config", "pong"], "no configuration 'pong'"),
        (["lab/set", "--subdir", "nowhere"], "--subdir one of: data"),
        (["lab/set", "--episodes", "77"], "no episode 77"),
        ([f"https://huggingface.co/lab/model?token={TOKEN}"], "not a data set on the Hub"),
        (["./no/such/folder"], "neither a file or folder"),
    ],
)
def test_refusals(arguments, message, hub, commit, tmp_path):
    output = run("fetch", *arguments, "-o", tmp_path / "store", code=1).output
    assert message in output and "s3cret" not in output
    assert not hub.waits and not (tmp_path / "store/manifest.json").exists()


def test_a_gated_set_needs_the_token_which_is_never_shown(hub, commit, tmp_path, monkeypatch):
    hub.tokens["lab/set"] = TOKEN
    assert "is gated" in run("fetch", "lab/set", "-o", tmp_path / "store", code=1).output
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fail("GET .*train-00001", 500, times=5)
    output = (
        run("fetch", "lab/set", "-o", tmp_path / "store", code=1).output
        + run("fetch", "lab/set", "-o", tmp_path / "store").output
    )
    assert "s3cret" not in output
    assert not any(b"s3cret" in data for data in contents(tmp_path / "store").values())


@pytest.mark.parametrize(
    ("request_", "fault"),
    [
        *(
            (request, status)
            for request in ("/revision/", "/tree/", "HEAD .*train", "GET .*train")
            for status in (429, 503)
        ),
        ("GET .*train", 500),
        ("GET .*train", "cut"),
        ("GET .*train", "corrupt"),
        ("GET .*README", "corrupt"),
        *((request, fault) for request in ("/revision/", "/tree/", "GET .*train") for fault in ("hang", "drop")),
    ],
)
def test_passing_faults_are_outlasted(request_, fault, hub, commit, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5 if fault == "hang" else 10)
    hub.fail(request_, fault, times=2)
    check(fetch("lab/set", tmp_path / "store"))
    assert hub.faults[0][2] == 0


def test_retries_are_bounded_and_back_off(hub, commit, tmp_path):
    hub.fail("/revision/", 429)
    hub.fail("/revision/", "drop", times=99)
    with pytest.raises(RlPrepError, match="Check the network"):
        fetch("lab/set", tmp_path / "store")
    assert hub.waits == [7, 1, 2, 4]


def test_finished_downloads_are_kept_and_wrong_bytes_are_not(hub, commit, tmp_path):
    hub.fail("GET .*train-00003", "corrupt", times=5)
    with pytest.raises(RlPrepError, match="wrong checksum"):
        fetch("lab/set", tmp_path / "store")
    assert not list((tmp_path / "hub-cache").rglob("train-00003*"))
    hub.requests.clear()
    check(fetch("lab/set", tmp_path / "store"))
    assert hub.downloads == TRAIN[3:]


def test_a_corrupt_cached_file_is_fetched_again(hub, commit, tmp_path, said):
    fetch("lab/set", tmp_path / "first")
    blob = next((tmp_path / "hub-cache").rglob("train-00001*")).resolve()
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[::-1])
    hub.requests.clear()
    assert contents(fetch("lab/set", tmp_path / "second")) == contents(tmp_path / "first")
    assert hub.downloads == TRAIN[1:2] and "is corrupt" in said()


@pytest.mark.parametrize("how", ["variable", "outage"])
@pytest.mark.parametrize("warmed_by", ["fetch", "the client"])
def test_a_warm_cache_serves_offline_and_says_so(how, warmed_by, hub, commit, tmp_path, monkeypatch, said):
    fetch("lab/set", tmp_path / "first") if warmed_by == "fetch" else snapshot_download("lab/set", repo_type="dataset")
    hub.fail(".", 503, times=99)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "variable")
    check(fetch("lab/set", tmp_path / "second"))
    assert f"Offline: using the cached lab/set at commit {commit[:12]}" in said()
    if warmed_by == "fetch":
        with pytest.raises(RlPrepError, match="Offline, and the cache has no sound copy"):
            fetch("lab/set", tmp_path / "third", split="test")


@both_ways
def test_a_snapshot_folder_with_the_caches_links_is_a_local_source(hub, commit, tmp_path):
    check(fetch(snapshot_download("lab/set", repo_type="dataset"), tmp_path / "store"))


@both_ways
def test_a_new_commit_is_noticed(hub, commit, tmp_path):
    fetch("lab/set", tmp_path / "store")
    (tmp_path / "repo" / TRAIN[3]).unlink()
    hub.publish("lab/set", tmp_path / "repo")
    with refused(RlPrepError, match="--overwrite"):
        fetch("lab/set", tmp_path / "store")


@through_xet
@pytest.mark.parametrize(
    ("request_", "fault"), [("chunks", "corrupt"), ("chunks", "cut"), ("v1/recon", 404), ("chunks", 503)]
)
def test_passing_faults_of_xet_are_outlasted(request_, fault, hub, commit, tmp_path):
    hub.fail(f"/xet/{request_}", fault, times=4)
    check(fetch("lab/set", tmp_path / "store"))
    assert hub.faults[0][2] == 0 and hub.downloads == ["README.md"]


@through_xet
@pytest.mark.parametrize(("request_", "status"), [("v1/recon", 403), ("chunks", 403), ("chunks", 404), ("chunks", 503)])
def test_a_lasting_fault_of_xet_is_one_line_without_the_signed_url(request_, status, hub, commit, tmp_path):
    hub.fail(f"/xet/{request_}", status, times=9999)
    with pytest.raises(RlPrepError, match="Xet store, 5 tries") as caught:
        fetch(f"lab/set/{TRAIN[0]}", tmp_path / "store")
    assert "s3cret" not in str(caught.value) and "\n" not in str(caught.value)
    assert caught.value.__context__ is None and hub.waits == [0.5, 1, 2, 4]


@through_xet
def test_ctrl_c_stops_a_download_that_would_not_end(hub, commit, tmp_path):
    hub.fail("/xet/chunks", "hang", times=9999)
    code = "import signal, rl_prep.cli.app as app; signal.signal(signal.SIGINT, signal.default_int_handler); app.main()"
    command = [sys.executable, "-c", code, "fetch", "lab/set", "-o", tmp_path / "store"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert hub.hanging.wait(60)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=15)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in output and "Trying again" not in output


@both_ways
def test_a_masked_listing_is_neither_kept_nor_believed(hub, commit, tmp_path, monkeypatch):
    hub.tokens["lab/set"] = TOKEN
    with pytest.raises(RlPrepError, match="is gated"):
        fetch("lab/set", tmp_path / "store")
    saved = tmp_path / "hub-cache/datasets--lab--set/rl-prep"
    assert not saved.exists()
    saved.mkdir(parents=True)
    (saved / commit).write_text(json.dumps({"commit": commit, "files": {name: [9, "*" * 64] for name in TRAIN}}))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    check(fetch("lab/set", tmp_path / "store"))


def test_a_listing_of_release_1_serves_offline(hub, commit, tmp_path, monkeypatch):
    for name in TRAIN:
        hf_hub_download("lab/set", name, repo_type="dataset", revision=commit)
    files = {name: [len(data), hub.oid(name, data)] for name, data in hub.repos["lab/set"]["main"][1].items()}
    (saved := tmp_path / "hub-cache/datasets--lab--set/rl-prep").mkdir()
    (saved / "main").write_text(json.dumps({"commit": commit, "files": files}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    check(fetch("lab/set", tmp_path / "store", subdir="data"))


@pytest.mark.parametrize("request_", ["/revision/", "/tree/"])
def test_the_rate_limit_is_waited_out(request_, hub, commit, tmp_path, said):
    hub.fail(request_, "limit")
    check(fetch("lab/set", tmp_path / "store"))
    assert hub.waits == [201]
    assert "rate limit). Trying again in 201 s" in said() and "HF_TOKEN" in said()


def test_a_folder_is_listed_alone_and_once_and_serves_offline(hub, tmp_path, monkeypatch):
    write_lerobot(tmp_path / "repo/arms/left", make_episodes([4]), "v2.1", codec=None)
    write_npz(tmp_path / "repo/other", make_episodes())
    commit = hub.publish("lab/set", tmp_path / "repo")
    hub.publish("lab/set", tmp_path / "repo", "v2.1")
    first = fetch("lab/set", tmp_path / "first", subdir="arms/left")
    two_pages = [f"GET /api/datasets/lab/set/tree/{commit}/arms/left"] * 2
    assert [request for request in hub.requests if "/tree/" in request] == two_pages
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(fetch("lab/set", tmp_path / "second", subdir="arms/left")) == contents(first)
    with pytest.raises(RlPrepError, match="not in the cache"):
        fetch("lab/set", tmp_path / "third")


@both_ways
def test_git_objects_may_have_sha256_ids(hub, commit, tmp_path):
    hub.git_hash = "sha256"
    assert len(hub.publish("lab/set", tmp_path / "repo")) == 64
    check(fetch("lab/set", tmp_path / "store"))


def test_the_revision_has_its_ref_so_that_pruning_spares_it(hub, commit, tmp_path):
    fetch("lab/set", tmp_path / "store")
    cache = scan_cache_dir(tmp_path / "hub-cache")
    assert [(each.commit_hash, each.refs) for repo in cache.repos for each in repo.revisions] == [(commit, {"main"})]
    assert not cache.warnings


def test_a_flag_in_a_later_file_counts_for_a_few_episodes(hub, tmp_path):
    for number, name in enumerate(TRAIN):
        flag = {"terminated": [False, True]} if number else {}
        save_table(tmp_path / "repo" / name, {"episode": [number] * 2, "step": [0, 1], "obs": [0.5, 0.5], **flag})
    hub.publish("lab/set", tmp_path / "repo")
    batch = everything(fetch("lab/set", tmp_path / "store", max_episodes=2), Windows(0, keep="terminated"))
    assert batch["terminated"].flatten().tolist() == [False, False, False, True] and TRAIN[-1] not in hub.downloads


def test_our_own_shards_are_downloaded_as_they_are(hub, store, tmp_path):
    compact = shard(data := build(store, tmp_path / "set", Windows(1)), tmp_path / "compact", compact=True)
    hub.publish("lab/shards", compact)
    run("verify", copy := fetch("lab/shards", tmp_path / "copy"))
    assert read_manifest(copy) == read_manifest(compact)
    hub.publish("lab/set", data)
    with pytest.raises(RlPrepError, match="uploaded without its store"):
        fetch("lab/set", tmp_path / "other")
