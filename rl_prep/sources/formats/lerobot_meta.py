"""LeRobot's metadata, versions 2.0 to 3.0: its episodes, its tasks, and where their files are."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl_prep.core.arrays import Json
from rl_prep.core.errors import DataError
from rl_prep.core.progress import warn
from rl_prep.disk.specs import DepthCode
from rl_prep.sources.files.arrays import as_rate
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tables import whole_table
from rl_prep.sources.places.base import Files

INFO, _MODALITY = "meta/info.json", "meta/modality.json"
VERSION = "v3.0"  # the one that is written
READER = "rl-prep"  # the storage format under which LeRobot asks `rl_prep.lerobot` for the rows
LANGUAGE, SUBTASK = "language_persistent", "subtask"  # the column of texts that hold for a while, and one style of them
_DEPTH_RANGE, _DEPTH_LEVELS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5}, 4095

_FIELD = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
_MOST_TASKS = 1_000_000
DATA_PATHS = (  # LeRobot's own defaults, before version 3 and since
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
)


def refuse_v1(label: str) -> DataError:
    return DataError(
        f"{label} is in the obsolete LeRobot v1 layout, which rl-prep does not read. Fetch a later version with "
        "--revision v2.1 or v3.0, or convert it with LeRobot's own scripts."
    )


def fill(template: str, values: Mapping[str, Any]) -> str:
    """A path template, filled in. It is someone else's text, so it never goes to `str.format`."""
    return _FIELD.sub(lambda field: format(values[field[1]], field[2] or ""), template)


def template_pattern(template: str, **known: str) -> re.Pattern[str]:
    """Matches every path that the template can give."""
    pieces = _FIELD.split(template)
    fields = [re.escape(known[name]) if name in known else r"\d+" for name in pieces[1::3]]
    return re.compile("".join(re.escape(text) + field for text, field in zip(pieces[::3], [*fields, ""], strict=True)))


def _flat_names(stated: Any) -> list[str]:
    """A feature's `names` are a list, lists by group such as {"motors": [...]}, or each name with its position."""
    if isinstance(stated, dict) and all(isinstance(position, int) for position in stated.values()):
        return sorted(stated, key=stated.__getitem__) if set(stated.values()) == set(range(len(stated))) else []
    if isinstance(stated, dict):
        groups = {group: _flat_names(part) for group, part in stated.items()}
        flat = [name for part in groups.values() for name in part]
        repeated = len(set(flat)) < len(flat)
        return [f"{group}.{name}" for group, part in groups.items() for name in part] if repeated else flat
    if isinstance(stated, list):
        return [name for part in stated for name in _flat_names(part)]
    return [stated] if isinstance(stated, str) else []


def depth_details(code: DepthCode) -> Json:
    """The entries of info.json from which `Meta.depth_code` gives this code for a video."""
    low, high = code.offset, code.offset + code.scale * _DEPTH_LEVELS
    if code.shift is not None:
        low, high = math.exp(low) - code.shift, math.exp(high) - code.shift
    details = {"depth_min": low, "depth_max": high, "shift": code.shift or 0.0}
    return {f"video.{name}": round(value, 12) for name, value in details.items()} | {
        "video.use_log": code.shift is not None
    }


