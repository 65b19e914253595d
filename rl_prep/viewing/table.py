"""The table of episodes. It is filtered and sorted here, so that the page only ever holds one screen of it."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.errors import OptionError
from rl_prep.core.where import EpisodeTest
from rl_prep.report.episode_table import episode_facts
from rl_prep.sets.dataset import Dataset

PAGE_ROWS = 50
_CHOICES = ("source", "split", "end")
_RANGES = {"least": np.greater_equal, "most": np.less_equal}

Query = Mapping[str, Sequence[str]]
Labels = Mapping[str, Mapping[int, Sequence[str]]]  # for `findings` and `marks`, the words of each episode's id


def _number(text: str, name: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise OptionError(f"The {name} must be a number, not {text!r}.") from None


class EpisodeTable:
    def __init__(self, dataset: Dataset) -> None:
        self._set, self.facts = dataset.set, episode_facts(dataset)
        self.ids = dataset.set.episodes.ids
        self._places = {id: place for place, id in enumerate(self.facts["id"])}
        self._passing = lru_cache(32)(lambda test: EpisodeTest(self._set, test, "--where").holds())
        self._sizes, self._texts = cache(self._as_sizes), cache(self._as_texts)

    @property
    def columns(self) -> list[str]:
        """Those that say something."""
        return [name for name, values in self.facts.items() if any(value is not None for value in values)]

    @property
    def choices(self) -> dict[str, list[str]]:
        return {name: self._texts(name)[0].tolist() for name in _CHOICES if name in self.facts}

    def place(self, id: int) -> int:
        if id not in self._places:
            raise OptionError(f"There is no episode {id} here.")
        return self._places[id]

    def _as_texts(self, name: str) -> tuple[Array, Array]:
        """The different texts in order, and each episode's place among them."""
        texts = np.array(["" if value is None else str(value) for value in self.facts[name]], object)
        return np.unique(texts, return_inverse=True)

    def _as_sizes(self, name: str) -> Array:
        """What a column sorts by, with NaN for no value."""
        if any(isinstance(value, str) for value in self.facts[name]):
            return self._texts(name)[1]
        return self.ids if name == "id" else np.array(self.facts[name], np.float64)

    def _passed(self, key: str, text: str, labels: Labels) -> Array | bool:
        bound, _, name = key.partition("-")
        if key == "where":
            return np.asarray(self._passing(text))
        if bound in _RANGES and name in self.facts:
            return np.asarray(_RANGES[bound](self._sizes(name), _number(text, name)))
        if key in labels:
            having = [id for id, words in labels[key].items() if text in ("any", "none", *words)]
            return np.isin(self.ids, having, invert=text == "none")
        if key in ("task", *_CHOICES) and key in self.facts:
            texts, places = self._texts(key)
            fits = [text.casefold() in own.casefold() if key == "task" else text == own for own in texts]
            return np.array(fits)[places]
        return True

    def order(self, query: Query, labels: Labels) -> Array:
        """The places of the episodes that pass every filter. `sort=-length` puts the longest first."""
        kept = np.ones(len(self.ids), bool)
        for key, texts in query.items():
            for text in filter(None, texts):
                kept &= self._passed(key, text, labels)
        sort = next(iter(query.get("sort", ())), "id")
        if (name := sort.removeprefix("-")) in labels:
            sizes = np.array([len(labels[name].get(id, ())) for id in self.facts["id"]])
        else:
            sizes = self._sizes(name if name in self.facts else "id")
        places = np.flatnonzero(kept)
        return places[np.argsort(sizes[places] * (-1 if sort.startswith("-") else 1), kind="stable")]

    def row(self, place: int, labels: Labels) -> Json:
        """Ids go as text, since JavaScript's numbers hold only 53 bits."""
        row: dict[str, Any] = {name: values[place] for name, values in self.facts.items()}
        return row | {name: words.get(row["id"], ()) for name, words in labels.items()} | {"id": str(row["id"])}
