"""How rows are cut into episodes. This is the one place for it, whatever file they come from.

The rows arrive as *runs*: stretches that plainly follow each other. The first of these ways that applies decides.

1. With `bounds = "whole"`, each file, group or record is an episode, and so is each stretch between offsets.
2. A step counter puts the rows of each id in order. An episode starts with a new id, or where the counter restarts.
3. Ids alone keep the rows in their order, and an episode starts with a new id.
4. End flags end one. So does the end of a file, unless the next is a numbered piece of the same table.

Start flags always count, and parallel environments are always kept apart. Afterwards `split` can cut at single rows:
at gaps in time, at a time limit, and where a row is not the next observation that the row before it recorded.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, natural
from rl_prep.ingest.blocks import AFTER_GAP, DONE, ENDED, NO_ACTION, OPENS, STARTS, TERMINAL, TRUNCATED
from rl_prep.ingest.texts import is_number
from rl_prep.sources.episodes import Unit
from rl_prep.sources.layout import Layout

# For each run: its `address`, `length`, `unit` and `part`, the marks of its `first` and its `last` row, and the `id0`,
# `id1`, ..., `step` and `environment` of its first row, where the source has them.
Runs = dict[str, Array]


@dataclass
class Cut:
    runs: Runs  # in the order of their episodes, with the place of that in `episode`
    ids: Array  # in the order in which --max-episodes counts
    own_ids: bool  # whether they are those of the source's column
    in_order: bool  # whether each episode's rows lay together and in order
    flags_in_runs: bool  # whether the terminal flag stays set while episodes go on
    fillers: Array  # the addresses of rows whose action the environment ignored
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    no_last_state: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # last rows whose twins hold none


def take(runs: Runs, order: Array) -> Runs:
    return {name: values[order] for name, values in runs.items()}


def changes(values: Array) -> Array:
    return np.concatenate([[True], values[1:] != values[:-1]])


def _after(flags: Array) -> Array:
    return np.concatenate([[True], flags[:-1]])


def _as_numbers(values: Array) -> tuple[Array, bool]:
    """Integers for ids of any spelling, and whether they are the ids' own. Other text is numbered in natural order."""
    if values.dtype.kind != "U":
        return values, True
    words, places = np.unique(values, return_inverse=True)
    whole = [re.fullmatch(r"([-+]?\d{1,18})(\.0*)?", word) for word in words.tolist()]
    if all(whole):
        return np.array([int(found[1]) for found in whole if found])[places], True
    odd = [word for word, found in zip(words.tolist(), whole, strict=True) if not found]
    if len(odd) == 1 < len(words) and not is_number(odd[0]):
        raise DataError(
            f"The episode ids are numbers except for {odd[0][:40]!r}, which looks like a row of totals or notes. "
            "Remove that row, or give it a number."
        )
    ranks = np.argsort(sorted(range(len(words)), key=lambda place: natural(words[place])))
    return ranks[places], False


def _combined(first: Array, *others: Array) -> Array:
    """One number for each combination of the keys, in their order."""
    for other in (other for other in others if (other != other[0]).any()):
        ours, theirs = (np.unique(key, return_inverse=True)[1] for key in (first, other))
        first = np.unique(ours * (theirs.max() + 1) + theirs, return_inverse=True)[1]
    return first


def _with_keys(runs: Runs, layout: Layout) -> tuple[Runs, bool]:
    """With the integers `id`, `environment`, and `piece`, which counts what opens. Says if the ids are the source's."""
    numbered = [_as_numbers(runs.pop(name)) for name in list(runs) if name.startswith("id")]
    opens = (runs["first"] & OPENS > 0) & (layout.mapping.bounds != "continued")
    keys = {
        "piece": np.cumsum(opens),
        "environment": _as_numbers(runs.get("environment", np.zeros_like(opens, int)))[0],
    }
    keys |= {"id": _combined(*(ids for ids, _ in numbered))} if numbered else {}
    return runs | keys, len(numbered) == 1 and numbered[0][1]


