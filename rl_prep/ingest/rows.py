"""The store's rows: which episodes are kept, how they end, and where in the source each row is."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.ranges import Ranges, firsts_of, in_chunks
from rl_prep.disk.episode_table import EPISODE, episodes_of
from rl_prep.ingest.blocks import AFTER_GAP, DONE, ENDED, INVALID, NO_ACTION, TERMINAL, TRUNCATED
from rl_prep.ingest.cutting import Cut, Runs, changes, gaps_in, take
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.sources.layout import Layout
from rl_prep.sources.questions import Answer, Asked, Question

_TIME_LIMIT_EPISODES = 3


@dataclass(frozen=True)
class StoreRows:
    """Runs of source rows, in the store's order. An address from `next_base` on stands for the `next_` columns of
    the row that far below it: an episode's last state."""

    table: Array  # an EPISODE record for each episode
    addresses: Array
    lengths: Array
    next_base: int
    first_marks: Array  # of each episode's first row, and of its last
    last_marks: Array
    environments: Array
    are_flagged: Array  # which episodes end with a flag
    file_ends: Array  # which episodes end only because their file does
    has_inner_terminals: bool

    @property
    def episodes(self) -> Episodes:
        return episodes_of(self.table)

    @property
    def ranges(self) -> Ranges:
        return Ranges(self.addresses, self.lengths)

    @property
    def digest(self) -> str:
        """Changes with the rows and their fillers."""
        return xxhash.xxh3_128_hexdigest(
            b"".join(own.tobytes() for own in (self.addresses, self.lengths, self.fillers))
        )

    @property
    def fillers(self) -> Array:
        episodes = self.episodes
        return np.union1d(episodes.starts[self.table["first_filler"]], episodes.stops[self.table["last_filler"]] - 1)


def _lengths(runs: Runs, episodes: int) -> Array:
    return np.bincount(runs["episode"], runs["length"], episodes).astype(np.int64)


def edge_runs(runs: Runs) -> tuple[Array, Array]:
    """The first and the last run of each episode."""
    return np.flatnonzero(np.diff(runs["episode"], prepend=-1)), np.flatnonzero(np.diff(runs["episode"], append=-1))


def last_rows(runs: Runs) -> Array:
    addresses: Array = (runs["address"] + runs["length"] - 1)[edge_runs(runs)[1]]
    return addresses


def _keep(runs: Runs, chosen: Array, episodes: int) -> Runs:
    """The runs of the chosen episodes, renumbered and in that order."""
    places = np.full(episodes, -1)
    places[chosen] = np.arange(len(chosen))
    runs = runs | {"episode": places[runs["episode"]]}
    return take(runs, np.argsort(runs["episode"], kind="stable")[np.count_nonzero(runs["episode"] < 0) :])


def stated_episodes(cut: Cut, stated: dict[int, int], scratch: ScratchTable, is_all: bool) -> Array:
    """Check the episodes that the metadata states against the rows, and give their places."""
    if not cut.own_ids:
        raise DataError(
            "An id is used for several episodes, so the metadata cannot be matched to the rows. Repair the tables."
        )
    found = dict(zip(cut.ids.tolist(), _lengths(cut.runs, len(cut.ids)).tolist(), strict=True))
    for episode in stated | found if is_all else stated:
        if found.get(episode) != stated.get(episode):
            says = f"is stated to have {stated[episode]} rows" if episode in stated else "is not in the metadata"
            raise DataError(
                f"Episode {episode} {says}, but {listing([unit.file for unit in scratch.units], 2)} hold "
                f"{found.get(episode, 0)} of its rows. Repair meta/episodes, or leave it out with --episodes."
            )
    return np.flatnonzero(np.isin(cut.ids, list(stated)))


