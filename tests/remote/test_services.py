"""Faults of buckets, web servers and the Hub, and how credentials are found."""

import pickle
import subprocess
import sys
from datetime import timedelta
from urllib.request import Request, urlopen

import pytest
from bucket_server import SECRET
from episodes import as_lists, assert_same, contents, everything, make_episodes, run
from writers import write_lerobot

from rl_prep import EpisodeDataset, Loader, RlPrepError, Windows, build, fetch, push, shard, verify


@pytest.fixture(scope="module")
def folders(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("services")
    return {
        "raw": shard(store, folder / "raw", compact=True, context=1),
        "jpeg": shard(store, folder / "jpeg", compact=True, context=1, codec="jpeg"),
        "ready": shard(store, folder / "ready", context=1),
        "video": fetch(write_lerobot(folder / "source", make_episodes()), folder / "video"),
    }


BULK = r"shard-|\.mp4$"


def largest(files):
    return max(files, key=lambda name: len(files[name]) * (not name.endswith(".json")))


@pytest.mark.parametrize("kind", ["raw", "jpeg", "ready", "video"])
@pytest.mark.parametrize("change", ["flipped", "short", "gone", "ranges ignored"])
def test_a_file_that_changes_under_a_run_is_an_error(kind, change, folders, buckets):
    push(folders[kind], "s3://lab/x")
    loader = Loader("s3://lab/x")
    data = buckets.objects[key := f"x/{largest(buckets.files('x'))}"]
    if change == "ranges ignored":
        buckets.fail(f"GET {key}", "whole", 10**6)
    elif change == "gone":
        del buckets.objects[key]
    else:
        buckets.objects[key] = data[:-1] if change == "short" else bytes(byte ^ 1 for byte in data)
    with pytest.raises(RlPrepError, match="range of bytes" if change == "ranges ignored" else "was changed, cut short"):
        list(loader)


@pytest.mark.parametrize(("fault", "problem"), [("whole", "range of bytes"), ("short", "was changed, cut short")])
def test_so_is_a_wrong_answer_of_the_hub(fault, problem, folders, hub):
    hub.publish("lab/set", folders["jpeg"])
    hub.fail("GET .*shard-", fault, 10**6)
    with pytest.raises(RlPrepError, match=problem):
        list(Loader("hf://datasets/lab/set"))


def test_damage_from_before_opening_is_found_as_on_a_disk(folders, buckets, tmp_path):
    push(folders["raw"], "s3://lab/x")
    whole = dict(buckets.objects)
    frames, column = f"x/{largest(buckets.files('x'))}", "x/columns/000-00000.npy"
    for key, data, problem in [
        (frames, whole[frames][:-1], "cut short"),
        (column, whole[column][:-1] + b"\7", "hash differs"),
    ]:
        buckets.objects = whole | {key: data}
        with pytest.raises(RlPrepError, match=problem):
            Loader("s3://lab/x")
    buckets.objects = whole | {frames: bytes(len(whole[frames]))}
    for command in (["verify"], ["shard", "--compact", "-o", tmp_path / "a"], ["fetch", "-o", tmp_path / "b"]):
        assert "hash differs" in " ".join(run(*command, "s3://lab/x", code=1).output.split())
    push(folders["raw"], "s3://lab/x", overwrite=True)
    assert buckets.objects == whole


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "cut", "hang"])
def test_passing_faults_are_retried(fault, folders, buckets, monkeypatch):
    monkeypatch.setattr("rl_prep.remote.bucket.SILENCE", timedelta(seconds=0.5))
    buckets.publish(folders["jpeg"], "x")
    buckets.fail("GET x/manifest", fault, 1 if fault == "hang" else 2)
    buckets.fail(f"GET .*({BULK})", fault, 1 if fault == "hang" else 2)
    assert_same(everything("s3://lab/x"), everything(folders["jpeg"]))
    assert not any(times for *_, times in buckets.faults)


@pytest.mark.parametrize(
    ("status", "said", "tries"), [(503, "HTTP 503", 11), (403, "may not read", 1), (401, "may not", 1)]
)
def test_retries_have_a_limit_and_no_message_has_a_secret(status, said, tries, folders, buckets):
    buckets.publish(folders["jpeg"], "x")
    buckets.fail("GET x/manifest", status, 100)
    output = run("inspect", "s3://lab/x", code=1).output
    assert said in " ".join(output.split()) and len(buckets.requests) == tries
    assert SECRET not in output and "Signature" not in output


