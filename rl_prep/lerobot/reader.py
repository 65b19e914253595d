"""The names that LeRobot asks a reader's module for."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.feature_utils import check_delta_timestamps, get_delta_indices
from lerobot.datasets.utils import resolve_episode_indices

from rl_prep.core.errors import RlPrepError
from rl_prep.disk.disk_cache import cache_home
from rl_prep.disk.workspace import replacing
from rl_prep.exporting.items import Items, open_link
from rl_prep.exporting.table import folder_of
from rl_prep.remote.address import as_place


class Reader(BaseDatasetReader):  # type: ignore[misc]
    def __init__(
        self,
        meta: Any,
        root: str | Path | None,
        episodes: list[int] | None,
        delta_timestamps: dict[str, list[float]] | None,
        image_transforms: Callable[[Any], Any] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        **_: Any,
    ) -> None:
        self.episodes = resolve_episode_indices(episodes, meta.total_episodes)
        self.set_image_transforms(image_transforms)
        check_delta_timestamps(delta_timestamps or {}, meta.fps, tolerance_s)
        offsets = get_delta_indices(delta_timestamps or {}, meta.fps)
        self._items = Items(
            as_place("root", root or meta.root), self.episodes, offsets, return_uint8, depth_output_unit
        )
        self._cameras = [key for key in meta.camera_keys if key not in meta.depth_keys]
        self._tasks, self._episodes = list(meta.tasks.index), meta.total_episodes

    @property
    def num_frames(self) -> int:
        return len(self._items)

    @property
    def num_episodes(self) -> int:
        return int(self._episodes) if self.episodes is None else len(self.episodes)

    @cached_property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        if self.episodes is None:
            return None
        return {index: place for place, index in enumerate(self._items.index.numbers().tolist())}

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[dict[str, Any]]:
        items = self._items.take(indices)
        for item in items:
            item["task"] = self._tasks[int(item["task_index"])]
            for key in self._cameras if self._image_transforms else ():
                item[key] = self._image_transforms(item[key])
        return items


DATASET_READER = Reader


def localize_root(repo_id: str | None, root: str | Path, revision: str | None = None, **_: Any) -> Path:
    """Download the metadata of a linked export at an address. LeRobot asks each reader, until one does not refuse."""
    try:
        folder, manifest, split = open_link(as_place("root", str(root)))
    except RlPrepError as error:
        raise FileNotFoundError(str(error)) from error
    local = cache_home() / "lerobot" / manifest.checksum
    for name in (name for name in manifest.files if name.startswith(f"{folder_of(split)}meta/")):
        if not (local / name).exists():
            with replacing(local / name) as file:
                file.write(folder.map(name).tobytes())
    return local / folder_of(split)
