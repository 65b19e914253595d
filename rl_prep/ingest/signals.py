"""From a reader's block to plain arrays: numbers for the columns, and what the roles say about each row."""

import re
from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.ingest.blocks import DONE, INVALID, NO_ACTION, OPENS, STARTS, TERMINAL, TRUNCATED, Block
from rl_prep.ingest.texts import as_codes, as_text, is_text, text_or_numbers
from rl_prep.sources.drafting import is_one_hot
from rl_prep.sources.files.dtypes import tick_of
from rl_prep.sources.layout import Layout

_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "": np.nan}
_MARKS = {
    "terminal": TERMINAL,
    "truncated": TRUNCATED,
    "done": DONE,
    "first": STARTS,
    "episode_starts": STARTS,
    "invalid": INVALID,
}


@dataclass
class Signals:
    columns: dict[str, Array]  # numbers, or text as objects
    keys: dict[str, Array]  # `part`, and `id0`, `id1`, ..., `step` and `environment` where the source has them
    marks: Array
    padded: frozenset[str]
    dropped: dict[str, str]  # the columns that cannot be kept, with the reason
    lacking: list[str]  # the flags that the block does not have, and that count as false
    ticks: dict[str, int]  # the nanoseconds in the unit of each column of times
    null_actions: bool


def _plain(values: Array, shape: tuple[int, ...]) -> Array | None:
    """Numbers with NaN for null, or text. None where it is neither."""
    if np.ma.isMaskedArray(values) and values.dtype != object:
        if np.ma.getmaskarray(values).all():
            return np.full((len(values), *shape), np.nan, np.float32)
        if np.ma.is_masked(values):
            return np.asarray(np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan))
    values = np.asarray(values)
    if values.dtype.kind in "biuf":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    return as_text(values)


def _beyond_int64(values: Array) -> Array:
    """The rows that hold an integer from 2^63 on."""
    if values.dtype != np.uint64:
        return np.zeros(0, np.int64)
    return np.flatnonzero((values >= 2**63).reshape(len(values), -1).any(1))