class Meta:
    def __init__(self, files: Files) -> None:
        self._files = files
        self.info: Json = files.json(INFO)
        with reading(INFO):
            if "codebase_version" not in self.info:
                raise DataError(f"{INFO} has no codebase_version. Add it, or read the tables with --subdir data.")
            self.version = str(self.info["codebase_version"])
            if self.version.startswith("v1"):
                raise refuse_v1(files.label)
            if not self.version.startswith(("v2.", "v3.")):
                raise DataError(
                    f"{files.label} is LeRobot {self.version}, and rl-prep reads v2.0 to v3.0. Try --revision v3.0."
                )
            if (storage := self.info.get("storage_format") or "parquet") not in ("parquet", "lerobot"):
                raise DataError(
                    f"{files.label} is a LeRobot data set with the storage format {storage!r}, and rl-prep reads "
                    "only Parquet with MP4. Fetch the data set that it was converted from."
                )
            self.joined = self.version.startswith("v3")  # whether a file holds many episodes
            self.features: dict[str, Json] = {name: dict(feature) for name, feature in self.info["features"].items()}
            self.videos = [name for name, feature in self.features.items() if feature.get("dtype") == "video"]
            self.data_path = files.root.name(self.info.get("data_path") or DATA_PATHS[self.joined])
            self.video_path = files.root.name(self.info.get("video_path") or ".")

    def _records(self, stem: str) -> list[Json]:
        names = [name for name in self._files.sizes if re.fullmatch(rf"meta/{stem}(\.jsonl|(/.*)?\.parquet)", name)]
        names = [name for name in names if name.endswith(".parquet") == self.joined] or names
        self._files.get(names)
        records: list[Json] = []
        for name in names:
            if name.endswith(".parquet"):
                records += whole_table(self._files.path(name), name, skip="stats/")
                continue
            text = self._files.text(name)
            with reading(name):
                records += [dict(json.loads(line)) for line in re.split("[\r\n]", text) if line.strip()]
        return records

    def episodes(self) -> dict[int, Json]:
        records = self._records("episodes")
        if not records:
            raise DataError(
                f"{self._files.label} lists no episodes in meta/. Restore those files, or read its tables with "
                "--subdir data."
            )
        with reading("meta/episodes"):
            episodes = {int(record["episode_index"]): {**record, "length": int(record["length"])} for record in records}
        if len(episodes) < len(records):
            raise DataError("meta/episodes lists an episode twice. Remove the wrong entry.")
        return dict(sorted(episodes.items()))

    def texts(self, kind: str) -> list[str]:
        """The text of each task_index or subtask_index. Version 3 may keep it as the table's index."""
        records = self._records(f"{kind}s")
        with reading(f"meta/{kind}s"):
            texts = {int(own[f"{kind}_index"]): own.get(kind, own.get("__index_level_0__", "")) for own in records}
        return [str(texts.get(index, "")) for index in range(min(max(texts, default=-1) + 1, _MOST_TASKS))]

    def path(self, record: Json, camera: str | None = None) -> str | None:
        """An episode's table, or its video of a camera. None where version 3 gives no file numbers."""
        with reading(INFO):
            episode, prefix = int(record["episode_index"]), f"videos/{camera}" if camera else "data"
            values = {
                "episode_index": episode,
                "episode_chunk": episode // int(self.info.get("chunks_size") or 1000),
                "video_key": camera,
            }
            if self.joined:
                if any(record.get(f"{prefix}/{name}") is None for name in ("chunk_index", "file_index")):
                    return None
                values |= {name: int(record[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
            name = self._files.root.name(fill(self.video_path if camera else self.data_path, values))
            # GR00T's template has the episode's number where its files have the chunk's.
            moved = re.sub(r"chunk-\d+", f"chunk-{values['episode_chunk']:03d}", name)
            return name if self.joined or self._files.has(name) or not self._files.has(moved) else moved

    @property
    def fps(self) -> float | None:
        return as_rate(self.info.get("fps"))

    @property
    def robot_type(self) -> str | None:
        return stated if isinstance(stated := self.info.get("robot_type"), str) else None

    def dimensions(self) -> dict[str, Sequence[str]]:
        """The features' names. They count only where there is one for each component, since some name their axes."""
        return {name: _flat_names(feature.get("names")) for name, feature in self.features.items()}

    def _details(self, camera: str) -> Json:
        feature = self.features.get(camera, {})
        return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}

    def is_depth(self, camera: str) -> bool:
        return bool(self._details(camera).get("is_depth_map") or self._details(camera).get("video.is_depth_map"))

    def has_depth_in_colour(self, camera: str) -> bool:
        """Older sets put depth through an ordinary codec, from which no distance comes back."""
        is_deep = self._details(camera).get("video.pix_fmt") == "gray12le"
        return self.is_depth(camera) and camera in self.videos and not is_deep

    def depth_code(self, camera: str) -> DepthCode | None:
        """None for pictures whose type alone gives their unit."""
        details = self._details(camera)
        if camera not in self.videos:
            return {"mm": DepthCode(0.001), "m": DepthCode(1)}.get(str(details.get("depth_unit")))
        with reading(INFO):
            low, high, shift = (float(details.get(f"video.{name}", usual)) for name, usual in _DEPTH_RANGE.items())
            if not details.get("video.use_log", True):
                return DepthCode((high - low) / _DEPTH_LEVELS, low)
            return DepthCode(math.log((high + shift) / (low + shift)) / _DEPTH_LEVELS, math.log(low + shift), shift)

    def slices(self) -> dict[str, dict[str, tuple[int, int]]]:
        """GR00T's names for parts of the state and of the action."""
        found: dict[str, dict[str, tuple[int, int]]] = {}
        if _MODALITY not in self._files.sizes:
            return found
        try:
            with self._files.glancing(), reading(_MODALITY):
                modality = self._files.json(_MODALITY)
                for kind, usual in (("state", "observation.state"), ("action", "action")):
                    for name, part in modality.get(kind, {}).items():
                        column = found.setdefault(part.get("original_key") or usual, {})
                        column[f"{kind}.{name}"] = int(part["start"]), int(part["end"])
        except DataError as error:
            warn(f"Going on without the names of parts, which only `edit --select` uses. {error.args[0]}")
            return {}
        return found
