"""Choosing episodes by their ids and by tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError
from rl_prep.core.ids import Ids, among, parse_optional_ids
from rl_prep.core.messages import count
from rl_prep.core.options import Options, option
from rl_prep.core.progress import note
from rl_prep.core.where import EpisodeTest


@dataclass(frozen=True, kw_only=True)
class Choice(Options):
    episodes: Ids | None = option(None, "The ids to keep, such as 0-9,20.", parse=parse_optional_ids, metavar="IDS")
    exclude: Ids | None = option(None, "The ids to leave out, such as 5,11.", parse=parse_optional_ids, metavar="IDS")
    where: Sequence[str] = option((), "A test that episodes must pass, such as 'return > 0'.", metavar="TEST")

    def _steps(self, chosen: EpisodeSet, known: Array) -> Iterator[tuple[str, Array]]:
        def named(ids: Ids, flag: str) -> Array:
            return np.isin(chosen.episodes.ids, known[among(known, str(ids), flag)] if ids else [])

        if self.episodes is not None:
            yield "--episodes", named(self.episodes, "--episodes")
        if self.exclude:
            yield "--exclude", ~named(self.exclude, "--exclude")
        for test in self.where:
            yield f"--where {test!r}", EpisodeTest(chosen, test, "--where").holds()

    def passed(self, chosen: EpisodeSet, known: Array) -> Array:
        """Whether each episode is chosen."""
        return np.asarray(np.all([np.ones(len(chosen.episodes), bool), *dict(self._steps(chosen, known)).values()], 0))

    def kept(self, chosen: EpisodeSet, known: Array) -> Array | None:
        """The ids that are left, or None where nothing was asked. An id must be among the `known` ones."""
        left, removed = np.ones(len(chosen.episodes), bool), []
        for label, passed in self._steps(chosen, known):
            removed.append(f"{label} removed {np.count_nonzero(left & ~passed):,}")
            left &= passed
        if not removed:
            return None
        if not left.any():
            raise OptionError(f"No episode is left of {len(left):,}: {', '.join(removed)}. Loosen the choice.")
        note(f"Keeping {np.count_nonzero(left):,} of {count(len(left), 'episode')}: {', '.join(removed)}.")
        return chosen.episodes.ids[left]
