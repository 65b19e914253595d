"""Inputs that are derived from the recorded frames, or made up."""

from itertools import cycle

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.harness import LATENT

STATE, ACTION, EPISODE = 29, 8, 1000  # the sizes of OGBench's ant


def write_states(path, rows):
    rng = np.random.default_rng(0)
    np.savez(
        path,
        observations=rng.random((rows, STATE), np.float32),
        actions=rng.random((rows, ACTION), np.float32),
        rewards=(rng.random(rows) < 0.01).astype(np.float32),
        terminals=np.zeros(rows, bool),
        timeouts=np.arange(rows) % EPISODE == EPISODE - 1,
    )


def write_small_frames(path, rows, side=64, episode=EPISODE):
    """Frames with rare rewards. What they show makes no difference to a copy."""
    rng = np.random.default_rng(0)
    np.savez(
        path,
        image=rng.integers(0, 256, (rows, side, side, 3), np.uint8),
        actions=rng.integers(0, 17, rows),
        rewards=(rng.random(rows) < 0.01).astype(np.float32),
        terminals=np.zeros(rows, bool),
        timeouts=np.arange(rows) % episode == episode - 1,
    )


def repeat_jpegs(recorded, folder, frames):
    tables = [pq.read_table(path) for path in sorted(recorded.iterdir())]
    folder.mkdir()
    for number, table in enumerate(cycle(tables)):
        if not len(table := table.slice(0, frames)):
            return folder
        pq.write_table(table.set_column(0, "episode_id", [[number] * len(table)]), folder / f"{number}.parquet")
        frames -= len(table)


def fake_latents(batch):
    """Of the size that dinov2-small gives, as float16."""
    return torch.zeros((len(batch["index"]), *LATENT), dtype=torch.float16) + batch["step"][:, None, None]
