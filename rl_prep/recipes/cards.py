"""How a recipe describes a sample to `preview`, and a split to the terminal. Neither knows any recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.names import depth_key

Sample = Mapping[str, Array]  # one sample of a batch, with uint8 frames

_MOST_SLOTS = 16
_MOST_STACKED = 4
_MOST_NUMBERS = 16


@dataclass(frozen=True)
class Panel:
    """Frames or vectors, by their batch key, above a caption."""

    tiles: Sample
    caption: Sequence[str]
    mark: Literal["plain", "target", "padding"] = "plain"


@dataclass(frozen=True)
class Card:
    """A title, then a plot for each series [steps, ...], then panels side by side."""

    title: str
    panels: Sequence[Panel]
    series: Sample = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def under(sample: Sample, *keys: str) -> dict[str, Array]:
    """The values of some keys, of their `key.NAME` forms, and the depth that goes with them."""
    kinds = {*keys, *map(depth_key, keys)}
    return {name: value for name, value in sample.items() if name.partition(".")[0] in kinds}


def numbers(values: Array) -> str:
    flat = np.ravel(values).tolist()
    words = [f"{value:.2g}" if isinstance(value, float) and abs(value) < 100 else f"{value:.0f}" for value in flat]
    return ", ".join(words) if len(words) <= _MOST_NUMBERS else f"{', '.join(words[:3])} and {len(words) - 3:,} more"


def place(sample: Sample) -> str:
    return f"episode {sample['episode']}, step {sample['step']}"


def signals(sample: Sample) -> list[str]:
    return [f"{key[:-1]} {numbers(sample[key])}" for key in ("actions", "rewards", "labels") if key in sample]


def at_slot(sample: Sample, slot: int) -> Sample:
    """For a sample in which all but the single numbers have a time axis."""
    return {name: value[slot] if value.ndim else value for name, value in sample.items()}


def unstacked(tiles: Sample, stack: int) -> list[Sample]:
    """The observations that were joined into each of the `tiles`, oldest first."""
    if stack == 1:
        return [tiles]
    parts = {}
    for name, value in tiles.items():
        is_frame = value.dtype == np.uint8 and value.ndim == 3 and len(value) % stack == 0
        parts[name] = np.split(value, stack, axis=0 if is_frame else -1)
    return [{name: split[place] for name, split in parts.items()} for place in range(stack)]


def stack_panels(panel: Panel, stack: int) -> list[Panel]:
    """A panel for each of the newest observations in a stack. The last one has the caption and the mark."""
    *older, newest = unstacked(panel.tiles, stack)
    panels = [Panel(tiles, [f"stacked, {place} of {stack}"]) for place, tiles in enumerate(older, 1)]
    return [*panels, Panel(newest, panel.caption, panel.mark)][-_MOST_STACKED:]


def slots_card(sample: Sample, captions: Sequence[Sequence[str]]) -> Card:
    """For a sample with a time axis, whose last slot is its target. `captions` has an entry for each slot."""
    slots = len(captions)
    first, frames = max(slots - _MOST_SLOTS, 0), under(sample, "pixel_values")
    panels = []
    for slot in range(first, slots):
        tiles, caption = {name: values[slot] for name, values in frames.items()}, captions[slot]
        if not sample["valid"][slot]:
            panels.append(Panel(tiles, [", ".join(["padding", *caption[:1]])], "padding"))
        else:
            panels.append(Panel(tiles, caption, "target" if slot == slots - 1 else "plain"))
    title = place(sample) + f" (last {_MOST_SLOTS} of {slots} slots)" * bool(first)
    return Card(title, panels, {name: values[first:] for name, values in under(sample, "observations").items()})
