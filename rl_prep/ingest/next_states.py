"""Holding the episodes against their `next_` columns, so that no following row overrules a recorded next state.

An episode is cut wherever the two differ. Both parts then end or start with what was recorded, so each transition is.
"""

from dataclasses import replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.core.ranges import Ranges
from rl_prep.ingest.blocks import NO_ACTION
from rl_prep.ingest.comparing import Comparer
from rl_prep.ingest.cutting import Cut, Runs, split
from rl_prep.ingest.rows import edge_runs, last_rows
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.jobs.engine import Engine
from rl_prep.sources.episodes import Source
from rl_prep.sources.layout import Layout

_ROWS_AT_ONCE = 1 << 20


def _jumps(runs: Runs, twins: dict[str, str], comparer: Comparer, scratch: ScratchTable) -> Array:
    """The rows, counted in the episodes' order, that are not what the row before them recorded."""
    ranges, found = Ranges(runs["address"], runs["length"]), [np.zeros(0, np.int64)]
    for start in range(0, len(ranges) - 1, _ROWS_AT_ONCE):
        at = np.arange(start, min(start + _ROWS_AT_ONCE + 1, len(ranges)))
        run, addresses = ranges.locate(at)
        follows = (np.diff(runs["episode"][run]) == 0) & (scratch.marks(addresses[:-1]) & NO_ACTION == 0)
        if "step" in runs:  # a gap in the steps is refused later, and must not be hidden by a cut
            follows &= np.diff(runs["step"][run] + addresses - runs["address"][run]) == 1
        left = np.flatnonzero(follows)
        for own, following in twins.items():
            differ = comparer.differ(following, addresses[left], own, addresses[left + 1])
            found.append(at[left[differ]] + 1)
            left = left[~differ]
    return np.sort(np.concatenate(found))


def _are_shifted(runs: Runs, twins: dict[str, str], comparer: Comparer) -> bool:
    """Whether each episode's last `next_` values are only the start of the episode after it in its file."""
    firsts, lasts = edge_runs(runs)
    environment = runs["environment"][firsts]
    order = np.argsort(environment, kind="stable")
    before, after = order[:-1], order[1:]
    near = (environment[before] == environment[after]) & (runs["unit"][lasts[before]] == runs["unit"][firsts[after]])
    ends, starts = last_rows(runs)[before[near]], runs["address"][firsts[after[near]]]

    def all_equal(rows: Array, others: Array) -> bool:
        return not any(comparer.differ(following, rows, own, others).any() for own, following in twins.items())

    # One end nearly always settles it. Observations that stand still at every end show nothing.
    return all_equal(ends[:1], starts[:1]) and all_equal(ends, starts) and not all_equal(ends, ends)


def _null_rows(scratch: ScratchTable, column: str, addresses: Array) -> Array:
    def is_null(part: int, places: Array) -> Array:
        if not scratch.form(part, column):
            return np.zeros(len(places), bool)
        return np.asarray(np.isnan(scratch.column(part, column)[places]).reshape(len(places), -1).all(1))

    null: Array = addresses[scratch.parts.take(is_null, addresses, np.zeros(len(addresses), bool))]
    return null


def _cut_at_jumps(cut: Cut, jumps: Array, twins: dict[str, str], source: Source, scratch: ScratchTable) -> Cut:
    runs = cut.runs
    run, address = Ranges(runs["address"], runs["length"]).locate(jumps[:1] - 1)
    unit = runs["unit"][run[0]]
    found = (
        f"What {listing(list(twins.values()))} records is not the following row's observation in "
        f"{count(len(jumps), 'place')}, first at {scratch.units[unit].file}, row "
        f"{address[0] - scratch.unit_starts[unit] + 1}."
    )
    if source.lengths is not None:
        raise DataError(f"{found} By the metadata, no episode ends there. Repair the rows or the metadata.")
    cut = split(cut, jumps)
    told = f"{found} An episode ends at each, so that every transition is as recorded"
    if 2 * len(jumps) > runs["length"].sum():
        cut.warnings.append(f"{told}. The rows look shuffled, and windows will hold hardly more than one step.")
    elif "id" in runs or "step" in runs:
        cut.warnings.append(f"{told}, and the episodes get running numbers.")
    else:
        cut.notes.append(f"{told}.")
    return cut


def follow_next_states(cut: Cut, source: Source, layout: Layout, scratch: ScratchTable, engine: Engine) -> Cut:
    """The state's twin counts even where a camera has none, and no last state is made."""
    twins = {own: name for own, name in layout.twins.items() if own in layout.next_columns or own == layout.state}
    if not (twins := {own: name for own, name in twins.items() if own not in layout.videos}):
        return cut
    comparer = Comparer(source.reader, layout, scratch, engine)
    if layout.next_columns and not len(cut.fillers) and _are_shifted(cut.runs, twins, comparer):
        reason = "at each episode's end it only repeats the next episode's start, so no last state is recorded"
        cut.warnings.append(f"Leaving out {listing(twins.values())}: {reason}.")
        cut = replace(cut, no_last_state=last_rows(cut.runs))
    elif not layout.cameras and (following := layout.next_columns.get(layout.state or "")):
        cut = replace(cut, no_last_state=_null_rows(scratch, following, last_rows(cut.runs)))
    jumps = _jumps(cut.runs, twins, comparer, scratch)
    return _cut_at_jumps(cut, jumps, twins, source, scratch) if len(jumps) else cut
