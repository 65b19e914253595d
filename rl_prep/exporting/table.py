"""The rows of an export. Each has an observation, the action that followed it, and what that action brought."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing, shell_word
from rl_prep.core.names import SOURCE
from rl_prep.core.ranges import Ranges, spans
from rl_prep.disk.specs import Field
from rl_prep.recipes.samples import observable
from rl_prep.sources.formats.lerobot_meta import SUBTASK

DONE, TRUNCATED = "next.done", "next.truncated"


def folder_of(split: str) -> str:
    """LeRobot trains on all the episodes of a data set, so those of validation are another one."""
    return "" if split == "train" else f"{split}/"


def one_robot(chosen: EpisodeSet) -> EpisodeSet:
    """Without a mix's padding, for which LeRobot has no masks."""
    if not chosen.padded:
        return chosen
    robots, sources = chosen.by_source(), np.unique(chosen.sources).tolist()
    if unlike := [name for name, owns in chosen.padded.items() if len({owns[source] for source in sources}) > 1]:
        test = f'first({SOURCE}) == "{next(iter(robots))}"'
        raise DataError(
            f"The sources {listing(robots)} differ in {listing(unlike)}. LeRobot has no masks, and one scaling for "
            "all episodes, so it would train on the padding as data.",
            f"Export one source at a time, as with --where {shell_word(test)}. "
            "Or use --format parquet, which has masks.",
        )
    return replace(next(iter(robots.values())), episodes=chosen.episodes)


class Table:
    """`index` counts its rows from 0. For LeRobot, it has only those that an action follows."""

    def __init__(self, chosen: EpisodeSet, fps: int | None) -> None:
        """Only LeRobot's has an `fps`."""
        episodes = observable(chosen, filter(None, [chosen.state])) if fps else chosen.episodes
        firsts = episodes.starts
        self._step_stops = episodes.step_stops
        stops = self._step_stops if fps else episodes.stops
        kept = stops > firsts
        self.set, self.fps, self.episodes = chosen, fps, episodes.where(kept)
        self.ranges, self._step_stops = Ranges(firsts[kept], (stops - firsts)[kept]), self._step_stops[kept]
        self.lengths, self.stops = self.ranges.counts, self.ranges.ends
        self.starts = self.stops - self.lengths

    def __len__(self) -> int:
        return len(self.ranges)

    def index_of(self, episodes: range) -> Array:
        return np.arange(self.starts[episodes.start], self.stops[episodes.stop - 1])

    def rows(self, index: Array) -> Array:
        """The store's."""
        return self.ranges.locate(index)[1]

    def groups(self, row_size: float, size: float, within: range | None = None) -> list[range]:
        """Consecutive episodes, so that each group has about that size."""
        within = within or range(len(self.episodes))
        before = (self.starts[within.start : within.stop] - self.starts[within.start]) * row_size
        return [within[start:stop] for start, stop in spans(np.diff(before // size) != 0)]

    def lacks(self, field: Field, index: Array) -> Array:
        """Where a field has no value, as the action of a last state."""
        episodes, rows = self.ranges.locate(index)
        return np.asarray((rows >= self._step_stops[episodes]) & field.with_action)

    def _computed(self, name: str, index: Array, episodes: Array, rows: Array) -> Array:
        steps = index - self.starts[episodes]
        if name in (DONE, TRUNCATED):
            is_last = rows == self._step_stops[episodes] - 1
            return np.asarray(is_last if name == DONE else is_last & ~self.episodes.terminal[episodes])
        computed: dict[str, Array] = {
            "index": index,
            "episode_index": episodes if self.fps else self.episodes.ids[episodes],
            "frame_index": steps,
            "timestamp": steps / (self.fps or 1),
            "task_index": np.zeros_like(index),
        }
        return computed[name]

    def values(self, field: Field, index: Array) -> Array:
        """[*index.shape, *field.shape] of a field of numbers or text."""
        episodes, rows = self.ranges.locate(index)
        if not field.stream:
            return self._computed(field.name, index, episodes, rows).astype(field.dtype)
        column = self.set.columns[field.stream]
        rows = self.episodes.action_rows(episodes, rows, "from") if field.with_action else rows
        values = column.take(rows).reshape((*index.shape, *field.shape))
        if field.dtype not in ("string", "language"):
            return values.astype(field.dtype, copy=False)
        codes = np.where((values >= 0) & (values < len(column.texts)), values, -1).astype(np.int64)
        return self._texts[field.stream].take(codes)

    @cached_property
    def _texts(self) -> dict[str, Array]:
        """A number that stands for no text gets the last."""
        return {name: np.array([*column.texts, ""], object) for name, column in self.set.columns.items()}

    def language(self, field: Field, episode: int) -> list[Json]:
        """An episode's subtasks as LeRobot lists them: each with the time at which it begins."""
        texts = self.values(field, self.index_of(range(episode, episode + 1)))
        steps = np.flatnonzero(texts != np.append(np.array([""], object), texts[:-1]))
        times = (steps / (self.fps or 1)).astype(np.float32).tolist()
        return [
            {
                "role": "assistant",
                "content": text,
                "style": SUBTASK,
                "timestamp": time,
                "camera": None,
                "tool_calls": None,
            }
            for text, time in zip(texts[steps], times, strict=True)
        ]