def _check_steps(runs: Runs, ids: Array, scratch: ScratchTable, layout: Layout) -> None:
    """Refuse a repeat in an episode's step counter, and ask about lost rows."""
    inside, expected = ~changes(runs["episode"]), np.roll(runs.get("step", 0) + runs["length"], 1)
    counted = inside & (runs["step"] != expected) if "step" in runs else np.zeros_like(inside)
    if not len(wrong := np.flatnonzero(counted | (inside & gaps_in(runs) & (layout.mapping.gaps != "ignore")))):
        return
    run, is_gap = wrong[0], gaps_in(runs)[wrong[0]]
    where = f"{scratch.units[runs['unit'][run]].file}: episode {ids[runs['episode'][run]]}"
    before = runs["length"][:run][runs["episode"][:run] == runs["episode"][run]].sum()
    problem = f"{where} has a gap after its first {count(before, 'row')}, where rows or frames are lost."
    bridge = Answer("Take the rows as they come", {"columns.step": ()} if counted[run] else {"gaps": "ignore"})
    if counted[run]:
        fault = "a gap" if is_gap else "a repeat"
        problem = f"{where} has {fault} in its steps, where step {runs['step'][run]} follows step {expected[run] - 1}."
    if not is_gap:
        raise DataError(
            f"{problem} If several agents or environments take turns, say which with --column environment=NAME. Else "
            "repair it, leave it out with --episodes, or take the rows as they come with --column step=none."
        )
    answers = [
        Answer("End an episode at each gap", {"gaps": "end"}),
        *[bridge] * (not counted[run] or not runs["first"][run] & AFTER_GAP),
    ]
    raise Asked(Question(f"{problem} Repair it, leave it out with --episodes, or say what a gap means.", answers))


def _are_last_states(cut: Cut, scratch: ScratchTable, layout: Layout) -> Array:
    """For each episode, whether its last row holds only a state although the source has an action there."""
    mapping, lasts = layout.mapping, last_rows(cut.runs)
    ignored = np.isin(lasts, cut.fillers) & (mapping.alignment != "into")
    if mapping.last_row in (None, "step") or mapping.alignment == "into":
        return ignored
    flagged = scratch.marks(lasts) & (DONE if layout.role("done") else ENDED) > 0
    if mapping.last_row == "by-reward" and (reward := layout.role("reward")):
        flagged &= not np.nan_to_num(scratch.numbers(reward, lasts[flagged])).any()
    return ignored | flagged


def _terminals(ends: Array, steps: Array, layout: Layout) -> Array:
    """From the marks of each episode's last step."""
    if not layout.tells_ends:
        return np.full(len(ends), layout.mapping.done == "terminal")
    if not layout.lone_flag:
        has_own = layout.role("terminal") or layout.role("discount")
        return ends & TERMINAL > 0 if has_own else ends & (DONE | TRUNCATED) == DONE
    longest = steps == steps.max()
    timed_out = longest & (longest.sum() >= _TIME_LIMIT_EPISODES) & (layout.mapping.done == "by-length")
    return np.asarray((ends & ENDED > 0) & ~timed_out & (layout.mapping.done != "truncated"))


def _with_last_states(runs: Runs, having: Array, next_base: int) -> Runs:
    """With a row from the `next_` columns for these episodes."""
    lasts = edge_runs(runs)[1][having]
    added = {
        "address": last_rows(runs)[having] + next_base,
        "length": np.ones_like(lasts),
        "episode": runs["episode"][lasts],
    }
    return {name: np.insert(runs[name], lasts + 1, values) for name, values in added.items()}


def _trimmed(runs: Runs, trims: Array) -> Runs:
    lengths = _lengths(runs, len(trims))
    limits = (np.cumsum(lengths) - trims)[runs["episode"]]
    kept = np.clip(limits - (np.cumsum(runs["length"]) - runs["length"]), 0, runs["length"])
    return take(runs | {"length": kept}, kept > 0)


