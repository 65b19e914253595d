"""Running contenders in turns. Each side lives in a process of its own, so that imports are not timed."""

import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

ROOT = Path(__file__).parent.parent
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
ROBOT_PYTHON = ROOT / ".venv-robot/bin/python"
CORES = len(os.sched_getaffinity(0))
WINDOW, BATCH = 10, 12
LATENT = (257, 384)
SMALL_BATCH = 256  # single frames of 64x64
ROBOT_STEPS, ROBOT_BATCH = 1000, 32
ROUND_TRIP = 0.03  # seconds, of the bucket on loopback
REMOTE_EPISODES, REMOTE_STEPS = 400, 100
CAMERAS = ("observation.images.front", "observation.images.mirror")


def environment(work):
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "HF_HOME": str(work / "hf"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        # LitData's `optimize` empties these two, which are folders of the temporary directory by default.
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(work / "litdata-scratch/data"),
        "DATA_OPTIMIZER_CACHE_FOLDER": str(work / "litdata-scratch/chunks"),
        "SVT_LOG": "1",
        "RL_PREP_CACHE": str(work / "cache"),
    }


def use_bucket(url):
    """With an endpoint and made-up keys, no S3 client looks for a cloud's metadata address."""
    endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"), url)
    keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up")
    os.environ.update(
        endpoints, **keys, AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", AWS_ALLOW_HTTP="true"
    )


def served_bytes(url):
    with urlopen(f"{url}/sent") as answer:
        return int(answer.read())


def record(work):
    subprocess.run(
        [PEERS_PYTHON, "-m", "benchmarks.record_doom", work / "doom"], cwd=work, env=environment(work), check=True
    )


def machine():
    model = next(
        (line.split(":")[1].strip() for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line),
        platform.machine(),
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{model}, {CORES} cores, {memory:.0f} GiB, Python {platform.python_version()}"


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def remove(folder):
    """Also waits for the disk, so that one contender's writes are not charged to the next."""
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def evict(folder):
    """Drop a folder's files from the page cache. They must not be mapped."""
    os.sync()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder):
    """Bring a folder's files into the page cache."""
    with open(os.devnull, "wb") as sink:
        for path in (path for path in folder.rglob("*") if path.is_file()):
            with open(path, "rb") as file:
                os.sendfile(sink.fileno(), file.fileno(), 0, path.stat().st_size)


def on_threads(work, items, threads=CORES):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def rate(amount, work):
    start = time.perf_counter()
    work()
    return amount / (time.perf_counter() - start)


def batch_rate(batches, count, each=BATCH, lead=8):
    """Samples a second over `count` batches, after `lead` untimed ones in which workers start."""
    batches = iter(batches)
    for _ in range(lead):
        next(batches)

    def take():
        for _ in range(count):
            next(batches)

    return rate(count * each, take)


def whole_epoch(url, open_batches):
    """Windows a second, the seconds until the first batch, the megabytes downloaded, and the episodes in a batch."""
    start, sent, times, windows, episodes = time.perf_counter(), served_bytes(url), [], 0, []
    for batch in open_batches():
        times.append(time.perf_counter() - start)
        windows += len(batch["episode"])
        episodes.append(len(set(batch["episode"].tolist())))
    return windows / times[-1], times[0], (served_bytes(url) - sent) / 1e6, statistics.median(episodes)


def serve(contenders):
    """Answer `[method, *arguments]` lines with the method's result. Whatever libraries print goes to stderr."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(contenders, name)(*arguments)), file=answers, flush=True)


class Side:
    def __init__(self, python, module, work):
        self._log = work / f"{module}.log"
        with open(self._log, "w") as log:
            command = [python, "-m", f"benchmarks.{module}", work]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=work,
                env=environment(work),
            )

    def __call__(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit(f"{request} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(answer)

    def close(self):
        self._process.communicate()


def in_turns(contenders, repeats):
    """Median rates by name, after a round of warming up. A name with several settings gets its best one."""
    entries = [(name, setting) for name, settings in contenders.items() for setting in settings]
    rounds = [[side(*request) for _, (side, *request) in entries] for _ in range(repeats + 1)][1:]
    best = {}
    for (name, (_, *request)), rates in zip(entries, zip(*rounds, strict=True), strict=True):
        median = statistics.median(rates)
        print(
            f"  {name:28} {' '.join(map(str, request)):36} {median:12,.0f}  ({min(rates):,.0f} to {max(rates):,.0f})",
            flush=True,
        )
        best[name] = max(best.get(name, 0), median)
    return best
