"""`push` and `shard -o URL`."""

import io
import subprocess
import sys

import numpy as np
import pytest
import yaml
from episodes import as_lists, assert_same, contents, everything, make_episodes, run
from PIL import Image
from writers import write_lerobot, write_npz

from rl_prep import Loader, RlPrepError, Windows, Writer, build, fetch, merge, push, shard, verify
from rl_prep.disk.manifest import UPLOAD
from rl_prep.jobs import upload

HUB = "hf://datasets/lab/set"


class Target:
    """The same few things for a bucket and for the Hub."""

    def __init__(self, url, buckets, hub):
        self.url, self.on_hub, self._buckets, self._hub = url, url.startswith("hf"), buckets, hub
        self.requests = (hub if self.on_hub else buckets).requests

    @property
    def files(self):
        if not self.on_hub:
            return self._buckets.files("x")
        return {name[2:]: data for name, data in self._hub.files("lab/set").items() if name.startswith("x/")}

    def plant(self, name, data):
        if self.on_hub:
            self._hub.commit("lab/set", (self._hub.files("lab/set") if self._hub.repos else {}) | {f"x/{name}": data})
        else:
            self._buckets.objects[f"x/{name}"] = data
            self._buckets.metadata.pop(f"x/{name}", None)

    def fail_after(self, uploads):
        server, pattern = (self._hub, "POST .*/preupload/") if self.on_hub else (self._buckets, "PUT")
        server.faults[:] = [[pattern, None, uploads], [pattern, 403, 10**6]] if uploads else []
        self.requests.clear()

    @property
    def uploads(self):
        return sum("/preupload/" in request or request.startswith("PUT x/") for request in self.requests)


@pytest.fixture(params=["s3://lab/x", "gs://lab/x", "az://lab/x", f"{HUB}/x"], ids=lambda url: url[:2])
def target(request, buckets, hub):
    return Target(request.param, buckets, hub)


