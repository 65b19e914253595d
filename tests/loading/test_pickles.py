"""The loaders and samplers that release 0.2 pickled go on where they were.

release_2.pickle was written by running this file as a script, with that release's package on the path (commit
b9c9ed4). Never write it from later code.
"""

import pickle
from itertools import islice
from pathlib import Path

from rl_prep import InfiniteSampler, Loader, WeightedSampler

RECORD = Path(__file__).resolve().with_name("release_2.pickle")
FOLDERS = RECORD.parents[1] / "format_v2"


class Pickler(pickle.Pickler):
    """A dataset holds its folder's whole path, which differs in each checkout."""

    def persistent_id(self, value):
        return value.name if isinstance(value, Path) else None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return FOLDERS / name


def under_way():
    shares = {"sample_by": "source", "shares": {"from": 3, "into": 1}}
    made = [
        Loader(FOLDERS / "compact", 2, rank=1, world_size=2, infinite=True, workers=1),
        Loader(FOLDERS / "compact", 2, workers=1, **shares),
        InfiniteSampler(9, rank=1, world_size=2),
        WeightedSampler(range(9), infinite=True),
    ]
    for each in made:
        list(islice(each, 2))
    return made


def coming(loader_or_sampler):
    return [item if isinstance(item, int) else item["index"].tolist() for item in islice(loader_or_sampler, 5)]


def test_they_go_on_where_they_were():
    with RECORD.open("rb") as file:
        stored = Unpickler(file).load()
    for old, new in zip(stored, under_way(), strict=True):
        assert coming(old) == coming(new) != []


if __name__ == "__main__":
    with RECORD.open("wb") as file:
        Pickler(file).dump(under_way())
