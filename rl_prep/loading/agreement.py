"""How the ranks come to have the same episodes of a store that grows.

They go through the process group's key-value store, and not through a collective, so no rank waits for the others
to open their loaders. Each rank's n-th loader of one kind is taken to be the same.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from rl_prep.core.errors import OptionError
from rl_prep.disk.journal import JOURNAL
from rl_prep.disk.manifest import RECORDING, WORK, StoreManifest, digest
from rl_prep.jobs.job import is_recorded_elsewhere
from rl_prep.loading.source import Source

_loaders: Counter[str] = Counter()


def _shared_store() -> Any:
    """None without a process group, and before torch 2.8, which keeps it private."""
    group = torch.distributed.group.WORLD if torch.distributed.is_available() else None
    return group.get_group_store() if group is not None and hasattr(group, "get_group_store") else None


def _refuse_race(source: Source, rank: int) -> None:
    if rank and isinstance(path := source.whole.store.folder.path, Path) and is_recorded_elsewhere(path):
        raise OptionError(
            f"Another process records into {path}, so the ranks could see different episodes. Initialize "
            "torch.distributed first, with torch 2.8 or newer. Or refresh on rank 0 alone, and give its "
            "state_dict() to the others' load_state_dict()."
        )


def _at(source: Source, states: list[str]) -> Source:
    if (found := source.at(states)) is None:
        raise OptionError(
            f"Another rank has episodes that {source.whole.store.folder.path} lacks. Give all ranks one shared folder."
        )
    return found


class Agreement:
    """One loader's, on one of several ranks."""

    def __init__(self) -> None:
        self._name, self._refreshes = "", 0
        self.is_settled = False  # whether the ranks are known to have the same

    def _key(self, source: Source, turn: object) -> str:
        if not self._name:
            kind = digest([source.made.folder.path.name, source.made.recipe.name, source.split])
            _loaders[kind] += 1
            self._name = f"rl-prep/{kind}/{_loaders[kind]}"
        return f"{self._name}/{turn}"

    def opened(self, source: Source, rank: int) -> Source:
        """As the first rank to ask has it. A dataset has fixed episodes, so only a recorded store needs this."""
        manifest, path = source.made.folder.manifest, source.made.folder.path
        if self.is_settled or not (
            isinstance(manifest, StoreManifest) and not manifest.parents and isinstance(path, Path)
        ):
            return source
        if (store := _shared_store()) is None:
            _refuse_race(source, rank)
            return source
        if (path / JOURNAL).exists() or (path / WORK / RECORDING).exists():  # perhaps only since this rank opened it
            source = _at(
                source, json.loads(store.compare_set(self._key(source, "opened"), "", json.dumps(source.states)))
            )
        self.is_settled = True
        return source

    def refreshed(self, source: Source, rank: int) -> Source:
        """As rank 0 finds it, for which the others wait."""
        if (store := _shared_store()) is None:
            _refuse_race(source, rank)
            return source.refreshed()
        self._refreshes += 1
        key = self._key(source, self._refreshes)
        if rank:
            return _at(source, json.loads(store.get(key)))
        store.set(key, json.dumps((source := source.refreshed()).states))
        return source
