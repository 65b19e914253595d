"""A critic set's rows: all that have a label, or in training an even draw from their classes."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shell_word
from rl_prep.core.plans import Keys, Plan, around
from rl_prep.core.ranges import Ranges
from rl_prep.core.where import EpisodeTest
from rl_prep.recipes.classes import Classes, bands, class_counts, classes_of, evened
from rl_prep.recipes.labels import Timeline
from rl_prep.recipes.samples import Reach, Samples, Split, some_of

if TYPE_CHECKING:
    from rl_prep.recipes.critic import Critic

_MANY_REPEATS = 20


def _places(classes: Classes) -> Array:
    return np.sort(np.concatenate(list(classes.values())))


class CriticSamples(Samples):
    """Its labels are [rows], or [rows, targets]. Several binary ones are kept as bool, a quarter of the memory."""

    keys: ClassVar[tuple[str, ...]] = ("pixel_values", "observations", "labels")
    has_tested_rows = True

    def __init__(self, recipe: "Critic", split: Split) -> None:
        super().__init__(recipe, split)
        self._recipe, self._offsets = recipe, np.arange(-recipe.context, 1) * recipe.stride
        self.reach = Reach.of(self._offsets)
        self.is_redrawn = self.draws = recipe.redraw and split.name == "train"
        self._fixed = dict(split.saved or self._choose(split))
        self._rows, self._labels, self._drawn = self._fixed["rows"], self._fixed["labels"], None
        if self.is_redrawn:
            self.disorder = "--redraw chooses others in each epoch. Build without it"
            before = bands(self._labels, recipe.labels, recipe.label_names)
            self._drawn = lru_cache(4)(
                lambda *turn: _places(evened(before, recipe.labels, recipe.size, split.seed, *turn))
            )
            self._rows, self._labels = self._rows[self._drawn()], self._labels[self._drawn()]
        firsts = self._rows.searchsorted(self.episodes.starts)
        self.ranges = Ranges(firsts, self._rows.searchsorted(self.episodes.stops) - firsts)

    def _choose(self, split: Split) -> dict[str, Array]:
        recipe = self._recipe
        rows, labels = self._from_events(split) if recipe.uses_events else self._without_events()
        if recipe.rows:
            passed = self.rows_passing(recipe.rows, rows)
            rows, labels = rows[passed], labels[passed]
        if not (before := bands(labels, recipe.labels, recipe.label_names)):
            return {"rows": rows, "labels": labels}
        evens = recipe.oversample and split.name == "train"
        after = evened(before, recipe.labels, recipe.size, split.seed) if evens else classes_of(before)
        self._counts.classes = class_counts(classes_of(before), after, len(rows))
        if repeated := [
            f"{name!r} repeats {count(counts.distinct, 'row')} {counts.repeat:.0f} times each"
            for name, counts in self._counts.classes.items()
            if counts.repeat > _MANY_REPEATS
        ]:
            self.warnings.append(
                f"The class {listing(repeated, 3)}, so a model may learn them by heart. Lower --size, or fetch more "
                "episodes."
            )
        chosen = _places(after) if evens and not recipe.redraw else slice(None)
        return {"rows": rows[chosen], "labels": labels[chosen]}

    def _targets(self) -> list[str]:
        otherwise = "--when last" if self._recipe.uses_events else "--labels progress"
        try:
            return [self.set.find(name, "--target") for name in self._recipe.label_names if self._recipe.uses_target]
        except OptionError as error:
            raise OptionError(f"{error.args[0]} For demonstrations without rewards, use {otherwise}.") from None

    def _joined(self, labels: list[Array]) -> Array:
        return np.stack(labels, 1) if "targets" in self._recipe.decisions else labels[0].astype(np.float32)

    def _succeeds(self, ids: Array) -> Array:
        """For each of these episodes. Without a test, all do."""
        if self._recipe.success is None:
            return np.ones(len(ids), bool)
        passed = np.isin(ids, self.set.episodes.ids[EpisodeTest(self.set, self._recipe.success, "--success").holds()])
        self._counts.successes = int(passed.sum())
        return passed

    def _without_events(self) -> tuple[Array, Array]:
        """These labels go by whole episodes, also where an observed column's filler takes a row out of the samples."""
        recipe, timeline, rows = self._recipe, Timeline(self.set), self.episodes.rows().numbers()
        if recipe.labels == "return":
            self._counts.timed_out_episodes = int(np.count_nonzero(~self.episodes.terminal))
            labels = [timeline.returns(target, recipe.gamma).astype(np.float32) for target in self._targets()]
        elif recipe.labels == "value":
            labels = [timeline.values(target).astype(np.float32) for target in self._targets()]
        else:
            succeeds = timeline.of_episodes(self._succeeds(self.set.episodes.ids))
            labels = [succeeds * timeline.progress() if recipe.labels == "progress" else succeeds]
        joined = self._joined(labels)[timeline.rows.searchsorted(rows)]
        if not (known := ~np.isnan(joined).reshape(len(rows), -1).any(1)).any():
            raise DataError(f"No row of the {self._split} split has a value to be its label. Fetch longer episodes.")
        return rows[known], joined[known]

    def _from_events(self, split: Split) -> tuple[Array, Array]:
        recipe, timeline = self._recipe, Timeline(replace(self.set, episodes=self.episodes))
        events = [timeline.events(target, recipe.when, recipe.threshold) for target in self._targets()]
        events = events or [timeline.ends(self._succeeds(self.episodes.ids))]
        self._counts.events = sum(map(len, events))
        self._check_events(split, timeline, events)
        if recipe.when in ("increase", "decrease") and not recipe.context:
            self.warnings.append(
                f"--when {recipe.when} finds changes, which one frame often does not show. "
                "Add --context 1 to give each sample the frame before it too."
            )
        dtype = np.bool_ if recipe.labels == "binary" else np.float32
        labels: list[Array] = [
            timeline.labels(own, recipe.labels, recipe.ramp, recipe.gamma).astype(dtype) for own in events
        ]
        return timeline.rows, self._joined(labels)

    def _check_events(self, split: Split, timeline: Timeline, events: list[Array]) -> None:
        """A split that is already built is never refused."""
        recipe = self._recipe
        empty = [name for name, own in zip(recipe.label_names, events, strict=True) if not len(own)]
        cause = (
            f"{listing(map(repr, empty), 30)} {'has' if len(empty) == 1 else 'have'} no event with --when {recipe.when}"
        )
        if len(empty) < len(events):
            if empty and split.name == "train":
                self.warnings.append(f"In the train split, {cause}. Those labels are always 0 there.")
            return
        problem = f"The {split.name} split has no positives: "
        problem += cause if recipe.uses_target else f"no episode passes --success {recipe.success!r}"
        if split.name != "train" or split.counts:
            self.warnings.append(f"{problem}. Raise --val, or try another --seed.")
        elif recipe.uses_target:
            raise DataError(f"{problem} and --threshold {recipe.threshold:g}. {self._suggestion(timeline)}")
        else:
            raise DataError(f"{problem}. Loosen the test.")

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

    @property
    def needed_columns(self) -> Collection[str]:
        test = self._recipe.success and EpisodeTest(self.set, self._recipe.success, "--success")
        return {*super().needed_columns, *([test.column.name] if test and test.column else [])}

    def fixed(self) -> dict[str, Array]:
        """Where the rows are redrawn, all that they are drawn from."""
        return self._fixed

    def own_rows(self, index: Array) -> tuple[Array, Array]:
        return self.ranges.locate(index)[0], self._rows.take(index)

    def own_places(self, index: Array, draws: Draws) -> tuple[Array, Array]:
        if not (self._drawn and draws.epoch):
            return self.own_rows(index)
        rows = self._fixed["rows"].take(self._drawn(draws.seed, draws.epoch).take(index))
        return self.episodes.holding(rows), rows

    def own_labels(self, index: Array, rows: Array) -> Array:
        places = self._fixed["rows"].searchsorted(rows) if self._drawn else index
        return np.asarray(self._fixed["labels"].take(places, 0), np.float32)

    def own_follows(self, index: Array, before: Array) -> Array:
        return np.asarray(self._rows.take(index) == self._rows.take(before) + 1)

    def showcase(self, count: int, seed: int) -> dict[str, Array]:
        groups, sizes = self._recipe.groups({"labels": self._labels}), self._labels.reshape(len(self), -1)
        chosen = {name: places[some_of(len(places), count, seed)] for name, places in groups.items()}
        return {name: index[sizes[index].max(1).argsort(kind="stable")] for name, index in chosen.items()}

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        action_rows = self.episodes.action_rows(episodes, rows, "into")
        mask = {"action_valid": action_rows >= 0} if self.keep_with_action else {}
        labels = self.own_labels(index, rows)
        return Plan({**self._seen(episodes, rows), "labels": labels, **mask, **self.kept(rows, action_rows)})

    def _seen(self, episodes: Array, rows: Array) -> Keys:
        return self.observe_by_type(rows)


class ContextSamples(CriticSamples):
    """The observations are windows. The label and the kept columns are those of a window's last row."""

    keys = (*CriticSamples.keys, "valid")

    def _seen(self, episodes: Array, rows: Array) -> Keys:
        slots, valid = around(rows, self._offsets, self.episodes.starts[episodes], self.episodes.stops[episodes])
        return {**self.observe_by_type(slots), "valid": valid}
