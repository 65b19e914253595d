"""The parts of the speed benchmark for large sets. Each has sides of its own."""

import statistics
import subprocess
import sys
from contextlib import ExitStack, closing

from benchmarks.harness import CORES, PEERS_PYTHON, ROBOT_PYTHON, ROBOT_STEPS, ROOT, ROUND_TRIP, Side, remove, size

SIDE, EPOCHS = 224, 10


def cold(work, ours, limits, peers, measure):
    with closing(Side(sys.executable, "cold", work)) as side:
        for name in ("64x64", "240x320", "latents", "JPEG"):
            side("prepare", name)
            bare = [(side, "bare", name, threads, ahead) for threads, ahead in ((1, 64), (1, 1024), (CORES, 1024))]
            other = [(side, "load", name, False)] if name == "JPEG" else bare  # decoding is slower than the disk
            rates = measure({"loader": [(side, "load", name)], "other": other})
            label = f"Cold, {name}, {size(work / 'cold') / 1e9:.1f} GB"
            against, target = ("itself, warm", None) if name == "JPEG" else ("bare reads, queued ahead", 0.7)
            yield label, rates["loader"], against, rates["other"], target
            read, needed = side("megabytes", name)
            yield f"{label}: MB read", read, "MB needed", needed, None
        side("clear")


def decoding(work, ours, limits, peers, measure):
    with closing(Side(sys.executable, "decoding", work)) as side:
        side("prepare")
        pool, added = side("memory")
        yield "A set ten times the pool: MB of memory added", added, "the pool", pool, None
        video = [(side, "bare", threads) for threads in (1, CORES)]
        for kind, bare, count, target in (("H.264", video, 10, 0.7), ("JPEG", [(limits, "decode_jpeg")], 100, 0.65)):
            rates = measure(
                {
                    "bare": bare,
                    "blocks": [(side, "blocks", kind)],
                    "uncached": [(side, "uncached", kind, count)],
                    "first": [(side, "first_epoch", kind)],
                    "later": [(side, "later_epochs", None)],
                    "compact": [(side, "later_epochs", "compact")],
                }
            )
            against = "bare decoding in order", rates["bare"]
            yield f"Windows from {kind}, in blocks", rates["blocks"], *against, target
            yield f"Windows from {kind}, global, no cache", rates["uncached"], *against, None
            yield f"Windows from {kind}, first epoch", rates["first"], *against, 0.6
            yield f"Windows from {kind}, later epochs", rates["later"], "compact shards", rates["compact"], 0.8
        blocks, shuffled = side("episodes_in_a_batch")
        yield "Episodes in a batch of 256, in blocks", blocks, "the global order", shuffled, round(150 / 240, 3)
        side("clear")


def cliffs(work, ours, limits, peers, measure):
    ours("prepare_states")
    with closing(Side(sys.executable, "decoding", work)) as side:
        rates = measure({"updated": [(side, "prioritized", True)], "fixed": [(side, "prioritized", False)]})
        yield "Weights updated after each batch", rates["updated"], "fixed weights", rates["fixed"], round(1 / 3, 3)
        side("prepare_files", counts := (2000, 20_000))
        rates = measure({f"{count} files": [(side, "load_files", count)] for count in counts})
        yield "Frames in 20,000 files", rates["20000 files"], "in 2,000", rates["2000 files"], 0.8
        side("clear")


def _from_video(ours, peers, measure):
    workers = (0, CORES, 2 * CORES)
    rates = measure(
        {
            "rl-prep": [(ours, "load", "robot-store", None, 10)],
            "bare seeking and decoding": [(ours, "seek_video")],
            "LeRobot, torchcodec": [(peers, "lerobot", "robot", "torchcodec", None, count) for count in workers],
            "LeRobot, PyAV": [(peers, "lerobot", "robot", "pyav", None, CORES)],
            "LeRobot, Lance": [(peers, "lerobot", "lance", "torchcodec", None, count) for count in workers[:2]],
        }
    )
    own = rates.pop("rl-prep")
    for name, rate in rates.items():
        yield "Samples from video, 480x640", own, name, rate, 2.2 if "LeRobot" in name else None


