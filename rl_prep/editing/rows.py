"""Which of a store's rows an edit keeps, and which of the store's steps each new step stands for.

Everything goes by states and the steps between them, so the result does not depend on the store's alignment. At a
third of the rate, the states 10 11 12 13 14 become 10 13 14, whose steps stand for three and for one.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import count, listing
from rl_prep.core.options import TableSource
from rl_prep.core.progress import note, warn
from rl_prep.core.ranges import Ranges
from rl_prep.editing.options import EditOptions
from rl_prep.recipes.edge_steps import lacks_last_state
from rl_prep.sets.idle import moving_rows
from rl_prep.sets.joining import SAME_RATE
from rl_prep.sources.files.tables import small_table, table_name

_EXPONENT = re.compile(r"[0-9](\.[0-9]+)?[eE]\+[0-9]+")  # as np.savetxt writes, and a column of ids keeps as text
_HALF = 0.5 + 1e-9  # a tick between two rows takes the later, however its time was rounded


def places_of(episodes: Episodes, ids: Array, where: str) -> Array:
    order = episodes.ids.argsort()
    places = order.take(episodes.ids.searchsorted(ids, sorter=order), mode="clip")
    if len(unknown := np.unique(ids[episodes.ids[places] != ids])):
        raise DataError(
            f"{where} names episode {listing(unknown)}, which the store does not have or has left out. Its episodes "
            f"are {listing(ids_text(episodes.ids).split(','))}."
        )
    return places


def whole_numbers(cells: list[object], name: str, where: str) -> Array:
    cells = [float(cell) if isinstance(cell, str) and _EXPONENT.fullmatch(cell) else cell for cell in cells]
    for line, cell in enumerate(cells, 1):
        if isinstance(cell, bool) or not isinstance(cell, int | float) or cell % 1 or abs(cell) >= 2**63:
            raise DataError(f"In {where}, {name} is {cell!r} in row {line}. Give a whole number there.")
    return np.array(cells, np.int64)


def _checked_spans(
    episodes: Episodes, ids: Array, starts: Array, stops: Array, where: str
) -> tuple[Array, Array, Array]:
    """Their episodes' places, and their rows in the store, in order."""
    places = places_of(episodes, ids, where)
    for at in np.flatnonzero((starts < 0) | (stops <= starts) | (stops > episodes.lengths[places]))[:1]:
        raise DataError(
            f"{where} has the span {starts[at]} to {stops[at]} of episode {ids[at]}, which has the rows 0 to "
            f"{episodes.lengths[places[at]]}. Give a start, and a larger stop, within those. "
            "The stop is the first row that is not meant."
        )
    order = np.lexsort((starts, places))
    places, starts, stops = places[order], starts[order], stops[order]
    for at in np.flatnonzero((np.diff(places) == 0) & (starts[1:] < stops[:-1]))[:1]:
        raise DataError(
            f"In {where}, the spans {starts[at]} to {stops[at]} and {starts[at + 1]} to {stops[at + 1]} of episode "
            f"{episodes.ids[places[at]]} overlap. Join them, or let one end where the other starts."
        )
    return places, starts + episodes.starts[places], stops + episodes.starts[places]


def _narrowed(episodes: Episodes, starts: Array, stops: Array) -> Episodes:
    """A step stays if both of its states do."""
    firsts = np.where(starts > episodes.starts, starts + episodes.action_shifts, starts)
    lasts = np.where(stops < episodes.stops, stops - 1 + episodes.action_shifts, stops)
    firsts, lasts = np.maximum(firsts, episodes.action_starts), np.minimum(lasts, episodes.action_stops)
    return replace(episodes, starts=starts, stops=stops, action_starts=firsts, action_stops=np.maximum(firsts, lasts))


def _pieces(episodes: Episodes, places: Array, starts: Array, stops: Array) -> Episodes:
    """A cut end is a time-out."""
    whole = episodes.where(places)
    return replace(_narrowed(whole, starts, stops), terminal=whole.terminal & (stops == whole.stops))


def _spans(episodes: Episodes, table: TableSource) -> Episodes:
    where, cells = table_name(table), small_table(table, ("episode", "start", "stop"))
    ids, starts, stops = (whole_numbers(own, name, where) for name, own in cells.items())
    pieces = _pieces(episodes, *_checked_spans(episodes, ids, starts, stops, where))
    unlisted = len(episodes) - len(np.unique(pieces.ids))
    note(
        f"Keeping {count(len(pieces), 'span')}"
        + f", and none of the other {count(unlisted, 'episode')}" * bool(unlisted)
        + "."
    )
    return pieces


def _without(episodes: Episodes, cuts: Array) -> Episodes:
    ids, firsts, lasts = cuts.T
    _, firsts, lasts = _checked_spans(episodes, ids, firsts, lasts, "--cut")
    starts, stops = np.sort(np.append(episodes.starts, lasts)), np.sort(np.append(episodes.stops, firsts))
    places = episodes.holding(starts).clip(max=len(episodes) - 1)
    stays = (stops - starts > 1) | (stops - starts == episodes.lengths[places])  # a lone row has no step
    return _pieces(episodes, places[stays], starts[stays], stops[stays])


