"""What is measured on a dataset's training split: the statistics of its columns, and the scaling made from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.disk.manifest import ScaledSpec
from rl_prep.recipes.base import Recipe, Samples, Split
from rl_prep.recipes.goals import Goals
from rl_prep.sets.scaling import Scale, Scaling
from rl_prep.sets.statistics import Statistics, measure

_BOUNDS = {"minmax": ("min", "max"), "quantile": ("q01", "q99")}  # what goes to -1 and to 1
LEAST_RANGE = 1e-4


def center_and_spread(method: str, figures: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """Also which dimensions vary so little that they are only centred."""
    if method == "standard":
        center, spread, flat = figures["mean"], figures["std"], figures["std"] < LEAST_RANGE
    else:
        low, high = (figures[name] for name in _BOUNDS[method])
        center, spread, flat = (low + high) / 2, (high - low) / 2, high - low < LEAST_RANGE
    return np.asarray(center), np.where(flat, 1.0, spread), np.asarray(flat)


@dataclass(frozen=True)
class Fitted:
    """A scaling, and the manifest's account of it."""

    scaling: Scaling
    specs: dict[str, ScaledSpec]


@dataclass(frozen=True)
class Measures:
    """It holds its own episodes, so a dataset that is narrowed later keeps its figures. All are made on first use."""

    recipe: Recipe
    train: Split  # not scaled
    saved: Fitted | None = None

    def with_recipe(self, recipe: Recipe, pool: dict[str, Array]) -> "Measures":
        train = replace(self.train, saved={}, counts=None, pool=pool)
        return Measures(recipe, train, self.saved if recipe == self.recipe else None)

    @cached_property
    def _samples(self) -> Samples:
        return self.recipe.samples(self.train)

    def _measure(self, column: str) -> Statistics:
        shape = self.train.set.columns[column].shape
        return measure(partial(self._samples.unscaled_values, column), shape, self.train.seed)

    @cached_property
    def fitted(self) -> Fitted | None:
        if self.saved or not self.recipe.scale:
            return self.saved
        fits = {column: self._fit(column, *how) for column, how in _scaled_columns(self.recipe, self.train.set).items()}
        scales = {column: scale for column, (scale, _) in fits.items()}
        return Fitted(Scaling(scales), {column: spec for column, (_, spec) in fits.items()})

    @property
    def scaling(self) -> Scaling | None:
        return self.fitted.scaling if self.fitted else None

    @cached_property
    def scales(self) -> dict[str, tuple[Array, Array]]:
        return {column: scale.arrays() for column, scale in self.scaling.columns.items()} if self.scaling else {}

    @np.errstate(over="ignore", invalid="ignore")
    def _fit(self, column: str, method: str, aliases: list[str]) -> tuple[Scale, ScaledSpec]:
        found = self._measure(column)
        center, spread, flat = center_and_spread(method, found.figures)
        extremes = [((found.figures[end] - center) / spread).astype(np.float32) for end in ("min", "max")]
        if not np.isfinite([*extremes, *found.figures.values()]).all():
            raise DataError(
                f"The column {column!r} has values too large to scale. Look at them with `rl-prep inspect`."
            )
        figures = {name: values.tolist() for name, values in found.figures.items()}
        scale = Scale(
            method=method, center=center.tolist(), spread=spread.tolist(), aliases=aliases, statistics=figures
        )
        return scale, ScaledSpec(
            method=method,
            rows=found.rows,
            sampled_rows=found.quantile_rows if found.quantile_rows < found.rows else None,
            only_centred=np.flatnonzero(flat).tolist(),
            not_finite=found.not_finite,
        )

    def statistics(self) -> dict[str, dict[str, Array]]:
        """Those of every column of numbers, under its name and its roles."""
        chosen, scaled = self.train.set, self.scaling.columns if self.scaling else {}
        found = {
            name: {key: np.array(values, np.float64) for key, values in scaled[name].statistics.items()}
            if name in scaled
            else self._measure(name).figures
            for name, column in chosen.columns.items()
            if not column.texts
        }
        return {role: found[name] for role, name in _roles(chosen).items() if name in found} | found

    def warnings(self, samples: Samples) -> list[str]:
        said = []
        for name, spec in (self.fitted.specs if self.fitted else {}).items():
            if name not in samples.batch_columns:
                said.append(f"--scale changes nothing for {name!r}, which is not in the batch. Add --obs or --keep.")
            if spec.only_centred:
                labels = self.train.set.columns[name].dimensions
                dimensions = listing(labels[at] if at < len(labels) else at for at in spec.only_centred)
                said.append(
                    f"Only centred, because they vary by under {LEAST_RANGE:g}: {name!r}, dimension {dimensions}."
                )
            if spec.not_finite:
                values = count(spec.not_finite, "NaN or infinite value")
                said.append(f"The column {name!r} has {values}, which its statistics leave out and the batches keep.")
        return said


def _roles(chosen: EpisodeSet) -> dict[str, str]:
    """The columns of `action`, `reward` and `state`, where there are such."""
    roles = {role: chosen.find(role, "--scale") for role in ("action", "reward") if role in chosen.roles}
    numbers = [name for name, column in chosen.columns.items() if not column.texts]
    state = "state" if "state" in numbers and chosen.named_state is None else chosen.state
    return roles | ({"state": state} if state else {})


def _scaled_columns(recipe: Recipe, chosen: EpisodeSet) -> dict[str, tuple[str, list[str]]]:
    """Each column's method, and its other names."""
    roles, found = _roles(chosen), dict[str, tuple[str, list[str]]]()
    for name, method in recipe.scale_methods.items():
        role = roles.get(name) or (None if name in chosen.streams else roles.get(name.removesuffix("s")))
        column = role or chosen.find(name, "--scale", cameras=True)
        _check_scalable(recipe, chosen, column)
        first, aliases = found.setdefault(column, (method, [role for role in roles if roles[role] == column != role]))
        if first != method:
            raise OptionError(f"--scale gives the column {column!r} both {first} and {method}. Choose one.")
        if name not in (column, *aliases):
            aliases.append(name)
    return found


def _check_scalable(recipe: Recipe, chosen: EpisodeSet, name: str) -> None:
    if name in chosen.cameras:
        raise OptionError(f"--scale takes a column, but {name!r} is a camera. Frames are scaled by --normalize.")
    if chosen.columns[name].texts:
        problem = "holds text"
    elif name == chosen.roles.get("action") and chosen.columns[name].dtype.kind != "f":
        problem = "holds integer actions, which are choices and not amounts"
    elif name == chosen.roles.get("terminal"):
        problem = "marks the terminal steps"
    elif name == chosen.roles.get("reward") and isinstance(recipe, Goals):
        problem = "holds the recorded rewards, and goals compute their own"
    else:
        return
    raise OptionError(f"The column {name!r} cannot be scaled, because it {problem}. Leave it out of --scale.")
