"""rl-prep's side of the parts on decoding each frame once, and on the loader's cliffs."""

import gc
import io
import shutil
import sys
from itertools import islice
from pathlib import Path

import av
import numpy as np
import psutil
import pyarrow.parquet as pq
from PIL import Image

import rl_prep
from benchmarks import inputs
from benchmarks.harness import BATCH, SMALL_BATCH, batch_rate, rate, remove, serve, warm
from benchmarks.limits import decode_videos

COPIES, KEY_EVERY, SIDE = 4, 250, 64


def write_h264(path, jpegs):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, options={"x264-params": f"keyint={KEY_EVERY}:scenecut=0"})
        stream.height, stream.width, stream.pix_fmt = 240, 320, "yuv420p"
        for jpeg in jpegs:
            file.mux(stream.encode(av.VideoFrame.from_image(Image.open(io.BytesIO(jpeg)))))
        file.mux(stream.encode())


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Decoding:
    def __init__(self, work):
        self.recorded, self.work = work / "doom", work / "decoding"

    def prepare(self):
        """The recording several times over, as H.264 and as JPEG."""
        (source := self.work / "videos").mkdir(parents=True)
        paths = sorted(self.recorded.iterdir())
        for number, path in enumerate(paths):
            table = pq.read_table(path)
            write_h264(video := self.work / "one.mp4", table["frames"].to_pylist())
            for copy in range(number, COPIES * len(paths), len(paths)):
                shutil.copy(video, source / f"episode_{copy}.mp4")
                pq.write_table(table.select(["actions"]), source / f"episode_{copy}.parquet")
        frames = len(rl_prep.EpisodeDataset(rl_prep.fetch(source, self.work / "H.264", alignment="into")))
        rl_prep.fetch(inputs.repeat_jpegs(self.recorded, self.work / "tables", frames), self.work / "JPEG")
        rl_prep.shard(self.work / "H.264", self.work / "compact", compact=True, resize=SIDE)
        self.frames = frames

    def clear(self):
        remove(self.work)

    def bare(self, threads):
        return rate(self.frames, lambda: decode_videos(sorted((self.work / "videos").glob("*.mp4")), threads))

    def _loader(self, folder, **options):
        gc.collect()
        warm(self.work / folder)
        return rl_prep.Loader(self.work / folder, BATCH, resize=SIDE, dtype="uint8", **options)

    def _epoch(self, loader):
        return rate(self.frames, lambda: sum(1 for _ in loader))

    def blocks(self, folder):
        """A whole epoch, with the filling of the pool."""
        return self._epoch(self._loader(folder, order="blocks", pool=self.frames * 3 * SIDE**2 // 8, cache=0))

    def uncached(self, folder, count):
        return batch_rate(self._loader(folder, cache=0), count, lead=2)

    def first_epoch(self, folder):
        self.cached = None
        self.cached = self._loader(folder)
        return self._epoch(self.cached)

    def later_epochs(self, folder):
        if folder:
            self._epoch(loader := self._loader(folder))
        return np.mean([self._epoch(loader if folder else self.cached) for _ in range(3)])

    def memory(self):
        """MB of the pool, and the most private memory that an epoch at full size adds to a process."""
        self.cached, pool = None, self.frames * 3 * 240 * 320 // 10
        next(iter(rl_prep.Loader(self.work / "H.264", 1, dtype="uint8", cache=0)))  # for the imports
        gc.collect()
        before = private_bytes()
        loader = rl_prep.Loader(self.work / "H.264", BATCH, dtype="uint8", order="blocks", pool=pool, cache=0)
        return pool / 1e6, (max(private_bytes() for _ in loader) - before) / 1e6

    def episodes_in_a_batch(self):
        """In blocks, and under the global order. Only the frames' number and final size decide the order."""
        self.work.mkdir(exist_ok=True)
        inputs.write_small_frames(self.work / "many.npz", 1_000_000, side=8, episode=500)
        store = rl_prep.fetch(self.work / "many.npz", self.work / "many")
        data = rl_prep.EpisodeDataset(store, rl_prep.Windows(context=0), resize=224, dtype="uint8")
        loaders = (rl_prep.Loader(data, SMALL_BATCH, order=order, cache=0) for order in ("blocks", "global"))
        return [np.mean([len(batch["episode"].unique()) for batch in islice(loader, 200)]) for loader in loaders]

    def prioritized(self, updates):
        data = rl_prep.EpisodeDataset(self.work.parent / "states", rl_prep.Transitions())
        loader, errors = rl_prep.Loader(data, 256, weights=np.ones(len(data)), infinite=True), np.linspace(1, 9, 256)
        batches = (loader.update_weights(errors, batch["index"]) for batch in loader) if updates else loader
        return batch_rate(batches, 2000, 256, lead=100)

    def prepare_files(self, counts):
        self.work.mkdir(exist_ok=True)
        inputs.write_small_frames(self.work / "frames.npz", frames := 2 * max(counts))
        store = rl_prep.fetch(self.work / "frames.npz", self.work / "frames")
        for count in counts:
            size = frames // count * 3 * 64 * 64
            shards = rl_prep.shard(store, self.work / f"files-{count}", compact=True, context=0, shard_size=size)
            assert len(list(shards.rglob("*.pt"))) == count

    def load_files(self, count):
        gc.collect()
        warm(folder := self.work / f"files-{count}")
        return batch_rate(rl_prep.Loader(folder, SMALL_BATCH, dtype="uint8", infinite=True), 2000, SMALL_BATCH, 1000)


if __name__ == "__main__":
    serve(Decoding(Path(sys.argv[1])))