def _remote_jpeg(ours, name, measure):
    rates = measure(
        {
            "remote": [(ours, "load", name, True)],
            "local": [(ours, "load", name, False)],
            "bare ranges": [(ours, "bare", name)],
            "second epoch": [(ours, "second_epoch", name)],
        }
    )
    lower = min(("local", "bare ranges"), key=rates.get)
    yield f"Remote windows, {name}", rates["remote"], f"the lower of local and bare ranges ({lower})", rates[lower], 0.7
    yield f"Remote windows, {name}, second epoch in disk_cache", rates["second epoch"], "local", rates["local"], 0.9
    for label, options in (("", {}), (", with disk_cache", {"disk_cache": "10GB"})):
        sent, needed = ours("megabytes", name, options)
        yield f"Remote windows, {name}{label}: MB downloaded", sent, "MB needed", needed, None
    trips = statistics.median(ours("first_batch", name) for _ in range(3)) / ROUND_TRIP
    print(f"  The first batch of {name} comes {trips:.0f} round trips after opening", flush=True)


def remote(work, _ours, _limits, _peers, measure):
    with ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.bucket", work], stdout=subprocess.PIPE, text=True, cwd=ROOT
            )
        )
        stack.callback(server.terminate)
        url = server.stdout.readline().strip()
        ours, peers = (
            stack.enter_context(closing(Side(python, module, work)))
            for python, module in ((sys.executable, "remote"), (PEERS_PYTHON, "remote_peers"))
        )
        ours("prepare", url), peers("prepare", url)
        for name in ("JPEG 64x64", "JPEG 240x320"):
            yield from _remote_jpeg(ours, name, measure)
        for name in ("raw 64x64", "ready-made 64x64"):
            rates = measure(
                {
                    "remote": [(ours, "load", name, True)],
                    "local": [(ours, "load", name, False)],
                    "second": [(ours, "second_epoch", name)],
                }
            )
            yield f"Remote windows, {name}", rates["remote"], "local", rates["local"], None
            yield f"Remote windows, {name}, second epoch in disk_cache", rates["second"], "local", rates["local"], None
        contenders = {
            "rl-prep": (ours, "epoch", {}),
            "rl-prep, no cache": (ours, "epoch", {"cache": 0}),
            "rl-prep, in blocks": (ours, "epoch", {"cache": 0, "order": "blocks", "pool": "100MB"}),
            "LitData": (peers, "litdata"),
            "Mosaic Streaming": (peers, "mosaic"),
        }
        print("  A first epoch of JPEG 64x64: windows a second, seconds to a batch, MB downloaded, episodes in a batch")
        for name, (side, *request) in contenders.items():
            figures = [statistics.median(own) for own in zip(*(side(*request) for _ in range(3)), strict=True)]
            print(f"  {name:24} {figures[0]:8,.0f} {figures[1]:6.2f} {figures[2]:6,.0f} {figures[3]:4.0f}", flush=True)
    for folder in work.glob("remote*"):
        remove(folder)


def _ten_epochs(work, preparing, loading):
    """A way of loading has the folder that it reads, and the steps of its preparation."""
    ways = {
        "rl-prep, raw shards": ("robot-raw", ["fetch", "shard raw"]),
        "rl-prep, JPEG shards": ("robot-jpeg", ["fetch", "shard jpeg"]),
        **{f"rl-prep, video, {way}": ("robot-store", ["fetch"]) for way in ("cached", "in blocks", "no cache")},
        "LeRobot, torchcodec": ("robot", []),
        "LeRobot, Lance": ("lance", ["lance"]),
        "stable-worldmodel, HDF5": ("worldmodel-hdf5", ["worldmodel hdf5"]),
        "stable-worldmodel, Lance": ("worldmodel-lance", ["worldmodel lance"]),
    }
    print(f"\n| At {SIDE}x{SIDE} | MB | Preparing, s | Samples/s | With {EPOCHS} epochs, s |\n|---|--:|--:|--:|--:|")
    for name, (folder, steps) in ways.items():
        seconds = sum(ROBOT_STEPS / preparing[step] for step in steps)
        total = seconds + EPOCHS * ROBOT_STEPS / loading[name]
        print(f"| {name} | {size(work / folder) / 1e6:,.0f} | {seconds:.1f} | {loading[name]:,.0f} | {total:.0f} |")


