"""Named arrays in .npz and HDF5 files, or in an .npy file each."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from rl_prep.core import names
from rl_prep.core.errors import DataError
from rl_prep.sources.episodes import Part, Reader, Source, Steps, file_parts, ids_of
from rl_prep.sources.files.arrays import ArrayFile, member_names, open_arrays
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.kinds import ARRAY_KINDS
from rl_prep.sources.files.npz import SINGLE_VALUE
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.places.in_memory import OWN_FOLDER
from rl_prep.sources.places.splits import select_split
from rl_prep.sources.questions import OWN_EPISODES
from rl_prep.sources.roles import FLAGS, usual_roles

Members = dict[str, str]  # for each of an episode's arrays, its name in the file, or its own file


def without_data_prefix(names: Collection[str]) -> Members:
    """A replay buffer keeps its steps under `data/`, and its bounds under `meta/`."""
    short = {name: name.removeprefix("data/") for name in names}
    is_buffer = any(name.startswith("meta/") for name in names)
    return {short[name] if is_buffer and short[name] not in names else name: name for name in names}


def _steps(part: Part, found: ArrayFile, members: Members, keeps_values: bool) -> Steps:
    """Of the single values, only the end flags are kept, unless the user gave these very episodes."""
    arrays = {name: found.arrays[own] for name, own in members.items() if own in found.arrays}
    unread = {name: found.unread[own] for name, own in members.items() if own in found.unread}
    singles = [name for name, reason in unread.items() if reason == SINGLE_VALUE]
    flags = [own[0] for role, own in usual_roles(singles).items() if role in FLAGS] if singles else []
    values = {name: found.value(members[name]) for name in (singles if keeps_values else flags) if name != "fps"}
    unread = {name: reason for name, reason in unread.items() if name not in values and name != "fps"}
    return Steps(part, arrays, values, unread, is_file=True)


@dataclass(frozen=True)
class ArrayFiles(Reader):
    """A part is a whole file, or has the members that make up one episode."""

    keeps_values: bool = False

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        with open_arrays(self.root.path(parts[0].file), parts[0].file) as found:
            for part in parts:
                members = dict(part.place or without_data_prefix([*found.arrays, *found.unread]))
                yield _steps(part, found, members, self.keeps_values)


@dataclass(frozen=True)
class NpyFiles(Reader):
    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        for part in parts:
            with ExitStack() as stack:
                files = {}
                for name, file in part.place:
                    with reading(file):
                        files[name] = stack.enter_context(open_arrays(self.root.path(file), file))
                arrays = {name: array for name, own in files.items() for array in own.arrays.values()}
                unread = {name: reason for name, own in files.items() for reason in own.unread.values()}
                yield Steps(part, arrays, unread=unread, is_file=True)


def _by_number(members: Iterable[str]) -> dict[int, Members]:
    """Arrays such as `actions_3`, if every number has the same ones, with the actions and something more."""
    episodes: dict[int, Members] = defaultdict(dict)
    for member in members:
        if found := re.fullmatch(r"(.+)[-_/](\d{1,9})(\.npy)?", member):
            episodes[int(found[2])][posixpath.basename(found[1]) if found[3] else found[1]] = member
    first = next(iter(episodes.values()), {})
    alike = len(first) > 1 and all(own.keys() == first.keys() for own in episodes.values())
    return dict(sorted(episodes.items())) if alike and "action" in usual_roles(first) else {}


def _numbered(found: ArrayFile) -> dict[int, Members]:
    """Not where the numbers count a vector's components, as in `obs_0`, `obs_1`, `action_0`, `action_1`, `reward`."""
    episodes = _by_number([*found.arrays, *found.unread])
    own = {member for members in episodes.values() for member in members.values()}
    if not episodes or not usual_roles(found.arrays.keys() - own).keys().isdisjoint(("reward", *FLAGS)):
        return {}
    arrays = [array for name, array in found.arrays.items() if name in own]
    are_components = len(set(map(len, arrays))) == 1 and all(array[:1].ndim == 1 for array in arrays)
    return {} if are_components and "reward" not in usual_roles(next(iter(episodes.values()))) else episodes


def _numbered_parts(contents: Contents) -> list[Part]:
    found: list[tuple[str, int, Members]] = []
    for name in contents.data_files:
        with reading(name):
            episodes = _by_number(member_names(contents.files.path(name), name))
        found += [(name, number, members) for number, members in episodes.items()]
    ids = ids_of([str(number) for _, number, _ in found])
    return [Part(name, tuple(members.items()), id) for (name, _, members), id in zip(found, ids, strict=True)]


def _open_npy(contents: Contents) -> Source | None:
    """The files of a folder, or those with one number, are the arrays of one part."""
    files = contents.files
    every = [name for name in files.sizes if name.lower().endswith(".npy")]
    stems = {re.sub(r"[-_]?\d*\.npy$", "", part) for name in every for part in name.split("/")[-2:]}
    is_larger = sum(files.sizes[name] for name in every) > sum(files.sizes[name] for name in contents.kinds)
    if not (names.main_state(stems) or "action" in usual_roles(stems) or contents.options.roles) or not is_larger:
        return None
    chosen = select_split(files, every, contents.options)
    groups = {str(number): members for number, members in _by_number(chosen).items()}
    for name in chosen if not groups else ():
        groups.setdefault(posixpath.dirname(name), {})[posixpath.basename(name)[: -len(".npy")]] = name
    parts = [
        Part(next(iter(members.values())), tuple(members.items()), id)
        for members, id in zip(groups.values(), ids_of(list(groups)), strict=True)
    ]
    return Source(
        title="arrays",
        files=files,
        reader=NpyFiles(files.root),
        parts=parts,
        mapping=Mapping(),
        listing=lambda part: dict(part.place).keys(),
        tables=lambda part: dict(part.place).values(),
    )


def _listing(contents: Contents, part: Part) -> Collection[str]:
    return dict(part.place).keys() if part.place else member_names(contents.files.root.path(part.file), part.file)


def open_source(contents: Contents) -> Source | None:
    if contents.kind not in ARRAY_KINDS:
        return _open_npy(contents) if contents.kind in (None, "text") else None
    files, first, mapping = contents.files, contents.data_files[0], Mapping()
    with reading(first), open_arrays(files.path(first), first) as found:
        if "stepid" in found.arrays:
            raise DataError(
                f"{first} is a replay chunk of DreamerV3 (JAX): a piece of a stream whose actions and rewards are "
                "aligned differently. Cut it into episodes, and give those to rl_prep.fetch, like this:",
                *OWN_EPISODES,
            )
        is_numbered = bool(_numbered(found))
        mapping.offer({"fps": fps} if (fps := found.fps) else {}, "name")
    if is_numbered:
        mapping.offer({"bounds": "whole"}, "name", "each number of the arrays is an episode")
    return Source(
        title="arrays",
        files=files,
        reader=ArrayFiles(files.root, keeps_values=files.root.folder.name == OWN_FOLDER),
        parts=_numbered_parts(contents) if is_numbered else file_parts(contents.data_files),
        mapping=mapping,
        listed=is_numbered,
        per_unit=1 << 30,
        listing=partial(_listing, contents),
    )
