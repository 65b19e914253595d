"""The loader's options that decide its order, and its memory for decoded frames."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_prep.batches.memory import memory
from rl_prep.core.errors import OptionError, TooLarge
from rl_prep.core.messages import count, size_option, size_text
from rl_prep.core.options import choice, parse_bytes
from rl_prep.loading.schedule import local_ranks
from rl_prep.recipes.samples import Samples

BY_PLACE = ("step", "episode")  # any other `sample_by` names a column


def parse_size(name: str, value: Any) -> int:
    try:
        return 0 if name != "pool" and str(value) in ("0", "False") else parse_bytes(value)
    except ValueError:
        raise OptionError(f'{name} must be a size in bytes, or one such as "4GB", not {value!r}.') from None


def check_memory(name: str, size: int, ranks: int = 1) -> None:
    """`size` is shared by `ranks`, of which this machine has some."""
    if (needed := size / ranks * local_ranks()) > memory():
        each = f" for {count(local_ranks(), 'rank')}" * (local_ranks() > 1)
        fitting = size_option(memory() / 2 * ranks / local_ranks(), math.floor)
        raise TooLarge(
            f"The {name} would take {size_text(needed)}{each}, and there is {size_text(memory())} of memory. "
            f'Give {name}="{fitting}" or less.'
        )


@dataclass(frozen=True)
class Drawing:
    shuffle: bool
    weights: Any
    sample_by: str
    shares: Mapping[Any, float] | None
    order: str
    pool: int | str
    cache: int | str | None
    disk_cache: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.sample_by, str):
            raise OptionError(f'sample_by is "step", "episode" or the name of a column, not {self.sample_by!r}.')
        if self.shares is not None and self.sample_by in BY_PLACE:
            raise OptionError('shares needs a column to sample by, such as sample_by="source".')
        if (self.weights is not None) + (self.sample_by != "step") + (not self.shuffle) > 1:
            raise OptionError("weights, sample_by and shuffle=False each decide the order. Give only one.")
        is_drawn = self.weights is not None or self.sample_by != "step"
        if choice("order", self.order, ("global", "blocks", "streams")) == "streams" and is_drawn:
            raise OptionError('order="streams" gives each sample once and in order. Leave out weights and sample_by.')
        if self.order == "blocks" and self.weights is not None:
            raise OptionError(
                'weights draw from all the samples at once, which order="blocks" cannot. Use order="global", or give '
                "groups of episodes their share with sample_by and shares."
            )
        parse_size("pool", self.pool)
        check_memory("cache", parse_size("cache", self.cache or 0))

    def check(self, samples: Samples) -> None:
        if samples.is_redrawn and self.weights is not None:
            raise OptionError(
                "These samples are drawn afresh each epoch, so a weight would go to another one each time. Leave out "
                "weights, or fix the samples with dataset.select."
            )
        by_place = f"sample_by={self.sample_by!r}" if self.sample_by != "step" else f'order="{self.order}"'
        if samples.disorder and (self.sample_by, self.order) != ("step", "global"):
            raise OptionError(f"{by_place} needs samples in the order of their rows, but {samples.disorder}.")
        if self.order == "streams" and "continues" in samples.keep | samples.keep_with_action | samples.keep_exact:
            raise OptionError('order="streams" adds the key `continues`, which a kept column has. Leave that out.')
