"""Ready-made shards decode the frames that samples share only once, into compact files that last for one job."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.progress import track
from rl_prep.core.ranges import firsts_of, in_chunks
from rl_prep.disk.camera import Camera
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.manifest import Listing
from rl_prep.disk.runs import frame_runs
from rl_prep.disk.specs import CameraSpec
from rl_prep.disk.workspace import SCRATCH, replacing
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job
from rl_prep.loading.makers import FromSamples
from rl_prep.sets.dataset import Dataset
from rl_prep.shards.decoding import decode_cameras
from rl_prep.shards.request import Request

_PLAN_SAMPLES = 1 << 16
_INDEX = f"{SCRATCH}decoded.json"


class _Decoded(msgspec.Struct):
    cameras: list[CameraSpec]
    files: Listing


def frames_to_decode(dataset: Dataset, makers: Collection[FromSamples]) -> dict[str, Array]:
    """The FRAME_RUNS in use, for each camera that is video or whose frames several samples share."""
    cameras, total = dataset.set.cameras, dataset.set.rows
    encoded = [camera.name for camera in next(iter(makers)).batcher.encoded]
    if not encoded:
        return {}
    used, uses = {name: np.zeros(total, bool) for name in encoded}, dict.fromkeys(encoded, 0)
    with track("Planning", sum(maker.schedule.size for maker in makers), "samples") as advance:
        for maker in makers:
            for positions in in_chunks(range(maker.schedule.size), _PLAN_SAMPLES):
                for read in maker.plan(0, positions).pictures.values():
                    if read.stream.name in used:
                        rows = read.rows[(read.rows >= 0) & (read.rows < total)]  # a pool's goals lie beyond
                        used[read.stream.name][rows] = True
                        uses[read.stream.name] += len(rows)
                advance(len(positions))
    wanted = {}
    for name, mask in used.items():
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        counts = edges[1::2] - edges[::2]
        if len(counts) and (uses[name] > counts.sum() or "video" in cameras[name].kinds):
            wanted[name] = frame_runs(edges[::2], firsts_of(counts), counts)
    return wanted


def decode_ahead(job: Job, engine: Engine, request: Request, wanted: dict[str, Array]) -> None:
    cameras = decode_cameras(job, engine, request, wanted, SCRATCH)
    files = {name: entry for name, entry in job.space.written.items() if name.startswith(SCRATCH)}
    with replacing(job.space.root / _INDEX) as file:
        file.write(msgspec.json.encode(_Decoded(cameras, files)))


def with_decoded(dataset: Dataset, root: Path) -> Dataset:
    """The same dataset, reading what `decode_ahead` left in the workspace at `root`."""
    decoded = msgspec.json.decode((root / _INDEX).read_bytes(), type=_Decoded)
    files = ListedFiles(root, decoded.files)
    cameras = {spec.name: Camera(files, spec, dataset.set.episodes) for spec in decoded.cameras}
    return replace(dataset, set=dataset.set.with_cameras(cameras))
