"""What the machine can do with no bookkeeping at all."""

import os
import sys
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import simplejpeg
import torch
from av.video.reformatter import VideoReformatter

from benchmarks.harness import BATCH, CORES, LATENT, SMALL_BATCH, WINDOW, on_threads, rate, remove, serve

SHAPE = (BATCH, WINDOW, 3, 240, 320)


def decode_jpegs(jpegs):
    """Into one reused buffer a thread, and nothing else."""

    def decode(share):
        buffer = np.empty((*simplejpeg.decode_jpeg_header(jpegs[0])[:2], 3), np.uint8)
        for jpeg in jpegs[share::CORES]:
            simplejpeg.decode_jpeg(jpeg, buffer=buffer)

    on_threads(decode, range(CORES))


def decode_videos(paths, threads):
    """To RGB, in order: files side by side, or one at a time with the codec's own threads."""

    def decode(path):
        with av.open(path) as file:
            stream, converter = file.streams.video[0], VideoReformatter()
            stream.thread_type, stream.thread_count = "AUTO", CORES // threads
            for frame in file.decode(stream):
                converter.reformat(frame, format="rgb24", threads=1).to_ndarray()

    on_threads(decode, paths, threads)


class Limits:
    def __init__(self, work):
        self.work, self.rng = work, np.random.default_rng(0)

    @cached_property
    def frames(self):
        return np.concatenate([torch.load(path).numpy() for path in sorted((self.work / "compact").rglob("*.pt"))])

    @cached_property
    def states(self):
        return dict(np.load(self.work / "states.npz"))

    def copy(self, buffers=1, mapped=False):
        """Random windows, from memory or from the mapped shards, into buffers that each thread uses in turn."""
        paths = sorted((self.work / "compact").rglob("*.pt"))
        parts = [torch.load(path, mmap=True).numpy() for path in paths] if mapped else [self.frames]
        windows = [part[start : start + WINDOW] for part in parts for start in range(len(part) - WINDOW)]
        jobs = [
            ([np.ones(SHAPE, np.uint8) for _ in range(buffers)], self.rng.integers(len(windows), size=(450, BATCH)))
            for _ in range(CORES)
        ]

        def fill(job):
            for out, chosen in zip(cycle(job[0]), job[1].tolist()):
                for slot, window in enumerate(chosen):
                    out[slot] = windows[window]

        return rate(CORES * 450 * BATCH, lambda: on_threads(fill, jobs))

    @cached_property
    def small_frames(self):
        return np.load(self.work / "small.npz")["image"]

    def take_small(self):
        """Random frames from memory, into one reused buffer a thread."""
        frames, drawn = self.small_frames, self.rng.integers(50_000, size=(CORES, 2000, SMALL_BATCH))

        def take(batches):
            out = np.empty((SMALL_BATCH, *frames.shape[1:]), np.uint8)
            for rows in batches:
                np.take(frames, rows, 0, out, "clip")  # in its default mode, take copies twice

        return rate(drawn.size, lambda: on_threads(take, drawn))

    def take_latents(self):
        latents = np.ones((len(self.frames), *LATENT), np.float16)
        drawn = self.rng.integers(len(latents) - WINDOW, size=(CORES, 250, BATCH, 1)) + np.arange(WINDOW)

        def take(batches):
            out = np.empty((BATCH, WINDOW, *LATENT), np.float16)
            for rows in batches:
                np.take(latents, rows, 0, out, "clip")

        return rate(drawn.size / WINDOW, lambda: on_threads(take, drawn))

    def fill(self, shape, count, buffers=1):
        """Samples a second, writing one number all over float32 batches that each thread uses in turn."""
        jobs = [[np.ones(shape, np.float32) for _ in range(buffers)] for _ in range(CORES)]

        def fill(job):
            for out in islice(cycle(job), count):
                out.fill(0.5)

        return rate(CORES * count * shape[0], lambda: on_threads(fill, jobs))

    def decode_jpeg(self):
        files = [pq.read_table(path)["frames"].to_pylist() for path in (self.work / "doom").iterdir()]
        jpegs = [jpeg for file in files for jpeg in file]
        return rate(len(jpegs), lambda: decode_jpegs(jpegs))

    def pinned_copy(self):
        source, target = (
            torch.zeros(SHAPE, dtype=torch.uint8).pin_memory(),
            torch.zeros(SHAPE, dtype=torch.uint8, device="cuda"),
        )
        torch.cuda.synchronize()
        return rate(
            400 * BATCH,
            lambda: ([target.copy_(source, non_blocking=True) for _ in range(400)], torch.cuda.synchronize()),
        )

    def save(self, crc, threads):
        """Float windows a second, in files of two batches. Nothing is synced to the disk."""
        batches, out = [torch.rand(SHAPE) for _ in range(2)], self.work / "out"

        def save(number):
            torch.serialization.set_crc32_options(crc)
            with open(out / f"{number}.pt", "wb") as file:
                torch.save(batches, file)

        out.mkdir()
        result = rate(20 * 2 * BATCH, lambda: on_threads(save, range(20), threads))
        remove(out)
        return result

    def write_synced(self, amount, item_bytes):
        """Items a second, writing their bytes from a reused buffer to 16 files, and syncing each."""
        block, out = self.frames[:4], self.work / "out"

        def write(number):
            with open(out / str(number), "wb", buffering=0) as file:
                for _ in range(amount * item_bytes // block.nbytes // 16):
                    file.write(block)
                os.fsync(file.fileno())

        out.mkdir()
        result = rate(amount, lambda: on_threads(write, range(16), 2 * CORES))
        remove(out)
        return result

    def index_chunks(self):
        """A state and the next 50 actions, at row numbers that were drawn beforehand."""
        states, actions = self.states["observations"], self.states["actions"]
        drawn = [(now, now[:, None] + np.arange(50)) for now in self.rng.integers(len(states) - 50, size=(2000, 256))]
        return rate(2000 * 256, lambda: sum(len(states[now]) + len(actions[chunk]) for now, chunk in drawn))

    def index(self, take):
        """The columns of a goal batch, at row numbers that were drawn beforehand."""
        states = self.states
        drawn = self.rng.integers(len(states["rewards"]) - 200, size=(4000, 1024))
        rows = list(zip(drawn, drawn + 1, drawn + self.rng.integers(200, size=drawn.shape), strict=True))
        read = (lambda column, at: column.take(at, 0)) if take else (lambda column, at: column[at])

        def gather():
            for now, following, goal in rows:
                _ = (
                    [read(column, now) for column in states.values()],
                    read(states["observations"], following),
                    read(states["observations"], goal),
                )

        return rate(drawn.size, gather)


if __name__ == "__main__":
    serve(Limits(Path(sys.argv[1])))
