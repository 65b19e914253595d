"""How time and private memory grow with the data. Each measurement is a process of its own."""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import inputs
from benchmarks.harness import ROOT, machine, record, remove, size
from benchmarks.recording import recording
from benchmarks.viewing import viewing

REPEATS = 3
CHILD = """
import json, logging, sys, time, torch
logging.disable()
from rl_prep import *
out, path = sys.argv[1:3]
exec(sys.argv[3])
start = time.perf_counter()
exec(sys.argv[4])
print(json.dumps(time.perf_counter() - start))
"""
FETCH_ALIGNED = "fetch(path, out, alignment='from')"  # for tables whose data cannot show it


def measure(work, path, code, setup=""):
    """Seconds without the imports, and the peak of private memory in MiB, which leaves out the mapped files."""
    remove(work / "out")
    child, peak = (
        subprocess.Popen([sys.executable, "-c", CHILD, work / "out", path, setup, code], stdout=subprocess.PIPE),
        0,
    )
    while child.poll() is None:
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) / 1024 for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.01)
    return json.loads(child.stdout.read()), peak


def compare(label, work, paths, code, setup=""):
    rounds = [[measure(work, path, code, setup) for path in paths] for _ in range(REPEATS)]
    (small, small_peak), (large, large_peak) = (
        map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
    )
    print(
        f"| {label} | {small:.2f} | {large:.2f} | {large / small:.1f} | {small_peak:,.0f} | {large_peak:,.0f} |",
        flush=True,
    )


def heading(small, large):
    print(
        f"\n| Work | Seconds, {small} | Seconds, {large} | Ratio | MiB, {small} | MiB, {large} "
        "|\n|---|--:|--:|--:|--:|--:|"
    )