def _split_runs(runs: Runs, rows: Array) -> tuple[Runs, Array]:
    """The runs, with a new one from each of these rows on, counted through them all; and the row where each starts."""
    run_starts = np.cumsum(runs["length"]) - runs["length"]
    starts = np.union1d(run_starts, rows[rows < runs["length"].sum()])
    origin = run_starts.searchsorted(starts, side="right") - 1
    cut, inside = take(runs, origin), starts - run_starts[origin]
    for name in cut.keys() & {"address", "step"}:
        cut[name] += inside
    cut["length"] = np.diff(starts, append=runs["length"].sum())
    cut["first"][inside > 0] = 0
    cut["last"][:-1][inside[1:] > 0] = 0
    return cut, starts


def _with_last_states(runs: Runs, layout: Layout) -> tuple[Runs, Array]:
    """Give each episode the row after its end, where that holds its last state, and tell which rows those are.

    That is so where the row has no action, and under next-step autoreset, whose action on that row is ignored. If the
    alignment is `into`, that row is the next episode's first state instead.
    """
    is_late, has_fillers = layout.mapping.autoreset == "next-step", (runs["first"] & NO_ACTION).any()
    is_from = layout.mapping.alignment != "into"
    if not is_late and not (has_fillers and is_from and not runs["first"][0] & NO_ACTION):
        return runs, np.zeros(0, np.int64)
    runs = take(runs, np.lexsort((runs["environment"], runs["piece"])))
    same = ~changes(runs["environment"]) & ~changes(runs["piece"])
    goes_on = ~changes(runs.get("id", runs["piece"]))
    if "step" in runs:
        goes_on &= runs["step"] == np.roll(runs["step"] + runs["length"], 1)
    after_end = same & (_after(runs["last"] & ENDED > 0) if layout.flags else ~goes_on)
    chosen = after_end if is_late else after_end & goes_on & (runs["first"] & NO_ACTION > 0)
    fillers, rows = runs["address"][chosen], (np.cumsum(runs["length"]) - runs["length"])[chosen]
    if is_from:
        runs, starts = _split_runs(runs, rows + 1)
        at = starts.searchsorted(rows)
        runs["first"][at[at + 1 < len(starts)] + 1] |= STARTS * is_late
        runs["first"][at], runs["last"][at], runs["last"][at - 1] = 0, runs["last"][at - 1] | DONE * is_late, 0
        for name in runs.keys() & {"id", "step"}:
            runs[name][at] = runs[name][at - 1] + (runs["length"][at - 1] if name == "step" else 0)
    return take(runs, np.argsort(runs["address"])), np.sort(fillers)


def _by_steps(runs: Runs) -> tuple[Array, Array, bool]:
    """The order of the runs, which of them start an episode, and whether a counter starts again under one key."""
    step, length = runs["step"], runs["length"]
    apart = _combined(runs["piece"], runs["environment"], runs.get("id", runs["piece"]))
    for key in [_combined(runs["piece"], runs["id"]), apart] if "id" in runs else [apart]:
        order = np.lexsort((step, key))
        new = changes(key[order])
        if (new[1:] | (step[order][1:] >= (step + length)[order][:-1])).all():
            return order, new, False
    order = np.argsort(apart, kind="stable")
    return order, changes(apart[order]) | (step[order] == step.min()), True


def _continues(runs: Runs, units: Sequence[Unit], layout: Layout) -> Array:
    """For each run, whether its file goes on from the file before."""
    goes_on = [unit.parts[0].continues or layout.mapping.bounds == "continued" for unit in units]
    return np.take(goes_on, runs["unit"])


