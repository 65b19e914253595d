"""Drafting a mapping: from the user, then from tests on the data, from the format, and last from usual names."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, shell_word
from rl_prep.disk import images
from rl_prep.sources.depth_units import depth_codes
from rl_prep.sources.episodes import TASK, Source
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import (
    are_float_frames,
    encoded,
    first_value,
    is_camera,
    is_deep_picture,
    is_depth,
    is_path,
    may_be_float_frames,
)
from rl_prep.sources.files.limits import MOST_ROW_BYTES
from rl_prep.sources.layout import Layout, split_slice, with_joined_state
from rl_prep.sources.mapping import Basis, Mapping, roles_as_entries
from rl_prep.sources.offsets import is_usual_offsets
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.paths import NamedFiles
from rl_prep.sources.presets import find_preset
from rl_prep.sources.questions import OWN_EPISODES, Answer, Asked, Question, first_rows
from rl_prep.sources.roles import KEYS, MARKS, OBSERVED, OFFSETS, VECTORS, find_column, likely_roles, usual_roles
from rl_prep.sources.survey import Survey

_SAYS_TERMINAL = ("isterminal", "terminated", "termination", "terminations", "nextterminated")


@dataclass
class Draft:
    layout: Layout
    left: dict[str, str] = field(default_factory=dict)  # the arrays that are not read, with the reasons
    unchosen: list[str] = field(default_factory=list)  # cameras that the user did not ask for
    warnings: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    unknown_colors: list[str] = field(default_factory=list)  # cameras whose writer may have swapped red and blue


def is_one_hot(actions: Array) -> bool:
    if actions.ndim != 2 or actions.shape[1] < 2 or not len(actions) or actions.dtype.kind not in "biuf":
        return False
    return bool(np.isin(actions, (0, 1)).all() and (actions.sum(1) == 1).all())


def _before_next(name: str, columns: Collection[str]) -> str | None:
    """The column `x`, if `name` is `next_x`."""
    plain = names.without_next(name)
    return names.first_of([plain], columns) if plain else None


def _is_readable(rows: Array) -> bool:
    is_text = rows.dtype == object and rows.ndim == 1 and isinstance(first_value(rows), str | None)
    return rows.dtype.kind in "biufUS" or is_text


def _is_words(rows: Array) -> bool:
    try:
        np.array([value for value in np.ravel(rows).tolist() if value], np.float64)
    except ValueError:
        return True
    return False


class _Drafter:
    def __init__(self, source: Source, survey: Survey, options: FetchOptions) -> None:
        self.source, self.survey, self.options = source, survey, options
        self.mapping, self.title = Mapping(), source.title
        self.left = survey.left | dict.fromkeys(survey.empty, "it is always empty")
        self.sample = {name: rows for name, rows in survey.rows.items() if name not in self.left}
        self.left.pop(TASK, None)  # of documents that have none
        self.depths: dict[str, Any] = {}
        self.framed: list[str] = []  # every column of frames, chosen or not
        self.columns: dict[str, Array] = {}  # all others
        self.warnings: list[str] = []

    def roles(self, basis: Basis, reason: str = "", **roles: Collection[str]) -> None:
        self.mapping.offer(roles_as_entries(roles), basis, reason)

    def role(self, role: str) -> str | None:
        return next(iter(self.mapping.columns.get(role, ())), None)

    def _own_name(self, role: str, name: str) -> str:
        known = [*self.sample, *self.survey.videos, *self.survey.offsets, *self.source.mapping.columns.get(role, ())]
        column, part = split_slice(name) if role == "action" and name not in known else (name, None)
        if reason := not names.match(column, known) and self.left.get(names.match(column, self.left) or ""):
            if role in OFFSETS:
                return name
            raise OptionError(f"{self.options.where(f'columns.{role}')}: {name!r} is not read: {reason}.")
        return find_column(column, known, self.options.where(f"columns.{role}")) + name[len(column) :] * bool(part)

    def take_given(self) -> None:
        """In the source's own spelling. Without the terminal flag, the other signs of a termination go too."""
        given = {
            role: [self._own_name(role, name) for name in own if not names.match(name, self.survey.empty)]
            for role, own in self.options.roles.items()
        }
        are_arrays = self.survey.is_file or self.source.mapping.format == "zarr"
        if wrong := [role for role in OFFSETS[1:] if given.get(role) and not are_arrays]:
            raise OptionError(
                f"{self.options.where(f'columns.{wrong[0]}')}: that role is for arrays in .npz, .npy and HDF5 files. "
                "For a flag on each episode's last row, say --column done=NAME."
            )
        if "terminal" in given:
            given = {"discount": [], **({} if given["terminal"] else {"done": []})} | given
        given.pop("frames", None)
        self.mapping.offer(roles_as_entries(given), "you")
        self.mapping.offer({key: own for key, own in self.options.entries.items() if key != "columns.frames"}, "you")

    def drop_absent(self) -> None:
        """A format states the roles of its usual columns, which this source need not have."""
        known = {*self.sample, *self.survey.offsets}
        for role, own in list(self.mapping.columns.items()):
            is_absent = any(split_slice(name)[0] not in known for name in own)
            if is_absent and self.mapping.basis[f"columns.{role}"] == "format":
                del self.mapping.columns[role], self.mapping.basis[f"columns.{role}"]

    def _begins_with_reset(self) -> bool:
        roles = likely_roles(self.sample, self.options.roles)
        acting = [self.sample[name][:1] for role in ("action", "reward") for name in roles.get(role, ())]
        return all(rows.dtype.kind in "biuf" and not np.nan_to_num(rows).any() for rows in acting)

    def take_preset(self) -> None:
        """A format that says how its rows are aligned needs none."""
        survey, known = self.survey, [*self.sample, *self.survey.offsets]
        traits = {
            "reset row": not survey.has_last and not survey.offsets and self._begins_with_reset(),
            "usual offsets": any(map(is_usual_offsets, survey.offsets)),
            "numbered arrays": self.source.listed,
            "rows of episodes": self.mapping.axes == "episode" and not survey.is_file,
        }
        preset = find_preset(known, [trait for trait, holds in traits.items() if holds])
        if preset and not self.source.mapping.alignment:
            self.title, stated = preset.title, preset.stated(known)
            if self.mapping.alignment not in (None, stated["alignment"]):  # its fillers would be on the wrong side
                stated = {key: own for key, own in stated.items() if key not in ("first_row", "last_row")}
            self.mapping.offer(stated, "format", preset.title)

    def _first_picture(self, name: str) -> Any:
        value, files = first_value(self.sample[name]), self.source.files
        file = NamedFiles(files).find(self.survey.file, value) if is_path(value) else None
        with reading(file or name):
            return files.path(file).read_bytes() if file and files.sizes.get(file, 0) <= MOST_ROW_BYTES else value

    def _depths(self, firsts: dict[str, Any]) -> dict[str, Any]:
        """The first picture of each depth camera, or None for a video."""
        if "depth" in self.mapping.columns:
            chosen = list(self.mapping.columns["depth"])
        else:
            with_role = {name for own in self.mapping.columns.values() for name in own}
            stated = (name for name in (*self.survey.videos, *firsts) if name in self.source.depths)
            chosen = [
                *stated,
                *(name for name, first in firsts.items() if name not in with_role and is_depth(name, first)),
            ]
        return {name: firsts.get(name) for name in chosen}

    def choose_cameras(self) -> None:
        options, sample, videos = self.options, self.sample, self.survey.videos
        forced = [self._own_name("frames", name) for name in options.roles.get("frames", ())]
        if self.mapping.format == "zarr":  # whose writers keep 8-bit pictures as floats
            forced += [name for name, rows in sample.items() if are_float_frames(name, rows)]
        pictures = {name: self._first_picture(name) for name, rows in sample.items() if is_camera(name, rows)}
        self.depths = self._depths({name: first_value(rows) for name, rows in sample.items()} | pictures)
        forced += self.depths
        forced += [name for name in sample if _before_next(name, forced)]
        own = [name for name in sample if name in forced or name in pictures]
        self.framed = [*videos, *own]
        self.columns = {name: rows for name, rows in sample.items() if name not in own}
        if options.camera or "frames" in options.roles:
            chosen = [*options.cameras_among(self.framed), *self.mapping.columns.get("depth", ())]
            self.roles("you", frames=dict.fromkeys(chosen))
            return
        for name, rows in self.columns.items():
            if may_be_float_frames(name, rows) and not _before_next(name, sample):
                flag = f"--column {shell_word(f'frames={name}')}"
                self.warnings.append(
                    f"{name!r} looks like pictures, but holds floats, so it stays a column. For a camera, say {flag}"
                )
        deep = [name for name, first in pictures.items() if name not in self.depths and is_deep_picture(first)]
        deep += [name for name in self.source.depths if name in self.framed and name not in (*self.depths, *deep)]
        self.left |= dict.fromkeys(deep, "more than 8 bits a pixel do not fit RGB, and it is not taken for depth")
        twins = self.mapping.columns.get("next", ())
        chosen = [name for name in self.framed if name not in (*deep, *twins) and not _before_next(name, self.framed)]
        self.roles("data", frames=chosen)

    def take_usual_names(self) -> None:
        mapping, survey, columns = self.mapping, self.survey, self.columns
        taken = {name for own in mapping.columns.values() for name in own}
        free = [name for name in columns if name not in taken]
        usual = {role: own[0] for role, own in usual_roles(free).items()}
        if "step" in usual and columns[usual["step"]].dtype.kind == "f" and (columns[usual["step"]] % 1 > 0).any():
            usual.setdefault("time", usual.pop("step"))  # as `t` often is
        time = columns.get(usual.get("time", ""))
        step_types = columns["step_type"].ravel().tolist() if usual.get("first") == "step_type" else [0, 1]
        unfit = {
            "first": step_types[:2] != [0, 1] or not set(step_types) <= {0, 1, 2},
            "discount": True,  # it ends episodes only by Dreamer's convention
            "time": time is None or time.dtype.kind not in "iuf" or prod(time.shape[1:]) != 1,
            "environment": usual.get("environment", "").lower() == "rank" and "episode" not in usual,  # or a score
            **dict.fromkeys(KEYS if survey.has_last and survey.is_file else (), True),
            **dict.fromkeys(OFFSETS if survey.offsets else (), True),
        }
        self.roles("name", "", **{role: [name] for role, name in usual.items() if not unfit.get(role)})
        if state := names.main_state(free):
            self.roles("name", state=[state])

    def find_twins(self) -> dict[str, str]:
        """The column that records each observation's next value."""
        cameras, state = self.mapping.columns["frames"], self.role("state")
        if "next" not in self.mapping.columns and not self.survey.has_last:
            with_role = {name for role, own in self.mapping.columns.items() for name in own if role not in OBSERVED}
            free = [name for name in (*cameras, *self.columns) if name not in with_role]
            found = {own: name for name in self.sample if name not in with_role and (own := _before_next(name, free))}
            found = {own: name for own, name in found.items() if own in cameras or name in self.columns}
            if not found.keys().isdisjoint((*cameras, state)):
                self.roles("name", next=[name for name in found.values() if name not in cameras])
        twins: dict[str, str] = {}
        for name in self.mapping.columns.get("next", ()):
            unpaired = (camera for camera in cameras if camera not in twins)
            fallback = next(unpaired, None) if name in self.framed else state
            if own := _before_next(name, [*self.framed, *self.columns]) or fallback:
                twins[own] = name
        if twins:
            self.mapping.offer({"alignment": "from"}, "data", "each row has its next observation")
        return {own: name for own, name in twins.items() if own in cameras or own in self.columns}

    def take_conventions(self) -> None:
        """Dreamer's and RLDS's flags have the same names, and the alignment tells which is meant."""
        mapping, action = self.mapping, self.role("action")
        if mapping.alignment == "into" and self.role("first"):
            mapping.offer({"first_row": "reset"}, "name")
        if mapping.alignment == "from" and self.role("first") and names.plain(self.role("done") or "") == "islast":
            mapping.offer({"last_row": "by-reward"}, "name")
        if mapping.first_row == "reset":
            if not self.role("terminal") and (discount := names.first_of(["discount"], self.columns)):
                self.roles("name", discount=[discount])
            if action and "action" not in self.options.roles and is_one_hot(self.columns[action][1:]):
                mapping.offer({"one_hot": True}, "data", "so the actions become integers")

    def choose_bounds(self) -> None:
        survey, marks = self.survey, [role for role in MARKS if self.role(role)]
        is_dreamer_file = survey.is_file and self.mapping.first_row == "reset" and "episode" not in marks
        if any(self.options.roles.get(role) for role in ("episode", "step")) and not survey.offsets:
            if self.mapping.bounds == "whole" and self.mapping.basis["bounds"] == "format":
                del self.mapping.basis["bounds"]  # the user's own columns cut within the format's episodes
        elif survey.offsets:
            self.mapping.offer({"bounds": "whole"}, "name", f"given by {listing(survey.offsets)}")
        elif survey.has_last and survey.axes != "step,env":
            self.mapping.offer({"bounds": "whole"}, "data", "the observations have one row more")
        elif self.source.listed or is_dreamer_file:
            self.mapping.offer({"bounds": "whole"}, "format", self.title)
        elif not marks:
            self.mapping.offer({"bounds": "whole"}, "name", "no column marks any other")
        if self.options.roles.get("time"):
            self.mapping.offer({"gaps": "end"}, "you", "since the time was named")
        goes_on = survey.is_file and {"episode", "step"} <= set(marks)
        self.mapping.offer({"bounds": "continued" if goes_on else "marked"}, "name")

    def choose_done(self, layout: Layout) -> None:
        if not (flag := layout.lone_flag):
            if self.mapping.basis.get("done") == "you":
                if not layout.tells_ends:
                    return
                self.warnings.append("--done has no effect, since this source says how each episode ends.")
            self.mapping.done = None
            self.mapping.basis.pop("done", None)
            return
        is_called_so = names.plain(flag) in _SAYS_TERMINAL or self.mapping.basis.get("columns.terminal") == "you"
        if self.role("terminal") and (is_called_so or self.mapping.first_row == "reset"):
            self.mapping.offer({"done": "terminal"}, "name")
        self.mapping.offer({"done": "by-length"}, "data", "a time-out where three or more episodes are the longest")

    def readable_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the columns of text or numbers. Any other is left out, unless it has a role."""
        roles = {split_slice(name)[0]: role for role, own in self.mapping.columns.items() for name in own}
        for name, rows in self.columns.items():
            role = roles.get(name)
            if not _is_readable(rows):
                if role and (role != "state" or not self.role("frames")):
                    raise DataError(
                        f"{name!r} does not hold numbers of one shape. Repair it, or choose another with --column."
                    )
                self.left[name] = "not frames, text or numbers of one shape"
            elif role and role not in VECTORS and prod(rows.shape[1:]) != 1:
                raise DataError(
                    f"{name!r} has several values a row, so it cannot be the {role}. Say --column {role}=NAME or "
                    f"{role}=none, or name the arrays' leading axes with --axes."
                )
        if self.role("state") in self.left:
            self.mapping.columns["state"] = ()
        return {name: rows.shape[1:] for name, rows in self.columns.items() if name not in self.left}

    def channels(self) -> dict[str, int]:
        """JAT and RLDS keep four stacked grey frames as one RGBA image."""
        stacks = (name for name in self.framed if name == "image_observations" or self.mapping.format == "rlds")
        firsts = {name: encoded(first_value(self.sample[name])) for name in stacks}
        return {name: 4 for name, data in firsts.items() if data and images.header(data)[2] == "RGBA"}

    def questions(self) -> list[Question]:
        state, found = self.role("state"), list(self.source.questions)
        is_guessed_alone = self.mapping.basis.get("columns.state") == "name" and not self.role("frames")
        if state and is_guessed_alone and _is_words(self.columns[state]):
            found.append(
                Question(
                    f"The observation {state!r} in {self.survey.file} is text, perhaps a packed pickle, which rl-prep "
                    "never loads. If you trust it, unpack it yourself and give rl_prep.fetch the episodes.",
                    [Answer("The texts themselves are the observations", {"columns.state": (state,)})],
                    [first_rows(state, self.columns[state]), *OWN_EPISODES],
                )
            )
        return found


def draft(source: Source, survey: Survey, options: FetchOptions, shown: Mapping) -> Draft:
    """`shown` has the entries that tests on the data have given so far."""
    if not survey.file:
        raise DataError(f"{source.files.label} has no rows. Check that this is the right source and split.")
    if survey.questions:  # about the arrays' axes or bounds, on which all else depends
        raise Asked(*survey.questions)
    drafter = _Drafter(source, survey, options)
    mapping = drafter.mapping
    drafter.take_given()
    for known in (shown, source.mapping, survey.mapping):
        mapping.adopt(known)
    drafter.drop_absent()
    drafter.take_preset()
    drafter.choose_cameras()
    drafter.take_usual_names()
    twins = drafter.find_twins()
    drafter.take_conventions()
    drafter.choose_bounds()
    cameras = mapping.columns["frames"]
    depths = {name: first for name, first in drafter.depths.items() if name in cameras}
    if depths:
        drafter.roles("format" if depths.keys() <= source.depths.keys() else "name", depth=depths)
    codes, doubts = depth_codes(depths, source.depths, mapping)
    layout = Layout(
        title=drafter.title,
        mapping=mapping,
        shapes=drafter.readable_shapes(),
        videos=tuple(name for name in cameras if name in survey.videos),
        twins=twins,
        offsets=survey.offsets,
        channels=drafter.channels() | dict.fromkeys(codes, 1),
        depths=codes,
    )
    layout = with_joined_state(layout)
    drafter.choose_done(layout)
    if not cameras and not layout.shapes.keys() - {name for role in KEYS for name in layout.roles.get(role, ())}:
        raise DataError(
            f"Found no frames or observations among: {listing(survey.rows, 30)}. Name the frames with --column "
            "frames=NAME."
        )
    unused = [name for name in drafter.framed if name not in (*cameras, *layout.next_columns.values(), *drafter.left)]
    twinned = [name for name in unused if _before_next(name, cameras)]
    left = drafter.left | dict.fromkeys(twinned, "the last states are not taken from it here")
    is_opencv = drafter.title == "ALOHA" and not mapping.colors
    packed = [name for name in cameras if is_opencv and name not in codes and encoded(first_value(survey.rows[name]))]
    unchosen = [name for name in unused if name not in left]
    return Draft(layout, left, unchosen, drafter.warnings, [*drafter.questions(), *doubts], packed)
