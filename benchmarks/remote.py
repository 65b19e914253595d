"""rl-prep's side of the remote benchmark: shuffled windows of ten Doom frames, from a bucket that is 30 ms away."""

import asyncio
import gc
import os
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from obstore.store import S3Store

import rl_prep
from benchmarks.harness import (
    BATCH,
    REMOTE_EPISODES,
    REMOTE_STEPS,
    SMALL_BATCH,
    WINDOW,
    batch_rate,
    rate,
    remove,
    serve,
    served_bytes,
    size,
    use_bucket,
    warm,
    whole_epoch,
)
from rl_prep.remote.service import IN_FLIGHT

FRAMES = REMOTE_EPISODES * REMOTE_STEPS
SMALL = {"resize": 64, "batch_size": SMALL_BATCH}
LAYOUTS = {  # the options, and the batches to time
    "JPEG 64x64": ({"compact": True, "codec": "jpeg", **SMALL}, 40),
    "JPEG 240x320": ({"compact": True, "codec": "jpeg", "batch_size": BATCH}, 150),
    "raw 64x64": ({"compact": True, **SMALL}, 40),
    "ready-made 64x64": ({"max_samples": 50 * SMALL_BATCH, **SMALL}, 40),
}


def folder_of(name):
    return f"remote-{name.replace(' ', '-')}"


class Remote:
    def __init__(self, work):
        self.work, self.clients = work, count()

    def prepare(self, url):
        use_bucket(url)
        self.url, recorded = url, pa.concat_tables(map(pq.read_table, sorted((self.work / "doom").iterdir())))
        episodes, steps = np.divmod(rows := np.arange(FRAMES), REMOTE_STEPS)
        table = (
            recorded.take(rows % len(recorded))
            .set_column(0, "episode_id", [episodes])
            .set_column(1, "step_ids", [steps])
        )
        (source := self.work / "remote-source").mkdir()
        pq.write_table(table, source / "steps.parquet", row_group_size=1000)
        store = rl_prep.fetch(source, self.work / "remote-store")
        for name, (options, _) in LAYOUTS.items():
            rl_prep.shard(store, self.work / folder_of(name), dtype="uint8", **options)
        remove(source), remove(store)

    def _loader(self, name, is_remote=True, **options):
        """Without a cache of decoded frames, so that each window is read and decoded."""
        warm(self.work / folder_of(name))
        return rl_prep.Loader(
            f"s3://lab/{folder_of(name)}" if is_remote else self.work / folder_of(name), **{"cache": 0} | options
        )

    def _rate(self, name, loader):
        return batch_rate(loader, LAYOUTS[name][1], LAYOUTS[name][0]["batch_size"])

    def _forget(self):
        gc.collect()
        remove(self.work / "cache")

    def load(self, name, is_remote):
        return self._rate(name, self._loader(name, is_remote))

    def second_epoch(self, name):
        """A new loader, as in a new run, over a cache that a pass in order has filled."""
        for _ in self._loader(
            name, disk_cache="10GB", **({} if "ready" in name else {"order": "blocks", "pool": "200MB"})
        ):
            pass
        return self._rate(name, self._loader(name, disk_cache="10GB"))

    def bare(self, name):
        """Ranges of a window's size at random places, with as many in flight as the loader has."""
        files = [
            (str(path.relative_to(self.work)), path.stat().st_size)
            for path in (self.work / folder_of(name)).rglob("*.images")
        ]
        length, store, random = WINDOW * sum(own for _, own in files) // FRAMES, S3Store("lab"), np.random.default_rng()

        async def read():
            for place in random.integers(len(files), size=40):
                await store.get_range_async(
                    files[place][0], start=int(random.integers(files[place][1] - length)), length=length
                )

        async def read_all():
            await asyncio.gather(*(read() for _ in range(IN_FLIGHT)))

        return rate(40 * IN_FLIGHT, lambda: asyncio.run(read_all()))

    def megabytes(self, name, options):
        """Of a short epoch, from opening on. Each batch needs its distinct frames, or with a cache the epoch does."""
        self._forget()
        sent, frames = served_bytes(self.url), []
        some = rl_prep.EpisodeDataset(f"s3://lab/{folder_of(name)}")
        chosen = np.random.default_rng(0).choice(len(some), 2000, replace=False)
        for batch in rl_prep.Loader(some.select(chosen), cache=0, **options):
            rows = (batch["episode"] * REMOTE_STEPS + batch["step"])[:, None].numpy() + np.arange(1 - WINDOW, 1)
            frames.append(np.unique(rows[batch["valid"].numpy()]))
        needed = len(np.unique(np.concatenate(frames))) if options else sum(map(len, frames))
        return (served_bytes(self.url) - sent) / 1e6, needed * size(
            self.work / folder_of(name) / "frames"
        ) / FRAMES / 1e6

    def first_batch(self, name):
        os.environ["AWS_CLIENT"] = str(next(self.clients))  # other settings, so no open connection
        start = time.perf_counter()
        next(batches := iter(rl_prep.Loader(f"s3://lab/{folder_of(name)}")))
        seconds = time.perf_counter() - start
        batches.close()
        return seconds

    def epoch(self, options):
        return whole_epoch(self.url, lambda: rl_prep.Loader(f"s3://lab/{folder_of('JPEG 64x64')}", **options))


if __name__ == "__main__":
    serve(Remote(Path(sys.argv[1])))
