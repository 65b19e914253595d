"""Stores of many small episodes. A property test draws some of them, which spares it a fetch for each example."""

import random
import tempfile
from functools import cache
from pathlib import Path

from episodes import Episode
from hypothesis import strategies as st
from writers import save_table, step_rows, write_crafter, write_npz

from rl_prep import EpisodeDataset, fetch

_folder, _random = tempfile.TemporaryDirectory(prefix="rl-prep-varied-"), random.Random(0)
_ALL = [
    Episode(0, [0.0, 1.0, 0.0], True),
    *(
        Episode(id, _random.choices([0.0, 0.0, 1.0, 2.5, -1.0], k=1 + id % 9), _random.random() < 0.5)
        for id in range(1, 37)
    ),
]
LONG = Episode(37, [0.0] * 24, False)

EPISODES = st.sets(st.integers(1, len(_ALL) - 1), max_size=4).map(
    lambda at: [_ALL[place] for place in [0, *sorted(at)]]
)
LACKS = st.sampled_from([None, "first", "last"])


def stored(folder, episodes, lacks=None):
    """`lacks` says which state the source did not record: "first", "last" or None."""
    alignment = "into" if lacks == "first" else "from"
    rows = step_rows(episodes, alignment)
    source = save_table(folder / "t.parquet", rows) if lacks else write_npz(folder / "source", episodes)
    return fetch(source, folder / "store", alignment=alignment)


@cache
def _store(lacks, into):
    folder, episodes = Path(tempfile.mkdtemp(dir=_folder.name)), [*_ALL, LONG]
    if into and not lacks:
        return fetch(write_crafter(folder / "source", episodes), folder / "store")
    return stored(folder, episodes, lacks)


def dataset_of(episodes, lacks, recipe, into=False, **options):
    ids = [episode.id for episode in episodes]
    return EpisodeDataset(_store(lacks, into and not lacks), recipe, episodes=ids, **{"dtype": "uint8", **options})


def batch_of(episodes, lacks, recipe, into=False, **options):
    """All samples of the drawn episodes. With `into`, whole episodes keep their actions on the following rows."""
    return dataset_of(episodes, lacks, recipe, into, **options)[:]
