"""Output folders: overwriting, killing, a full disk, and two writers."""

import json
import os
import re
import resource
import shutil
import signal
import threading
from contextlib import suppress
from itertools import count

import pytest
from episodes import contents, everything, make_episodes, run
from writers import write_npz

from rl_prep import EpisodeDataset, RlPrepError, Windows, build, fetch, shard
from rl_prep.disk import workspace
from rl_prep.jobs import job

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

OTHERWISE = {  # options that give each command other files
    "fetch": ["--max-episodes", 1],
    "derive": ["--batch-size", 1, "--dtype", "float16"],
    "build-critic": ["--val", 0.4],
    "shard": ["--val", 0.4, "--resize", 12],
    "export": ["--episodes", 1, "--codec", "png"],
}


@pytest.fixture
def source(tmp_path):
    return write_npz(tmp_path / "source", make_episodes((3, 20, 2)))


@pytest.fixture(params=["fetch", "build", "derive", "compact", "ready-made", "export"])
def command(request, source, tmp_path):
    store = fetch(source, tmp_path / "input")
    (tmp_path / "mean.py").write_text("def mean(batch):\n    return batch['pixel_values'].mean((1, 2, 3))\n")
    return {
        "derive": ["derive", store, "--name", "z", "--function", f"{tmp_path}/mean.py:mean", "--batch-size", 3],
        "fetch": ["fetch", source, "--workers", 1],
        "build": ["build-critic", store],
        "export": ["export", store, "--format", "lerobot", "--fps", 10, "--workers", 1],
        "compact": ["shard", store, "--compact", "--shard-size", "16kB", "--workers", 1],
        "ready-made": ["shard", store, "--resize", 8, "--batch-size", 8, "--shard-size", "70kB", "--workers", 1],
    }[request.param]


def in_child(prepare, *arguments, code=0):
    """Run a command in a forked process, and give its exit status."""
    if (child := os.fork()) == 0:
        try:
            prepare()
            run(*arguments, code=code)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def before_each_change(patch, act):
    """Call `act` just before each rename or removal."""

    def wrap(real):
        def wrapped(*arguments, **options):
            act()
            return real(*arguments, **options)

        return wrapped

    for name in ("replace", "unlink", "rmdir"):
        patch.setattr(os, name, wrap(getattr(os, name)))


def signal_at(moment, number):
    """Send this process a signal just before its nth change to the file system."""
    calls = count()
    before_each_change(pytest.MonkeyPatch(), lambda: next(calls) == moment and os.kill(os.getpid(), number))


def moments(out, *arguments):
    """Run a command, and give each different state of `out` that a kill on the way would have left."""
    states, lock = {}, threading.Lock()

    def look():
        with lock, suppress(FileNotFoundError):  # another thread has just renamed a file
            state = contents(out)
            states.setdefault(frozenset(item for item in state.items() if not item[0].endswith(".tmp")), state)

    with pytest.MonkeyPatch.context() as patch:
        before_each_change(patch, look)
        run(*arguments)
    return list(states.values())


def finished_files(out):
    """The inode and time of each output file that has its receipt."""
    work = out / ".rl-prep-unfinished"
    names = [name for receipt in work.glob("receipts/[!.]*") for name in json.loads(receipt.read_text())["files"]]
    return {
        name: stamp(work / "files" / name)
        for name in names
        if (work / "files" / name).exists() and "scratch" not in name
    }


def listed(files):
    """An export's card comes last, and is there to be edited."""
    return {name: data for name, data in files.items() if not re.search(r"\.rl-prep-|README|\.tmp$", name)}


