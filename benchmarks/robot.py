"""rl-prep's side of the robot job: two steps of two 480x640 cameras, in shuffled batches of 32, as uint8."""

import gc
import json
import os
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq

import rl_prep
from benchmarks.harness import (
    CAMERAS,
    ROBOT_BATCH,
    ROBOT_STEPS,
    batch_rate,
    on_threads,
    rate,
    remove,
    serve,
    size,
    warm,
)
from benchmarks.limits import decode_jpegs, decode_videos

CHUNKS = rl_prep.Chunks(horizon=1, history=2)


def _repeat(source, out, times):
    """Each copy has files of its own, with the next number."""
    shutil.copytree(source, out)
    first = "chunk-000/file-000"
    episodes = pq.read_table(out / f"meta/episodes/{first}.parquet").to_pandas()
    rows = pq.read_table(out / f"data/{first}.parquet").to_pandas()
    for number in range(1, times):
        file = f"chunk-000/file-{number:03d}"
        for camera in CAMERAS:
            shutil.copyfile(out / f"videos/{camera}/{first}.mp4", out / f"videos/{camera}/{file}.mp4")
        moved = episodes.assign(**{name: number for name in episodes if name.endswith("/file_index")})
        moved["episode_index"] += number * len(episodes)
        moved.to_parquet(out / f"meta/episodes/{file}.parquet")
        shifts = {"episode_index": number * len(episodes), "index": number * len(rows)}
        rows.assign(**{name: rows[name] + by for name, by in shifts.items()}).to_parquet(out / f"data/{file}.parquet")


class Robot:
    def __init__(self, work):
        self.work = work

    def fetch(self):
        remove(self.work / "robot-store")
        return rate(ROBOT_STEPS, lambda: rl_prep.fetch(self.work / "robot", self.work / "robot-store"))

    def shard(self, codec, side):
        """Steps a second, building the dataset too."""
        remove(dataset := self.work / "robot-chunks"), remove(out := self.work / f"robot-{codec}")

        def work():
            rl_prep.build(self.work / "robot-store", dataset, CHUNKS)
            rl_prep.shard(dataset, out, compact=True, resize=side, codec=codec)

        return rate(ROBOT_STEPS, work)

    def prepare_exports(self, times):
        """A link to compact shards, an export at their size, and the recording so many times over."""
        self.shard("raw", 224)
        rl_prep.export(self.work / "robot-raw", self.work / "robot-linked", format="lerobot", link=True)
        rl_prep.export(self.work / "robot-store", self.work / "robot-small", format="lerobot", resize=224)
        _repeat(self.work / "robot", self.work / "robot-many", times)
        rl_prep.fetch(self.work / "robot-many", self.work / "robot-many-store")

    def export(self, name):
        """Megabytes a second of the set that the store was fetched from."""
        remove(out := self.work / "robot-out"), warm(store := self.work / f"{name}-store")
        return rate(size(self.work / name) / 1e6, lambda: rl_prep.export(store, out, format="lerobot"))

    def copy_files(self, name):
        remove(out := self.work / "robot-out"), warm(source := self.work / name)
        return rate(size(source) / 1e6, lambda: (shutil.copytree(source, out), os.sync()))

    def encode(self, side):
        remove(out := self.work / "robot-out")
        return rate(ROBOT_STEPS, lambda: rl_prep.export(self.work / "robot-store", out, format="lerobot", resize=side))

    def load(self, folder, side, count):
        warm(self.work / folder)
        data = rl_prep.EpisodeDataset(self.work / folder, CHUNKS, resize=side, dtype="uint8")
        return batch_rate(rl_prep.Loader(data, ROBOT_BATCH, infinite=True, cache=0), count, ROBOT_BATCH, lead=2)

    def _resized(self, side):
        gc.collect()
        warm(self.work / "robot-store")
        return rl_prep.EpisodeDataset(self.work / "robot-store", CHUNKS, resize=side, dtype="uint8")

    def blocks(self, side):
        """A whole epoch, with the filling of a pool that holds a quarter of the frames."""
        pool = ROBOT_STEPS * len(CAMERAS) * 3 * side**2 // 4
        loader = rl_prep.Loader(self._resized(side), ROBOT_BATCH, order="blocks", pool=pool, cache=0)
        return rate(ROBOT_STEPS, lambda: sum(1 for _ in loader))

    def cached(self, side, epochs):
        loader = rl_prep.Loader(self._resized(side), ROBOT_BATCH)
        return rate(epochs * ROBOT_STEPS, lambda: [sum(1 for _ in loader) for _ in range(epochs)])

    def decode_video(self, threads):
        paths = sorted((self.work / "robot").rglob("*.mp4"))
        return rate(ROBOT_STEPS, lambda: decode_videos(paths, threads))

    def seek_video(self):
        """For two random steps of each camera, a seek and the least decoding. Nothing is converted."""
        steps = np.random.default_rng(0).integers(1, ROBOT_STEPS, 256).tolist()

        def decode(path):
            with av.open(path) as file:
                stream = file.streams.video[0]
                stream.thread_count, tick = 1, stream.duration // stream.frames
                for step in steps:
                    file.seek((step - 1) * tick, stream=stream)
                    next(frame for frame in file.decode(stream) if frame.pts >= step * tick)

        return rate(len(steps), lambda: on_threads(decode, sorted((self.work / "robot").rglob("*.mp4"))))

    def decode_jpeg(self):
        """The JPEG shards' own frames, counted in samples."""
        jpegs = []
        for camera in json.loads((self.work / "robot-jpeg/manifest.json").read_text())["store"]["cameras"]:
            for file in camera["files"]:
                data = (self.work / "robot-jpeg" / file["file"]).read_bytes()
                bounds = np.frombuffer(data[-8 * (file["count"] + 1) :], "<i8")
                jpegs += map(data.__getitem__, map(slice, bounds[:-1], bounds[1:]))
        return rate(len(jpegs) / (CHUNKS.history * len(CAMERAS)), lambda: decode_jpegs(jpegs))


if __name__ == "__main__":
    serve(Robot(Path(sys.argv[1])))
