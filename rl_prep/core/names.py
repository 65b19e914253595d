"""Matching the column names that people type and that data sets use."""

import re
from collections.abc import Collection, Iterable

MAIN_STATE = (
    "observation.state",
    "observations",
    "observation",
    "continuous_observations",
    "discrete_observations",
    "obs",
    "states",
    "state",
)
SOURCE, SOURCE_EPISODE, SOURCE_STEP = "source", "source_episode", "source_step"  # columns that `merge` and `edit` add
_WRAPPING = re.compile(r"^json\.|\.(npy|json|cls|txt|index|id)$")  # as WebDataset names a sample's fields


def plain(name: str) -> str:
    """`Episode ID`, `episodeId` and `episode_id` are one name."""
    return re.sub(r"[\s_./-]+", "", name.lower())


def match(name: str, names: Collection[str]) -> str | None:
    """Find `name` exactly, else in another spelling, else as the last part of just one dotted name."""
    if name in names:
        return name
    respelled = [other for other in names if plain(other) == plain(name)]
    found = respelled or [other for other in names if plain(re.split("[./]", other)[-1]) == plain(name)]
    return found[0] if len(found) == 1 else None


def first_of(usual: Iterable[str], names: Collection[str]) -> str | None:
    """The first of the usual names that is present in any spelling."""
    spellings = {plain(_WRAPPING.sub("", name)): name for name in reversed(list(names)) if "." in name}
    spellings |= {plain(name): name for name in reversed(list(names))}
    return next((name if name in names else spellings[plain(name)] for name in usual if plain(name) in spellings), None)


def main_state(names: Collection[str]) -> str | None:
    nested = [name for name in names if re.fullmatch(r"obs(ervations?)?[./]observation", name.lower())]
    return first_of([*MAIN_STATE, *nested], names)


def depth_key(key: str) -> str:
    """Where a batch has the depth that goes with a key's frames: `depth`, `next_depth`, `goal_depth` and so on."""
    return re.sub("pixel_values|observations|(?<=goal)s$", lambda found: "_depth" if found[0] == "s" else "depth", key)


def without_next(name: str) -> str | None:
    """`next.reward` gives `reward`; a name without that prefix gives None."""
    found = re.fullmatch(r"(?i:next)(?:[._/ -]|(?=[A-Z][a-z]))(.+)", name)
    return found[1] if found else None
