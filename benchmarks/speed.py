"""rl-prep beside its peers and the machine's limits: shuffled windows of ten 320x240 frames, in batches of 12."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import scale
from benchmarks.harness import (
    BATCH,
    CORES,
    PEERS_PYTHON,
    ROOT,
    SMALL_BATCH,
    WINDOW,
    Side,
    in_turns,
    machine,
    record,
    remove,
    size,
)
from benchmarks.large import cliffs, cold, decoding, lerobot, remote, robot

FRAME_BYTES = 3 * 240 * 320


def loading(work, ours, limits, peers, measure):
    peers("prepare_loaders")
    rates = measure(
        {
            "compact": [(ours, "load", "compact", "uint8", 900)],
            "bare copy": [(limits, "copy")],
            "bare mapped copy": [(limits, "copy", 3, True)],
            "LitData": [(peers, "litdata", workers) for workers in (0, CORES)],
            "TorchRL": [(peers, "torchrl", prefetch) for prefetch in (0, CORES)],
            "compact float32": [(ours, "load", "compact", "float32", 200)],
            "plain float32": [(peers, "plain", True, workers) for workers in (CORES, 2 * CORES)],
            "JPEG store": [(ours, "load", "store", "uint8", 100)],
            "plain uint8": [(peers, "plain", False, workers) for workers in (CORES, 2 * CORES)],
        }
    )
    fastest = max(("LitData", "TorchRL", "plain uint8"), key=rates.get)
    yield "Loader, uint8, compact", rates["compact"], "bare copy into a reused buffer", rates["bare copy"], 0.8
    yield (
        "Loader, uint8, compact",
        rates["compact"],
        "bare copy from the files, three buffers a thread",
        rates["bare mapped copy"],
        None,
    )
    yield "Loader, uint8, compact", rates["compact"], f"fastest peer ({fastest})", rates[fastest], 1.5
    yield "Loader, uint8, compact", rates["compact"], "TorchRL", rates["TorchRL"], None
    yield "LitData's disk, MB", size(work / "litdata") / 1e6, "compact shards' disk", size(work / "compact") / 1e6, 9
    yield "Loader, float32, compact", rates["compact float32"], "plain pipeline", rates["plain float32"], 9
    yield "Loader, uint8, JPEG store", rates["JPEG store"], "plain pipeline", rates["plain float32"], 6
    yield "Loader, uint8, JPEG store", rates["JPEG store"], "plain pipeline, left as uint8", rates["plain uint8"], None
    remove(work / "litdata")


def kernel(work, ours, limits, peers, measure):
    ours("prepare_small")
    rates = measure(
        {
            "uint8": [(ours, "load_small", "uint8", CORES, 3000)],
            "take": [(limits, "take_small")],
            **{f"{threads} threads": [(ours, "load_small", "float32", threads, 1000)] for threads in (1, 2, 8, CORES)},
            "fill": [(limits, "fill", [SMALL_BATCH, 3, 64, 64], 700)],
            "fill four": [(limits, "fill", [SMALL_BATCH, 3, 64, 64], 700, 4)],
            "windows": [(ours, "load", "compact", "float32", 200)],
            "fill windows": [(limits, "fill", [BATCH, WINDOW, 3, 240, 320], 100)],
            "DataLoader": [(ours, "plain_dataloader", False)],
            "in memory": [(ours, "plain_dataloader", True)],
        }
    )
    yield "Critic frames, 64x64, uint8", rates["uint8"], "numpy.take into a reused buffer", rates["take"], 0.5
    yield "Critic frames, 64x64, float32", rates[f"{CORES} threads"], "filling a buffer", rates["fill"], 0.75
    yield "Critic frames, 64x64, float32", rates[f"{CORES} threads"], "filling four in turn", rates["fill four"], None
    yield "Windows, 240x320, float32", rates["windows"], "filling a buffer", rates["fill windows"], 0.85
    yield "Critic frames, two threads", rates["2 threads"], "one thread", rates["1 threads"], 1.5
    yield "Critic frames, eight threads", rates["8 threads"], "two threads", rates["2 threads"], 0.9
    yield "Plain DataLoader, uint8", rates["DataLoader"], "one over tensors in memory", rates["in memory"], 0.8
    for folder, each in (("small", SMALL_BATCH), ("compact", BATCH)):
        for dtype in ("uint8", "float32"):
            share = statistics.median(ours("outside_kernel", folder, each, dtype) for _ in range(5))
            print(f"  Share of a batch's time outside the kernel, {folder}, {dtype}: {share:.1f}%")


def policies(work, ours, limits, peers, measure):
    ours("prepare_small"), ours("prepare_states")
    for label, setting, crop in (
        ("64x64", ("small", SMALL_BATCH, 600), 56),
        ("240x320", ("compact", BATCH, 100), [216, 288]),
    ):
        pixels = {"whole": {}, "Cropped": {"crop": crop}, "Shifted": {"shift": 4}}
        rates = measure({name: [(ours, "load_cut", *setting, options)] for name, options in pixels.items()})
        for name in ("Cropped", "Shifted"):
            yield f"{name} float32, {label}", rates[name], "whole frames", rates["whole"], 0.9
    rates = measure({"loader": [(ours, "chunks")], "indexing": [(limits, "index_chunks")]})
    yield "State chunks of 50, in batches of 256", rates["loader"], "bare NumPy indexing", rates["indexing"], 0.5


def critics(work, ours, limits, peers, measure):
    ours("prepare_small"), ours("prepare_targets")
    many = {"target": "event_*", "context": 1, "redraw": True}
    for dtype in ("uint8", "float32"):
        rates = measure(
            {
                "pairs": [(ours, "load_frames", "Pairs", {"length": 16}, 32, dtype)],
                "windows of 16": [(ours, "load_frames", "Windows", {"context": 15}, 16, dtype)],
                "22 targets": [(ours, "load_frames", "Critic", many, 2, dtype)],
                "windows of 2": [(ours, "load_frames", "Windows", {"context": 1}, 2, dtype)],
            }
        )
        yield f"Pairs of 16, {dtype} frames", rates["pairs"], "plain windows", rates["windows of 16"], 0.9
        yield f"22 targets, redrawn, {dtype} frames", rates["22 targets"], "plain windows", rates["windows of 2"], 0.9
    ours("prepare_many_rows")
    for code in (
        "build(path, out, Transitions(rows='observations[0] > 0.5'), val=0.1)",
        "next(iter(Loader(path, 256, rows='observations[0] > 0.5')))",
        "EpisodeDataset(path).table('episode', 'step', 'reward')",
        "build(path, out, Pairs(), val=0.1)",
    ):
        seconds, peaks = zip(*(scale.measure(work, work / "rows", code) for _ in range(3)), strict=True)
        print(f"  Ten million rows, {code}: {statistics.median(seconds):.1f} s, {max(peaks):,.0f} MiB", flush=True)
    remove(work / "rows")


def deriving(work, ours, limits, peers, measure):
    for folder, label in (("store", "JPEG store"), ("compact", "compact shards")):
        rates = measure({"derive": [(ours, "derive", folder)], "loader": [(ours, "load_rows", folder)]})
        yield f"derive, {label}", rates["derive"], "the loader over the same rows", rates["loader"], 0.7
    rates = measure({"latents": [(ours, "load_latents")], "take": [(limits, "take_latents")]})
    yield "Windows of latents", rates["latents"], "numpy.take into a reused buffer", rates["take"], 0.5
    remove(work / "latents")


def sharding(work, ours, limits, peers, measure):
    disk = [(limits, "write_synced", 5400, FRAME_BYTES)]
    for side, label, target in ((None, "full size", None), (64, "64x64", 0.8)):
        rates = measure(
            {
                "shard": [(ours, "compact", "store", side)],
                "map to bytes": [(peers, "map", side, batch, True) for batch in (16, 128)],
                "map to arrays": [(peers, "map", side, 64, False)],
                "bare decoding": [(limits, "decode_jpeg")],
                "disk": [] if side else disk,
            }
        )
        own = f"shard --compact, {label}", rates["shard"]
        yield *own, "datasets.map, to bare bytes", rates["map to bytes"], None
        yield *own, "datasets.map, to arrays", rates["map to arrays"], None
        yield *own, "bare JPEG decoding", rates["bare decoding"], target
        if not side:
            yield *own, "bare writing and syncing", rates["disk"], None
    rates = measure(
        {
            "shard": [(ours, "ready_made", "episode")],
            **{f"crc {crc}": [(limits, "save", crc, threads) for threads in (1, CORES)] for crc in (True, False)},
            "disk": [(limits, "write_synced", 480, 4 * WINDOW * FRAME_BYTES)],
        }
    )
    yield "shard, ready-made", rates["shard"], "bare torch.save", rates["crc True"], None
    yield "shard, ready-made", rates["shard"], "bare torch.save without its CRC", rates["crc False"], None
    yield "shard, ready-made", rates["shard"], "bare writing and syncing", rates["disk"], None


def goals(work, ours, limits, peers, measure):
    ours("prepare_states")
    rates = measure(
        {"loader": [(ours, "goals")], "indexing": [(limits, "index", False)], "take": [(limits, "index", True)]}
    )
    yield "Goal batches of 1,024", rates["loader"], "bare NumPy indexing", rates["indexing"], 0.5
    yield "Goal batches of 1,024", rates["loader"], "bare numpy.take", rates["take"], None


def gpu(work, ours, limits, peers, measure):
    if not ours("has_gpu"):
        print("  There is no GPU.")
        return
    rates = measure(
        {"bare": [(limits, "pinned_copy")], **{dtype: [(ours, "load_to_gpu", dtype)] for dtype in ("uint8", "float32")}}
    )
    for dtype in ("uint8", "float32"):
        yield f"Loader to the GPU, {dtype}", rates[dtype], "bare pinned copy", rates["bare"], None


def main():
    in_memory = (loading, kernel, policies, critics, deriving, sharding, goals)
    every = (*in_memory, decoding, cliffs, cold, remote, robot, lerobot, gpu)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--without", choices=parts, action="append", default=[])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    (ROOT / "out").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "out") as folder:
        record(work := Path(folder))
        sides = (
            Side(sys.executable, "ours", work),
            Side(sys.executable, "limits", work),
            Side(PEERS_PYTHON, "peers", work),
        )
        sides[0]("has_gpu")  # returns once the store and the compact shards are there
        rows = []
        for name in (name for name in arguments.only or parts if name not in arguments.without):
            print(f"{name}: median rate (lowest to highest)", flush=True)
            rows += parts[name](work, *sides, lambda contenders: in_turns(contenders, arguments.repeats))
        for side in sides:
            side.close()
    print(f"\n{machine()}; medians of {arguments.repeats} interleaved repeats\n")
    print("| Work | Rate | Against | Its rate | Ratio | Target |\n|---|--:|---|--:|--:|---|")
    for work, rate, other, its_rate, target in rows:
        verdict = f"{target}, {'met' if rate / its_rate >= target else 'missed'}" if target else ""
        print(f"| {work} | {rate:,.0f} | {other} | {its_rate:,.0f} | {rate / its_rate:.2f} | {verdict} |")


if __name__ == "__main__":
    main()