def without_padding(cut: Cut, scratch: ScratchTable, layout: Layout) -> Cut:
    """Without the rows at each episode's end whose state is all zeros. A last state stays one."""
    if layout.mapping.padding != "zeros" or not (state := layout.state):
        return cut
    ranges, lengths = Ranges(cut.runs["address"], cut.runs["length"]), _lengths(cut.runs, len(cut.ids))
    starts, kept = firsts_of(lengths), np.zeros_like(lengths)
    for rows in np.array_split(np.arange(len(ranges)), len(ranges) * prod(layout.shapes[state]) // (1 << 22) + 1):
        run, addresses = ranges.locate(rows)
        real = scratch.numbers(state, addresses, (prod(layout.shapes[state]),)).any(1)
        episodes = cut.runs["episode"][run[real]]
        np.maximum.at(kept, episodes, rows[real] + 1 - starts[episodes])
    if not len(left := np.flatnonzero(kept)):
        raise OptionError(f"Every row of {state!r} is all zeros, so --set padding=zeros leaves none. Leave it out.")
    runs = _keep(_trimmed(cut.runs, lengths - kept), left, len(cut.ids))
    ends_in_state = scratch.marks(last_rows(cut.runs))[left] & NO_ACTION > 0
    ids = np.arange(len(left)) if not cut.own_ids and (cut.ids == np.arange(len(kept))).all() else cut.ids[left]
    return replace(cut, runs=runs, ids=ids, fillers=np.union1d(cut.fillers, last_rows(runs)[ends_in_state]))


def _check_actions(rows: StoreRows, scratch: ScratchTable, layout: Layout) -> None:
    """Refuse a row without an action anywhere but at the edge where the alignment has one."""
    episodes, ranges, alignment = rows.episodes, rows.ranges, layout.mapping.alignment
    edges = {"into": episodes.starts, "from": episodes.stops - 1}
    is_open = alignment is None or layout.mapping.basis["alignment"] == "you"
    allowed = np.concatenate(list(edges.values())) if is_open else edges[str(alignment)]
    for at in in_chunks(range(len(ranges) if scratch.lacks_actions else 0), 1 << 20):
        addresses = ranges.locate(at)[1]
        lacking = at[(scratch.marks(addresses % rows.next_base) & NO_ACTION > 0) & (addresses < rows.next_base)]
        if len(wrong := np.setdiff1d(lacking, allowed)):
            other = next((side for side, own in edges.items() if wrong[0] in own), None)
            remedy = f"That suggests --alignment {other}" if other else "Repair it, or leave it out with --episodes"
            raise DataError(f"The action is null or NaN at {episodes.place(int(wrong[0]))}. {remedy}.")


def _marks_at(rows: Array, runs: Runs, scratch: ScratchTable) -> Array:
    addresses = Ranges(runs["address"], runs["length"]).locate(rows)[1]
    return np.where(addresses >= scratch.rows, NO_ACTION, scratch.marks(addresses % scratch.rows))


def _episode_table(cut: Cut, scratch: ScratchTable, layout: Layout, runs: Runs, states: Array) -> tuple[Array, Array]:
    """How each episode starts and ends, but for `terminal`, and the marks of its last step."""
    table, is_into = np.zeros(len(states), EPISODE), layout.mapping.alignment == "into"
    table["rows"] = _lengths(runs, len(states))
    lasts = np.cumsum(table["rows"]) - 1
    firsts = lasts - table["rows"] + 1
    first, last, before = (_marks_at(rows, runs, scratch) for rows in (firsts, lasts, np.maximum(lasts - 1, firsts)))
    ignored = np.isin(runs["address"][edge_runs(runs)[0]], cut.fillers) & is_into
    table["first_filler"] = ((first & NO_ACTION > 0) | ignored) & ((firsts < lasts) | is_into)
    table["last_filler"] = ((last & NO_ACTION > 0) | states) & ((firsts < lasts) | (layout.mapping.alignment == "from"))
    return table, last | np.where(table["last_filler"], before, 0)


def store_rows(cut: Cut, chosen: Array, scratch: ScratchTable, layout: Layout) -> tuple[StoreRows, list[str]]:
    """The rows of the chosen episodes, in the order of their ids, and warnings about them."""
    mapping, (firsts, lasts), warnings = layout.mapping, edge_runs(cut.runs), []
    if (invalid := cut.runs["first"][firsts[chosen]] & INVALID > 0).any():
        marked = cut.ids[chosen[invalid]]
        warnings.append(
            f"Leaving out {count(len(marked), 'episode')} marked {layout.role('invalid')!r}: {listing(marked)}."
        )
        if invalid.all():
            raise DataError(f"{warnings[0]} That leaves none. To keep them, say --column invalid=none.")
    chosen = chosen[~invalid][np.argsort(cut.ids[chosen[~invalid]])]
    _check_steps(_keep(cut.runs, chosen, len(cut.ids)), cut.ids[chosen], scratch, layout)

    # How episodes end is judged among all that were read, so that choosing some changes none.
    runs, states, addresses = cut.runs, _are_last_states(cut, scratch, layout), last_rows(cut.runs)
    if layout.next_columns:
        having = (scratch.marks(addresses) & NO_ACTION == 0) & ~states & ~np.isin(addresses, cut.no_last_state)
        runs = _with_last_states(runs, having, scratch.rows)
    table, ends = _episode_table(cut, scratch, layout, runs, states)
    terminal = _terminals(ends, table["rows"] - table["last_filler"] - table["first_filler"], layout)
    is_outcome = table["last_filler"] | (mapping.alignment == "into")
    is_false = is_outcome & (mapping.last_row == "drop" or mapping.autoreset == "same-step")
    is_false &= (ends & ENDED > 0) | (mapping.last_row == "drop") | (not layout.flags)
    trims = is_false + mapping.trim_end
    new_lasts = np.cumsum(table["rows"]) - 1 - np.minimum(trims, table["rows"] - 1)
    still_ends = _marks_at(new_lasts, runs, scratch) & ENDED > 0
    terminal &= still_ends | (trims == 0) | (trims == table["last_filler"])

    if (gone := table["rows"][chosen] <= trims[chosen]).all():
        longest = table["rows"][chosen].max()
        raise OptionError(f"--trim-end {mapping.trim_end} leaves no rows: the longest episode has {longest}. Lower it.")
    if gone.any() and mapping.trim_end:
        emptied = cut.ids[chosen[gone]]
        warnings.append(
            f"--trim-end {mapping.trim_end} leaves nothing of {count(len(emptied), 'episode')} ({listing(emptied)})."
        )
    chosen = chosen[~gone]
    runs = _trimmed(_keep(runs, chosen, len(cut.ids)), trims[chosen])
    table = table[chosen]
    table["id"], table["terminal"], table["rows"] = cut.ids[chosen], terminal[chosen], table["rows"] - trims[chosen]
    table["last_filler"] &= trims[chosen] == 0
    last_marks = np.where(trims == 0, scratch.marks(addresses), 0)[chosen]
    file_ends = np.isin(addresses + 1, scratch.unit_starts[1:-1]) & (cut.runs["last"][lasts] & ENDED == 0)
    has_terminals = mapping.done != "truncated" and bool(layout.role("terminal") or layout.lone_flag)
    rows = StoreRows(
        table=table,
        addresses=runs["address"],
        lengths=runs["length"],
        next_base=scratch.rows,
        first_marks=cut.runs["first"][firsts[chosen]],
        last_marks=last_marks,
        environments=cut.runs["environment"][firsts[chosen]],
        are_flagged=ends[chosen] & ENDED > 0,
        file_ends=file_ends[chosen],
        has_inner_terminals=cut.flags_in_runs and has_terminals,
    )
    _check_actions(rows, scratch, layout)
    return rows, warnings
