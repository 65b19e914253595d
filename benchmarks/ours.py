"""rl-prep's side of the speed benchmark."""

import gc
import sys
from pathlib import Path
from unittest import mock

import torch

import rl_prep
from benchmarks import inputs
from benchmarks.harness import BATCH, SMALL_BATCH, batch_rate, rate, remove, serve, warm
from rl_prep.batches import kernel as frames
from rl_prep.core import compiled


class InMemory(torch.utils.data.Dataset):
    """The dataset class that people write over tensors in memory."""

    def __init__(self, tensors):
        self.tensors = tensors

    def __len__(self):
        return len(self.tensors["index"])

    def __getitem__(self, index):
        return {name: tensor[index] for name, tensor in self.tensors.items()}


class Ours:
    def __init__(self, work):
        self.work = work
        self.frames = len(rl_prep.EpisodeDataset(rl_prep.fetch(work / "doom", work / "store")))
        rl_prep.shard(work / "store", work / "compact", compact=True)

    def prepare_states(self):
        if not (self.work / "states").exists():
            inputs.write_states(self.work / "states.npz", 1_000_000)
            rl_prep.fetch(self.work / "states.npz", self.work / "states")

    def prepare_small(self):
        if not (self.work / "small").exists():
            inputs.write_small_frames(self.work / "small.npz", 50_000)
            store = rl_prep.fetch(self.work / "small.npz", self.work / "small-store")
            critic = rl_prep.build(store, self.work / "small-critic", rl_prep.Critic(oversample=False))
            rl_prep.shard(critic, self.work / "small", compact=True, batch_size=SMALL_BATCH)

    def load_small(self, dtype, workers, count):
        warm(self.work / "small")
        loader = rl_prep.Loader(self.work / "small", dtype=dtype, workers=workers, infinite=True)
        return batch_rate(loader, count, SMALL_BATCH, lead=200)

    def load_cut(self, folder, each, count, pixels):
        warm(self.work / folder)
        return batch_rate(
            rl_prep.Loader(self.work / folder, each, infinite=True, **pixels), count, each, lead=count // 5
        )

    def prepare_targets(self):
        """22 rare events on the small frames."""

        def events(batch):
            return {f"event_{number}": torch.rand(len(batch["index"])) < 0.003 for number in range(22)}

        torch.manual_seed(0)
        rl_prep.derive(self.work / "small", self.work / "targets", function=events, overwrite=True)

    def load_frames(self, recipe, options, frames, dtype):
        """Frames a second, in batches of SMALL_BATCH frames."""
        warm(self.work / "small")
        data = rl_prep.EpisodeDataset(self.work / "targets", getattr(rl_prep, recipe)(**options), dtype=dtype)
        return batch_rate(rl_prep.Loader(data, SMALL_BATCH // frames, infinite=True), 2500, SMALL_BATCH, lead=200)

    def prepare_many_rows(self):
        inputs.write_states(self.work / "rows.npz", 10_000_000)
        rl_prep.fetch(self.work / "rows.npz", self.work / "rows")
        (self.work / "rows.npz").unlink()

    def chunks(self):
        data = rl_prep.EpisodeDataset(self.work / "states", rl_prep.Chunks(horizon=50))
        return batch_rate(rl_prep.Loader(data, 256, infinite=True), 3000, each=256, lead=100)

    def plain_dataloader(self, in_memory):
        data = rl_prep.EpisodeDataset(self.work / "small", dtype="uint8")
        data = InMemory(data[:]) if in_memory else data
        return batch_rate(torch.utils.data.DataLoader(data, SMALL_BATCH, shuffle=True), 150, SMALL_BATCH, lead=40)

    def outside_kernel(self, folder, batch_size, dtype):
        """The percentage of a batch's time, on one thread, that is not spent in the kernel and may hold the GIL."""
        kernel, name = (compiled, "copy_rows") if dtype == "uint8" else (frames, "gather_frames")
        real, inside = getattr(kernel, name), []
        batches = iter(rl_prep.Loader(self.work / folder, batch_size, dtype=dtype, workers=0, infinite=True))
        batch_rate(batches, 64)
        with mock.patch.object(kernel, name, lambda *arguments: inside.append(1 / rate(1, lambda: real(*arguments)))):
            total = 1 / rate(1, lambda: batch_rate(batches, 128, lead=0))
        return 100 * (1 - sum(inside) / total)

    def derive(self, folder):
        """With a function that only picks one pixel."""
        remove(self.work / "out")
        rows, first = (
            len(rl_prep.EpisodeDataset(self.work / folder)),
            lambda batch: batch["pixel_values"][:, 0, :, 0, 0],
        )
        return rate(rows, lambda: rl_prep.derive(self.work / folder, self.work / "out", name="z", function=first))

    def load_rows(self, folder):
        """The batches that `derive` gives its function."""
        data = rl_prep.EpisodeDataset(self.work / folder, rl_prep.Windows(context=0))
        return rate(len(data), lambda: sum(1 for _ in rl_prep.Loader(data, 64, shuffle=False, cache=0)))

    def load_latents(self):
        if not (self.work / "latents").exists():
            rl_prep.derive(self.work / "store", self.work / "latents", name="z", function=inputs.fake_latents, resize=8)
        warm(self.work / "latents")
        data = rl_prep.EpisodeDataset(self.work / "latents", rl_prep.Windows(obs="z"))
        return batch_rate(rl_prep.Loader(data, BATCH, infinite=True), 500)

    def has_gpu(self):
        return torch.cuda.is_available()

    def load(self, folder, dtype, count):
        """A new loader each time, so the page faults of mapping its files are paid each time."""
        gc.collect()
        warm(self.work / folder)
        return batch_rate(rl_prep.Loader(self.work / folder, BATCH, dtype=dtype, infinite=True, cache=0), count)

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
