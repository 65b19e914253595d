"""Arrays that give the bounds of a file's episodes, in any of the usual spellings.

Two episodes of 3 and 2 steps can be spelled as:

    start flags    1 0 0 1 0      end flags   0 0 1 0 1      lengths        3 2
    start offsets  0 3            ends        3 5            split points   3
"""

import re
from dataclasses import dataclass, field

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count
from rl_prep.core.ranges import firsts_of
from rl_prep.sources.files.arrays import Arrays, LazyArray
from rl_prep.sources.questions import Answer, Question, first_rows
from rl_prep.sources.roles import OFFSETS, Roles, usual_roles

_SPLIT_POINTS = "indices split_points split_indices"
_USUAL = {
    "episode_starts": "episode_starts episode_start ep_starts ep_offset ep_offsets episode_offsets " + _SPLIT_POINTS,
    "episode_ends": "episode_ends episode_end ep_ends traj_ends",
    "episode_lengths": "episode_lengths episode_lens ep_len ep_lens ep_lengths traj_lengths trajectory_lengths",
}
_WORDS = "(end|stop|start|begin|first|len|length|offset|bound|boundary|boundarie|split|cut|break|reset)s?"
_BOUND_NAME = re.compile(
    f"(ep|episode|traj|trajectory|demo|rollout|seq|path)s?({_WORDS}|idx|index|indices|sizes)|^{_WORDS}(idx|index|indices|points)?$"
)
_START_NAME = re.compile("(is|new)?(ep|episode|traj|trajectory)?(start|begin|first|reset)s?|new(episode|traj)")
_OPTIONS = "--column episode_starts=, episode_ends= or episode_lengths="


@dataclass(frozen=True)
class Bounds:
    steps: Array  # for each episode, its actions
    rows: Array  # and its observations: as many, or one more
    roles: Roles = field(default_factory=dict)  # the arrays that state them

    @property
    def names(self) -> list[str]:
        return [name for own in self.roles.values() for name in own]


@dataclass(frozen=True)
class _Claim:
    """What one array says."""

    role: str
    name: str
    starts: Array
    total: int | None  # where the last episode ends
    splits: bool = False  # whether these are split points, which count actions


def _is_named(name: str, usual: str) -> bool:
    return names.first_of(usual.split(), [name.rpartition("/")[2]]) is not None


def is_usual_offsets(name: str) -> bool:
    return any(_is_named(name, usual) for usual in _USUAL.values())


def _sizes(arrays: Arrays, given: Roles) -> tuple[int, int]:
    """How many observations and how many actions there are in all."""
    state = names.match(next(iter(given.get("state", ())), ""), arrays) or names.main_state(arrays)
    rows = len(arrays[state]) if state else max(map(len, arrays.values()), default=0)
    roles = {**usual_roles(arrays), **given}
    stepwise = (names.match(name, arrays) for role in ("action", "reward") for name in roles.get(role, ()))
    return rows, next((len(arrays[name]) for name in stepwise if name), rows)


def _whole_numbers(array: LazyArray) -> Array | None:
    head = array[:1]
    if head.dtype.kind not in "biuf" or head.shape[1:] not in ((), (1,)):
        return None
    values = array[:].reshape(-1)
    return values.astype(np.int64) if np.isfinite(values).all() and (values == np.round(values)).all() else None


def _refusal(where: str, role: str, name: str, problem: str) -> DataError:
    return DataError(
        f"{where}: {name!r} {problem}. Repair it, name the array that gives the episodes' bounds with {_OPTIONS}, or "
        f"say --column {role}=none."
    )


def _claim(role: str, name: str, values: Array, sizes: tuple[int, int], chosen: bool) -> _Claim:
    if role == "episode_lengths":
        return _Claim(role, name, firsts_of(values), int(values.sum()))
    if len(values) in sizes and np.isin(values, (0, 1)).all():
        starts = np.flatnonzero(values) if role == "episode_starts" else np.flatnonzero(values[:-1]) + 1
        return _Claim(role, name, np.union1d([0], starts), len(values))
    rows, steps = sizes
    from_zero, to_end = bool(len(values) and values[0] == 0), bool(len(values) and values[-1] in sizes)
    inner = values[from_zero : len(values) - to_end]
    starts = np.append(0, inner)
    # Ends that stop short, or starts that begin late, are split points only where something else says so.
    counted = rows - steps == len(starts)
    named = chosen and (role == "episode_starts" or _is_named(name, _SPLIT_POINTS))
    if not from_zero and not to_end and (counted or named or _is_named(name, "split_points split_indices")):
        return _Claim(role, name, starts, None, splits=True)
    if role == "episode_ends":
        return _Claim(role, name, np.append(0, values[from_zero:-1]), int(values[-1]) if len(values) else 0)
    return _Claim(role, name, values[: len(values) - to_end], int(values[-1]) if to_end else None)