def _by_ids(runs: Runs, units: Sequence[Unit], layout: Layout) -> tuple[Array, Array]:
    """Without a step counter, only the order of the rows tells how they follow each other.

    An id goes on in the next file if its own file also has others, or if recorded next observations will tell.
    """
    key = _combined(runs["piece"], runs["id"])
    order, stretches = np.arange(len(key)), np.count_nonzero(changes(key))
    if layout.mapping.columns.get("step") == () and layout.mapping.basis["columns.step"] == "you":
        order = np.argsort(key, kind="stable")
    elif runs["environment"].any():
        order, key = np.argsort(runs["environment"], kind="stable"), _combined(runs["environment"], key)
    elif stretches > len(np.unique(key)) and 2 * stretches > runs["length"].sum():
        raise DataError(
            "The rows of different episodes alternate, and there is no step column to put them in order. Name one "
            "with --column step=NAME, or say --column step=none if each episode's rows are in order."
        )
    ordered = take(runs, order)
    has_others = np.isin(ordered["unit"], runs["unit"][changes(runs["id"]) & ~changes(runs["unit"])])
    goes_on = _continues(ordered, units, layout) | _after(has_others) | bool(layout.twins)
    return order, changes(key[order]) | (changes(ordered["unit"]) & (_after(ordered["last"] & ENDED > 0) | ~goes_on))


def _by_flags(runs: Runs, new: Array, layout: Layout) -> tuple[Array, bool]:
    """Which runs follow a flag that ends an episode, and whether the terminal flags come in runs.

    AntMaze sets its flag on every step near the goal, and only time-outs end its episodes. An episode of one step also
    puts two flags side by side, so it takes a third of them to make runs.
    """
    timeout = runs["last"] & TRUNCATED > 0
    terminal = (runs["last"] & TERMINAL > 0) | ((runs["last"] & DONE > 0) & ~timeout)
    stays_set = terminal & ~timeout & np.append((terminal & (runs["length"] == 1) & ~new)[1:], False)
    looks_so = 3 * stays_set.sum() >= terminal.sum() > 0 and terminal.sum() < runs["length"].sum()
    if layout.mapping.end_flags == "each" or not (looks_so or layout.mapping.end_flags):
        return _after(terminal | timeout), False
    return _after(timeout if timeout.any() else terminal & ~stays_set), True


def _arranged(runs: Runs, units: Sequence[Unit], layout: Layout) -> tuple[Array, Array, bool]:
    """The order in which the runs follow each other, which of them start an episode, and whether flags do too."""
    if "step" in runs and layout.mapping.bounds != "whole":
        order, new, restarts = _by_steps(runs)
        return order, new, "id" not in runs and not restarts
    if "id" in runs and layout.mapping.bounds != "whole":
        return *_by_ids(runs, units, layout), False
    order = np.lexsort((runs["environment"], runs["piece"]))
    runs, is_whole = take(runs, order), layout.mapping.bounds == "whole"
    new = changes(runs["piece"]) | changes(runs["environment"]) | changes(runs.get("id", runs["piece"]))
    return order, new | (changes(runs["unit"]) & (is_whole | ~_continues(runs, units, layout))), not is_whole


def gaps_in(runs: Runs) -> Array:
    """Which runs come after lost rows, if they are in one episode with the run before them."""
    gaps: Array = runs["first"] & AFTER_GAP > 0
    return gaps | (runs["step"] > np.roll(runs["step"] + runs["length"], 1)) if "step" in runs else gaps


def _ids(runs: Runs, new: Array, are_own: bool, by_part: bool) -> tuple[Array, bool, bool]:
    """The ids of the column, else of parts that are an episode each; whether either tells; and whether the column."""

    def are_unique(ids: Array) -> bool:
        return len(np.unique(ids)) == len(ids)

    parts = runs["part"][new]
    is_one_each = parts.min() >= 0 and are_unique(parts) and not (changes(runs["part"]) & ~new).any()
    if "id" in runs and are_unique(ids := runs["id"][new]) and not (is_one_each and (by_part or not are_own)):
        return ids, True, are_own
    return (parts, True, False) if is_one_each else (np.arange(len(parts)), False, False)


