"""A line for each episode."""

from math import isfinite, prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.facts import reduced, returns
from rl_prep.core.names import SOURCE, SOURCE_EPISODE
from rl_prep.sets.dataset import Dataset


def _firsts(chosen: EpisodeSet, *names: str) -> list[Any]:
    """Each episode's first value in one of these columns, as text where it stands for one."""
    columns = [chosen.columns[name] for name in names if name in chosen.columns]
    if not (scalars := [column for column in columns if prod(column.shape) == 1]):
        return [None] * len(chosen.episodes)
    column = max(scalars, key=lambda column: bool(column.texts))
    texts = dict(enumerate(column.texts))
    return [texts.get(value, value) for value in reduced(chosen.episodes, column, "first").tolist()]


def _for_json(value: Any) -> Any:
    return None if isinstance(value, float) and not isfinite(value) else value


def episode_facts(dataset: Dataset) -> dict[str, list[Any]]:
    chosen, episodes = dataset.set, dataset.set.episodes
    with np.errstate(invalid="ignore", over="ignore"):
        totals = returns(chosen)
    table = {
        "id": episodes.ids.tolist(),
        "length": episodes.lengths.tolist(),
        "return": [None] * len(episodes) if totals is None else totals.tolist(),
        "end": np.where(episodes.terminal, "terminal", "timeout").tolist(),
        "task": _firsts(chosen, "task_index", "task"),
        "split": np.where(np.isin(episodes.ids, dataset.val_ids), "val", "train").tolist(),
    }
    if SOURCE_EPISODE in chosen.columns:
        table |= {name: _firsts(chosen, name) for name in (SOURCE, SOURCE_EPISODE) if name in chosen.columns}
    return {name: list(map(_for_json, values)) for name, values in table.items()}


def episode_table(dataset: Dataset) -> list[Json]:
    table = episode_facts(dataset)
    return [dict(zip(table, line, strict=True)) for line in zip(*table.values(), strict=True)]
