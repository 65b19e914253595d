"""What all recipes share. A `Recipe` is options, and what it has decided from the data."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypedDict

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError, RlPrepError
from rl_prep.core.messages import listing
from rl_prep.core.options import SCALE_METHODS, Options, Rule, TableSource, option, parse_scale
from rl_prep.core.plans import Aliases
from rl_prep.core.progress import warn
from rl_prep.core.streams import float32_ruins
from rl_prep.recipes.cards import Card, Sample, Table
from rl_prep.recipes.samples import Samples, Split, observable, observations

_SCALE = Rule(
    f"Scale a column, or action, reward or state, by the training split's statistics: {listing(SCALE_METHODS)}.",
    list,
    parse=parse_scale,
    metavar="NAME=METHOD",
    since=2,
)


class Decisions(TypedDict, total=False):
    """What a recipe made of the data, once for all splits. Manifests keep it, so a folder is never judged again.

    A missing entry stands for what folders before format version 3 hold.
    """

    float64: list[str]  # the kept columns that float32 would ruin
    masked: list[str]  # the kept keys that have fillers, and so a mask
    rewards: Literal["summed", "left out"]  # in windows; else each slot has one step's
    relative_to: list[int]  # the state's dimension for each relative one of the action; else the same place
    periods: list[float]  # a full turn for each relative dimension, and 0 for one that is no angle
    by_source: dict[str, "Decisions"]  # those two for each source of a padded mix that has relative actions
    index: Literal["column", "row"]  # where LeRobot's `index` comes from; else it is the sample's number
    normalize: str  # the default for pixels
    targets: list[str]  # a critic's columns, where its labels have an axis for them


@dataclass(frozen=True, kw_only=True)
class Recipe(Options, ABC):
    name: ClassVar[str]
    purpose: ClassVar[str]  # the help of its command
    example: ClassVar[str]  # some flags of that command
    aliases: ClassVar[Aliases] = {}
    every_row: ClassVar[Mapping[str, Any]] = {}  # the options under which each row has one sample
    pool_columns: ClassVar[tuple[str, ...]] = ()  # those that it reads of its `pool_table`
    decisions: ClassVar[Decisions] = {}  # each recipe has its own, but they are no option and do not count in ==

    obs: Sequence[str] = option((), "A camera or column to observe. Default: every camera, else the main state.")
    keep: Sequence[str] = option((), "A column to carry along, read at the observation's row.")
    keep_with_action: Sequence[str] = option((), "A column to carry along, read wherever the action is.")
    keep_exact: Sequence[str] = option((), "Like --keep, but floats always stay float64.", since=2)
    scale: Mapping[str, str] | Sequence[str] | None = field(default=None, hash=False, metadata={"rule": _SCALE})
    rows: Sequence[str] = option(
        (), "A test that a sample's own row must pass, such as 'advantage > 0'.", metavar="TEST", since=3
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "decisions", {})

    def with_decisions(self, decisions: Decisions) -> Self:
        decided = copy(self)
        object.__setattr__(decided, "decisions", decisions)
        return decided

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """The opposite of `saved`."""
        options = {name: value for name, value in values.items() if name != "decisions"}
        return super().of(options).with_decisions(values.get("decisions", {}))

    def saved(self) -> dict[str, Any]:
        return super().saved() | ({"decisions": self.decisions} if self.decisions else {})

    @property
    def format_version(self) -> int:
        return 3 if self.decisions else super().format_version

    def decided_on(self, episodes: EpisodeSet) -> Self:
        """This recipe, ready for these episodes or any part of them. Refuses where its batches would be wrong."""
        try:
            return self.with_decisions(self.decide(episodes))
        except RlPrepError as error:
            if "decisions" in vars(self):
                raise
            # Only what release 0.2 or an earlier one pickled has none, and a checkpoint that holds it must open.
            warn(f"This recipe was pickled by an earlier release, and gives what it gave then. {error}")
            return self.with_decisions({})

    def check_used(self, given: Collection[str]) -> None:
        """Refuse those of these options that the others leave without effect. A command names all that were typed."""

    def check_chosen(self, episodes: EpisodeSet) -> None:
        """Refuse what is only wrong for some episodes, once they have been chosen."""

    def decide(self, episodes: EpisodeSet) -> Decisions:
        """Look at the data. Whatever a folder that is already built must not be refused for is refused here."""
        self.check_used(self.changed())
        kept = [episodes.find(name, "--keep") for name in self.keep]
        kept += [episodes.find(name, "--keep-with-action") for name in self.keep_with_action]
        wide = [name for name in dict.fromkeys(kept) if episodes.columns[name].dtype == np.float64]
        ruined = [name for name in wide if any(float32_ruins(part) for _, part in column_chunks(episodes, name))]
        decisions: Decisions = {"float64": ruined} if ruined else {}
        bounds = self.seen_episodes(episodes)
        if len(bounds.rows(fillers=False)) < len(bounds.rows()):
            for name in [*self.keep, *self.keep_exact]:
                if episodes.columns[episodes.find(name, "--keep")].filler:
                    self.check_free([f"{name}_valid"], f"the mask of {name!r}")
                    decisions.setdefault("masked", []).append(name)
        return decisions

    def check_free(self, keys: Collection[str], cause: str) -> None:
        """For keys that a batch does not always have. Without them, a kept column may have such a name."""
        for name in [*self.keep, *self.keep_with_action, *self.keep_exact]:
            if name in keys:
                raise OptionError(f"The column {name!r} cannot be kept: {cause} adds that key. Leave it out.")

    def seen_episodes(self, episodes: EpisodeSet) -> Episodes:
        """As its samples will have them."""
        has_usual = episodes.cameras or episodes.state
        return observable(episodes, observations(episodes, self.obs) if self.obs or has_usual else ())

    @property
    def scale_methods(self) -> dict[str, str]:
        return parse_scale(self.scale or {}) or {}

    @abstractmethod
    def make_samples(self, split: Split) -> Samples: ...

    def samples(self, split: Split) -> Samples:
        made = self.make_samples(split)
        return made if made.has_tested_rows else made.passing(self.rows)

    def on_every_row(self) -> "Recipe":
        """The same kind of sample, with none repeated and none left out."""
        return replace(self, rows=(), **self.every_row).with_decisions(self.decisions)

    @property
    def label_names(self) -> tuple[str, ...] | None:
        return None

    def classes(self, labels: Array) -> dict[str, Array]:
        """The places of the labels in each class, where they fall into classes."""
        return {}

    @abstractmethod
    def cards(self, sample: Sample) -> list[Card]:
        """How `preview` draws a sample."""

    def moment(self, sample: Sample) -> Sample:
        """What a sample shows of its own step, without a time axis."""
        return sample

    def groups(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """The places of a batch's samples, under the headings that `preview` shows them by."""
        return {"": np.arange(len(batch["index"]))}

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        """What the commands print below a split's size."""
        return iter(())

    @property
    def pool_path(self) -> Path | None:
        """The pictures or arrays that become `Split.pool`."""
        return None

    @property
    def pool_table(self) -> TableSource | None:
        """The table that does."""
        return None

    def check_savable(self) -> None:
        """Refuse where a dataset folder could not stand for this recipe."""

    def with_context(self, context: int) -> Self:
        raise OptionError(
            f"--context is for windows and critic sets, but this dataset holds {self.name}. Leave it out."
        )
