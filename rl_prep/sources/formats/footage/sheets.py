"""Reading a table beside footage: as lists with an entry for each step, and values that hold for them all."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.messages import natural
from rl_prep.sources.account import is_video
from rl_prep.sources.episodes import without_suffix
from rl_prep.sources.files.arrays import Unread, open_arrays
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tables import Columns, table_batches
from rl_prep.sources.files.text_options import TextOptions, usual_role
from rl_prep.sources.places.root import Root
from rl_prep.sources.roles import KEYS

ARRAY_SUFFIXES = (".npz", ".npy")

_TASKS = ("texts", "text", "language_instruction", "instruction", "caption", "prompt", "task")
_STEP_LISTS = ("steps", "frames", "data", "records")  # lists of objects whose fields go by their own names
_NUMBER = re.compile(r"(?i)\s*[-+]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf)\s*")


@dataclass(frozen=True)
class Table:
    files: tuple[str, ...]  # whose rows follow each other
    is_document: bool = False
    rows: tuple[int, ...] | None = None  # those of one recording, where it holds others too
    steps: tuple[int, ...] = ()  # the files' numbers, where each is one step


@dataclass(frozen=True)
class Sheet:
    lists: dict[str, Any]  # Arrow's arrays, or NumPy's
    values: Columns = field(default_factory=dict)
    task: str | None = None
    unread: Unread = field(default_factory=dict)


def _paths(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _paths(item)]
    return [value.strip()] if isinstance(value, str) and is_video(value.strip()) else []


def path_columns(columns: Columns) -> list[str]:
    texts = (name for name, values in columns.items() if "string" in str(values.type))
    return [name for name in texts if _paths(columns[name][:16].to_pylist())]


def video_paths(cells: dict[str, Any]) -> dict[str, str]:
    """The videos that one row names. `video_path` gives the camera `video`, and a list `video`, `video_1`, ..."""
    found = {}
    for column, cell in cells.items():
        camera = re.sub(r"(?i)(^|[-_. ])(video[-_. ]?)?(paths?|file[-_ ]?names?|files?|videos)$", "", column) or "video"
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


def are_documents(file: str, columns: Columns, text: TextOptions) -> bool:
    """Whether each row stands for a whole episode. Several do where each names videos of its own."""
    from rl_prep.sources.files.arrow_values import is_list

    single = {text.role(name) for name, values in columns.items() if not is_list(values.type)}
    rows, pointers = max(map(len, columns.values()), default=0), path_columns(columns)
    if rows > 1:
        return (
            "step" not in single
            and len({str(own) for name in pointers[:1] for own in columns[name].to_pylist()}) == rows
        )
    return single.isdisjoint(("step", "action")) and (bool(pointers) or not re.search(r"(?i)\.[ct]sv\b", file))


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


def array_column(name: str) -> str | None:
    """What an .npy file's path says that it holds, as `rewards.npy` and `actions/3.npy` do."""
    stem = re.sub(r"^[\W\d_]+|[\W\d_]+$", "", without_suffix(name).rpartition("/")[2])
    if usual_role(stem) not in (None, "action", *KEYS):
        return stem
    return "action" if "action" in name.lower() else None


def read_columns(root: Root, files: Sequence[str], text: TextOptions, wanted: Sequence[str] | None = None) -> Columns:
    import pyarrow as pa

    batches = [found for name in files for _, found in table_batches(root.path(name), name, wanted, text)]
    if len(batches) == 1:
        return batches[0]
    with reading(files[0]):
        whole = pa.concat_tables(list(map(pa.table, batches or [{}])), promote_options="permissive")
    return {name: whole[name].combine_chunks() for name in whole.column_names}


def as_sheet(columns: Columns, is_document: bool) -> Sheet:
    from rl_prep.sources.files.arrow_values import is_list

    own = {name: values for name, values in columns.items() if name not in path_columns(columns)}
    if not is_document:
        return Sheet(own)
    task = _take_task(own)
    return Sheet(list_entries(own), {name: cell for name, cell in own.items() if not is_list(cell.type)}, task)


def array_sheet(root: Root, file: str) -> Sheet:
    with reading(file), open_arrays(root.path(file), file) as found:
        lone = (array_column(file) or "array") if file.lower().endswith(".npy") else None
        return Sheet({lone or name: array[:] for name, array in found.arrays.items()}, unread=found.unread)


def key_orders(sheets: Iterable[Sheet], leading: int) -> dict[str, list[str]]:
    """For each column that lists the keys that are held down, all its keys. The `leading` sheets have them all."""
    from rl_prep.sources.files.key_lists import MOST_KEYS, as_key_lists, distinct_keys, list_lengths

    keys: dict[str, set[str]] = {}
    lengths: dict[str, set[int]] = {}
    for number, sheet in enumerate(sheets, 1):
        lists = {name: values.drop_null() for name, values in sheet.lists.items() if not isinstance(values, np.ndarray)}
        keys = {name: set() for name in lists if number <= leading} | keys
        for name in [name for name in keys if len(lists.get(name, ()))]:
            if (found := as_key_lists(name, lists[name])) is None or len(keys[name]) > MOST_KEYS:
                del keys[name]
            else:
                keys[name] |= distinct_keys(found)
                lengths.setdefault(name, set()).update(list_lengths(found))
        if not keys and number >= leading:
            break

    def is_vector(name: str, own: set[str]) -> bool:
        """Numbers that are always equally many, and perhaps multi-hot already."""
        return len(lengths[name]) == 1 and all(map(_NUMBER.fullmatch, own)) and (len(own), lengths[name]) != (1, {1})

    kept = {name: own for name, own in keys.items() if 0 < len(own) <= MOST_KEYS and not is_vector(name, own)}
    return {name: sorted(sorted(own), key=natural) for name, own in kept.items()}
