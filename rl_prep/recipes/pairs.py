"""Preference pairs: two full windows of one split, and a label that says whether the second is the better."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws, key
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.facts import rounding_share
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.options import TableSource, option, parse_table
from rl_prep.core.plans import Aliases, Plan, Read, convert
from rl_prep.core.ranges import Ranges
from rl_prep.recipes.base import Decisions, Recipe
from rl_prep.recipes.cards import Card, Sample, Table, numbers
from rl_prep.recipes.samples import Samples, Split
from rl_prep.recipes.windows import Windows, WindowSamples

_CHUNK = 1 << 20
_COLUMNS = "It needs episode_a, start_a, episode_b, start_b and label, where a start is a window's first step."


@dataclass(frozen=True)
class Pairs(Recipe):
    """Two windows of `length` frames, drawn by their sums of a column, or read from a table.

    A folder keeps its table, so its recipe has `table=True` in place of the file.
    """

    name = "pairs"
    purpose = "Pair windows for learning from preferences."
    example = "--length 16 --by reward --margin 0.5"
    aliases: ClassVar[Aliases] = Windows.aliases
    pool_columns = ("episode_a", "start_a", "step_a", "episode_b", "start_b", "step_b", "label")

    length: int = option(16, "Frames in each window.", low=1)
    by: str = option("reward", "The column whose sum makes a window the better one.", metavar="COLUMN")
    margin: float = option(0.0, "By how much the two sums must differ.", low=0)
    size: int | None = option(None, "Pairs in an epoch. Default: one for each window.", int, low=1)
    table: TableSource | None = option(
        None,
        "The pairs and their labels: episode_a, start_a, episode_b, start_b, label.",
        parse=lambda value: value is True or parse_table(value),
        metavar="FILE",
    )
    actions: str = option(
        "into", "Give each frame the action that led into it, or that followed from it.", choices=("into", "from")
    )

    def __hash__(self) -> int:
        return hash(repr(self.changed()))

    def changed(self) -> dict[str, Any]:
        return super().changed() | ({} if self.table is None else {"table": True})

    def saved(self) -> dict[str, Any]:
        return super().saved() | ({} if self.table is None else {"table": True})

    @property
    def format_version(self) -> int:
        return 3

    @property
    def pool_table(self) -> TableSource | None:
        return None if self.table is True else self.table

    @property
    def windows(self) -> Windows:
        shared = {spec.name: getattr(self, spec.name) for spec in fields(Recipe)}
        return Windows(self.length - 1, pad=False, actions=self.actions, **shared).with_decisions(self.decisions)

    def on_every_row(self) -> Recipe:
        return self.windows.on_every_row()

    def check_used(self, given: Collection[str]) -> None:
        unused = [f"--{name}" for name in ("by", "margin", "size", "rows") if name in given]
        if unused and self.table is not None:
            raise OptionError(f"--table gives the pairs, and makes no use of {' or '.join(unused)}. Leave out one.")

    def decide(self, episodes: EpisodeSet) -> Decisions:
        self.check_used(self.changed())
        decisions = self.windows.decide(episodes)
        by_reward = self.table is None and episodes.find(self.by, "--by") == episodes.roles.get("reward")
        if by_reward and decisions.get("rewards") == "left out":
            raise OptionError(
                "Over half of the rewards are on steps at the episodes' edges whose state was not recorded, so no "
                f"window would count them. With --actions {'from' if self.actions == 'into' else 'into'} all count."
            )
        return decisions

    def make_samples(self, split: Split) -> "PairSamples":
        return (DrawnPairs if self.table is None else ListedPairs)(self, split)

    def _window(self, sample: Sample, side: int) -> Sample:
        return {name: value[side] if value.ndim else value for name, value in sample.items() if name != "labels"}

    def cards(self, sample: Sample) -> list[Card]:
        label, cards = float(sample["labels"]), []
        for side, name in enumerate(("first", "second")):
            verdict = "tie" if label == 0.5 else "better" if (label > 0.5) == side else "worse"
            card = self.windows.cards(self._window(sample, side))[0]
            cards.append(replace(card, title=f"{name}, {verdict} (label {numbers(sample['labels'])}): {card.title}"))
        return cards

    def moment(self, sample: Sample) -> Sample:
        return self.windows.moment(self._window(sample, 0))

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        if counts.too_short_episodes:
            yield f"{count(counts.too_short_episodes, 'episode')} too short for a window"


class PairSamples(Samples):
    """A pair's episodes and rows are [B, 2], and those are the rows of its windows' last frames."""

    keys = (*WindowSamples.keys, "labels")
    has_tested_rows = True
    disorder = "a pair has two. Build windows instead"

    def __init__(self, recipe: Pairs, split: Split) -> None:
        super().__init__(recipe, split)
        if (longest := int(self.episodes.lengths.max(initial=0))) < recipe.length:
            raise OptionError(
                f"No episode of the {split.name} split has {recipe.length} rows: the longest has {longest}. "
                "Lower --length."
            )
        self._recipe, self._windows = recipe, recipe.windows.make_samples(split).passing(recipe.rows)
        self.side, self.reach, self.warnings = self._windows.side, self._windows.reach, self._windows.warnings
        self._counts.too_short_episodes = self._windows.counts.too_short_episodes

    def _number(self, size: int) -> None:
        self.ranges = Ranges(np.zeros(1, np.int64), np.array([size]))

    @property
    def batch_columns(self) -> Collection[str]:
        return self._windows.batch_columns

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        def paired(part: Array | Read) -> Array | Read:
            if isinstance(part, Read):
                return replace(part, rows=part.rows.reshape(*rows.shape, *part.rows.shape[1:]))
            return part.reshape(*rows.shape, *part.shape[1:])

        keys, labels = self._windows.plan_ending_at(episodes.ravel(), rows.ravel()).keys, self.own_labels(index, rows)
        assert labels is not None
        return Plan(convert(keys, paired, Pairs.aliases) | {"labels": labels})


class DrawnPairs(PairSamples):
    """Every two windows that differ by more than the margin are as likely as any others, in either order."""

    def __init__(self, recipe: Pairs, split: Split) -> None:
        super().__init__(recipe, split)
        self._seed, self._by = split.seed, self.set.find(recipe.by, "--by")
        self.is_redrawn = self.draws = split.name == "train"
        self._sums, slack = self._window_sums()
        lasts = self._windows.locate(np.arange(len(self._windows)))[1]
        self._ranked = lasts[self._sums[lasts].argsort(kind="stable")]
        sums = self._sums[self._ranked]
        # For each window, the pairs in which it or a lower one is the better.
        self._pairs = np.cumsum(sums.searchsorted(sums - (recipe.margin + slack), side="left"))
        if not self._pairs[-1]:
            raise DataError(
                f"No two windows of the {split.name} split differ by more than {recipe.margin:g}: their sums of "
                f"{self._by!r} run from {sums[0]:g} to {sums[-1]:g}. Lower --margin, or change --length or --by."
            )
        size = recipe.size or len(lasts)
        self._number(size if split.name == "train" else min(size, len(lasts)))

    def _window_sums(self) -> tuple[Array, float]:
        """For each row, the sum of the window that ends there. And how far rounding may part two equal sums."""
        column, length = self.set.columns[self._by], self._recipe.length
        if column.shape not in ((), (1,)) or column.texts:
            held = "text" if column.texts else f"the shape {shape_text(column.shape)}"
            raise OptionError(f"--by needs one number a row, but {column.name!r} has {held}.")
        values = np.zeros(self.set.rows)
        for episodes, rows in self.episodes.rows().chunks(_CHUNK):
            found = self.value_rows(column.name, episodes, rows)
            values[rows] = np.where(found >= 0, column.take(found).reshape(-1), 0)
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            raise DataError(
                f"{column.name!r} is {values[row]} at {self.episodes.place(row)}, so its windows have no sum. Choose "
                "another --by, or leave that episode out with --exclude."
            )
        sums = values.copy()
        for back in range(1, length):  # in one order for all, so that equal windows have equal sums
            sums[back:] += values[:-back]
        largest = np.abs(values[values != np.rint(values)]).max(initial=0)
        return sums, 2 * length * float(largest) * rounding_share(column) if largest else 0.0

    @property
    def needed_columns(self) -> Collection[str]:
        return {*super().needed_columns, self._by}

    def own_places(self, index: Array, draws: Draws) -> tuple[Array, Array]:
        """They go by the pair's number, so that it names the same pair all through an epoch."""
        seed, epoch = (draws.seed, draws.epoch) if self.draws else (0, 0)
        chances = Draws(key(self._seed, seed), epoch, index)
        drawn = chances.below(self._pairs[-1], "pair")
        better = self._pairs.searchsorted(drawn, side="right")
        worse = drawn - self._pairs.take(better - 1)  # the lowest window is never the better
        ranks = np.where(chances.below(2, "order")[:, None], np.stack([worse, better], 1), np.stack([better, worse], 1))
        rows = self._ranked.take(ranks)
        return self.episodes.holding(rows), rows

    def own_labels(self, index: Array, rows: Array) -> Array:
        return np.asarray(self._sums.take(rows[:, 1]) > self._sums.take(rows[:, 0]), np.float32)


