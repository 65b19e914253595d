"""Critic sets: a frame, alone or after some context, with a label such as how near an event is."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shell_word
from rl_prep.core.options import option
from rl_prep.core.plans import Keys, Plan, around
from rl_prep.core.ranges import Ranges
from rl_prep.recipes.base import Decisions, Reach, Recipe, Samples, Split, some_of
from rl_prep.recipes.cards import Card, Panel, Sample, Table, at_slot, place, signals, slots_card, under
from rl_prep.recipes.labels import Timeline, class_counts, classes, evened

_MANY_REPEATS = 20
_WITHOUT_EVENTS = ("progress", "return")  # kinds of label, which format version 1 lacks


@dataclass(frozen=True)
class Critic(Recipe):
    """Labels from a column's events or sums, or from progress. The training split is oversampled to even classes."""

    name = "critic"
    purpose = "Label frames by events, progress or returns, and even out the classes."
    example = "--target ainventory_wood --when increase --context 1"

    target: str = option("reward", "The column in which to look for events, or which returns sum.")
    when: str = option("positive", "What makes a row an event.", choices=("positive", "increase", "decrease", "last"))
    threshold: float = option(0.0, "What the target, or its change, must exceed.")
    labels: str = option(
        "binary",
        "How events become labels; or the progress through the episode, or the target's discounted return.",
        choices=("binary", "ramp", "discounted", *_WITHOUT_EVENTS),
    )
    ramp: int = option(5, "Rows over which a ramp rises to 1.", low=1)
    gamma: float = option(0.99, "The discount of discounted labels and of returns.", low=0, high=1)
    size: int = option(50_000, "The most samples in the oversampled training split.", low=2)
    oversample: bool = option(True, "Even out the classes of the training split, or keep every row once.")
    context: int = option(0, "Frames before the labelled frame, padded with black.", low=0, since=2)
    stride: int = option(1, "Rows between two frames of a sample.", low=1, since=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels not in ("binary", "return") and self.size < 3:
            raise OptionError(f"--size must be at least 3, one for each band, not {self.size}.")
        if self.when in ("increase", "decrease") and self.threshold < 0:
            raise OptionError(f"With --when {self.when}, --threshold is the size of a move, so it cannot be negative.")

    @property
    def format_version(self) -> int:
        return max(super().format_version, 2 if self.labels in _WITHOUT_EVENTS else 1)

    def check_used(self, given: Collection[str]) -> None:
        if self.labels in _WITHOUT_EVENTS:
            cause, unused = f"--labels {self.labels}", ["when", "threshold", *["target"] * (self.labels == "progress")]
        else:
            cause, unused = "--when last", ["target", "threshold"] * (self.when == "last")
        if flags := [f"--{name}" for name in unused if name in given]:
            raise OptionError(f"{cause} makes no use of {' or '.join(flags)}. Leave out one or the other.")

    def decide(self, episodes: EpisodeSet) -> Decisions:
        if self.keep_with_action:
            self.check_free(["action_valid"], "the mask of --keep-with-action")
        return super().decide(episodes)

    def samples(self, split: Split) -> "CriticSamples":
        return (ContextSamples if self.context else CriticSamples)(self, split)

    def with_context(self, context: int) -> Self:
        return replace(self, context=context)

    def card(self, sample: Sample) -> Card:
        if self.context:
            return slots_card(sample, [*[[]] * self.context, signals(sample)])
        return Card(place(sample), [Panel(under(sample, "pixel_values", "observations"), signals(sample))])

    def moment(self, sample: Sample) -> Sample:
        if self.context:
            return {**sample, **at_slot(under(sample, "pixel_values", "observations", "valid"), -1)}
        return sample

    def groups(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        return classes(batch["labels"].astype(np.float64).round(6), self.labels)

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        if counts.events is not None:
            yield count(counts.events, "event")
        if counts.timed_out_episodes:
            yield f"{count(counts.timed_out_episodes, 'episode')} timed out, so the returns there are cut short"
        rows = [
            (name, f"{c.before:,}", f"{c.natural_share:.1%}", f"{c.after:,}", f"{c.distinct:,}", f"{c.repeat:.1f}x")
            for name, c in (counts.classes or {}).items()
        ]
        if rows:
            yield Table(("class", "before", "share", "after", "distinct", "repeat"), rows)

    def distributions(self, split: Split) -> dict[str, Array]:
        return {"labels": replace(self, oversample=False).samples(replace(split, saved={}, counts=None)).labels}


class CriticSamples(Samples):
    keys: ClassVar[tuple[str, ...]] = ("pixel_values", "observations", "labels")

    def __init__(self, recipe: Critic, split: Split) -> None:
        super().__init__(recipe, split)
        self._recipe, self._offsets = recipe, np.arange(-recipe.context, 1) * recipe.stride
        self.reach = Reach.of(self._offsets)
        self._rows, self.labels = (split.saved["rows"], split.saved["labels"]) if split.saved else self._choose(split)
        firsts = self._rows.searchsorted(self.episodes.starts)
        self.ranges = Ranges(firsts, self._rows.searchsorted(self.episodes.stops) - firsts)

    def _choose(self, split: Split) -> tuple[Array, Array]:
        recipe = self._recipe
        rows, labels = self._without_events() if recipe.labels in _WITHOUT_EVENTS else self._from_events(split)
        if recipe.labels == "return":
            self._counts.timed_out_episodes = int(np.count_nonzero(~self.episodes.terminal))
            return rows, labels.astype(np.float32)
        before = after = classes(labels, recipe.labels)
        if recipe.oversample and split.name == "train":
            after = evened(before, recipe.labels, recipe.size, split.seed)
        self._counts.classes = class_counts(before, after)
        self.warnings += [
            f"The class {name!r} repeats {count(counts.distinct, 'row')} {counts.repeat:.0f} times each, so a model "
            "may learn them by heart. Lower --size, or fetch more episodes."
            for name, counts in self._counts.classes.items()
            if counts.repeat > _MANY_REPEATS
        ]
        chosen = np.sort(np.concatenate(list(after.values())))
        return rows[chosen], labels[chosen].astype(np.float32)

    def _without_events(self) -> tuple[Array, Array]:
        """These labels go by whole episodes, also where an observed column's filler takes a row out of the samples."""
        recipe, timeline = self._recipe, Timeline(self.set)
        if recipe.labels == "progress":
            labels = timeline.progress()
        else:
            labels = timeline.returns(self._target("--labels progress"), recipe.gamma)
        ranges = self.episodes.rows()
        rows = ranges.numbers()
        return rows, labels[timeline.rows.searchsorted(rows)]

    def _from_events(self, split: Split) -> tuple[Array, Array]:
        recipe, timeline = self._recipe, Timeline(replace(self.set, episodes=self.episodes))
        target = None if recipe.when == "last" else self._target("--when last")
        events = timeline.events(target, recipe.when, recipe.threshold)
        self._counts.events = len(events)
        if not len(events):
            problem = (
                f"The {split.name} split has no positives: {recipe.target!r} has no event with --when {recipe.when}"
            )
            if split.name == "train":
                raise DataError(f"{problem} and --threshold {recipe.threshold:g}. {self._suggestion(timeline)}")
            self.warnings.append(f"{problem}. Raise --val, or try another --seed.")
        if recipe.when in ("increase", "decrease") and not recipe.context:
            self.warnings.append(
                f"--when {recipe.when} finds changes, which one frame often does not show. "
                "Add --context 1 to give each sample the frame before it too."
            )
        return timeline.rows, timeline.labels(events, recipe.labels, recipe.ramp, recipe.gamma)

    def _target(self, otherwise: str) -> str:
        try:
            return self.set.find(self._recipe.target, "--target")
        except OptionError as error:
            raise OptionError(f"{error.args[0]} For demonstrations without rewards, use {otherwise}.") from None

    def _suggestion(self, timeline: Timeline) -> str:
        """Name some choices that do find events, in fewer than half of the rows."""
        found: list[str] = []
        for name, column in self.set.columns.items():
            if column.shape or len(found) >= 4 or np.isnan(column.take(timeline.rows)).any():
                continue
            for when in ("increase", "decrease"):
                if 0 < (events := len(timeline.events(name, when, 0))) < len(timeline.rows) / 2:
                    found.append(f"--target {shell_word(name)} --when {when} ({count(events, 'event')})")
        return f"These would work: {listing([*found, '--when last'])}."

    def fixed(self) -> dict[str, Array]:
        return {"rows": self._rows, "labels": self.labels}

    def locate(self, index: Array) -> tuple[Array, Array]:
        return self.ranges.locate(index)[0], self._rows[index]

    def showcase(self, count: int, seed: int) -> dict[str, Array]:
        groups = self._recipe.groups({"labels": self.labels})
        chosen = {name: places[some_of(len(places), count, seed)] for name, places in groups.items()}
        return {name: index[self.labels[index].argsort(kind="stable")] for name, index in chosen.items()}

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        action_rows = self.episodes.action_rows(episodes, rows, "into")
        mask = {"action_valid": action_rows >= 0} if self.keep_with_action else {}
        return Plan(
            {**self._seen(episodes, rows), "labels": self.labels[index], **mask, **self.kept(rows, action_rows)}
        )

    def _seen(self, episodes: Array, rows: Array) -> Keys:
        return self.observe_by_type(rows)


class ContextSamples(CriticSamples):
    """The observations are windows. The label and the kept columns are those of a window's last row."""

    keys = (*CriticSamples.keys, "valid")

    def _seen(self, episodes: Array, rows: Array) -> Keys:
        slots, valid = around(rows, self._offsets, self.episodes.starts[episodes], self.episodes.stops[episodes])
        return {**self.observe_by_type(slots), "valid": valid}
