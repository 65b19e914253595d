"""rl-prep's side of the speed benchmark."""

import gc
import sys
from pathlib import Path

import torch

import rl_prep
from benchmarks import inputs
from benchmarks.harness import BATCH, batch_rate, evict, rate, remove, serve, warm


class Ours:
    def __init__(self, work):
        self.work = work
        self.frames = len(rl_prep.EpisodeDataset(rl_prep.fetch(work / "doom", work / "store")))
        rl_prep.shard(work / "store", work / "compact", compact=True)

    def prepare_video(self):
        inputs.write_lerobot(self.work / "store", self.work / "lerobot")
        rl_prep.fetch(self.work / "lerobot", self.work / "video")

    def prepare_states(self):
        inputs.write_states(self.work / "states.npz", 1_000_000)
        rl_prep.fetch(self.work / "states.npz", self.work / "states")

    def has_gpu(self):
        return torch.cuda.is_available()

    def load(self, folder, dtype, count, cold=False):
        """A new loader each time, so the page faults of mapping its files are paid each time."""
        gc.collect()
        (evict if cold else warm)(self.work / folder)
        return batch_rate(
            rl_prep.Loader(self.work / folder, BATCH, dtype=dtype, infinite=True), count, lead=0 if cold else 8
        )

    def load_to_gpu(self, dtype):
        batches = iter(rl_prep.Loader(self.work / "compact", BATCH, dtype=dtype, device="cuda", infinite=True))
        batch_rate(batches, 8)
        torch.cuda.synchronize()
        return rate(400 * BATCH, lambda: (batch_rate(batches, 400, lead=0), torch.cuda.synchronize()))

    def goals(self):
        data = rl_prep.EpisodeDataset(self.work / "states", rl_prep.Goals())
        return batch_rate(rl_prep.Loader(data, 1024, infinite=True), 4000, each=1024, lead=100)

    def _shard(self, amount, folder, **options):
        remove(self.work / "out")
        result = rate(amount, lambda: rl_prep.shard(self.work / folder, self.work / "out", **options))
        remove(self.work / "out")
        return result

    def compact(self, folder, side):
        return self._shard(self.frames, folder, compact=True, resize=side)

    def ready_made(self, folder):
        """All the windows of one episode, so that frames are shared as they are in a whole job."""
        if not (self.work / folder).exists():
            rl_prep.fetch(self.work / "doom", self.work / folder, max_episodes=1)
        return self._shard(len(rl_prep.EpisodeDataset(self.work / folder)), folder, batch_size=BATCH)


if __name__ == "__main__":
    serve(Ours(Path(sys.argv[1])))
