"""Episodes that were recorded once and are present twice."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.messages import listing
from rl_prep.report.findings import finding
from rl_prep.report.scan import Scanned
from rl_prep.sets.dataset import Dataset

_CODEC_LEVELS = 3  # the mean difference between two encodings of one frame


def _look_alike(one: Array | None, other: Array | None) -> bool:
    return one is None or other is None or bool(np.abs(one - other).mean() <= _CODEC_LEVELS)


def _groups(dataset: Dataset, scanned: list[Scanned]) -> list[list[int]]:
    """Within a source, copies are identical. Another source may have kept the same episode in another way."""
    ids = dataset.set.episodes.ids.tolist()
    origins = dict(dataset.store.origins.table[["id", "source"]].tolist())
    groups: dict[str, list[int]] = defaultdict(list)
    joined: dict[str, str] = {}  # leads from each digest to that of its group
    earlier: dict[str | None, list[tuple[int, Scanned]]] = defaultdict(list)
    for id, episode in zip(ids, scanned, strict=True):
        if episode.digest not in joined:
            alike = (
                joined[other.digest]
                for origin, other in (earlier[episode.likeness] if episode.likeness else ())
                if origin != origins[id]
                and all(
                    _look_alike(view.middle, other.views.get(name, view).middle) for name, view in episode.views.items()
                )
            )
            joined[episode.digest] = next(alike, episode.digest)
            earlier[episode.likeness].append((origins[id], episode))
        groups[joined[episode.digest]].append(id)
    return [group for group in groups.values() if len(group) > 1]


def duplicate_findings(dataset: Dataset, scanned: list[Scanned]) -> Iterator[Json]:
    held_out, groups = set(dataset.val_ids.tolist()), _groups(dataset, scanned)
    for kind, across, text in (
        ("duplicate_across_split", True, "Validation repeats training episodes"),
        ("duplicate", False, "Some episodes are copies of each other"),
    ):
        if found := [group for group in groups if (len({id in held_out for id in group}) > 1) == across]:
            message = f"{text}: {listing(' = '.join(map(str, group[:6])) for group in found)}."
            ids = [id for group in found for id in group]
            yield finding(kind, message, "Keep the first of each, and leave out the others with --exclude.", ids) | {
                "exclude": sorted(id for group in found for id in group[1:])
            }