class Interpreter:
    """Reads the blocks of one unit."""

    def __init__(self, layout: Layout, unit: str) -> None:
        self._layout, self._unit, self._row = layout, unit, 0
        self._flags = {name: role for role in _MARKS if (name := layout.role(role)) and name in layout.shapes}
        if layout.offsets:
            self._flags.pop(layout.role("episode_starts") or "", None)
        self._null_actions = False

    def _fault(self, name: str, role: str, place: int, problem: str) -> DataError:
        return DataError(
            f"{self._unit}, row {self._row + place + 1}: the {role} column {name!r} {problem}. Repair it, or choose "
            f"another with --column {role}=NAME (or =none)."
        )

    def _column(self, columns: dict[str, Array], name: str, role: str) -> Array:
        if name not in columns:
            raise self._fault(name, role, 0, "is missing from this file, or its rows differ in shape")
        return columns[name]

    def _numbers(self, columns: dict[str, Array], name: str, role: str) -> Array:
        values = self._column(columns, name, role)
        if role in ("action", "reward", "step") and len(huge := _beyond_int64(values)):
            raise self._fault(name, role, int(huge[0]), "holds an integer from 2^63 on, which int64 cannot hold")
        if not is_text(values):
            return values
        if role == "action" and all(re.fullmatch(r"\s*-?\d{1,18}\s*", text) for text in values.tolist()):
            return values.astype(np.int64)
        numbers = np.empty(len(values))
        for place, text in enumerate(values.tolist()):
            try:
                numbers[place] = _TRUTH[text.strip().lower()] if text.strip().lower() in _TRUTH else float(text)
            except ValueError:
                raise self._fault(name, role, place, f"holds {text[:40]!r}, which is not a number") from None
        return numbers

    def _key(self, columns: dict[str, Array], name: str, role: str) -> Array:
        """Integers wherever the values are whole, however they are spelled. Other ids stay text."""
        values = self._column(columns, name, role).reshape(-1)
        if role != "step" and (is_text(values) or len(_beyond_int64(values))):
            words, codes = as_codes(values)
            values = np.array([str(word).strip() for word in words])[codes]
            if len(empty := np.flatnonzero(values == "")):
                raise self._fault(name, role, int(empty[0]), "is empty")
            return values
        values = self._numbers(columns, name, role).reshape(-1)
        if values.dtype.kind == "f":
            if len(null := np.flatnonzero(~np.isfinite(values))):
                raise self._fault(name, role, int(null[0]), "is empty")
            if len(broken := np.flatnonzero((values % 1 != 0) | (np.abs(values) > 2**62))):
                if role == "step":
                    raise self._fault(
                        name, role, int(broken[0]), f"holds {values[broken[0]]}, which is not a whole number"
                    )
                return values.astype(str)
        return values.astype(np.int64)

    def _flag(self, columns: dict[str, Array], name: str, role: str, rows: int) -> Array:
        values = np.nan_to_num(self._numbers(columns, name, role).reshape(rows)) if name in columns else np.zeros(rows)
        if role == "first" and name == "step_type" and name in columns:  # dm_env's: 0 is first, 1 middle and 2 last
            return np.asarray(values == 0)
        if role == "episode_starts" and len(odd := np.flatnonzero((values != 0) & (values != 1))):
            raise self._fault(name, role, int(odd[0]), f"holds {values[odd[0]]}, which is not a flag")
        columns[name] = values != 0
        return columns[name]

    def _actions(self, block: Block, columns: dict[str, Array]) -> tuple[Array, Array]:
        """The actions, with integers kept as integers, and the rows that have none."""
        parts, rows = [], len(block.marks)
        absent = np.ones(rows, bool)
        for name, chosen in self._layout.action_parts:
            values, given = self._numbers(columns, name, "action"), block.columns[name]
            missing = np.isnan(values).reshape(rows, -1)
            absent &= missing.all(1)
            if given.dtype.kind in "biu" and (missing.all(1) == missing.any(1)).all():
                is_whole = given.shape == values.shape
                values = np.ma.filled(given, 0).astype(np.int64) if is_whole else np.zeros_like(values, np.int64)
            parts.append(values.reshape(rows, -1)[:, chosen] if chosen else values)
        actions = np.concatenate([part.reshape(rows, -1) for part in parts], 1) if len(parts) > 1 else parts[0].copy()
        actions[absent] = 0
        return actions[:, 0] if actions.dtype.kind != "f" and actions.shape[1:] == (1,) else actions, absent

    def _without_action(self, block: Block, columns: dict[str, Array], first: Array) -> Array:
        """The rows whose action and reward are no data. Both columns become numbers."""
        layout, no_action = self._layout, block.marks & NO_ACTION > 0
        action, reward = layout.action, layout.role("reward")
        if action:
            columns[action], absent = self._actions(block, columns)
            self._null_actions |= bool((absent & ~no_action).any())
            no_action |= absent
        if reward:
            columns[reward] = self._numbers(columns, reward, "reward").reshape(len(first))
        if layout.mapping.first_row == "reset":
            for name in filter(None, (action, reward)):
                first = first & ~np.nan_to_num(columns[name]).reshape(len(first), -1).any(1)
            no_action |= first
        return no_action

    def _from_one_hot(self, actions: Array, no_action: Array) -> Array:
        if not (no_action.all() or is_one_hot(actions[~no_action])):
            raise DataError(
                f"{self._unit}: the actions are not one-hot as in the first file. Keep them as they are with "
                f"--column action={self._layout.action}."
            )
        numbers: Array = actions.argmax(1)
        return numbers

    def _keys(self, block: Block, columns: dict[str, Array]) -> dict[str, Array]:
        layout, keys = self._layout, {"part": np.full(len(block.marks), block.part)}
        keys |= {
            f"id{at}": self._key(columns, name, "episode") for at, name in enumerate(layout.roles.get("episode", ()))
        }
        keys |= {
            role: self._key(columns, name, role) for role in ("step", "environment") if (name := layout.role(role))
        }
        return keys if block.environments is None else keys | {"environment": block.environments}

    def _marks(self, block: Block, columns: dict[str, Array], keys: dict[str, Array]) -> Array:
        layout, marks, rows = self._layout, block.marks.copy(), len(block.marks)
        for name, role in self._flags.items():
            marks[self._flag(columns, name, role, rows)] |= _MARKS[role]
        first = (marks & (OPENS | STARTS) > 0) | (keys["step"] == 0 if "step" in keys else False)
        no_action = self._without_action(block, columns, first)
        if layout.mapping.one_hot and (action := layout.action):
            columns[action] = self._from_one_hot(columns[action], no_action)
        if discount := layout.role("discount"):
            marks[(self._numbers(columns, discount, "discount").reshape(rows) == 0) & ~no_action] |= TERMINAL
        marks[no_action] |= NO_ACTION
        return marks

    def read(self, block: Block) -> Signals:
        layout, ids = self._layout, self._layout.roles.get("episode", ())
        plain = {name: _plain(values, layout.shapes.get(name, ())) for name, values in block.columns.items()}
        columns = {name: values for name, values in plain.items() if values is not None}
        dropped = dict.fromkeys(plain.keys() - columns.keys(), "it is not text or numbers of one shape")
        for name in dropped.keys() & self._flags:
            self._column(columns, name, self._flags[name])
        dropped |= block.unread
        keys, lacking = self._keys(block, columns), [name for name in self._flags if name not in columns]
        marks = self._marks(block, columns, keys)
        for name, parts in layout.joined.items():
            columns[name] = np.hstack([self._numbers(columns, part, "state").reshape(len(marks), -1) for part in parts])
        self._row += len(marks)
        for name in [name for name, values in columns.items() if is_text(values) and name not in ids]:
            if (found := text_or_numbers(columns.pop(name))) is None:
                dropped[name] = "it has words among its numbers"
            else:
                columns[name] = found
        ticks = {name: tick for name, values in block.columns.items() if (tick := tick_of(values))}
        return Signals(columns, keys, marks, block.padded, dropped, lacking, ticks, self._null_actions)