def _resized(work, ours, peers, measure):
    preparing = measure(
        {
            "fetch": [(ours, "fetch")],
            **{f"shard {codec}": [(ours, "shard", codec, SIDE)] for codec in ("raw", "jpeg")},
            "bare": [(ours, "decode_video", threads) for threads in (1, CORES)],
            "lance": [(peers, "prepare_lance")],
            **{f"worldmodel {kind}": [(peers, "prepare_worldmodel", kind, SIDE)] for kind in ("hdf5", "lance")},
        }
    )
    yield f"--compact --resize {SIDE}, steps", preparing["shard raw"], "bare decoding", preparing["bare"], 0.75
    workers = (0, CORES, 2 * CORES)
    loading = measure(
        {
            "rl-prep, raw shards": [(ours, "load", "robot-raw", None, 600)],
            "rl-prep, JPEG shards": [(ours, "load", "robot-jpeg", None, 48)],
            "bare JPEG": [(ours, "decode_jpeg")],
            "rl-prep, video, cached": [(ours, "cached", SIDE, EPOCHS)],
            "rl-prep, video, in blocks": [(ours, "blocks", SIDE)],
            "bare video": [(ours, "decode_video", CORES)],
            "rl-prep, video, no cache": [(ours, "load", "robot-store", SIDE, 10)],
            "LeRobot, torchcodec": [(peers, "lerobot", "robot", "torchcodec", SIDE, count) for count in workers[1:]],
            "LeRobot, Lance": [(peers, "lerobot", "lance", "torchcodec", SIDE, count) for count in workers[:2]],
            "stable-worldmodel, HDF5": [(peers, "worldmodel", "hdf5", count) for count in workers],
            "stable-worldmodel, Lance": [(peers, "worldmodel", "lance", count) for count in workers[:2]],
        }
    )
    blocks = f"Samples in blocks, {SIDE}x{SIDE}", loading["rl-prep, video, in blocks"]
    yield *blocks, "bare decoding in order", max(loading["bare video"], preparing["bare"]), 0.7
    yield *blocks, "LeRobot's fastest", max(rate for name, rate in loading.items() if "LeRobot" in name), 3
    yield "Samples from JPEG shards", loading["rl-prep, JPEG shards"], "bare decoding", loading["bare JPEG"], 0.85
    yield "Raw shards, MB", size(work / "robot-raw") / 1e6, "JPEG shards", size(work / "robot-jpeg") / 1e6, None
    _ten_epochs(work, preparing, loading)


def lerobot(work, _ours, _limits, _peers, measure):
    with (
        closing(Side(sys.executable, "robot", work)) as ours,
        closing(Side(ROBOT_PYTHON, "robot_peers", work)) as peers,
    ):
        peers("record"), ours("fetch"), ours("prepare_exports", 50)
        rates = measure(
            {
                "ours": [(peers, "as_in_training", "robot-linked", None, 1000)],
                "own": [(peers, "as_in_training", "robot", 224, 64)],
                "own at 224": [(peers, "as_in_training", "robot-small", None, 300)],
            }
        )
        served = "lerobot-train's samples from compact shards", rates["ours"]
        yield *served, "its own reader, resizing to 224x224", rates["own"], 10
        yield *served, "its own reader, on an export at 224x224", rates["own at 224"], None
        for name, label, target in (("robot-many", "50,000 steps", 0.5), ("robot", "1,000 steps", None)):
            rates = measure({"export": [(ours, "export", name)], "copy": [(ours, "copy_files", name)]})
            yield f"export of {label}, MB/s", rates["export"], "copying and syncing the files", rates["copy"], target
        rates = measure({"encode": [(ours, "encode", 224)], "decode": [(ours, "decode_video", CORES)]})
        yield "export --resize 224, steps/s", rates["encode"], "bare decoding in order", rates["decode"], None
    for folder in work.glob("robot-*"):
        remove(folder)


def robot(work, _ours, _limits, _peers, measure):
    with (
        closing(Side(sys.executable, "robot", work)) as ours,
        closing(Side(ROBOT_PYTHON, "robot_peers", work)) as peers,
    ):
        peers("record"), peers("prepare_lance"), ours("fetch")
        yield from _from_video(ours, peers, measure)
        yield from _resized(work, ours, peers, measure)
    for folder in [*work.glob("robot-*"), *work.glob("worldmodel-*")]:
        remove(folder)
