"""Loading from a cold disk, beside bare reads of the same bytes.

A measurement evicts the files, and then takes one of three ranks' shuffled epoch, in which no row comes twice.
"""

import gc
import json
import os
import resource
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch

import rl_prep
from benchmarks import inputs
from benchmarks.harness import evict, on_threads, rate, remove, serve

RANKS, SET_BYTES = 3, 3_700_000_000
BATCHES = {"64x64": 256, "240x320": 32, "JPEG": 32, "latents": 32}


def bytes_read():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class Cold:
    def __init__(self, work):
        self.work, self.overheads = work, {}

    def _many_frames(self, frames):
        """A store of the recorded JPEGs, repeated."""
        source = inputs.repeat_jpegs(self.work / "doom", self.work / "repeated", frames)
        store = rl_prep.fetch(source, self.work / "cold-store")
        remove(source)
        return store

    def prepare(self, name):
        self.clear()
        if name == "64x64":
            (source := self.work / "noise").mkdir()
            for number in range(6):
                inputs.write_small_frames(source / f"{number}.npz", SET_BYTES // 6 // (3 * 64 * 64))
            store = rl_prep.fetch(source, self.work / "cold-store")
            remove(source)
            rl_prep.shard(store, self.work / "cold", compact=True)
        elif name == "240x320":
            rl_prep.shard(self._many_frames(SET_BYTES // (3 * 240 * 320)), self.work / "cold", compact=True)
        elif name == "JPEG":
            self._many_frames(SET_BYTES // 2 // 18_000).rename(self.work / "cold")
        else:
            store = self._many_frames(SET_BYTES // (2 * np.prod(inputs.LATENT)))
            rl_prep.derive(store, self.work / "cold", name="z", function=inputs.fake_latents, resize=8)

    def clear(self):
        self._ranges.cache_clear()
        remove(self.work / "cold"), remove(self.work / "cold-store")

    def _loader(self, name):
        recipe = rl_prep.Windows(context=0, obs="z" if name == "latents" else ())
        data = rl_prep.EpisodeDataset(self.work / "cold", recipe, dtype="uint8")
        return rl_prep.Loader(data, BATCHES[name], rank=0, world_size=RANKS, drop_last=True, cache=0)

    @cache  # noqa: B019
    def _ranges(self, name):
        """(file, offset, size) of each sample, in the loader's order."""
        store = json.loads((self.work / "cold/manifest.json").read_text())["store"]
        everything = []
        for file in (store["columns"][0] if name == "latents" else store["cameras"][0])["files"]:
            path, count = self.work / "cold" / file["file"], file["count"]
            if name == "JPEG":
                bounds = np.fromfile(path, "<i8", offset=path.stat().st_size - 8 * (count + 1))
            else:
                size = 2 * np.prod(inputs.LATENT) if name == "latents" else np.prod(file["shape"])
                bounds = file.get("offset", path.stat().st_size - count * size) + size * np.arange(count + 1)
            everything += zip([path] * count, bounds[:-1].tolist(), np.diff(bounds).tolist(), strict=True)
        return [everything[row] for row in torch.cat([batch["index"] for batch in self._loader(name)]).tolist()]

    def load(self, name, cold=True):
        ranges = self._ranges(name)
        gc.collect()
        if cold:
            evict(self.work / "cold")
        loader, before = self._loader(name), bytes_read()
        result = rate(len(ranges), lambda: sum(1 for _ in loader))
        if cold:
            self.overheads[name] = (bytes_read() - before) / 1e6, sum(size for *_, size in ranges) / 1e6
        return result

    def megabytes(self, name):
        """Read from the disk and needed, in the last cold measurement."""
        return self.overheads[name]

    def bare(self, name, threads, ahead):
        """Each range is announced to the kernel `ahead` ranges before it is read into a reused buffer."""
        ranges = self._ranges(name)
        gc.collect()
        evict(self.work / "cold")
        files = {path: os.open(path, os.O_RDONLY) for path in {path for path, *_ in ranges}}
        own = [(files[path], offset, size) for path, offset, size in ranges]

        def read(share):
            buffer = memoryview(bytearray(max(size for *_, size in share)))
            for place in range(-ahead, len(share)):
                if place + ahead < len(share):
                    os.posix_fadvise(*share[place + ahead], os.POSIX_FADV_WILLNEED)
                if place >= 0:
                    file, offset, size = share[place]
                    os.preadv(file, [buffer[:size]], offset)

        result = rate(len(own), lambda: on_threads(read, [own[first::threads] for first in range(threads)], threads))
        for file in files.values():
            os.close(file)
        return result


if __name__ == "__main__":
    serve(Cold(Path(sys.argv[1])))