class ListedPairs(PairSamples):
    def __init__(self, recipe: Pairs, split: Split) -> None:
        super().__init__(recipe, split)
        ids, steps, labels = _read(split.pool, recipe.length)
        here, there = np.isin(ids, self.set.episodes.ids), np.isin(ids, split.others)
        if len(crossing := np.flatnonzero(here.any(1) & there.any(1))):
            raise DataError(
                f"In the table, {count(len(crossing), 'pair')} would cross the split, first that of the episodes "
                f"{ids[crossing[0], 0]} and {ids[crossing[0], 1]} in row {crossing[0] + 1:,}. Hold out episodes that "
                "are only paired with each other, with --val-episodes, or leave those pairs out, or say --val 0."
            )
        if len(unknown := ids[~here & ~there]):
            self.warnings.append(
                f"The table names episodes that the store lacks or leaves out ({listing(np.unique(unknown))}), "
                f"so {np.count_nonzero(~(here | there).all(1)):,} of its {count(len(ids), 'pair')} are not used."
            )
        if not len(lines := np.flatnonzero(here.all(1))):
            raise DataError(
                f"The table has no pair in the {split.name} split. Choose other episodes, or another split."
            )
        self._episodes, self._rows = self._windows_at(ids[lines], steps[lines], lines)
        self._labels = labels[lines].astype(np.float32)
        self._number(len(lines))

    def _windows_at(self, ids: Array, steps: Array, lines: Array) -> tuple[Array, Array]:
        bounds, order, length = self.episodes, self.episodes.ids.argsort(), self._recipe.length
        episodes = order.take(bounds.ids.searchsorted(ids, sorter=order), mode="clip")
        first, stop = (rows.take(episodes) - bounds.origins.take(episodes) for rows in (bounds.starts, bounds.stops))
        stop = np.where(bounds.ids.take(episodes) == ids, stop, first)
        for at in map(tuple, np.argwhere((steps - length + 1 < first) | (steps >= stop))[:1]):
            raise DataError(
                f"In row {lines[at[0]] + 1:,} of the table, the window of the steps {steps[at] - length + 1} to "
                f"{steps[at]} leaves episode {ids[at]}, which has the steps {first[at]} to {stop[at] - 1}. "
                "Correct that row, or --length."
            )
        return episodes, bounds.origins.take(episodes) + steps

    def own_places(self, index: Array, draws: Draws) -> tuple[Array, Array]:
        return self._episodes[index], self._rows[index]

    def own_labels(self, index: Array, rows: Array) -> Array:
        return self._labels.take(index)