def stamp(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


@pytest.mark.parametrize("replacing", [False, True])
def test_after_a_kill_at_any_moment_the_same_command_finishes(replacing, command, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it only matters when the power fails
    run(*command, "-o", tmp_path / "clean")
    clean, out = contents(tmp_path / "clean"), tmp_path / "out"
    if replacing:
        run(*command, *OTHERWISE[command[0]], "-o", out)
    old, arguments = contents(out), [*command, "-o", out, *["--overwrite"] * replacing]
    states = moments(out, *arguments)
    assert len(states) > 8 and old != clean
    for state in states:
        shutil.rmtree(out)
        (out / ".rl-prep-unfinished").mkdir(parents=True)
        for name, data in state.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(data)
        kept, finished = finished_files(out), (out / "manifest.json").exists()
        if finished:
            assert listed(state) in (listed(clean), listed(old))
        else:
            with pytest.raises(RlPrepError, match="unfinished"):
                EpisodeDataset(out)
        run(*arguments)
        assert contents(out) == clean
        starts_afresh = replacing and command[0] == "derive"
        assert finished or starts_afresh or {name: stamp(out / name) for name in kept} == kept


def test_a_killed_process_leaves_no_lock(command, tmp_path):
    run(*command, "-o", tmp_path / "clean")
    assert in_child(lambda: signal_at(7, signal.SIGKILL), *command, "-o", tmp_path / "out") == -signal.SIGKILL
    run(*command, "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_ctrl_c_is_no_traceback_and_the_job_goes_on(command, tmp_path):
    run(*command, "-o", tmp_path / "clean")
    assert in_child(lambda: signal_at(7, signal.SIGINT), *command, "-o", tmp_path / "out", code=130) == 0
    assert not (tmp_path / "out/manifest.json").exists()
    run(*command, "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def limit_files(size):
    """The kernel then fails real writes, as it does on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_after_a_full_disk_the_same_command_finishes(command, tmp_path):
    run(*command, "-o", tmp_path / "clean")
    clean = contents(tmp_path / "clean")
    for size in (10, 200, max(map(len, clean.values())) - 1):
        out = tmp_path / str(size)
        assert in_child(limit_files(size), *command, "-o", out, code=1) == 0
        assert not (out / "manifest.json").exists()
        kept = finished_files(out)
        run(*command, "-o", out)
        assert contents(out) == clean and {name: stamp(out / name) for name in kept} == kept


def test_a_finished_job_does_nothing(command, tmp_path):
    run(*command, "-o", out := tmp_path / "out")
    before = {path: stamp(path) for path in [out, *out.rglob("*")]}
    assert "Nothing to do" in run(*command, "-o", out).output
    assert {path: stamp(path) for path in [out, *out.rglob("*")]} == before


def test_a_changed_source_or_option_is_never_mixed_with_old_files(source, tmp_path):
    out = tmp_path / "out"
    assert in_child(limit_files(20_000), "fetch", source, "-o", out, "--workers", 1, code=1) == 0
    with pytest.raises(RlPrepError, match=r"unfinished work.*overwrite=True"):
        fetch(source, out, trim_end=1)
    file = source / "episode_0.npz"
    times, other = file.stat(), make_episodes((3,))
    other[0].rewards[0] = 9.0
    write_npz(source, other)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(RlPrepError, match="unfinished work"):
        fetch(source, out)
    assert contents(fetch(source, out, overwrite=True)) == contents(fetch(source, tmp_path / "clean"))
    with pytest.raises(RlPrepError, match=r"other options.*overwrite=True"):
        fetch(source, out, max_episodes=1)


def test_a_second_writer_is_refused(source, tmp_path, monkeypatch):
    writing, go_on, real = threading.Event(), threading.Event(), workspace.Writer.write
    monkeypatch.setattr(
        workspace.Writer, "write", lambda *arguments: (writing.set(), go_on.wait(60), real(*arguments))[-1]
    )
    first = threading.Thread(target=fetch, args=(source, tmp_path / "out"))
    first.start()
    writing.wait(60)
    try:
        with pytest.raises(RlPrepError, match="Another rl-prep command is writing"):
            fetch(source, tmp_path / "out", overwrite=True)
    finally:
        go_on.set()
        first.join()
    assert len(EpisodeDataset(tmp_path / "out")) == 28


def test_overwrite_replaces_only_what_rl_prep_wrote(store, tmp_path):
    out = shard(store, tmp_path / "out", val=0.3, resize=2)
    (out / "train/notes.txt").write_text("mine")
    shard(store, out, compact=True, overwrite=True)
    assert contents(out) == contents(shard(store, tmp_path / "clean", compact=True)) | {"train/notes.txt": b"mine"}
    (out / "train/shard-00000.pt").write_text("mine too")
    with pytest.raises(RlPrepError, match="in the way"):
        shard(store, out, resize=2, overwrite=True)
    assert (out / "train/shard-00000.pt").read_text() == "mine too"


def test_other_peoples_files_and_the_input_are_never_replaced(source, tmp_path):
    store = fetch(source, tmp_path / "store")
    dataset = build(store, tmp_path / "set", Windows())
    (tmp_path / "web").mkdir()
    (tmp_path / "web/manifest.json").write_text('{"files": {}}')
    (tmp_path / "alias").symlink_to(store)
    before = contents(tmp_path)
    for arguments in [
        ("fetch", source, "-o", source),
        ("fetch", source, "-o", tmp_path / "web"),
        ("shard", dataset, "-o", tmp_path / "alias"),
        ("shard", dataset, "-o", dataset),
        ("build-windows", store, "-o", tmp_path),
        ("shard", store, "-o", source / "episode_0.npz"),
    ]:
        assert "Choose a" in run(*arguments, "--overwrite", code=1).output
    assert contents(tmp_path) == before


def test_a_failed_overwrite_keeps_the_old_output(source, tmp_path):
    before = contents(out := fetch(source, tmp_path / "out"))
    (source / "episode_2.npz").write_bytes(b"PK\3\4 broken")
    with pytest.raises(RlPrepError, match=r"episode_2\.npz"):
        fetch(source, out, overwrite=True)
    assert contents(out) == before


def test_a_store_inside_its_source_is_not_read_as_data(source):
    first = contents(fetch(source, source / "store"))
    assert contents(fetch(source, source / "store", overwrite=True)) == first


def test_a_changed_or_missing_store_is_reported(source, tmp_path):
    store = fetch(source, tmp_path / "store")
    dataset = build(store, tmp_path / "set", Windows())
    opened = EpisodeDataset(dataset)
    fetch(source, store, overwrite=True, alignment="into")
    with pytest.raises(RlPrepError, match="has changed since"):
        everything(dataset)
    with pytest.raises(RlPrepError, match="changed after the folder was opened"):
        opened[0]
    shutil.rmtree(store)
    with pytest.raises(RlPrepError, match="is not there"):
        everything(dataset)


def test_fetch_refuses_what_would_not_fit(source, tmp_path, monkeypatch):
    monkeypatch.setattr(job.shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=25_000))
    with pytest.raises(RlPrepError, match=r"would not fit.*max_episodes"):
        fetch(source, tmp_path / "out")
    assert len(EpisodeDataset(fetch(source, tmp_path / "out", max_episodes=1))) == 4
