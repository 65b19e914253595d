"""What stands beside footage and describes a whole episode: a JSON document, a table's row, or a file of arrays."""

import re
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from rl_prep.core import names
from rl_prep.sources.account import VIDEO_SUFFIXES
from rl_prep.sources.files.arrays import Unread, open_arrays
from rl_prep.sources.files.npz import NpzArray
from rl_prep.sources.files.tables import Columns, table_batches
from rl_prep.sources.files.text_options import TextOptions, usual_role
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.footage.file_names import CAMERA, Cameras, path_parts
from rl_prep.sources.roles import KEYS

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


def list_entries(columns: Columns) -> Columns:
    """The entries of the columns that hold lists. A lone list of objects, or one like `steps`, gives no prefix."""
    from rl_prep.sources.files.arrow_values import is_list, leaves

    lists = {name: values.flatten() for name, values in columns.items() if is_list(values.type)}
    return {
        leaf.removeprefix(f"{name}.") if name in _STEP_LISTS or len(lists) == 1 else leaf: entries
        for name, items in lists.items()
        for leaf, entries in leaves(name, items)
    }


def first_lists(columns: Columns) -> Columns:
    """The lists that a table's first row would have as a document."""
    return list_entries({name: values[:1] for name, values in columns.items()})


def _take_task(row: Columns) -> str:
    """The first text, which is taken out of the row. A list with a text for each step also stays there."""
    lengths = Counter(map(len, list_entries(row).values()))
    texts = [name for name in row if "string" in str(row[name].type) and "struct" not in str(row[name].type)]
    while column := names.first_of(_TASKS, texts):
        texts.remove(column)
        cell = row[column][0].as_py()
        found = cell if isinstance(cell, list) else [cell]
        if len(found) < 2 or lengths[len(found)] < 2:
            del row[column]
        if found and found[0]:
            return str(found[0])
    return ""


def as_document(columns: Columns) -> Document:
    """From a table of one row."""
    from rl_prep.sources.files.arrow_values import is_list

    row = dict(columns)
    paths = video_paths({name: row.pop(name)[0].as_py() for name in path_columns(row)})
    task = _take_task(row)
    return Document(
        list_entries(row), {name: cell for name, cell in row.items() if not is_list(cell.type)}, paths, task
    )


def array_column(name: str) -> str | None:
    """What an .npy file's path says that it holds, as `rewards.npy` and `actions/3.npy` do."""
    stem = re.sub(r"^[\W\d_]+|[\W\d_]+$", "", path_parts(name)[-1])
    if usual_role(stem) not in (None, "action", *KEYS):
        return stem
    return "action" if "action" in name.lower() else None


def documents(root: Root, name: str, text: TextOptions) -> Generator[Document, None, None]:
    path = root.path(name)
    if name.lower().endswith(".npy"):
        with open(path, "rb") as file:
            yield Document({array_column(name) or "array": NpzArray(file, name, path.stat().st_size)})
    elif name.lower().endswith(".npz"):
        with open_arrays(path, name) as (arrays, unread):
            yield Document(dict(arrays), unread=unread)
    else:
        for rows, columns in table_batches(path, name, None, text):
            for row in range(rows):
                yield as_document({column: values[row : row + 1] for column, values in columns.items()})
