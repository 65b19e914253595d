"""The peers of the robot job, and its recording. Runs in their own environment. All give uint8 frames."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets import video_utils
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot_lancedb.convert import convert
from stable_worldmodel.data import HDF5Dataset, LanceDataset, get_format
from torchcodec.decoders import VideoDecoder
from torchvision.transforms.v2 import Resize

import rl_prep.lerobot  # noqa: F401
from benchmarks import record_doom
from benchmarks.harness import CAMERAS, ROBOT_BATCH, ROBOT_STEPS, batch_rate, rate, remove, serve, warm

FPS = 30


def shuffled(data, workers, count, start_method="fork"):
    sampler = torch.utils.data.RandomSampler(data, num_samples=100 * len(data))
    loader = torch.utils.data.DataLoader(
        data,
        ROBOT_BATCH,
        sampler=sampler,
        num_workers=workers,
        multiprocessing_context=start_method if workers else None,
    )
    return batch_rate(loader, count, ROBOT_BATCH, lead=max(workers, 1))


class RobotPeers:
    def __init__(self, work):
        self.work, self.source = work, work / "robot"

    def record(self):
        """With LeRobot's own writer and its default AV1. The second camera mirrors the first."""
        if self.source.exists():
            return
        camera = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
        vector = {"dtype": "float32", "shape": (4,), "names": record_doom.BUTTONS}
        features = dict.fromkeys(CAMERAS, camera) | {"observation.state": vector, "action": vector}
        streaming = {"streaming_encoding": True, "encoder_drop_on_full": False}
        data = LeRobotDataset.create(
            "local/robot", FPS, {k: dict(v) for k, v in features.items()}, self.source, **streaming
        )
        for steps in record_doom.episodes(self.work, ROBOT_STEPS, "640X480"):
            moves = np.float32([record_doom.MOVES[action] for _, action in steps])
            for (frame, _), held, following in zip(steps, moves, np.roll(moves, -1, 0), strict=True):
                views = dict(zip(CAMERAS, (frame, frame[:, ::-1].copy()), strict=True))
                data.add_frame(views | {"observation.state": held, "action": following, "task": "survive"})
            data.save_episode()
        data.finalize()

    def lerobot(self, folder, backend, side, workers):
        warm(self.work / folder)
        video_utils._default_decoder_cache.clear()  # forked workers would share an earlier run's open files
        data = LeRobotDataset(
            "local/robot",
            self.work / folder,
            image_transforms=Resize((side, side)) if side else None,
            delta_timestamps={name: [-1 / FPS, 0] for name in CAMERAS},
            video_backend=backend,
            return_uint8=True,
        )
        return shuffled(data, workers, 4 if backend == "pyav" else 8, "forkserver" if folder == "lance" else "fork")

    def as_in_training(self, folder, side, count):
        """With the DataLoader's settings in lerobot-train. `side` is for frames that it has yet to resize."""
        warm(self.work / folder)
        data = LeRobotDataset(
            "local/robot",
            self.work / folder,
            image_transforms=Resize((side, side)) if side else None,
            delta_timestamps={name: [-1 / FPS, 0] for name in (*CAMERAS, "observation.state")}
            | {"action": [step / FPS for step in range(-1, 15)]},
            return_uint8=True,
        )
        sampler = torch.utils.data.RandomSampler(data, num_samples=100 * len(data))
        settings = {"num_workers": 4, "prefetch_factor": 4, "multiprocessing_context": "spawn"}
        # The lead outlasts the sixteen batches that are made ahead while the workers start.
        return batch_rate(torch.utils.data.DataLoader(data, 8, sampler=sampler, **settings), count, 8, lead=32)

    def prepare_lance(self):
        remove(self.work / "lance")
        return rate(ROBOT_STEPS, lambda: convert(self.work / "lance", root=self.source))

    def _episodes(self, side):
        """Decoded in order with torchcodec, the cameras side by side: far quicker than going through LeRobotDataset."""
        data, resize = LeRobotDataset("local/robot", self.source), Resize((side, side))
        table = data.hf_dataset.with_format("numpy")

        def frames(name, episode):
            decoder = VideoDecoder(self.source / data.meta.get_video_file_path(episode["episode_index"], name))
            first = round(episode[f"videos/{name}/from_timestamp"] * FPS)
            return [resize(decoder[first + step]).permute(1, 2, 0).numpy() for step in range(episode["length"])]

        with ThreadPoolExecutor(len(CAMERAS)) as pool:
            for episode in data.meta.episodes:
                rows = table[episode["dataset_from_index"] : episode["dataset_to_index"]]
                views = pool.map(frames, CAMERAS, [episode] * len(CAMERAS))
                columns = {"action": list(rows["action"]), "state": list(rows["observation.state"])}
                yield columns | {f"pixels_{number}": view for number, view in enumerate(views)}

    def prepare_worldmodel(self, kind, side):
        def write():
            with get_format(kind).open_writer(self._worldmodel_file(kind)) as writer:
                writer.write_episodes(self._episodes(side))

        remove(self._worldmodel_file(kind).parent)
        return rate(ROBOT_STEPS, write)

    def _worldmodel_file(self, kind):
        return self.work / f"worldmodel-{kind}" / {"lance": "robot.lance", "hdf5": "robot.h5"}[kind]

    def worldmodel(self, kind, workers):
        warm((path := self._worldmodel_file(kind)).parent)
        if kind == "lance":
            return shuffled(LanceDataset(path, num_steps=2), workers, 24, "forkserver")
        return shuffled(HDF5Dataset(path=path, num_steps=2, keys_to_cache=["action", "state"]), workers, 48)


if __name__ == "__main__":
    serve(RobotPeers(Path(sys.argv[1])))
