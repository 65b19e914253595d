"""The bounds of episodes, and where their actions are.

A store has one row for each observation, and keeps actions and rewards where the source had them:

               s0 --a=5--> s1 --a=7--> s2
    into   filler          5           7
    from        5          7      filler

A source that lacks its first state (into) or its last (from) has no filler: that row's action is real.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING


@dataclass(frozen=True)
class Episodes:
    """One entry for each episode, in the order of the rows. All bounds are store rows, and stops are exclusive."""

    ids: Array
    origins: Array  # the row of step 0
    starts: Array
    stops: Array
    action_starts: Array  # the rows between these two hold no filler
    action_stops: Array
    action_shifts: Array  # the action taken at row r is stored at r + shift: 1 for `into`, and 0 for `from`
    terminal: Array

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> Array:
        lengths: Array = self.stops - self.starts
        return lengths

    @property
    def step_starts(self) -> Array:
        """The first row that an action follows."""
        return np.asarray(np.maximum(self.starts, self.action_starts - self.action_shifts))

    @property
    def step_stops(self) -> Array:
        """The row after the last that an action follows."""
        return np.asarray(np.minimum(self.stops, self.action_stops - self.action_shifts))

    def where(self, chosen: Array) -> "Episodes":
        return Episodes(*(getattr(self, spec.name)[chosen] for spec in fields(self)))

    def moved(self, by: Array | int) -> "Episodes":
        """The same episodes, that many rows further on."""
        bounds = ("origins", "starts", "stops", "action_starts", "action_stops")
        return replace(self, **{name: getattr(self, name) + by for name in bounds})

    def rows(self, fillers: bool = True) -> Ranges:
        if fillers:
            return Ranges(self.starts, self.lengths)
        return Ranges(self.action_starts, self.action_stops - self.action_starts)

    def without_fillers(self) -> "Episodes":
        narrowed = replace(self, starts=self.action_starts, stops=self.action_stops)
        return narrowed.where(narrowed.lengths > 0)

    def action_rows(self, episodes: Array, rows: Array, side: str) -> Array:
        """Where the action is that led `into` each row, or followed `from` it; PADDING where there is none."""
        shifted = rows + self.action_shifts[episodes] - (side == "into")
        real = (shifted >= self.action_starts[episodes]) & (shifted < self.action_stops[episodes])
        return np.where(real & (rows >= 0), shifted, PADDING)

    def holding(self, rows: Array) -> Array:
        """The place of each row's episode. A row that was left out gets the next one's."""
        return self.stops.searchsorted(rows, side="right")

    def has_row(self, rows: Array) -> Array:
        return np.asarray(self.starts.searchsorted(rows, "right") > self.holding(rows))

    def first_steps(self, rows: Array) -> dict[int, int]:
        """By the ids of the rows' episodes, the step of the first row in each."""
        places, firsts = np.unique(self.holding(rows := np.sort(rows)), return_index=True)
        return dict(zip(self.ids[places].tolist(), (rows[firsts] - self.origins[places]).tolist(), strict=True))

    def has_action(self, rows: Array) -> Array:
        """Whether each row is no filler."""
        places = self.holding(rows)
        return np.asarray((rows >= self.action_starts[places]) & (rows < self.action_stops[places]))

    def place(self, row: int) -> str:
        episode = int(self.holding(np.asarray(row)))
        return f"episode {self.ids[episode]}, step {row - self.origins[episode]}"
