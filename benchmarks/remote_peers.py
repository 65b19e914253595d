"""The streaming peers on the same bucket. They keep samples, so each window holds its own ten JPEGs."""

import json
import sys
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import MagicMock

import litdata
import numpy as np
import simplejpeg
import torch

from benchmarks.harness import (
    CORES,
    REMOTE_EPISODES,
    REMOTE_STEPS,
    SMALL_BATCH,
    WINDOW,
    remove,
    serve,
    use_bucket,
    whole_epoch,
)

litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for that
FILE_BYTES = 64 << 20  # the default of Mosaic Streaming, and what LitData recommends


@cache
def jpegs(folder):
    found = []
    for file in json.loads((folder / "manifest.json").read_text())["store"]["cameras"][0]["files"]:
        data = (folder / file["file"]).read_bytes()
        bounds = np.frombuffer(data[-8 * (file["count"] + 1) :], "<i8")
        found += [data[start:stop] for start, stop in pairwise(bounds)]
    return found


def window(folder, row):
    episode, step = divmod(row, REMOTE_STEPS)
    own = jpegs(folder)[row - min(step, WINDOW - 1) : row + 1]
    return {"episode": episode, "sizes": np.array(list(map(len, own)), np.int32).tobytes(), "frames": b"".join(own)}


def collate(windows):
    frames = np.zeros((len(windows), WINDOW, 64, 64, 3), np.uint8)
    for out, own in zip(frames, windows, strict=True):
        stops, data = np.cumsum(np.frombuffer(own["sizes"], np.int32)).tolist(), memoryview(own["frames"])
        for slot, start, stop in zip(out[-len(stops) :], [0, *stops], stops, strict=False):
            simplejpeg.decode_jpeg(data[start:stop], buffer=slot)
    return {"pixel_values": torch.from_numpy(frames), "episode": torch.tensor([own["episode"] for own in windows])}


def import_mosaic():
    """Without its own DataLoader and its ready-made sets, which import transformers and torchvision."""
    unused = ("base.dataloader", "multimodal", "text", "vision")
    sys.modules.update({f"streaming.{name}": MagicMock() for name in unused})
    import streaming

    return streaming


class Peers:
    def __init__(self, work):
        self.work = work

    def prepare(self, url):
        use_bucket(url)
        self.url, make, rows = (
            url,
            partial(window, self.work / "remote-JPEG-64x64"),
            range(REMOTE_EPISODES * REMOTE_STEPS),
        )
        litdata.optimize(make, list(rows), str(self.work / "remote-litdata"), chunk_bytes=FILE_BYTES, num_workers=1)
        columns = {"episode": "int", "sizes": "bytes", "frames": "bytes"}
        with import_mosaic().MDSWriter(
            out=str(self.work / "remote-mosaic"), columns=columns, size_limit=FILE_BYTES
        ) as writer:
            for row in rows:
                writer.write(make(row))

    def _epoch(self, open_batches):
        remove(self.work / "remote-cache")
        return whole_epoch(self.url, partial(open_batches, str(self.work / "remote-cache")))

    def litdata(self):
        def batches(cache_dir):
            data = litdata.StreamingDataset("s3://lab/remote-litdata", cache_dir=cache_dir, shuffle=True)
            return litdata.StreamingDataLoader(
                data, batch_size=SMALL_BATCH, num_workers=CORES, collate_fn=collate, multiprocessing_context="fork"
            )

        return self._epoch(batches)

    def mosaic(self):
        def batches(local):
            streaming = import_mosaic()
            streaming.base.util.clean_stale_shared_memory()
            data = streaming.StreamingDataset(
                remote="s3://lab/remote-mosaic", local=local, shuffle=True, batch_size=SMALL_BATCH
            )
            return torch.utils.data.DataLoader(
                data, SMALL_BATCH, num_workers=CORES, collate_fn=collate, multiprocessing_context="fork"
            )

        return self._epoch(batches)


if __name__ == "__main__":
    serve(Peers(Path(sys.argv[1])))