@pytest.fixture(scope="module")
def shards(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return [shard(store, folder / size, compact=True, shard_size=size) for size in ("5kB", "20kB")]


def test_a_push_resumes_and_the_manifest_comes_last(target, shards):
    target.fail_after(8)
    with pytest.raises(RlPrepError, match="may not write"):
        push(shards[0], target.url)
    assert "manifest.json" not in target.files and "unfinished" in run("inspect", target.url, code=1).output
    with pytest.raises(RlPrepError, match="unfinished work from another"):
        push(shards[1], target.url)
    target.fail_after(0)
    push(shards[0], target.url)
    assert target.files == contents(shards[0])
    assert target.uploads == len(target.files) - 7 + 2 * target.on_hub  # and the card with its picture
    target.fail_after(0)
    assert "Nothing to do" in run("push", shards[0], target.url).output and not target.uploads


def test_overwriting_leaves_what_rl_prep_did_not_write(target, shards, store):
    mine = {"notes.txt": b"mine", "frames/0/notes.txt": b"mine too"}
    for name, data in mine.items():
        target.plant(name, data)
    push(shards[0], target.url)
    with pytest.raises(RlPrepError, match="made from another input"):
        push(shards[1], target.url)
    with pytest.raises(RlPrepError, match="another kind of folder"):
        push(store, target.url, overwrite=True)
    target.fail_after(2)
    with pytest.raises(RlPrepError):
        push(shards[1], target.url, overwrite=True)
    assert "manifest.json" not in target.files
    target.fail_after(0)
    push(shards[1], target.url)
    assert target.files == contents(shards[1]) | mine


@pytest.mark.parametrize("name", ["manifest.json", "episodes.npy", "frames/0/shard-00000.pt"])
def test_a_file_in_the_way_stops_it_before_anything_is_written(name, target, shards, store):
    target.plant(name, b"mine")
    for write in (
        lambda: push(shards[0], target.url, overwrite=True),
        lambda: shard(store, target.url, compact=True, overwrite=True),
    ):
        with pytest.raises(RlPrepError, match="did not write"):
            write()
    assert target.files == {name: b"mine"}


def test_so_does_one_that_turns_up_between_two_runs(target, shards):
    target.fail_after(2)
    with pytest.raises(RlPrepError):
        push(shards[0], target.url)
    target.plant("origins.npy", mine := bytes((shards[0] / "origins.npy").stat().st_size))
    target.fail_after(0)
    with pytest.raises(RlPrepError, match="did not write"):
        push(shards[0], target.url)
    assert target.files["origins.npy"] == mine


def test_a_damaged_folder_is_not_published(buckets, store, tmp_path):
    frames = next(shard(store, tmp_path / "raw", compact=True).rglob("*.pt"))
    frames.write_bytes(bytes(frames.stat().st_size))
    assert "hash differs" in " ".join(run("push", tmp_path / "raw", "s3://lab/x", code=1).output.split())
    assert "x/manifest.json" not in buckets.objects


@pytest.mark.parametrize("options", [{}, {"compact": True}, {"compact": True, "codec": "jpeg"}], ids=str)
def test_shard_uploads_the_same_bytes_and_resumes(options, target, store, tmp_path):
    options = options | {"shard_size": "5kB", "batch_size": 2, "workers": 1}
    here = contents(shard(store, tmp_path / "here", **options))
    target.fail_after(6)
    with pytest.raises(RlPrepError, match="may not write"):
        shard(store, target.url, **options)
    target.fail_after(0)
    assert shard(store, target.url, **options) == target.url and target.files == here
    assert target.uploads - 2 * target.on_hub <= len(here) - 3 and not contents(tmp_path / "cache")
    target.fail_after(0)
    shard(store, target.url, **options)
    assert not target.uploads


def test_a_killed_shard_goes_on(buckets, store, tmp_path):
    words = ["shard", str(store), "--batch-size", "1", "--shard-size", "1", "-o"]
    process = subprocess.Popen([sys.executable, "-m", "rl_prep", *words, "s3://lab/x"])
    buckets.on_request = lambda request: request == "PUT x/train/shard-00020.pt" and process.kill()
    assert process.wait(200) == -9 and UPLOAD in buckets.files("x")
    buckets.on_request = lambda request: None
    assert "keeping" in run(*words, "s3://lab/x").output
    run(*words, tmp_path / "here")
    assert buckets.files("x") == contents(tmp_path / "here")


def add(path, episodes):
    with Writer(path) as writer:
        for value in episodes:
            writer.add({"state": np.full((4, 2), value, np.float32), "action": [0, 1, 2], "task": f"task {value}"})
    return path


def test_a_recording_is_pushed_again_as_it_grows(target, tmp_path):
    push(store := add(tmp_path / "store", [1, 2]), target.url)
    loader = Loader(target.url)
    push(add(store, [3]), target.url)
    assert_same(everything(target.url), everything(store))
    assert loader.refresh() == (not target.on_hub)
    copy = fetch(target.url, tmp_path / "copy")
    assert contents(copy) == contents(store)
    with pytest.raises(RlPrepError, match="made from another input"):
        push(add(tmp_path / "other", [1, 2, 4, 5]), target.url)
    with pytest.raises(RlPrepError, match="other recorded episodes"):
        fetch(target.url, add(copy, [9]), overwrite=True)


def test_a_download_with_its_stores_is_like_any_other_folder(buckets, store, tmp_path):
    others = [fetch(write_npz(tmp_path / f"source{n}", make_episodes((n, n))), tmp_path / f"store{n}") for n in (5, 7)]
    merged = merge([store, others[0]], tmp_path / "merged")
    copy = fetch(push(merged, "s3://lab/x"), tmp_path / "far/away/copy")
    assert_same(
        everything(merge([copy, others[1]], tmp_path / "all")),
        everything(merge([merged, others[1]], tmp_path / "same")),
    )
    data = fetch(push(build(store, tmp_path / "a/set", Windows(1)), "s3://lab/y"), tmp_path / "b/set")
    with pytest.raises(RlPrepError, match="a store of its own"):
        build(store, data, Windows(2), overwrite=True)
    with pytest.raises(RlPrepError, match="as it is"):
        fetch("s3://lab/y", tmp_path / "c", max_episodes=1)
    assert verify(data) and contents(fetch(push(data, "s3://lab/z"), tmp_path / "d")) == contents(data)


@pytest.mark.parametrize("xet", [True, False], ids=["xet", "lfs"])
def test_a_new_repository_is_private_and_has_a_card(xet, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", not xet)
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "s" * 30)
    (write_lerobot(tmp_path / "repo", make_episodes()) / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n")
    hub.publish("lab/source", tmp_path / "repo")
    data = build(fetch("lab/source", tmp_path / "store"), tmp_path / "set", Windows(2), val=0.3)
    assert "private" in run("push", data, HUB).output and hub.private == {"lab/set"}
    assert ("PUT /lfs" in hub.requests) != xet
    files = hub.files("lab/set")
    _, header, card = files["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(header)["license"] == "cc-by-4.0" and "datasets/lab/source" in card
    assert "| `pixel_values` | float32 | [B, 3, 3, 64, 128] |" in card and "(rl-prep-preview.png)" in card
    assert Image.open(io.BytesIO(files["rl-prep-preview.png"])).width > 300
    exec(card.split("```python")[1].split("```")[0], names := {})
    assert as_lists([names["batch"]]) == as_lists(Loader(data))[-1:]
    assert not any(token.encode() in data or str(tmp_path).encode() in data for data in files.values())
    push(data, "hf://datasets/lab/open", public=True)
    assert hub.private == {"lab/set"}


def test_a_card_is_kept_up_to_date_until_someone_edits_it(hub, store, tmp_path):
    for context, is_edited in ((1, False), (2, False), (3, True)):
        if is_edited:
            hub.commit("lab/set", hub.files("lab/set") | {"README.md": b"Mine. " + hub.files("lab/set")["README.md"]})
        shard(store, HUB, context=context, overwrite=True)
        assert f"[B, {min(context, 2) + 1}, 3, 16, 32]" in hub.files("lab/set")["README.md"].decode()


def test_the_picture_follows_the_frames_although_the_card_stays_the_same(hub, store):
    pictures = []
    for seed in (0, 1):
        shard(store, HUB, context=1, seed=seed, overwrite=True)
        pictures.append(hub.files("lab/set")["rl-prep-preview.png"])
    assert pictures[0] != pictures[1]


def test_files_are_committed_in_batches_and_an_answer_may_be_lost(hub, shards, monkeypatch):
    monkeypatch.setattr(upload, "COMMIT_FILES", 8)
    push(shards[0], HUB)
    assert max(map(len, hub.commits)) == 8 and len(hub.commits) < 8
    assert [name for commit in hub.commits for _, name in commit][-2:] == ["manifest.json", UPLOAD]
    for _ in range(10):
        hub.fail("POST .*/commit/", "lose answer")
        hub.fail("POST .*/commit/", None)
    push(shards[1], HUB, overwrite=True)
    assert contents(shards[1]).items() <= hub.files("lab/set").items() and UPLOAD not in hub.files("lab/set")


def test_bad_targets(hub, buckets, store):
    hub.may_write = False
    for words, problem in [
        (["lab/set"], "must be an address"),
        (["s3://lab/x", "--public"], "is for the Hub"),
        (["s3://other/x"], "does not exist"),
        ([HUB], "hf auth login"),
    ]:
        assert problem in " ".join(run("push", store, *words, code=1).output.split())
    assert "own input" in run("shard", push(store, "s3://lab/x"), "-o", "s3://lab/x", "--overwrite", code=1).output