def _trimmed(chosen: EpisodeSet, pieces: Episodes) -> tuple[Episodes, Episodes]:
    """Those of the pieces that move, and the same without their idle rows."""
    if not chosen.state:
        raise OptionError(
            "--trim-idle goes by the main state, and the store has none. Name it with --select state=COLUMN, from: "
            f"{listing(chosen.columns, 100)}."
        )
    starts, stops = moving_rows(chosen, pieces)
    if len(idle := pieces.ids[starts == stops]):
        warn(
            f"Leaving out {count(len(idle), 'episode')} in which {chosen.state!r} never moves: "
            f"{listing(ids_text(idle).split(','), 50)}."
        )
    moving, starts, stops = pieces.where(starts < stops), starts[starts < stops], stops[starts < stops]
    before, after, rows = (
        int((starts - moving.starts).sum()),
        int((moving.stops - stops).sum()),
        int(moving.lengths.sum()),
    )
    note(f"Cut {count(before + after, 'idle row')} of {rows:,}: {before:,} at the starts, and {after:,} at the ends.")
    return moving, _narrowed(moving, starts, stops)


def _rows_a_tick(rate: float | None, wanted: float) -> float:
    if rate is None:
        raise OptionError(
            "--fps needs the store's own rate, and it has none. Fetch it again with --fps, which says what that is. If "
            "it is a merge of several rates, edit each store first."
        )
    if wanted > rate * SAME_RATE:
        raise OptionError(f"--fps {wanted:g} is above the store's {rate:g}, and no row is made up. Give at most that.")
    return max(rate / wanted, 1)


@dataclass(frozen=True)
class Kept:
    """Both lists have an entry for each new episode, with the store's own rows and ids."""

    whole: Episodes  # before the idle rows were cut
    trimmed: Episodes
    rows_a_tick: float

    @classmethod
    def of(cls, chosen: EpisodeSet, options: EditOptions) -> "Kept":
        ratio, pieces = _rows_a_tick(chosen.fps, options.fps) if options.fps else 1, chosen.episodes
        pieces = _spans(pieces, options.spans) if options.spans is not None else pieces
        pieces = _without(pieces, np.array(options.cut)) if options.cut else pieces
        kept = cls(*(_trimmed(chosen, pieces) if options.trim_idle and len(pieces) else (pieces, pieces)), ratio)
        if not len(kept.whole):
            raise DataError("No episode would be left. Cut less, or leave out --trim-idle.")
        return kept

    @cached_property
    def _last_states(self) -> Array:
        """Each episode's number of steps from its first row on. The last may lead to a state that has no row."""
        return np.asarray(self.trimmed.lengths - 1 + lacks_last_state(self.trimmed))

    @cached_property
    def ticks(self) -> Ranges:
        """From each new row to its episode and its step. The last state always stays, and with it the end."""
        steps = np.ceil((self._last_states - _HALF) / self.rows_a_tick).astype(np.int64)
        return Ranges(np.zeros_like(steps), steps + 1 - lacks_last_state(self.trimmed))

    def _row_at(self, owners: Array, ticks: Array) -> Array:
        nearest = np.floor(ticks * self.rows_a_tick + _HALF).astype(np.int64)
        return np.asarray(self.trimmed.starts.take(owners) + np.minimum(nearest, self._last_states.take(owners)))

    def rows(self, new: Array) -> Array:
        """The store's row that each new one shows."""
        return self._row_at(*self.ticks.locate(new))

    def steps(self, new: Array, with_idle: bool) -> tuple[Array, Array]:
        """Where the store's steps start and stop that are joined at each new row. They are equal for a filler.

        `with_idle` gives the steps that were trimmed to the nearest that stays.
        """
        (owners, ticks), trimmed = self.ticks.locate(new), self.trimmed
        shifts, firsts, lasts = (
            own.take(owners) for own in (trimmed.action_shifts, trimmed.action_starts, trimmed.action_stops)
        )
        starts, stops = (
            np.clip(self._row_at(owners, ticks - shifts + side) + shifts, firsts, lasts) for side in (0, 1)
        )
        if not with_idle:
            return starts, stops
        is_real = starts < stops
        starts = np.where(is_real & (starts == firsts), self.whole.action_starts.take(owners), starts)
        return starts, np.where(is_real & (stops == lasts), self.whole.action_stops.take(owners), stops)

    def episodes(self, largest_id: int) -> Episodes:
        """In the new rows. An episode's first piece keeps its id, and the others get new ones."""
        old, stops = self.trimmed, self.ticks.ends
        starts, is_later = stops - self.ticks.counts, np.append(False, np.diff(old.ids) == 0)
        firsts = starts + (old.action_starts > old.starts)
        lasts = np.maximum(stops - (old.action_stops < old.stops), firsts)
        ids = np.where(is_later, largest_id + np.cumsum(is_later), old.ids)
        return Episodes(ids, starts, starts, stops, firsts, lasts, old.action_shifts, old.terminal)
