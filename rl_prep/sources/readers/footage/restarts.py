"""Finding where episodes start in a table that has no ids for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.sources.readers.footage.samples import as_steps
from rl_prep.sources.roles import FLAGS, Roles


def _equals(values: Array, value: object) -> Array:
    return np.asarray(np.ma.filled(values == value, False).reshape(len(values), -1).any(1))


class Restarts:
    """An episode starts with the table's first step again, or where there are no steps, after an end flag.

    Where `marks_linger`, consecutive rows with that step or a flag are of one episode, and not an episode each.
    """

    def __init__(self, marks_linger: bool = False) -> None:
        self._marks_linger = marks_linger
        self._first_step: Array | None = None
        self._last_mark = False

    def among(self, rows: int, columns: Mapping[str, Any], roles: Roles) -> Array:
        """Which of the table's next rows start an episode. The table's first row may or may not be among them."""
        if "step" in roles:
            return self._at_first_steps(as_steps(columns[roles["step"][0]][:rows]))
        flags = [as_steps(columns[name][:rows]) for role in FLAGS for name in roles.get(role, ())]
        if not flags:
            return np.zeros(rows, bool)
        starts = self._after_ends(np.logical_or.reduce([_equals(values, 1) for values in flags]))
        for actions in (columns[name][:rows] for name in roles.get("action", ())):
            if not isinstance(actions, np.ndarray):  # a row without an action holds the last state
                starts &= ~actions.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return starts

    def _of_rows_before(self, marks: Array) -> Array:
        before, self._last_mark = np.append(self._last_mark, marks[:-1]), marks[-1]
        return before

    def _at_first_steps(self, steps: Array) -> Array:
        if self._first_step is None:
            self._first_step = steps[:1]
        is_first = _equals(steps, self._first_step)
        return is_first & ~self._of_rows_before(is_first) if self._marks_linger else is_first

    def _after_ends(self, ended: Array) -> Array:
        after = self._of_rows_before(ended)
        return after & ~ended if self._marks_linger else after