def _read(table: Mapping[str, Array], length: int) -> tuple[Array, Array, Array]:
    """The episodes [N, 2], the steps of the windows' last frames [N, 2], and the labels."""

    def column(name: str) -> Array:
        if name not in table:
            raise DataError(f"The table has no column {name}. {_COLUMNS}")
        values, is_label = table[name].astype(np.float64), name == "label"
        fits = (values >= 0) & (values <= 1) if is_label else (np.abs(values) < 2**63) & (values == np.rint(values))
        for line in np.flatnonzero(~fits)[:1]:
            cell = "empty or no number" if np.isnan(values[line]) else f"{values[line]:g}"
            rule = "0 where the first window is the better, 1 where the second is, and 0.5 for a tie"
            wanted = rule if is_label else "a whole number"
            raise DataError(f"In row {line + 1:,} of the table, {name} is {cell}. It must be {wanted}.")
        return values if is_label else table[name].astype(np.int64)

    def lasts(side: str) -> Array:
        by_step = f"step_{side}" in table and f"start_{side}" not in table
        return column(f"step_{side}") if by_step else column(f"start_{side}") + length - 1

    ids = np.stack([column("episode_a"), column("episode_b")], 1)
    return ids, np.stack([lasts("a"), lasts("b")], 1), column("label")
