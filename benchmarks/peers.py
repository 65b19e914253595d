"""What people would use instead. Runs in the peers' environment. Only the plain pipeline is made to pad."""

import io
import sys
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image

from benchmarks.harness import BATCH, CORES, WINDOW, batch_rate, rate, remove, serve, warm


def decode(jpeg, side=None):
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    return image.resize((side, side), Image.BILINEAR) if side else image


def decode_rows(rows, side, as_bytes):
    """`datasets` writes bare bytes much faster than the arrays that most people would return."""
    images = (decode(jpeg, side) for jpeg in rows["frames"])
    return {"frames": [image.tobytes() if as_bytes else np.asarray(image) for image in images]}


class PlainWindows(torch.utils.data.Dataset):
    def __init__(self, table, floats):
        self.table, self.floats, self.steps = table, floats, list(table["step_ids"])

    def __len__(self):
        return len(self.steps)

    def __getitem__(self, row):
        rows = self.table[row - min(self.steps[row], WINDOW - 1) : row + 1]
        frames, actions = torch.zeros(WINDOW, 3, 240, 320, dtype=torch.uint8), torch.zeros(WINDOW, dtype=torch.int64)
        for slot, jpeg in enumerate(rows["frames"], WINDOW - len(rows["frames"])):
            frames[slot] = torch.from_numpy(np.array(decode(jpeg))).permute(2, 0, 1)
        actions[-len(rows["actions"]) :] = torch.tensor(rows["actions"])
        return {"pixel_values": frames.float().div_(127.5).sub_(1) if self.floats else frames, "actions": actions}


def written_window(folder, row):
    """One flat array, for LitData's quickest reader. It gets no actions to carry."""
    return np.load(folder / "frames.npy", mmap_mode="r")[np.maximum(np.arange(row - WINDOW + 1, row + 1), 0)].reshape(
        -1
    )


def stack_windows(windows):
    """Through NumPy, whose huge pages make this several times faster than torch's own collating."""
    return torch.from_numpy(np.stack(windows)).view(-1, WINDOW, 3, 240, 320)


class Peers:
    def __init__(self, work):
        self.work = work
        self.table = datasets.Dataset.from_parquet([str(path) for path in sorted((work / "doom").iterdir())])

    def prepare_loaders(self):
        import litdata
        from tensordict import TensorDict

        frames = np.stack([np.asarray(decode(jpeg)).transpose(2, 0, 1) for jpeg in self.table["frames"]])
        columns = {
            "pixel_values": frames,
            "actions": list(self.table["actions"]),
            "episode": list(self.table["episode_id"]),
        }
        TensorDict({name: torch.tensor(values) for name, values in columns.items()}, [len(frames)]).memmap(
            self.work / "torchrl"
        )
        np.save(self.work / "frames.npy", frames)
        rows, out = list(range(len(frames))), str(self.work / "litdata")
        litdata.optimize(
            partial(written_window, self.work),
            rows,
            out,
            chunk_bytes="256MB",
            num_workers=CORES,
            item_loader=litdata.TokensLoader(),
        )
        (self.work / "frames.npy").unlink()

    def plain(self, floats, workers):
        loader = torch.utils.data.DataLoader(PlainWindows(self.table, floats), BATCH, shuffle=True, num_workers=workers)
        return batch_rate(loader, 24, lead=2)

    def torchrl(self, prefetch):
        from tensordict import TensorDict
        from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage

        warm(self.work / "torchrl")
        sampler = SliceSampler(
            slice_len=WINDOW, traj_key="episode", truncated_key=None, cache_values=True, strict_length=True
        )
        storage = TensorStorage(TensorDict.load_memmap(self.work / "torchrl"))
        buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH * WINDOW, prefetch=prefetch or None)
        return batch_rate(iter(buffer.sample, None), 100)

    def litdata(self, workers):
        import litdata

        warm(self.work / "litdata")
        data = litdata.StreamingDataset(
            str(self.work / "litdata"), shuffle=True, item_loader=litdata.TokensLoader(WINDOW * 3 * 240 * 320)
        )
        loader = litdata.StreamingDataLoader(data, batch_size=BATCH, num_workers=workers, collate_fn=stack_windows)
        return batch_rate(loader, 100)

    def map(self, side, batch_size, as_bytes):
        out = self.work / "mapped"
        remove(out)
        out.mkdir()
        settings = {"batched": True, "batch_size": batch_size, "writer_batch_size": batch_size, "num_proc": CORES}
        result = rate(
            len(self.table),
            lambda: self.table.map(
                decode_rows,
                fn_kwargs={"side": side, "as_bytes": as_bytes},
                cache_file_name=str(out / "cache.arrow"),
                **settings,
            ),
        )
        remove(out)
        return result


if __name__ == "__main__":
    serve(Peers(Path(sys.argv[1])))
