"""What stands beside a video and describes a whole episode: a JSON document, a table's row, or a file of arrays."""

import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from rl_prep.core import names
from rl_prep.sources.account import VIDEO_SUFFIXES
from rl_prep.sources.files.arrays import Unread, open_arrays
from rl_prep.sources.files.npz import NpzArray
from rl_prep.sources.files.tables import Columns, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.footage.videos.names import CAMERA, Cameras

ARRAY_SUFFIXES = (".npz", ".npy")

_TASKS = ("texts", "text", "language_instruction", "instruction", "caption", "prompt", "task")
_STEP_LISTS = ("steps", "frames", "data", "records")  # lists of objects whose fields go by their own names


@dataclass(frozen=True)
class Document:
    lists: dict[str, Any]  # Arrow arrays, or those of a NumPy file
    values: Columns = field(default_factory=dict)  # one for the whole episode
    paths: Cameras = field(default_factory=dict)  # as they are written
    task: str = ""
    unread: Unread = field(default_factory=dict)


def _paths(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _paths(item)]
    return [value.strip()] if isinstance(value, str) and value.strip().lower().endswith(VIDEO_SUFFIXES) else []


def path_columns(columns: Columns) -> list[str]:
    return [
        name for name, values in columns.items() if "string" in str(values.type) and _paths(values[:16].to_pylist())
    ]


def video_paths(cells: dict[str, Any]) -> Cameras:
    """The videos that one row names. `video_path` gives the camera `video`, and a list `video`, `video_1`, ..."""
    found = {}
    for column, cell in cells.items():
        camera = re.sub(r"(?i)(^|[-_. ])(video[-_. ]?)?(paths?|file[-_ ]?names?|files?|videos)$", "", column) or CAMERA
        for place, path in enumerate(dict.fromkeys(_paths(cell))):
            name = f"{camera}_{place}" if place else camera
            found[f"{column}_{place}" if name in found else name] = path
    return found


def _document(row: Columns) -> Document:
    from rl_prep.sources.files.arrow_values import is_list, leaves

    paths = video_paths({name: row.pop(name)[0].as_py() for name in path_columns(row)})
    task = ""
    while not task and (column := names.first_of(_TASKS, [name for name in row if "string" in str(row[name].type)])):
        text = row.pop(column)[0].as_py()
        task = str(next(iter(text), "") if isinstance(text, list) else text or "")
    lists = {
        leaf.removeprefix(f"{name}.") if name in _STEP_LISTS else leaf: items
        for name, cell in row.items()
        if is_list(cell.type)
        for leaf, items in leaves(name, cell.flatten())
    }
    return Document(lists, {name: cell for name, cell in row.items() if not is_list(cell.type)}, paths, task)


def documents(root: Root, name: str, text: TextOptions) -> Generator[Document, None, None]:
    path = root.path(name)
    if name.lower().endswith(".npy"):
        with open(path, "rb") as file:
            column = "action" if re.search(r"(?i)action", name) else "array"
            yield Document({column: NpzArray(file, name, path.stat().st_size)})
    elif name.lower().endswith(".npz"):
        with open_arrays(path, name) as (arrays, unread):
            yield Document(dict(arrays), unread=unread)
    else:
        for rows, columns in table_batches(path, name, None, text):
            for row in range(rows):
                yield _document({column: values[row : row + 1] for column, values in columns.items()})
