"""HDF5 files with a group for each episode, as Minari, ManiSkill, robomimic, LIBERO and Isaac Lab write them."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rl_prep.core import names
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, natural
from rl_prep.core.progress import note
from rl_prep.sources import mapping as mappings
from rl_prep.sources.account import leave_out
from rl_prep.sources.episodes import TASK, Part, Reader, Source, Steps, ids_of
from rl_prep.sources.files.arrays import LazyArray, as_rate
from rl_prep.sources.files.dtypes import TEXT
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.views import SideBySide
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.places.base import Files
from rl_prep.sources.roles import KEYS, usual_roles

T = TypeVar("T")

WHOLE_EPISODES = {"bounds": "whole", **mappings.roles_as_entries(dict.fromkeys(KEYS, ()))}

_EPISODE_GROUP = re.compile(r"(data/)?(episode|demo|traj)_\d+")
_ACTORS = re.compile(r"(?i)robot|agent|arm|player")
_VALIDATION = ("valid", "validation", "val")


def short_names(arrays: Mapping[str, T]) -> dict[str, T]:
    """The parts of a Dict observation go by their own keys: `observations/achieved_goal` is `achieved_goal`."""
    short = {name: re.sub(r"^(next_)?(observations|obs)/", r"\1", name) for name in arrays}
    return {name if short[name] in arrays else short[name]: array for name, array in arrays.items()}


def _setting(attributes: Any, name: str, *keys: str) -> Any:
    """A value inside an attribute that holds JSON."""
    try:
        value = json.loads(attributes.get(name))
        for key in keys:
            value = value[key]
    except (TypeError, ValueError, KeyError):
        return None
    return value


def _with_observations(arrays: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """robomimic's policies observe the vectors under `obs`, while `states` is the simulator's own."""
    found, heads = short_names(arrays), {name: arrays[name][:1] for name in arrays if name.startswith("obs/")}
    vectors = sorted(name for name, head in heads.items() if head.dtype.kind in "biuf" and head.ndim <= 2)
    if "observations" in found or f"obs/{names.main_state(found)}" in arrays:
        return found
    for prefix in ("", "next_"):
        parts = [arrays[prefix + name] for name in vectors if prefix + name in arrays]
        if len(parts) == len(vectors) and len(set(map(len, parts))) == 1:
            found[f"{prefix}observations"] = SideBySide(parts)
    return found


@dataclass(frozen=True)
class EpisodeGroups(Reader):
    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        from rl_prep.sources.files.hdf5 import group_arrays, member, open_hdf5

        with open_hdf5(self.root.path(parts[0].file)) as file:
            for part in parts:
                group = member(file, part.place)
                arrays, unread = group_arrays(group)
                stated = group.attrs.get("total_steps", group.attrs.get("num_samples"))
                actions = next((len(arrays[name]) for name in arrays if name.split("/")[0] == "actions"), stated)
                if stated is not None and stated != actions:
                    raise DataError(
                        f"{part.file}: episode {part.id} is stated to have {stated} steps, but has {actions}. "
                        "Repair it, or leave it out with --episodes."
                    )
                task = _setting(group.parent.attrs, "problem_info", "language_instruction")
                values = {TASK: np.array(["".join(task)], TEXT)} if task else {}
                found = _with_observations(arrays) if part.place.startswith("data/") else short_names(arrays)
                yield Steps(part, found, values, unread)


@dataclass(frozen=True)
class _File:
    """What a file holds around its episodes."""

    groups: list[str]  # in the order of their numbers
    masks: dict[str, set[str]]  # the groups of each of robomimic's splits
    outside: list[str]  # the other arrays
    attributes: dict[str, Any]
    fps: float | None


def _with_actions(file: Any, members: list[str]) -> list[str]:
    """Numbered groups of any other name are episodes too, where several have actions, and are not those who act."""
    from rl_prep.sources.files.hdf5 import is_group

    numbered = (name for name in members if re.search(r"\d", name) and not _ACTORS.search(name))
    found = [name for name in numbered if is_group(file, name) and "action" in usual_roles(list(file[name]))]
    return found if len(found) > 1 else []


def _look(files: Files, name: str) -> _File:
    from rl_prep.sources.files.hdf5 import arrays_at, group_arrays, member, names_in, open_hdf5, single_value

    with reading(name), open_hdf5(files.path(name)) as file:
        nested = names_in(file, "data")
        members = [top for top in file if top != "data" or nested is None] + [f"data/{item}" for item in nested or ()]
        groups = list(filter(_EPISODE_GROUP.fullmatch, members)) or _with_actions(file, members)
        if not (groups := sorted(groups, key=natural)):
            return _File([], {}, [], {}, None)
        masks = group_arrays(member(file, "mask"))[0] if nested and names_in(file, "mask") else {}
        demos = {key: {f"data/{demo}" for demo in array[:].astype(str).tolist()} for key, array in masks.items()}
        others = set(members).difference(groups, ["mask"] * bool(masks))
        attributes = dict(member(file, "data").attrs) if nested else {}
        rate = _setting(attributes, "env_args", "env_kwargs", "control_freq")
        fps = as_rate(rate or _setting(attributes, "env_info", "control_freq") or single_value(file, "fps"))
        return _File(groups, demos, [own for path in sorted(others) for own in arrays_at(file, path)], attributes, fps)


def _members(files: Files, part: Part) -> list[str]:
    from rl_prep.sources.files.hdf5 import link_names, member, open_hdf5

    with open_hdf5(files.root.path(part.file)) as file:
        return link_names(member(file, part.place))


def _in_split(name: str, file: _File, split: str | None, is_needed: bool) -> Collection[str]:
    """`is_needed` says that only a mask can give the split."""
    spellings = (split, *(_VALIDATION if split in _VALIDATION else ()))
    if key := next((key for key in spellings if key in file.masks), None):
        return file.masks[key]
    if is_needed:
        remedy = f"Give --split one of: {listing(file.masks, 20)}" if file.masks else "Leave out --split"
        raise OptionError(f"{name} has no split {split!r}. {remedy}.")
    return set(file.groups)


def _writer(file: _File, members: Collection[str]) -> tuple[str, mappings.Entries]:
    """The writer's name, and what it states."""
    tops, kind = {name.split("/")[0] for name in members}, file.groups[0].rpartition("_")[0]
    if "problem_info" in file.attributes and "macros_image_convention" in file.attributes:
        return "LIBERO", {"alignment": "into", "done": "terminal"}  # its `obs` is stored after the action
    if kind in ("data/demo", "data/episode", "data/traj") and "actions" in tops:
        return "robomimic", {"alignment": "from"}
    if kind == "traj" and "actions" in tops and not tops.isdisjoint(("env_states", "terminated", "success")):
        return "ManiSkill", {"alignment": "from"}
    if kind == "episode" and {"observations", "actions", "rewards", "terminations"} <= tops:
        return "Minari", {"alignment": "from"}
    return "arrays, an episode a group", {}


