"""Critic sets: a frame, alone or after some context, with a label such as how near an event is."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError
from rl_prep.core.facts import reduced
from rl_prep.core.messages import count, listing, shell_word
from rl_prep.core.options import as_names, option
from rl_prep.core.progress import warn
from rl_prep.recipes.base import Decisions, Recipe
from rl_prep.recipes.cards import Card, Panel, Sample, Table, at_slot, numbers, place, signals, slots_card, under
from rl_prep.recipes.classes import BINARY, UNBOUNDED, bands, classes_of
from rl_prep.recipes.critic_samples import ContextSamples, CriticSamples
from rl_prep.recipes.edge_steps import hold_most_rewards, lacks_last_state
from rl_prep.recipes.samples import Split

_WITH_EVENTS = ("binary", "ramp", "discounted")
_SINCE = {"progress": 2, "return": 2, "value": 3, "outcome": 3, "negative": 3}  # the format version that a choice needs
_SUCCESS = re.compile(r"success(es|ful)?$|succeeded$")
_MOST_CAPTIONS = 4


def _parse_targets(value: Any) -> str | tuple[str, ...]:
    targets = as_names("--target", value)
    if not targets:
        raise ValueError(value)
    return targets[0] if len(targets) == 1 else targets


def _shared_words(targets: Sequence[str]) -> str:
    """The whole words that all begin with, such as `achievement_`."""
    starts = [targets[0][: mark.end()] for mark in re.finditer("[_./]", targets[0])]
    return max((start for start in starts if all(name.startswith(start) for name in targets)), key=len, default="")


@dataclass(frozen=True)
class Critic(Recipe):
    """Labels from columns' events, values or sums, or from progress or success. Training has even classes."""

    name = "critic"
    purpose = "Label frames by events, progress, outcomes or returns, and even out the classes."
    example = "--target ainventory_wood --when increase --context 1"
    every_row: ClassVar[Mapping[str, Any]] = {"oversample": False, "redraw": False}

    target: str | Sequence[str] = option(
        "reward",
        "A column to make labels from, or a glob such as 'achievement_*'. Default: the reward.",
        list,
        parse=_parse_targets,
    )
    when: str = option(
        "positive", "What makes a row an event.", choices=("positive", "negative", "increase", "decrease", "last")
    )
    threshold: float = option(0.0, "What the target must be above or below, or its change must exceed.")
    labels: str = option(
        "binary",
        "How events become labels; or the episode's progress or outcome, or the target's discounted return or value.",
        choices=(*_WITH_EVENTS, "progress", "outcome", *UNBOUNDED),
    )
    ramp: int = option(5, "Rows over which a ramp rises to 1.", low=1)
    gamma: float = option(0.99, "The discount of discounted labels and of returns.", low=0, high=1)
    size: int = option(50_000, "The most samples in the oversampled training split.", low=2)
    oversample: bool = option(True, "Even out the classes of the training split, or keep every row once.")
    context: int = option(0, "Frames before the labelled frame, padded with black.", low=0, since=2)
    stride: int = option(1, "Rows between two frames of a sample.", low=1, since=2)
    success: str | None = option(
        None, "A test that successful episodes pass, such as 'max(success) == 1'.", metavar="TEST", since=3
    )
    redraw: bool = option(False, "Draw the oversampled rows afresh each epoch.", since=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels not in (*BINARY, *UNBOUNDED) and self.size < 3:
            raise OptionError(f"--size must be at least 3, one for each band, not {self.size}.")
        if self.when in ("increase", "decrease") and self.threshold < 0:
            raise OptionError(f"With --when {self.when}, --threshold is the size of a move, so it cannot be negative.")
        if self.redraw and not self.evens:
            cause = f"--labels {self.labels}" if self.oversample else "--no-oversample"
            raise OptionError(f"{cause} keeps every row once, so --redraw has nothing to draw. Leave it out.")
        if self.success is not None and self.uses_target:
            raise OptionError("--success is for --labels outcome, --labels progress and --when last. Add one of them.")

    @property
    def evens(self) -> bool:
        return self.oversample and self.labels not in UNBOUNDED

    @property
    def uses_events(self) -> bool:
        return self.labels in _WITH_EVENTS

    @property
    def uses_target(self) -> bool:
        return self.when != "last" if self.uses_events else self.labels in UNBOUNDED

    @property
    def format_version(self) -> int:
        return max(super().format_version, _SINCE.get(self.labels, 1), _SINCE.get(self.when, 1))

    @property
    def label_names(self) -> tuple[str, ...]:
        if not self.uses_target:
            return ("last" if self.uses_events else self.labels,)
        return tuple(self.decisions.get("targets", [str(self.target)]))

    def check_used(self, given: Collection[str]) -> None:
        unused = ["when", "threshold"] * (not self.uses_events) + ["target", "threshold"] * (not self.uses_target)
        if flags := [f"--{name}" for name in dict.fromkeys(unused) if name in given]:
            cause = "--when last" if self.uses_events else f"--labels {self.labels}"
            raise OptionError(f"{cause} makes no use of {' or '.join(flags)}. Leave out one or the other.")

    def decide(self, episodes: EpisodeSet) -> Decisions:
        if self.keep_with_action:
            self.check_free(["action_valid"], "the mask of --keep-with-action")
        decisions = super().decide(episodes)
        if self.labels == "outcome" and self.success is None:
            test = _success_test(_success_flag(episodes))
            raise OptionError(f"--labels outcome must know which episodes succeed. Add a test, as in --success {test}.")
        if not isinstance(self.target, str) or _is_glob(self.target, episodes):
            given = [self.target] if isinstance(self.target, str) else self.target
            decisions["targets"] = list(dict.fromkeys(name for own in given for name in _columns(own, episodes)))
        if self.labels == "value":
            self._check_values(episodes, decisions.get("targets", [str(self.target)]))
        return decisions

    def check_chosen(self, episodes: EpisodeSet) -> None:
        if self.labels != "progress" or self.success is not None or not (flag := _success_flag(episodes)):
            return
        test, is_ever_set = _success_test(flag), episodes.columns[flag].take(np.arange(episodes.rows)).any()
        if not is_ever_set and episodes.episodes.terminal.mean() > 0.5:  # as in LeRobot's PushT demonstrations
            warn(f"{flag!r} is never set, although the tasks end, so all count as successes. Else add --success.")
        elif failures := np.count_nonzero(reduced(episodes.episodes, episodes.columns[flag], "max") == 0):
            raise OptionError(
                f"By {flag!r}, {failures:,} of {count(len(episodes.episodes), 'episode')} failed, and their progress "
                f"would rise to 1 too. Add --success {test} to give them 0, or --where {test} to leave them out. To "
                "count every episode as a success, add --success 'length > 0'."
            )

    def _check_values(self, episodes: EpisodeSet, targets: Sequence[str]) -> None:
        bounds, reward = episodes.episodes, episodes.roles.get("reward")
        is_reward = reward in [episodes.find(target, "--target") for target in targets]
        if is_reward and hold_most_rewards(episodes, bounds.action_stops[lacks_last_state(bounds)] - 1):
            raise OptionError(
                "Over half of the rewards are on the episodes' last steps, whose last state was not recorded, so no "
                "frame would have them as its value. Use --labels binary or --labels return, which keep them."
            )

    def make_samples(self, split: Split) -> CriticSamples:
        return (ContextSamples if self.context else CriticSamples)(self, split)

    def with_context(self, context: int) -> Self:
        return replace(self, context=context)

    def _caption(self, sample: Sample) -> list[str]:
        if not (labels := sample["labels"]).ndim:
            return signals(sample)
        largest = [at for at in np.argsort(-np.abs(labels), kind="stable")[:_MOST_CAPTIONS] if labels[at]]
        shared = _shared_words(self.label_names)  # a caption is only as wide as its frame
        lines = [f"{self.label_names[at].removeprefix(shared)} {numbers(labels[at])}" for at in largest]
        return lines or ["all labels 0"]

    def cards(self, sample: Sample) -> list[Card]:
        if self.context:
            return [slots_card(sample, [*[[]] * self.context, self._caption(sample)])]
        return [Card(place(sample), [Panel(under(sample, "pixel_values", "observations"), self._caption(sample))])]

    def moment(self, sample: Sample) -> Sample:
        if self.context:
            return {**sample, **at_slot(under(sample, "pixel_values", "observations", "valid"), -1)}
        return sample

    def classes(self, labels: Array) -> dict[str, Array]:
        return classes_of(bands(labels, self.labels, self.label_names))

    def groups(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        return self.classes(batch["labels"]) or {"": np.arange(len(batch["labels"]))}

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        if counts.events is not None:
            yield count(counts.events, "event")
        if counts.successes is not None:
            yield f"{counts.successes:,} of {count(counts.episodes, 'episode')} succeed"
        if counts.timed_out_episodes:
            yield f"{count(counts.timed_out_episodes, 'episode')} timed out, so the returns there are cut short"
        rows = [
            (name, f"{c.before:,}", f"{c.natural_share:.1%}", f"{c.after:,}", f"{c.distinct:,}", f"{c.repeat:.1f}x")
            for name, c in (counts.classes or {}).items()
            if c.before or "targets" not in self.decisions
        ]
        if rows:
            yield Table(("class", "before", "share", "after", "distinct", "repeat"), rows)
        if empty := len(counts.classes or {}) - len(rows):
            yield f"{empty:,} more without rows"


def _is_glob(target: str, episodes: EpisodeSet) -> bool:
    return target not in episodes.columns and bool(re.search(r"[*?[]", target))


def _columns(target: str, episodes: EpisodeSet) -> list[str]:
    if not _is_glob(target, episodes):
        return [episodes.find(target, "--target")]
    known = [name for name, column in episodes.columns.items() if prod(column.shape) == 1 and not column.texts]
    if found := [name for name in known if fnmatchcase(name, target)]:
        return found
    raise OptionError(f"--target {target!r} matches no column of one number a row. There are: {listing(known, 100)}.")


def _success_test(flag: str | None) -> str:
    return shell_word(f"max({flag}) == 1" if flag else "return > 0")


def _success_flag(episodes: EpisodeSet) -> str | None:
    """A column of 0 and 1 whose name says that it marks success."""
    for name, column in episodes.columns.items():
        if _SUCCESS.search(names.plain(name)) and prod(column.shape) == 1 and not column.texts:
            extremes = (reduced(episodes.episodes, column, how).compressed() for how in ("min", "max"))
            if all(np.isin(values, (0, 1)).all() for values in extremes):
                return name
    return None
