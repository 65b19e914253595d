"""Which columns of the tables beside videos are read, and how many steps a document has."""

from collections.abc import Collection
from dataclasses import replace

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing, shell_word
from rl_prep.core.progress import note
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.readers.footage.videos.recordings import Recording, mismatch
from rl_prep.sources.readers.footage.videos.scan import Scan, find_roles
from rl_prep.sources.readers.layout import Layout
from rl_prep.sources.roles import FLAGS

_MOST_IN_A_VALUE = 4  # a list of no more, such as a size or a box, does not give the number of steps


def _needed(columns: Collection[str], options: FetchOptions) -> list[str]:
    """The columns that must have an entry for each step, with the one that counts the steps first."""
    roles = find_roles(columns, options)
    found = [name for role in ("action", "reward", *FLAGS) for name in roles.get(role, ())]
    return [*found, *filter(None, [names.main_state(columns)])]


def count_steps(recording: Recording, options: FetchOptions) -> None:
    lists = {name: length for name, length in recording.spans[0].lists.items() if length}
    needed, longest = _needed(lists, options), max(lists.values(), default=0)
    recording.steps = lists[needed[0]] if needed else longest if longest > _MOST_IN_A_VALUE else None


def _fit_lists(recordings: list[Recording], options: FetchOptions) -> set[str]:
    """Hold the documents' lists against their frames, and give those that have no entry for each step."""
    unfit = set()
    for recording in recordings:
        table, lists, frames = recording.spans[0].table, recording.spans[0].lists, recording.frames
        if recording.steps is None and frames > 1 and frames - 1 in lists.values() and frames not in lists.values():
            recording.steps = frames - 1
        odd = {name for name, length in lists.items() if length not in (recording.steps, frames)}
        for name in odd.intersection(_needed([name for name in lists if lists[name]], options)):
            raise mismatch(next(iter(recording.videos.values())), frames, table, f"{lists[name]:,} entries of {name!r}")
        unfit |= odd
    return unfit


def step_sample(scan: Scan, recordings: list[Recording]) -> tuple[dict[str, Array], dict[str, list[str]]]:
    """The first rows of each column to read, and the keys of those that become multi-hot."""
    from rl_prep.sources.readers.footage.samples import as_steps  # it imports Arrow

    options, columns = scan.options, dict(scan.columns)
    keys = {name: column.key_order for name, column in columns.items() if column.key_order}
    needed = {name for found in find_roles(columns, options).values() for name in found}
    needed.update(_needed(columns, options))

    def drop(left: list[str], reason: str, warning: bool | None = None) -> None:
        leave_out("array", [columns.pop(name).name for name in left if name in columns], reason, warning)

    drop([name for name, column in columns.items() if column.is_empty], "it is always empty")
    if scan.has_documents:
        drop(sorted(_fit_lists(recordings, options)), "not one entry for each step")
        totals = {
            name for role, found in find_roles(scan.values, options).items() if role != "episode" for name in found
        }
        leave_out("array", totals - columns.keys(), "one value for a whole episode, where each step would need its own")
        columns |= {name: each for name, each in scan.values.items() if name not in (*totals, *columns)}
        drop([name for name, column in columns.items() if column.is_empty], "it is always empty")
        drop([name for name in scan.values if name.lower().endswith("path")], "it only names another file", False)
    optional = {name: column for name, column in columns.items() if name not in needed}
    most = max((column.tables for column in columns.values()), default=0)
    drop([name for name, each in optional.items() if each.tables < most], "it is missing from some files", True)
    drop(
        [name for name in optional if len(optional[name].lengths) > 1 and name not in keys],
        "its lists differ in length",
    )
    sample = {name: as_steps(name, column.sample, keys) for name, column in columns.items()}
    drop([name for name, rows in sample.items() if is_camera(name, rows)], "only the videos are read as cameras", True)
    return {name: sample[name] for name in columns}, {name: keys[name] for name in keys if name in columns}


def without_empty_actions(scan: Scan) -> FetchOptions:
    """A list of keys that are never pressed has no columns to add to the action."""
    options = scan.options
    empty = {name for name, column in scan.columns.items() if column.lengths == {0}}
    parts = [name for name in options.roles.get("action", ()) if names.match(name, scan.columns) not in empty]
    return replace(options, column=options.roles | {"action": parts}) if parts else options


def chosen_cameras(cameras: list[str], options: FetchOptions) -> list[str]:
    found = {name: names.match(name, cameras) for name in options.cameras}
    if unknown := [name for name in found if not found[name]]:
        raise OptionError(f"The source has no video of {unknown[0]!r}. Give --camera one of: {listing(cameras, 100)}.")
    return list(dict.fromkeys(filter(None, found.values()))) or cameras


def dimensions(layout: Layout, keys: dict[str, list[str]]) -> dict[str, list[str]]:
    """The names of the multi-hot columns' components, and of the single numbers that the action joins them with."""
    parts = layout.roles.get("action", ())
    return {name: [name] for name in parts if len(parts) > 1 and not layout.shapes[name]} | keys


def say_keys(keys: dict[str, list[str]], has_action: bool) -> None:
    for name, order in keys.items():
        note(f"{name!r} becomes multi-hot, in this order: {listing(order, 200)}.")
    if keys and not has_action:
        held = [name for name in keys if "new" not in name.lower()] or list(keys)
        note(f"To make these the action, say --column {shell_word('action=' + ','.join(held))}")