def frames(work):
    import rl_prep

    record(work)
    tables = [pq.read_table(path) for path in sorted((work / "doom").iterdir())]
    (work / "tenfold").mkdir()
    for number, table in enumerate(tables * 10):
        pq.write_table(table.set_column(0, "episode_id", [[number] * len(table)]), work / f"tenfold/{number}.parquet")
    sources = [work / "doom", work / "tenfold"]
    stores = [rl_prep.fetch(source, f"{source}-store") for source in sources]
    heading("5,400 frames", "54,000")
    compare("fetch", work, sources, "fetch(path, out)")
    compare("shard --compact", work, stores, "shard(path, out, compact=True)")
    compare("shard --resize 24", work, stores, "shard(path, out, resize=24)")
    seconds, peak = measure(work, stores[1], "shard(path, out, max_samples=640)")
    print(
        f"\nshard with default options, 640 full-size float windows of the larger store: {seconds:.1f} s, "
        f"{peak:,.0f} MiB"
    )
    jpegs = pa.concat_tables(tables)["frames"].cast(pa.large_binary())
    column = pa.chunked_array(jpegs.chunks * (int(2.2 * 2**30) // jpegs.nbytes + 1))
    table = pa.table({"episode_id": np.arange(len(column)) // 500, "frames": column})
    pq.write_table(
        table,
        work / "one.parquet",
        row_group_size=len(table),
        use_dictionary=False,
        store_schema=False,
        compression=None,
    )
    seconds, peak = measure(work, work / "one.parquet", "fetch(path, out)")
    print(
        f"fetch of {column.nbytes / 2**30:.1f} GiB of frames in one Parquet column and row group: {seconds:.1f} "
        f"s, {peak:,.0f} MiB"
    )


def write_both(folder, episodes, cameras):
    """The episodes as RLDS and as Parquet, in the same number of files. Each camera has the frames in its own order."""
    sys.path.append(str(ROOT / "tests"))
    from writers_rlds import save_rlds

    (folder / "parquet").mkdir(parents=True)
    records = []
    for number, table in enumerate(episodes):
        jpegs, actions = table["frames"].to_pylist(), table["actions"].to_numpy()
        steps = {f"image_{at}": jpegs[at:] + jpegs[:at] for at in range(cameras)} | {"action": actions}
        records.append({f"steps/{name}": values for name, values in steps.items()})
        pq.write_table(pa.table(steps | {"episode_id": [number] * len(table)}), folder / f"parquet/{number}.parquet")
    return [save_rlds(folder / "rlds", {"train": records}, per_shard=1), folder / "parquet"]


def rlds(work):
    record(work)
    episodes = [pq.read_table(path) for path in sorted((work / "doom").iterdir())] * 4
    warm = "import pyarrow.parquet, pyarrow.compute, pandas, google_crc32c, google.protobuf.descriptor_pb2"
    print("\n| Cameras | MB of RLDS | MB/s, RLDS | MB/s, Parquet | Ratio |\n|--:|--:|--:|--:|--:|")
    for cameras in (1, 3):
        paths = write_both(work / "sources", episodes, cameras)
        rounds = [[measure(work, path, FETCH_ALIGNED, warm)[0] for path in paths] for _ in range(REPEATS)]
        megabytes = [size(path) / 1e6 for path in paths]
        records, table = np.divide(megabytes, np.median(rounds, axis=0))
        print(
            f"| {cameras} | {megabytes[0]:,.0f} | {records:,.0f} | {table:,.0f} | {records / table:.2f} |", flush=True
        )
        remove(work / "sources")


def steps(work):
    import rl_prep

    sources = [work / "million.npz", work / "ten-million.npz"]
    for source, rows in zip(sources, (10**6, 10**7), strict=True):
        inputs.write_states(source, rows)
    stores = [rl_prep.fetch(source, source.with_suffix("")) for source in sources]
    heading("1M steps", "10M")
    compare("fetch", work, sources, "fetch(path, out)")
    for name, recipe in {
        "windows": "Windows()",
        "critic --labels ramp": "Critic(labels='ramp')",
        "transitions": "Transitions()",
        "goals": "Goals()",
        "chunks --scale": "Chunks(scale={'state': 'standard', 'action': 'quantile'})",
    }.items():
        compare(f"build-{name}", work, stores, f"build(path, out, {recipe}, val=0.1)")
    datasets = [rl_prep.build(store, f"{store}-goals", rl_prep.Goals(), val=0.1) for store in stores]
    compare("Loader's first batch", work, datasets, "next(iter(Loader(path, 1024)))")
    late = "old = Loader(path, 1024); state = old.state_dict() | {'epoch': 7, 'batch': len(old) - 2}"
    compare(
        "Loader's resume", work, datasets, "new = Loader(path, 1024); new.load_state_dict(state); next(iter(new))", late
    )


def tables(work):
    rng, rows = np.random.default_rng(0), 100_000
    columns = {"episode": np.arange(rows) // 200, "step": np.arange(rows) % 200, "action": rng.integers(4, size=rows)}
    table = pa.table(columns | {name: rng.random(rows) for name in ["reward", *(f"obs_{at}" for at in range(16))]})
    pyarrow.csv.write_csv(table, work / "steps.csv")
    pq.write_table(table, work / "steps.parquet")
    episode = {"observations": rng.random((6, 4)), "actions": np.arange(5), "rewards": rng.random(5)}
    pq.write_table(
        pa.table({name: [array.tolist()] * 20_000 for name, array in episode.items()}), work / "rows.parquet"
    )
    for kind in ("npz", "csv"):
        (work / kind).mkdir()
    for number in range(5000):
        np.savez(work / f"npz/episode_{number}.npz", **episode)
        pyarrow.csv.write_csv(table.slice(200 * (number % 500), 5).drop_columns("episode"), work / f"csv/{number}.csv")
    warm = "import pyarrow.csv, pyarrow.parquet, pyarrow.compute, pandas"
    jobs = {
        "pyarrow.csv.read_csv, 100,000 rows": ("steps.csv", "pyarrow.csv.read_csv(path)"),
        "fetch of that CSV": ("steps.csv", FETCH_ALIGNED),
        "fetch of the same table as Parquet": ("steps.parquet", FETCH_ALIGNED),
        "fetch of 5,000 tiny .npz files": ("npz", "fetch(path, out)"),
        "fetch of 5,000 tiny CSV files": ("csv", FETCH_ALIGNED),
        "fetch of 20,000 episodes, one in each row": ("rows.parquet", "fetch(path, out)"),
    }
    rounds = [[measure(work, work / path, code, warm)[0] for path, code in jobs.values()] for _ in range(REPEATS)]
    seconds = [statistics.median(runs) for runs in zip(*rounds, strict=True)]
    print(
        "\n| Work | Seconds |\n|---|--:|",
        *(f"| {job} | {took:.2f} |" for job, took in zip(jobs, seconds, strict=True)),
        sep="\n",
    )
    print(
        f"\nThe CSV takes {seconds[1] / (seconds[0] + seconds[2]):.1f} times read_csv and the Parquet fetch together."
    )


LOAD = """
import resource, itertools
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
batches = iter(Loader(EpisodeDataset(path, {recipe}), 256, infinite=True))
run = lambda count: sum(1 for _ in itertools.islice(batches, count))
run(200)
"""


def compare_loading(label, work, paths, recipe, count):
    setup = LOAD.format(recipe=recipe)
    rounds = [[measure(work, path, f"run({count})", setup)[0] for path in paths] for _ in range(REPEATS)]
    one, merged = (256 * count / statistics.median(runs) for runs in zip(*rounds, strict=True))
    print(f"| {label} | {one:,.0f} | {merged:,.0f} | {merged / one:.2f} |", flush=True)


def merging(work):
    import rl_prep

    (source := work / "episodes").mkdir()
    rng = np.random.default_rng(0)
    for number in range(100):
        arrays = {
            "image": rng.integers(0, 256, (501, 64, 64, 3), np.uint8),
            "state": rng.random((501, inputs.STATE), np.float32),
        }
        np.savez(source / f"episode_{number}.npz", **arrays, actions=rng.integers(9, size=500), rewards=rng.random(500))
    whole = rl_prep.fetch(source, work / "whole")
    parts = [rl_prep.fetch(source, work / f"part-{number}", episodes=number) for number in range(100)]
    paths = [whole, rl_prep.merge(parts, work / "merged")]
    print("\n| Batches of 256 | Samples/s, one store | A merge of 100 | Ratio |\n|---|--:|--:|--:|")
    for recipe, count in (("Windows(context=0)", 1000), ("Transitions(obs='state')", 8000)):
        compare_loading(recipe, work, paths, recipe, count)


def editing(work):
    import rl_prep

    sources = [work / "million.npz", work / "ten-million.npz"]
    for source, rows in zip(sources, (10**6, 10**7), strict=True):
        inputs.write_states(source, rows)
    stores = [rl_prep.fetch(source, source.with_suffix(""), fps=30) for source in sources]
    heading("1M steps", "10M")
    compare("edit --trim-idle", work, stores, "edit(path, out, trim_idle=True)")
    compare("edit --trim-idle --fps 20", work, stores, "edit(path, out, trim_idle=True, fps=20, delta='none')")


def mixing(work):
    """Four robots, each at half its rate, against a store that was fetched with the rows and widths of their mix."""
    import rl_prep

    rng, parts, plain = np.random.default_rng(0), [], []
    for number, width in enumerate((7, 14, 24, 32)):
        episodes = [
            {
                "image": rng.integers(0, 256, (1001, 64, 64, 3), np.uint8),
                "state": rng.random((1001, width), np.float32),
                "action": rng.random((1000, width), np.float32),
            }
            for _ in range(20)
        ]
        store = rl_prep.fetch(episodes, work / f"robot-{number}", fps=30)
        parts.append(rl_prep.edit(store, work / f"edited-{number}", trim_idle=True, fps=15, delta="none"))
        for own in episodes:
            padded = {name: np.pad(own[name][::2], ((0, 0), (0, 32 - width))) for name in ("state", "action")}
            plain.append(padded | {"image": own["image"][::2].copy()})
    paths = [rl_prep.fetch(plain, work / "plain"), rl_prep.merge(parts, work / "mix", pad=True)]
    print("\n| Batches of 256 | Samples/s, one store | Edited and padded | Ratio |\n|---|--:|--:|--:|")
    scale = "scale={'state': 'standard', 'action': 'standard'}"
    for label, recipe, count in (
        ("Chunks of 16 with a frame, scaled", f"Chunks(horizon=16, obs=['image', 'state'], {scale})", 600),
        ("Windows of 4 frames", "Windows(context=3)", 200),
        ("Transitions of states, scaled", f"Transitions(obs='state', {scale})", 4000),
    ):
        compare_loading(label, work, paths, recipe, count)


def days(work):
    import rl_prep

    rng = np.random.default_rng(0)

    def day(number):
        episodes = ({"state": rng.random((51, inputs.STATE)), "actions": rng.random((50, 2))} for _ in range(10))
        return rl_prep.fetch(episodes, work / f"day-{number}")

    logging.disable()
    stores = [day(number) for number in range(1000)]
    logging.disable(logging.NOTSET)
    paths = [rl_prep.merge(stores[: count - 1], work / f"all-{count}") for count in (10, 1000)]
    heading("day 10", "day 1,000")
    copy = "import shutil, rl_prep.sets.merge; shutil.copytree(path, out)"
    compare("merge all today -o all", work, paths, f"merge([out, {str(stores[-1])!r}], out)", copy)
    compare("Loader's first batch", work, paths, "next(iter(Loader(path, 1024)))")


if __name__ == "__main__":
    every = (frames, rlds, steps, tables, merging, editing, mixing, days, recording, viewing)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    (ROOT / "out").mkdir(exist_ok=True)
    print(f"{machine()}; medians of {REPEATS} interleaved repeats")
    for name in parser.parse_args().only or parts:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "out") as folder:
            parts[name](Path(folder))
