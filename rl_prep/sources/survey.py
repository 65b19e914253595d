"""The one look at a source's columns, from which its mapping is drafted. It reads only parts with new columns."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.axes import find_axes
from rl_prep.sources.episodes import Clip, Part, Source, Steps
from rl_prep.sources.files.arrays import Arrays, LazyArray
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.views import block_rows, row_bytes
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.offsets import Bounds, find_bounds, unused_offsets
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.questions import Question
from rl_prep.sources.roles import FLAGS, OFFSETS, Roles, likely_roles
from rl_prep.sources.shaping import Shaped, flattened, shaped

SAMPLE_ROWS = 16
OTHER_LENGTH = "not one entry for each step"
ONE_VALUE = "one value for a whole episode, where each step would need its own"

_EMPTY = "empty"
_SMALL_VALUE = 128  # bytes


def are_null(rows: Array) -> Array:
    if rows.dtype == object:
        return np.array([value is None for value in rows.reshape(len(rows), -1)[:, 0]], bool)
    return np.asarray(np.ma.getmaskarray(rows).reshape(len(rows), -1).all(1))


def _is_blank(rows: Array) -> bool:
    return not rows.size or bool(are_null(rows).all())


def _head(array: LazyArray) -> Array:
    """The first rows. Where those are null, the first that are not."""
    step = block_rows([array], len(array))
    head = array[: min(SAMPLE_ROWS, step)]
    for start in range(0, len(array) if _is_blank(head) else 0, step):
        if not _is_blank(rows := array[start : start + step]):
            first = start + int(are_null(rows).argmin())
            return array[first : first + SAMPLE_ROWS]
    return head


def _offsets(file: str, arrays: Arrays, roles: Roles, given: Roles) -> Bounds | None:
    """Ids and `is_first` tell the episodes apart by themselves. Offsets count beside ids only if the two agree."""
    if any(given.get(role) for role in OFFSETS):
        return find_bounds(file, arrays, given)
    if "first" in roles:
        return None
    if "episode" not in roles:
        return find_bounds(file, arrays, given)
    try:
        bounds = find_bounds(file, arrays, given)
    except DataError:
        return None
    ids = arrays[roles["episode"][0]][:].reshape(-1)
    changes = np.flatnonzero(ids[1:] != ids[:-1]) + 1
    agree = bounds and any(np.array_equal(changes, np.cumsum(own)[:-1]) for own in (bounds.rows, bounds.steps))
    return bounds if agree and len(changes) else None


def _late_rewards(found: Shaped, roles: Roles, offsets: Iterable[str]) -> bool:
    """Whether each episode's first reward is a filler. stable-worldmodel may write zeros, and then its last actions."""
    reward, action = (found.arrays.get(next(iter(roles.get(role, ())), "")) for role in ("reward", "action"))
    if reward is None or len(reward) != found.rows or (rewards := reward[:]).dtype.kind not in "iuf":
        return False
    if np.isnan(rewards[found.starts]).all():
        return True
    if not {"ep_len", "ep_offset"} <= set(offsets) or action is None or len(action) != found.rows:
        return False
    return bool(rewards.any()) and not any(
        np.nan_to_num(own).any() for own in (rewards[found.starts], action[:][found.lasts])
    )