def _stating(arrays: Arrays, given: Roles) -> list[tuple[str, str]]:
    """Each role and array that states bounds. Naming one leaves the usual names aside."""
    chosen = ((role, names.match(name, arrays)) for role in OFFSETS for name in given.get(role, ()))
    return [(role, name) for role, name in chosen if name] or [
        (role, name) for role, usual in _USUAL.items() if role not in given for name in arrays if _is_named(name, usual)
    ]


def _is_column(claim: _Claim | None, sizes: tuple[int, int]) -> bool:
    """For an array of a usual name with an entry for each row. Counters often have these names too."""
    if claim is None or (np.diff(claim.starts) <= 0).any() or _is_named(claim.name, f"ep_offset {_SPLIT_POINTS}"):
        return True
    return claim.total not in (None, *sizes)


def _claims(where: str, arrays: Arrays, given: Roles, sizes: tuple[int, int]) -> list[_Claim]:
    claims = []
    for role, name in _stating(arrays, given):
        values, chosen = _whole_numbers(arrays[name]), bool(given.get(role))
        claim = None if values is None else _claim(role, name, values, sizes, chosen)
        if len(arrays[name]) in sizes and not chosen and _is_column(claim, sizes):
            continue
        if claim is None:
            raise _refusal(where, role, name, "does not hold one whole number an entry")
        claims.append(claim)
    return claims


def _total(where: str, claims: list[_Claim], rows: int, steps: int) -> int:
    """The number of entries that the bounds count."""
    first = claims[0]
    for claim in claims:
        if not np.array_equal(claim.starts, first.starts):
            raise _refusal(where, claim.role, claim.name, f"and {first.name!r} give different episodes")
        if claim.total not in (None, rows, steps):
            has = f"{rows:,}" if rows == steps else f"{rows:,} observations and {steps:,} actions"
            raise _refusal(where, claim.role, claim.name, f"accounts for {claim.total:,} rows, but there are {has}")
    if totals := [claim.total for claim in claims if claim.total is not None]:
        return totals[0]
    if rows != steps and len(first.starts) > 1 and not first.splits:
        raise _refusal(where, first.role, first.name, "may count either the observations or the actions")
    return steps


def find_bounds(where: str, arrays: Arrays, given: Roles) -> Bounds | None:
    """`given` has the roles that the user gave. None where no array states bounds."""
    rows, steps = sizes = _sizes(arrays, given)
    if not (claims := _claims(where, arrays, given, sizes)):
        return None
    total, first = _total(where, claims, rows, steps), claims[0]
    lengths, extra = np.diff(first.starts, append=total), int(rows != steps)
    episode_steps = lengths - (total != steps)
    if not len(lengths) or first.starts[0] != 0 or (episode_steps < 1 - extra).any():
        raise _refusal(where, first.role, first.name, f"does not divide the {total:,} rows into episodes, in order")
    if rows - steps not in (0, len(lengths)):
        problem = (
            f"gives {count(len(lengths), 'episode')}, which does not fit {rows:,} observations and {steps:,} actions"
        )
        raise _refusal(where, first.role, first.name, problem)
    roles = {claim.role: tuple(own.name for own in claims if own.role == claim.role) for claim in claims}
    return Bounds(episode_steps, episode_steps + extra, roles)


def _looks_like_bounds(name: str, array: LazyArray, sizes: tuple[int, int]) -> bool:
    spelled = names.plain(name.rpartition("/")[2])
    if len(array) in sizes:
        flags = _whole_numbers(array) if _START_NAME.fullmatch(spelled) else None
        return flags is not None and bool(np.isin(flags, (0, 1)).all() and flags[0] and flags[1:].any())
    values = _whole_numbers(array) if 1 < len(array) < max(sizes) else None
    if values is None or values.min() < 0:
        return False
    as_lengths = values.min() > 0 and values.sum() in sizes
    as_ends = (np.diff(values) > 0).all() and values[-1] in sizes
    return bool(as_lengths or as_ends or _BOUND_NAME.search(spelled))


def unused_offsets(file: str, arrays: Arrays, given: Roles) -> list[Question]:
    """For a file that would otherwise be read as one episode."""
    sizes = _sizes(arrays, given)
    if any(role in given for role in OFFSETS):
        return []
    for name in (name for name, array in arrays.items() if _looks_like_bounds(name, array, sizes)):
        meanings = ("starts", "ends", "lengths")
        answers = [Answer(f"It has their {word}", {f"columns.episode_{word}": (name,)}) for word in meanings]
        answers.append(Answer("The file is one episode", {"columns.episode_ends": ()}))
        shown = [first_rows(name, arrays[name][:8])]
        return [Question(f"{file}: {name!r} looks like the bounds of episodes. Is it?", answers, shown)]
    return []
