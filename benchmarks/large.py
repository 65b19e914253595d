"""The parts of the speed benchmark for large sets: a cold disk, and robot video. Each has sides of its own."""

import sys
from contextlib import closing

from benchmarks.harness import CORES, ROBOT_PYTHON, ROBOT_STEPS, Side, remove, size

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


def _ten_epochs(work, preparing, loading):
    """A way of loading has the folder that it reads, and the steps of its preparation."""
    ways = {
        "rl-prep, raw shards": ("robot-raw", ["fetch", "shard raw"]),
        "rl-prep, JPEG shards": ("robot-jpeg", ["fetch", "shard jpeg"]),
        "rl-prep, from the video": ("robot-store", ["fetch"]),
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
            "rl-prep, from the video": [(ours, "load", "robot-store", SIDE, 10)],
            "LeRobot, torchcodec": [(peers, "lerobot", "robot", "torchcodec", SIDE, count) for count in workers[1:]],
            "LeRobot, Lance": [(peers, "lerobot", "lance", "torchcodec", SIDE, count) for count in workers[:2]],
            "stable-worldmodel, HDF5": [(peers, "worldmodel", "hdf5", count) for count in workers],
            "stable-worldmodel, Lance": [(peers, "worldmodel", "lance", count) for count in workers[:2]],
        }
    )
    yield "Samples from JPEG shards", loading["rl-prep, JPEG shards"], "bare decoding", loading["bare JPEG"], 0.85
    yield "Raw shards, MB", size(work / "robot-raw") / 1e6, "JPEG shards", size(work / "robot-jpeg") / 1e6, None
    _ten_epochs(work, preparing, loading)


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
