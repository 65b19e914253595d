"""Episodes that identify themselves: a state is (episode, step), and a frame shows both as grey levels."""

import io
import re
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from rl_prep import EpisodeDataset, Loader
from rl_prep.cli.app import app
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.frame_files import open_frames
from rl_prep.disk.manifest import FileEntry
from rl_prep.disk.specs import VideoFile

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples" / "data"
PAD = [-1, -1]


def frame(episode, step, size=(16, 32)):
    """Four bands: two digits of the episode and two of the step, far enough apart to survive a video codec."""
    levels = 30 + 20 * np.array([episode // 10, episode % 10, step // 10, step % 10], np.uint8)
    return np.broadcast_to(np.repeat(levels, size[1] // 4)[None, :, None], (*size, 3)).copy()


def read_off(frames):
    """The [episode, step] of uint8 frames [..., C, H, W], and PAD for black."""
    width = frames.shape[-1]
    digits = np.rint((np.asarray(frames)[..., 0, frames.shape[-2] // 2, width // 8 :: width // 4] - 30.0) / 20).astype(
        int
    )
    places = 10 * digits[..., ::2] + digits[..., 1::2]
    return np.where(np.asarray(frames).any((-3, -2, -1))[..., None], places, -1).tolist()


def encode(pixels, format="PNG", **settings):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


@dataclass
class Episode:
    """States 0 to len(rewards). Step t leads from state t to state t + 1."""

    id: int
    rewards: list
    terminal: bool

    @property
    def steps(self):
        return len(self.rewards)

    @property
    def actions(self):
        return [1 + (3 * self.id + step) % 7 for step in range(self.steps)]

    @property
    def states(self):
        return np.array([[self.id, step] for step in range(self.steps + 1)], np.float32)

    @property
    def frames(self):
        return np.stack([frame(self.id, step) for step in range(self.steps + 1)])

    def flags(self, terminal):
        return np.array([step == self.steps - 1 and self.terminal == terminal for step in range(self.steps)], bool)


def make_episodes(lengths=(6, 1, 2, 3, 4, 11)):
    return [
        Episode(id, [0.5 * (step + 1) if (id + step) % 3 == 2 else 0.0 for step in range(steps)], id % 2 == 0)
        for id, steps in enumerate(lengths)
    ]


def everything(path, recipe=None, **options):
    return EpisodeDataset(path, recipe, **{"dtype": torch.uint8, **options})[:]


def as_lists(batches):
    return [
        {name: part if isinstance(part, list) else part.tolist() for name, part in batch.items()} for batch in batches
    ]


def assert_same(batch, other):
    assert list(batch) == list(other)
    for name in batch:
        torch.testing.assert_close(
            batch[name], other[name], rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


def on_ranks(make, ranks, global_batch, state=None, batches=None):
    """The global batches of `make(batch_size=, rank=, world_size=)`'s loaders, as lists, and their state after."""
    loaders = [make(batch_size=global_batch // ranks, rank=rank, world_size=ranks) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    steps = zip(*(as_lists(islice(loader, batches)) for loader in loaders), strict=True)
    joined = [{name: [value for part in parts for value in part[name]] for name in parts[0]} for parts in steps]
    return joined, loaders[0].state_dict()


def assert_resumes_on_other_ranks(path, **options):
    """Through the end of an epoch, from two ranks to three."""
    make = partial(Loader, path, seed=3, infinite=True, drop_last=True, **options)
    epoch = len(make(batch_size=6))
    unbroken, _ = on_ranks(make, 1, 6, batches=2 * epoch + 2)
    before, state = on_ranks(make, 2, 6, batches=epoch + 1)
    assert before + on_ranks(make, 3, 6, state, epoch + 1)[0] == unbroken
    assert unbroken[:epoch] != unbroken[epoch : 2 * epoch]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(*arguments, code=0):
    """Run a command in this process. A traceback would be an exception here."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def decode_video(path, index, numbers, orientation=1):
    """Frames of a bare video file, the way that a store's are decoded."""
    np.save(path.with_name("index.npy"), index)
    files = {name: FileEntry(path.with_name(name).stat().st_size, "") for name in (path.name, "index.npy")}
    spec = VideoFile(file=path.name, count=len(index), index="index.npy", orientation=orientation)
    return open_frames(ListedFiles(path.parent, files), spec).decode(np.array(numbers), 3)


@contextmanager
def refused(kind, match):
    """As `pytest.raises`, but for the message as a command gives it, with flags in place of keywords."""
    with pytest.raises(kind) as raised:
        yield raised
    assert re.search(match, "\n".join(raised.value.args)), raised.value.args
