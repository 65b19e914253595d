"""Minari: HDF5 with a group `episode_<i>` for each episode, or a folder of Arrow or Parquet for each."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl_prep.core.errors import DataError
from rl_prep.sources.episodes import Part, Reader, Source, Steps
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tables import table_batches
from rl_prep.sources.formats.contents import Contents, nested_sets
from rl_prep.sources.formats.groups import WHOLE_EPISODES, groups_source, short_names
from rl_prep.sources.formats.tables import head
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.splits import only_split

_STATED = WHOLE_EPISODES | {"alignment": "from"}


def _shapes(name: str, space: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Arrow storage flattens each array, so its shape has to come from the space."""
    space = json.loads(space) if isinstance(space, str) else space
    parts = space.get("subspaces", {})
    for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _shapes(f"{name}.{key}", part)
    if space.get("type") == "Box":
        yield name, tuple(space["shape"])
    elif space.get("type") == "MultiBinary":
        yield name, tuple(np.ravel(space["n"]).tolist())
    elif space.get("type") == "MultiDiscrete":
        yield name, np.shape(space["nvec"])


@dataclass(frozen=True)
class MinariTables(Reader):
    shapes: dict[str, tuple[int, ...]]

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        import pyarrow as pa

        from rl_prep.sources.files.arrow_values import ArrowArray

        batches, arrays = [columns for _, columns in table_batches(self.root.path(parts[0].file), parts[0].file)], {}
        for column in batches[0]:
            values = pa.chunked_array([batch[column] for batch in batches])
            has_filler = column.split(".")[0] in ("actions", "rewards", "terminations", "truncations")
            arrays[column.replace(".", "/")] = ArrowArray(
                values[:-1] if has_filler else values, self.shapes.get(column)
            )
        yield Steps(parts[0], short_names(arrays))


def _data_folders(names: Collection[str]) -> list[str]:
    """The `data` folders of the Minari sets among these files."""
    hdf5 = (posixpath.dirname(name) for name in names if posixpath.basename(name) == "main_data.hdf5")
    tables = (found[1] or "" for name in names if (found := re.fullmatch(r"(?:(.*)/)?\d+/part-0\.\w+", name)))
    return sorted({*hdf5, *(folder for folder in tables if posixpath.join(folder, "metadata.json") in names)})


def _open_tables(files: Files, folder: str) -> Source:
    pattern = re.compile(re.escape(posixpath.join(folder, "")) + r"(\d+)/part-(\d+)\.\w+")
    parts = [found for name in files.sizes if (found := pattern.fullmatch(name))]
    if extra := [found[0] for found in parts if int(found[2])]:
        raise DataError(f"{extra[0]}: an episode in several parts is not read. Join them into part-0.")
    metadata = files.json(name := posixpath.join(folder, "metadata.json"))
    with reading(name):
        shapes = dict(_shapes("observations", metadata["observation_space"]))
        shapes.update(_shapes("actions", metadata["action_space"]))
    return Source(
        title="Minari",
        files=files,
        reader=MinariTables(files.root, shapes),
        parts=[Part(found[0], id=int(found[1])) for found in parts],
        mapping=Mapping(),
        listed=True,
        listing=lambda part: head(files, part.file),
    )


def open_source(contents: Contents) -> Source | None:
    if not (folders := _data_folders((files := contents.files).sizes)):
        return None
    if folders not in (["data"], [""]):
        raise nested_sets(files, [posixpath.dirname(folder) or folder for folder in folders], "Minari data set")
    only_split(files, contents.options)
    main = posixpath.join(folders[0], "main_data.hdf5")
    source = groups_source(contents, [main]) if main in files.sizes else _open_tables(files, folders[0])
    source.mapping.offer(_STATED, "format", "Minari")
    return replace(source, title="Minari", extras=r"\.json$")