def groups_source(contents: Contents, chosen: list[str], needs_mask: bool = False) -> Source:
    files, split = contents.files, contents.options.split
    files.get(chosen)
    found = {name: _look(files, name) for name in chosen}
    if empty := [name for name, file in found.items() if not file.groups]:
        raise DataError(f"{empty[0]} has no episode groups. Remove it from the source, or fetch it on its own.")
    places = [(name, group) for name, file in found.items() for group in file.groups]
    kept = {name: _in_split(name, file, split, needs_mask) for name, file in found.items()}
    ids = ids_of([group for _, group in places])
    if not (
        parts := [Part(name, group, id) for (name, group), id in zip(places, ids, strict=True) if group in kept[name]]
    ):
        raise OptionError(f"The split {split!r} has no episodes. Choose another with --split.")
    if not split and (offered := sorted({key for file in found.values() for key in file.masks})):
        note(f"Reading the demos of all splits. --split chooses one of: {listing(offered, 20)}.")
    leave_out("array", (name for file in found.values() for name in file.outside), "outside the groups of the episodes")
    first = found[chosen[0]]
    with reading(parts[0].file):
        title, stated = _writer(first, members := _members(files, parts[0]))
    if after := [name for name in members if name.startswith("states/")]:
        note(f"In Isaac Lab, {listing(after, 3)} hold the state after the row's action. They are kept as they are.")
    if first.attributes.get("macros_image_convention") == "opengl" and not contents.options.flip:
        note("The frames are upside down, as the simulator also gives them to a policy. --flip turns them upright.")
    mapping = mappings.Mapping().offer(WHOLE_EPISODES | stated, "format" if stated else "name", title)
    return Source(
        title=title,
        files=files,
        reader=EpisodeGroups(files.root),
        parts=parts,
        mapping=mapping.offer({"fps": first.fps} if first.fps else {}, "format"),
        listed=True,
        listing=partial(_members, files),
        extras=r"\.(json|mp4)$" if stated else None,
    )


def open_source(contents: Contents) -> Source | None:
    if contents.kind != "hdf5":
        return None
    try:
        chosen, needs_mask = contents.data_files, False
    except OptionError:  # no file is named for the split, so it may be a mask inside the files
        chosen, needs_mask = Contents(contents.files, replace(contents.options, split=None)).data_files, True
    return groups_source(contents, chosen, needs_mask) if _look(contents.files, chosen[0]).groups else None
