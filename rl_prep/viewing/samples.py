"""Samples for the page, as their recipe describes them. This imports torch, so it waits until they are asked for."""

import base64
from functools import cache
from math import isfinite

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.errors import OptionError
from rl_prep.recipes.cards import Card, Sample
from rl_prep.remote.address import Place
from rl_prep.report.drawing import laid_out
from rl_prep.report.scores import score_figures
from rl_prep.report.shown import MadeSamples, Shown, open_samples, parse_spots
from rl_prep.sets.dataset import Dataset
from rl_prep.viewing.episode import png

_SAMPLES, _MOST_VALUES = 8, 64


def _numbers(values: Array) -> list[float | None]:
    return [value if isfinite(value) else None for value in np.ravel(values)[:_MOST_VALUES].astype(np.float64).tolist()]


def _tile(name: str, value: Array, shown: Shown) -> Json:
    if name not in shown.frame_keys:
        return {"name": name, "values": _numbers(value)}
    data = base64.b64encode(png(laid_out(value.transpose(1, 2, 0)))).decode()
    return {"name": name, "picture": f"data:image/png;base64,{data}"}


def _card(card: Card, sample: Sample, side: int, shown: Shown) -> Json:
    """`side` tells the two cards of a pair apart."""
    panels = [
        {"caption": own.caption, "mark": own.mark, "tiles": [_tile(*tile, shown) for tile in own.tiles.items()]}
        for own in card.panels
    ]
    place = {name: str(np.ravel(sample[name])[side]) for name in ("episode", "step")}
    series = {name: list(map(_numbers, values)) for name, values in card.series.items()}
    return {"title": card.title, **place, "panels": panels, "series": series}


def _groups(shown: Shown) -> list[Json]:
    def cards(sample: Sample) -> Json:
        return {"cards": [_card(card, sample, side, shown) for side, card in enumerate(shown.recipe.cards(sample))]}

    return [{"heading": heading, "samples": list(map(cards, own))} for heading, own in shown.groups.items() if own]


class SamplePages:
    def __init__(self, path: Place, dataset: Dataset | None) -> None:
        self._samples, self._dataset = MadeSamples(dataset) if dataset else open_samples(path), dataset
        self._scores = cache(self._score)

    def _score(self, column: str) -> Json:
        if self._dataset is None:
            raise OptionError("Ready-made shards have no scores. View the dataset that they came from.")
        return dict(score_figures(self._dataset, column)["splits"])

    def some(self, split: str, seed: int) -> list[Json]:
        return _groups(self._samples.some(split, _SAMPLES, seed))

    def at(self, spots: str, seed: int) -> list[Json]:
        return _groups(self._samples.at(parse_spots(spots), seed))

    def mistakes(self, split: str, column: str) -> list[Json]:
        """For each target, with the largest gap between label and score first."""
        groups = []
        for target, figures in self._scores(column).get(split, {}).items():
            worst = sorted(figures["mistakes"], key=lambda own: -abs(own["label"] - own["score"]))
            for group in _groups(self._samples.at([(own["episode"], own["step"]) for own in worst], 0)):
                for sample, own in zip(group["samples"], worst, strict=True):
                    sample["note"] = f"label {own['label']:.3g}, score {own['score']:.3g}"
                groups.append(group | {"heading": f"The worst mistakes for {target}"})
        return groups
