"""The store's rows: which episodes are kept, how they end, and where in the source each row is."""

from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import warn
from rl_prep.core.ranges import Ranges
from rl_prep.disk.episode_table import EPISODE, episodes_of
from rl_prep.ingest.grouping import Grouping, Runs, check_steps
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.readers.source import Source


@dataclass(frozen=True)
class StoreRows:
    """Runs of source rows, in the store's order. An address from `next_base` on stands for the `next_` columns of
    the row that far below it: an episode's last state."""

    table: Array  # an EPISODE record for each episode
    addresses: Array
    lengths: Array
    next_base: int

    @property
    def episodes(self) -> Episodes:
        return episodes_of(self.table)

    @property
    def ranges(self) -> Ranges:
        return Ranges(self.addresses, self.lengths)


def _lengths(runs: Runs, episodes: int) -> Array:
    return np.bincount(runs["episode"], runs["length"], episodes).astype(np.int64)


def _keep(runs: Runs, chosen: Array, episodes: int) -> Runs:
    """The runs of the chosen episodes, renumbered and in that order."""
    places = np.full(episodes, -1)
    places[chosen] = np.arange(len(chosen))
    runs = runs | {"episode": places[runs["episode"]]}
    order = np.argsort(runs["episode"], kind="stable")[np.count_nonzero(runs["episode"] < 0) :]
    return {name: values[order] for name, values in runs.items()}


def _stated(grouping: Grouping, source: Source, stated: dict[int, int]) -> Array:
    """Check the episodes that the metadata states against the rows, and give their places."""
    if not grouping.own_ids:
        raise DataError(
            f"An {source.reader.layout.role('episode') or 'id'} is used for several episodes, so the metadata cannot "
            "be matched to the rows. Repair the tables."
        )
    found = dict(zip(grouping.ids.tolist(), _lengths(grouping.runs, len(grouping.ids)).tolist(), strict=True))
    for episode in stated if source.selected else stated | found:
        if found.get(episode) != stated.get(episode):
            says = f"is stated to have {stated[episode]} rows" if episode in stated else "is not in the metadata"
            raise DataError(
                f"Episode {episode} {says}, but {listing([unit.name for unit in source.units], 2)} hold "
                f"{found.get(episode, 0)} of its rows. Repair {source.metadata}, or leave it out with --episodes."
            )
    return np.flatnonzero(np.isin(grouping.ids, list(stated)))


def _add_last_states(runs: Runs, scratch: ScratchTable, without: Array) -> Runs:
    lasts = np.flatnonzero(np.diff(runs["episode"], append=-1))
    addresses = runs["address"][lasts] + runs["length"][lasts] - 1
    real = ~scratch.mark("no_action", addresses) & ~np.isin(addresses, without)
    added = {"address": addresses + scratch.rows, "length": np.ones_like(lasts), "episode": runs["episode"][lasts]}
    return {name: np.insert(runs[name], lasts[real] + 1, values[real]) for name, values in added.items()}


def _add_last_frames(runs: Runs, ids: Array, scratch: ScratchTable, source: Source) -> Runs:
    """A row for each frame that a video has after its table's last."""
    lasts = (runs["address"] + runs["length"] - 1)[np.flatnonzero(np.diff(runs["episode"], append=-1))]
    longer = np.isin(ids, list(source.last_states))
    if len(wrong := np.flatnonzero(longer & scratch.mark("no_action", lasts))):
        episode = int(ids[wrong[0]])
        rows, video = _lengths(runs, len(ids))[wrong[0]], next(iter(source.clips.values()))[episode].file
        raise DataError(
            f"{video} has {rows + 1} frames for episode {episode}, which has only {count(rows - 1, 'step')} and a row "
            "without an action. Repair either, or leave the episode out with --episodes."
        )
    return _add_last_states(runs, scratch, lasts[~longer])


def _trim(runs: Runs, ids: Array, trim: int) -> tuple[Runs, Array]:
    lengths = _lengths(runs, len(ids))
    if (lengths <= trim).all():
        raise OptionError(f"--trim-end {trim} leaves no rows: the longest episode has {lengths.max()}. Lower it.")
    if len(gone := ids[lengths <= trim]):
        warn(f"--trim-end {trim} leaves nothing of {count(len(gone), 'episode')} ({listing(gone)}).")
    limits = (np.cumsum(lengths) - trim)[runs["episode"]]
    kept = np.clip(limits - (np.cumsum(runs["length"]) - runs["length"]), 0, runs["length"])
    runs = {name: values[kept > 0] for name, values in (runs | {"length": kept}).items()}
    return _keep(runs, np.flatnonzero(lengths > trim), len(ids)), ids[lengths > trim]


def _mark_ends(rows: StoreRows, scratch: ScratchTable, alignment: str, given: bool) -> None:
    """Fill in how each episode starts and ends, and refuse a row without an action anywhere but at an edge."""
    table, episodes, ranges = rows.table, rows.episodes, rows.ranges

    def marked(name: str, at: Array) -> Array:
        addresses = ranges.locate(at)[1]
        return np.where(
            addresses >= rows.next_base, name == "no_action", scratch.mark(name, addresses % rows.next_base)
        )

    firsts, lasts = episodes.starts, episodes.stops - 1
    table["first_filler"] = marked("no_action", firsts) & ((firsts < lasts) | (alignment == "into"))
    table["last_filler"] = marked("no_action", lasts) & ((firsts < lasts) | (alignment == "from"))
    table["terminal"] = marked("terminal", lasts) | (
        table["last_filler"] & marked("terminal", np.maximum(lasts - 1, firsts))
    )
    allowed = np.concatenate(
        [firsts if given or alignment == "into" else [], lasts if given or alignment == "from" else []]
    )
    for start in range(0, len(ranges), 1 << 20):
        at = np.arange(start, min(start + (1 << 20), len(ranges)))
        if len(wrong := np.setdiff1d(at[marked("no_action", at)], allowed)):
            at_edge = wrong[0] in firsts or wrong[0] in lasts
            other = "from" if alignment == "into" else "into"
            remedy = f"That suggests --alignment {other}" if at_edge else "Repair it, or leave it out with --episodes"
            raise DataError(f"The action is null or NaN at {episodes.place(int(wrong[0]))}. {remedy}.")


def choose_rows(grouping: Grouping, scratch: ScratchTable, source: Source, options: FetchOptions) -> StoreRows:
    layout, ids = source.reader.layout, grouping.ids
    if source.lengths is not None:
        chosen = _stated(grouping, source, dict(source.lengths))
    else:
        chosen = np.arange(len(ids)) if source.selected else options.choose(ids)
    chosen = chosen[np.argsort(ids[chosen])]
    runs, ids = _keep(grouping.runs, chosen, len(ids)), ids[chosen]
    check_steps(runs, ids, scratch.units)
    if layout.next_columns:
        runs = _add_last_states(runs, scratch, grouping.no_last_state)
    elif source.last_states:
        runs = _add_last_frames(runs, ids, scratch, source)
    if options.trim_end:
        runs, ids = _trim(runs, ids, options.trim_end)
    table = np.zeros(len(ids), EPISODE)
    table["id"], table["rows"] = ids, _lengths(runs, len(ids))
    rows = StoreRows(table, runs["address"], runs["length"], scratch.rows)
    _mark_ends(rows, scratch, layout.alignment, given=options.alignment is not None)
    return rows