def test_a_failed_download_is_not_taken_for_a_damaged_video(folders, buckets):
    buckets.publish(folders["video"], "x")
    data = EpisodeDataset("s3://lab/x", dtype="uint8")
    buckets.fail(r"GET .*\.mp4", 500, 10**6)
    with pytest.raises(RlPrepError, match="HTTP 500"):
        data[:]
    buckets.faults.clear()
    assert_same(data[:], everything(folders["video"]))


def test_a_web_server_needs_neither_listing_nor_etags(folders, buckets, tmp_path):
    buckets.publish(folders["video"], "a b/100%")
    buckets.fail("", "no etag", 10**6)
    assert_same(everything(url := f"{buckets.url}/lab/a%20b/100%25"), everything(folders["video"]))
    assert contents(fetch(url, tmp_path / "copy")) == contents(folders["video"])
    assert buckets.logins == {None} and not any(request.startswith("LIST") for request in buckets.requests)
    assert "web server" in run("push", folders["raw"], url, code=1).output


def test_a_bucket_of_many_files_is_listed_or_else_asked_for_each(store, buckets, tmp_path):
    many = shard(store, tmp_path / "many", batch_size=1, shard_size=1, context=0)
    push(many, "s3://lab/x")
    for may_list in (True, False):
        buckets.requests.clear()
        buckets.fail("LIST", 403, 0 if may_list else 1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rl_prep.remote.bucket.IN_FLIGHT", 4)
            assert as_lists(Loader("s3://lab/x")) == as_lists(Loader(many))
        assert any(request.startswith("HEAD") for request in buckets.requests) != may_list


def test_keys_come_from_a_profile_and_a_public_bucket_needs_none(folders, buckets, tmp_path, monkeypatch):
    buckets.publish(folders["raw"], "x")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    verify("s3://lab/x")
    assert buckets.logins == {None}
    (tmp_path / "config").write_text(
        "[profile lab]\nregion = eu-north-1\naws_access_key_id = MINE\naws_secret_access_key = x\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    buckets.logins.clear()
    verify("s3://lab/x")
    assert all("Credential=MINE/" in login and "/eu-north-1/" in login for login in buckets.logins)
    monkeypatch.setenv("AWS_PROFILE", "other")
    assert "ProfileNotFound" in run("verify", "s3://lab/x", code=1).output


def test_a_run_stays_at_its_commit_and_renews_a_signature(folders, hub):
    hub.signature = "first"
    push(folders["jpeg"], "hf://datasets/lab/set")
    data = EpisodeDataset("hf://datasets/lab/set", dtype="uint8")
    assert_same(data[:2], EpisodeDataset(folders["jpeg"], dtype="uint8")[:2])
    push(folders["raw"], "hf://datasets/lab/set", overwrite=True)
    hub.signature = "second"
    hub.requests.clear()
    for own in (data, pickle.loads(pickle.dumps(data))):
        assert_same(own[:], everything(folders["jpeg"]))
    assert not [
        request
        for request in hub.requests
        if request.startswith("GET") and "/resolve/" in request and "shard" in request
    ]
    assert_same(everything("hf://datasets/lab/set"), everything(folders["raw"]))


WORKERS = """
import sys, torch, rl_prep
here, there = (rl_prep.EpisodeDataset(path, disk_cache="1MB") for path in sys.argv[1:])
there[0]
for context in ("fork", "spawn"):
    batches = torch.utils.data.DataLoader(there, 5, num_workers=1, multiprocessing_context=context, timeout=100)
    print(torch.equal(torch.cat([batch["pixel_values"] for batch in batches]), here[:]["pixel_values"]))
"""


def test_workers_of_a_dataloader_read_after_their_parent_has(folders, buckets):
    buckets.publish(folders["video"], "x")
    command = [sys.executable, "-c", WORKERS, folders["video"], "s3://lab/x"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.stdout.split() == ["True", "True"], result.stderr


def test_with_an_s3_server_that_is_not_ours(store, buckets, tmp_path, monkeypatch):
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url := "http://{}:{}".format(*server.get_host_and_port()))
        assert "does not exist" in run("push", store, "s3://lab/x", code=1).output
        urlopen(Request(f"{url}/lab", method="PUT")).close()
        data = build(store, tmp_path / "set", Windows(2))
        push(data, "s3://lab/a b/é+")
        shard("s3://lab/a b/é+", "s3://lab/large", resize=200, batch_size=4)  # in several parts
        assert as_lists(Loader("s3://lab/a b/é+")) == as_lists(Loader(data))
        here = shard(data, tmp_path / "large", resize=200, batch_size=4)
        assert contents(fetch("s3://lab/large", tmp_path / "copy")) == contents(here)
    finally:
        server.stop()
