"""The keys that `--extra` adds to windows. Each has a value for every slot, which is false or 0 in padding."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count
from rl_prep.core.plans import Keys, Read
from rl_prep.recipes.cards import Sample, numbers
from rl_prep.recipes.edge_steps import lacks_last_state
from rl_prep.recipes.samples import Samples

EXTRAS = ("action_valid", "is_first", "is_last", "is_terminal", "returns", "timesteps")
_ROLES_NEEDED = {"action_valid": "action", "returns": "reward"}
_BLOCK_ROWS = 1 << 20


class Extras:
    def __init__(self, samples: Samples, chosen: Sequence[str]) -> None:
        self._samples, self._episodes, self._chosen = samples, samples.episodes, chosen
        for name, role in _ROLES_NEEDED.items():
            if name in chosen and role not in samples.set.roles:
                raise OptionError(
                    f"--extra {name} needs {role}s, and the store has none. Leave it out, or fetch again with "
                    f"--column {role}=NAME."
                )

    def warnings(self) -> Iterator[str]:
        unseen = self._episodes.terminal & lacks_last_state(self._episodes)
        if "is_terminal" in self._chosen and unseen.any():
            yield (
                f"No frame shows the terminal state of {count(int(unseen.sum()), 'episode')}, so is_terminal is false "
                "at the end there. --extra is_last marks each episode's last frame."
            )

    def keys(self, episodes: Array, rows: Array, action_rows: Array) -> Keys:
        """`episodes` is [B, 1], and the slots' `rows` are [B, K]."""
        return {name: self._values(name, episodes, rows, action_rows) for name in self._chosen}

    def _values(self, name: str, episodes: Array, rows: Array, action_rows: Array) -> Array:
        match name:
            case "action_valid":
                values = action_rows >= 0
            case "is_first":
                values = rows == self._episodes.starts[episodes]
            case "is_last":
                values = rows == self._episodes.stops[episodes] - 1
            case "is_terminal":
                values = self._is_terminal(episodes, rows)
            case "returns":
                values = self._returns[self._episodes.action_rows(episodes, rows, "from")]
            case _:
                values = np.where(rows >= 0, rows - self._episodes.origins[episodes], 0)
        return np.asarray(values)

    def _is_terminal(self, episodes: Array, rows: Array) -> Array:
        """A terminal state is the one that a terminal step leads to."""
        bounds, store = self._episodes, self._samples.set
        after_last_step = rows + bounds.action_shifts[episodes] == bounds.action_stops[episodes]
        terminal: Array = after_last_step & bounds.terminal[episodes] & (rows >= 0)
        if flag := store.roles.get("terminal"):
            terminal |= Read(store.columns[flag], bounds.action_rows(episodes, rows, "into"), np.bool_).values
        return terminal

    @cached_property
    def _returns(self) -> Array:
        """For each row, its reward and those after it in its episode. One more entry, 0, stands for PADDING.

        Each episode is summed apart, so that its returns do not depend on the others, not even by rounding.
        """
        table = np.zeros(self._samples.set.rows + 1, np.float32)
        for stops, length in _by_length(self._episodes.action_starts, self._episodes.action_stops):
            later = np.zeros((len(stops), 1))
            for done in range(0, length, _BLOCK_ROWS):
                rows = stops[:, None] - 1 - np.arange(done, min(done + _BLOCK_ROWS, length))
                rewards = self._samples.column(self._samples.set.roles["reward"], rows, dtype=np.float64).values
                sums = later + rewards.cumsum(1)
                table[rows], later = sums, sums[:, -1:]
        return table


def _by_length(starts: Array, stops: Array) -> Iterator[tuple[Array, int]]:
    """The stops of some runs that have one length, and that length. Together they are at most a block, or one run."""
    order = np.argsort(stops - starts, kind="stable")
    lengths, firsts = np.unique((stops - starts)[order], return_index=True)
    for length, alike in zip(lengths.tolist(), np.split(stops[order], firsts[1:]), strict=True):
        at_once = max(_BLOCK_ROWS // max(length, 1), 1)
        for first in range(0, len(alike), at_once):
            yield alike[first : first + at_once], length


def captions(slot: Sample, chosen: Sequence[str]) -> list[str]:
    """A slot's extras, in words."""
    flags = [name.removeprefix("is_") for name in chosen if name.startswith("is_") and slot[name]]
    lines = [f"{name[:-1]} {numbers(slot[name])}" for name in ("returns", "timesteps") if name in chosen]
    if "action_valid" in slot and not slot["action_valid"].all():
        lines.append("some actions padded" if slot["action_valid"].any() else "action padded")
    return [*lines, ", ".join(flags)] if flags else lines
