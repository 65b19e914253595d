"""`--role reward`: the values again, where the store keeps its rewards."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, shell_path, shell_word
from rl_prep.core.options import flag_of
from rl_prep.core.progress import note
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.values import CHUNK_BYTES, Values
from rl_prep.disk.column import Column, write_rows
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.specs import ColumnFile, ColumnSpec
from rl_prep.jobs.job import Job

REWARD_SUFFIX = ".as_reward"

_READINGS = {
    "from": "the reward for the action taken at that step, as in the store's source",
    "into": "the reward that arrived with that step's frame",
}


def _spelled(name: str, value: Any) -> list[object]:
    """What follows the flag, each time that it is given."""
    if name == "resize":
        sizes = value if isinstance(value, dict) else {"": value}
        return [f"{camera}={height}x{width}".removeprefix("=") for camera, (height, width) in sizes.items()]
    return list(value) if name == "obs" else [",".join(map(str, value)) if isinstance(value, tuple) else value]


def ask_alignment(store: Path, out: Path, episodes: Episodes, options: DeriveOptions) -> None:
    """For a table, or a function of the stored actions. A value beside an action may well be that action's reward."""
    if not options.role or options.alignment or episodes.action_shifts.all():
        return
    source = getattr(options, options.source)
    given = str(source) if isinstance(source, str | Path) else f"the {options.source}"
    words: list[object] = [f"--{options.source}", given, *["--overwrite"] * options.overwrite]
    for name, value in options.changed().items():
        for own in _spelled(name, value):
            words += [flag_of(name), own]
    command = " ".join(
        ["rl-prep derive", shell_path(store), "-o", shell_path(out), *(shell_word(str(word)) for word in words)]
    )
    lines = [f"A row of {store} holds the action that follows its frame, so the rewards of {given} have two readings."]
    for side, meaning in _READINGS.items():
        lines.append(f"If a step's value is {meaning}, say --alignment {side}.")
        lines += [f"  {command} --alignment {side}"] * isinstance(source, str | Path)
    raise OptionError(*lines)


def check_reward(values: Values) -> None:
    if [prod(own.shape) for own in values.outputs] != [1] or values.outputs[0].texts:
        raise OptionError(f"A reward is one number a row, but these values are {values.description}.")


def write_rewards(job: Job, whole: EpisodeSet, column: ColumnSpec, side: str, kept: list[ColumnFile]) -> ColumnSpec:
    """Each value goes beside the action that earned it: the one that led `into` its row, or followed `from` it.

    `column` has only the files that this job wrote, whose rows follow those of the `kept` files of rewards.
    """
    done = sum(file.count for file in kept)
    episodes, values = (
        whole.episodes.where(whole.episodes.starts >= done),
        Column(ListedFiles(job.space.root, job.files), column),
    )
    offsets = (side == "into") - episodes.action_shifts
    first, stop = episodes.action_starts + offsets, episodes.action_stops + offsets
    if lost := int(((first < episodes.starts) | (stop > episodes.stops)).sum()):
        end = "last" if side == "into" else "first"
        note(f"In {count(lost, 'episode')} the {end} state was not recorded, so the {end} action's reward is 0.")

    def chunks() -> Iterator[Array]:
        for own, rows in episodes.rows().chunks(CHUNK_BYTES // 64):
            sources = rows + offsets[own]
            real = episodes.has_action(rows) & (sources >= episodes.starts[own]) & (sources < episodes.stops[own])
            given = np.where(real, values.take(np.where(real, sources - done, 0)).reshape(-1), 0)
            with np.errstate(over="ignore"):
                rewards = given.astype(np.float32)
            for wrong in np.flatnonzero(~np.isfinite(rewards))[:1]:
                raise DataError(
                    f"The reward at {episodes.place(sources[wrong])} is {given[wrong]}, but a reward must be a finite "
                    "float32. Give that step one."
                )
            yield rewards

    file = write_rows(
        job.space, f"columns/001-{len(kept):05d}.npy", np.dtype(np.float32), (), whole.rows - done, chunks()
    )
    return ColumnSpec(
        name=column.name + REWARD_SUFFIX, dtype="<f4", shape=(), filler=True, derived=True, files=[*kept, file]
    )