class Survey:
    def __init__(self, source: Source, options: FetchOptions) -> None:
        self._source, self._options = source, options
        self._given = source.mapping.columns | options.roles
        self._seen: set[Part] = set()
        self._listed: set[str] = set()
        self._blank: set[str] = set()
        self.file = ""  # the first with steps
        self.rows: dict[str, Array] = {}  # the start of each array that has an entry for each step or episode
        self.left: dict[str, str] = {}  # every other array, with the reason
        self.videos: list[str] = list(source.filmed)
        self.once: set[str] = set()  # those of `rows` that have one value an episode
        self.has_last = False  # whether the observations have a row more than the actions
        self.is_file = False  # as in `Steps`
        self.offsets: tuple[str, ...] = ()
        self.mapping = Mapping()  # what the arrays' shapes and lengths show
        self.questions: list[Question] = []

    @property
    def axes(self) -> str | None:
        return str(self._options.axes) if self._options.axes else self.mapping.axes

    @property
    def _unseen(self) -> set[str]:
        """The columns that have shown no value yet."""
        return self._blank | {name for name, reason in self.left.items() if reason == _EMPTY}

    def add(self, parts: Iterable[Part]) -> None:
        source, parts = self._source, [part for part in parts if part not in self._seen]
        self._seen.update(parts)
        source.files.get(name for part in parts for name in source.tables(part))
        for part in parts:
            with reading(part.file):
                listed = set(source.listing(part))
                if not self.file or not listed <= self._listed or listed & self._unseen:
                    self._look(part)
                    self._listed |= listed

    def _look(self, part: Part) -> None:
        """Goes on through a table while a column has shown only nulls."""
        source = self._source
        for steps in source.look(part) if source.look else source.reader.read([part], None):
            self._take(steps)
            if self.file and self._blank.isdisjoint(steps.arrays):
                return

    @property
    def empty(self) -> list[str]:
        """The lists that never have an item, and the episodes' values that are always null."""
        return [name for name in self.rows if name in self._blank and (name in self.once or not self.rows[name].size)]

    def _with_axes(self, steps: Steps, roles: Roles) -> tuple[Steps, int]:
        if steps.is_file and not self.axes and not self.file:
            axes = find_axes(steps.part.file, steps.arrays, roles)
            if isinstance(axes, Question):
                self.questions.append(axes)
            elif axes != "step":
                self.mapping.offer({"axes": axes}, "data", "the arrays' shapes, and how their values move")
        return flattened(steps, roles, self.axes)

    def _with_offsets(self, steps: Steps, roles: Roles) -> Steps:
        file = steps.part.file
        bounds = _offsets(file, steps.arrays, roles, self._given)
        if self.file and bool(bounds) != bool(self.offsets):
            having, lacking = (file, self.file) if bounds else (self.file, file)
            raise DataError(
                f"{having} gives its episodes' bounds, but {lacking} gives none. Fetch them apart, with --ignore."
            )
        if bounds:
            self.offsets = tuple(dict.fromkeys((*self.offsets, *bounds.names)))
        elif not self.file and roles.keys().isdisjoint(("episode", "first", *FLAGS)):
            self.questions += unused_offsets(file, steps.arrays, self._given)
        return replace(steps, bounds=bounds)

    def _take(self, steps: Steps) -> None:
        roles = likely_roles(steps.arrays, self._given)
        steps, environments = self._with_axes(steps, roles)
        heads = {name: _head(array) for name, array in steps.arrays.items() if len(array)}
        clips = [name for name, array in steps.arrays.items() if isinstance(array, Clip)]
        cameras = (name for name, head in heads.items() if is_camera(name, head) and not name.startswith("infos"))
        roles["frames"] = (*clips, *cameras)
        if steps.is_file and not steps.bounds and environments == 1:
            steps = self._with_offsets(steps, roles)
        found = shaped(steps, roles, environments)
        self.left |= {**steps.unread, **{name: _EMPTY for name in steps.arrays if name not in heads}}
        if not found.rows or not (heads or clips):
            return
        if not self.file:
            self.file, self.is_file = steps.part.file, steps.is_file
            if self.offsets and _late_rewards(found, roles, self.offsets):
                self.mapping.offer({"reward_row": "next"}, "data", "each episode's first reward is a filler")
        for role, stating in steps.bounds.roles.items() if steps.bounds else ():  # each file may have its own spelling
            self.mapping.offer({f"columns.{role}": ()}, "name")
            self.mapping.columns[role] = tuple(dict.fromkeys((*self.mapping.columns[role], *stating)))
        self.has_last |= bool(len(found.fillers))
        self.videos += [name for name in clips if name not in self.videos]
        # An array that has a role stays, so that reading it names the episode whose length is wrong.
        needed = {name for role in ("frames", "action", "reward") for name in roles.get(role, ())}
        self.left |= {name: OTHER_LENGTH for name in found.unfit if name in heads and name not in needed}
        kept = [name for name in heads if name in found.arrays or (name in found.unfit and name in needed)]
        for name, head in ({name: heads[name] for name in kept} | self._usable_values(found)).items():
            own = names.first_of([name], self.rows.keys() - heads.keys()) or name  # one column in two spellings
            if name not in clips and (own not in self.rows or _is_blank(self.rows[own])):
                self.rows[own] = head
        structs = {name.rpartition(".")[0] for name in self.rows}
        self.rows = {name: rows for name, rows in self.rows.items() if name not in structs or not _is_blank(rows)}
        self._blank = {name for name, rows in self.rows.items() if _is_blank(rows)}
        self.left = {name: reason for name, reason in self.left.items() if name not in self.rows}

    def _usable_values(self, found: Shaped) -> dict[str, Array]:
        """An episode's values are repeated on its rows. That would be wrong for its total reward, say."""
        roles = likely_roles(found.values, self._given)
        totals = [name for role in ("action", "reward", "step", "time") for name in roles.get(role, ())]
        sizes = {name: value[:1].nbytes for name, value in found.values.items() if value[:1].nbytes > _SMALL_VALUE}
        is_bulky = bool(sizes) and sum(sizes.values()) > 4 * sum(map(row_bytes, found.arrays.values())) + 4096
        usable = {}
        for name, value in found.values.items():
            if name in totals or is_camera(name, value[:1]):
                self.left[name] = ONE_VALUE
            elif is_bulky and name in sizes:
                self.left[name] = "an episode's values of this size would outweigh its steps if each row had them"
            elif re.search(r"(?i)(^|video|image)[-_. ]?path$", name):
                self.left[name] = "it only names another file"
            else:
                usable[name] = value[:SAMPLE_ROWS]
        self.once |= usable.keys()
        return usable