def _explain(found: Cut, runs: Runs, new: Array, layout: Layout) -> None:
    """`runs` and `new` are in the order in which they were cut."""
    if layout.mapping.basis["bounds"] == "name" and not layout.offsets and not runs.keys() & {"id", "step"}:
        start = layout.role("first") or layout.role("episode_starts")
        rule = "ends at each done flag, and at the end of a file" if layout.flags else f"starts at {start}"
        whole = "is a recording" if layout.mapping.format == "footage" else "is a file"
        rule = rule if layout.flags or start else whole
        found.notes.append(f"There is no episode or step column, so an episode {rule}.")
    if not found.in_order:
        found.notes.append("The episodes' rows were interleaved or shuffled, and are put in order.")
    ended = runs["last"] & ENDED > 0
    lingers = (ended | (runs["first"] & NO_ACTION > 0)) & (runs["length"] == 1)
    if found.flags_in_runs and layout.mapping.basis.get("end_flags") != "format":
        found.warnings.append(
            "The terminal flags come in runs, as in AntMaze, so they do not each end an episode. If those are "
            "episodes of one step, say --set end_flags=each."
        )
    elif not layout.mapping.is_stated("bounds") and len(inside := np.flatnonzero(ended[:-1] & ~new[1:] & ~lingers[1:])):
        episodes = len(np.unique(runs["episode"][inside]))
        found.warnings.append(
            f"An end flag is set inside {count(episodes, 'episode')}, where it ends nothing. If the flags do mark the "
            "ends, add --set bounds=marked, and --column ROLE=none for the ids, steps and offsets."
        )


def cut(runs: Runs, units: Sequence[Unit], layout: Layout, by_part: bool) -> Cut:
    """`by_part` says that the parts were chosen as episodes, by their ids."""
    runs, are_own = _with_keys(runs, layout)
    runs, fillers = _with_last_states(runs, layout)
    order, new, flags_count = _arranged(runs, units, layout)
    runs, in_runs = take(runs, order), layout.mapping.end_flags == "runs"
    new |= runs["first"] & STARTS > 0
    if flags_count and layout.flags:
        after_end, in_runs = _by_flags(runs, new, layout)
        new |= after_end
    if layout.mapping.gaps == "end":
        new |= gaps_in(runs)
    in_order = bool((new[1:] | (np.diff(order) == 1)).all())
    ids, ids_tell, own_ids = _ids(runs, new, are_own, by_part)
    # Episodes count in the source's order, unless their rows are mixed up and their ids say more.
    counting = np.argsort(ids if ids_tell and not in_order else runs["address"][new], kind="stable")
    runs["episode"] = np.argsort(counting)[np.cumsum(new) - 1]
    is_kept = own_ids or (ids_tell and np.array_equal(ids, runs["part"][new]))
    ordered = take(runs, np.argsort(runs["episode"], kind="stable"))
    found = Cut(ordered, ids[counting] if is_kept else np.arange(len(ids)), own_ids, in_order, in_runs, fillers)
    if "id" in runs and not ids_tell:
        found.warnings.append("Some episode ids are used more than once, so the episodes get running numbers.")
    _explain(found, runs, new, layout)
    return found


def split(found: Cut, rows: Array) -> Cut:
    """With a new episode from each of these rows on, which are counted in the episodes' order."""
    if not len(rows):
        return found
    runs, starts = _split_runs(found.runs, rows)
    runs["episode"] += rows.searchsorted(starts, side="right")
    return replace(found, runs=runs, ids=np.arange(len(found.ids) + len(rows)), own_ids=False)


def cut_at_time_limit(found: Cut, limit: int | None) -> Cut:
    if not limit:
        return found
    lengths = np.bincount(found.runs["episode"], found.runs["length"]).astype(np.int64)
    cuts = [np.arange(stop - rows + limit, stop, limit) for stop, rows in zip(np.cumsum(lengths), lengths, strict=True)]
    return split(found, np.concatenate(cuts))
