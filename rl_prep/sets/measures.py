"""Measuring a scaling on a dataset's training split, or fitting a given one to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.names import SOURCE
from rl_prep.core.options import SCALE_METHODS
from rl_prep.core.plans import Scaler
from rl_prep.disk.manifest import ScaledSpec
from rl_prep.recipes.base import Recipe
from rl_prep.recipes.chunks import Chunks
from rl_prep.recipes.goals import Goals
from rl_prep.recipes.samples import Samples, Split
from rl_prep.sets.scaling import Scale, Scaling
from rl_prep.sets.statistics import Statistics, measure

LEAST_RANGE = 1e-4
FAR = 20  # a scaled value beyond this swamps the others, which lie around -1 to 1
_BOUNDS = {"minmax": ("min", "max"), "quantile": ("q01", "q99")}  # what goes to -1 and to 1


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

    @property
    def is_given(self) -> bool:
        """Whether the scaling came from a file, and not from these episodes."""
        return bool(self.saved and any(spec.given for spec in self.saved.specs.values()))

    def with_recipe(self, recipe: Recipe, pool: dict[str, Array]) -> "Measures":
        measures = Measures(recipe, replace(self.train, saved={}, counts=None, pool=pool))
        if (recipe, recipe.decisions) == (self.recipe, self.recipe.decisions):
            return replace(measures, saved=self.saved)
        if self.saved and self.is_given and recipe.scale == self.recipe.scale:
            return measures.given(self.saved.scaling)
        return measures

    def given(self, scaling: Scaling) -> "Measures":
        """With another's numbers, for the columns that the recipe scales."""
        scales, specs, chosen = {}, {}, self.train.set
        for column, (_, aliases) in _scaled_columns(self.recipe, chosen).items():
            scale = next(scale for name, scale in scaling.columns.items() if _column_of(name, scale, chosen) == column)
            fits = {}
            for source in self._sources_of(column):
                if problem := self._misfit(column, scale, source):
                    raise OptionError(
                        f"--scaling does not fit {column!r}: {problem}. Give a file that was made for such data."
                    )
                own = scale.by_source[source]
                fits[source] = own, msgspec.structs.replace(_account(own, self._measure(column, source)), given=True)
            aliases = list(
                dict.fromkeys(
                    [
                        *aliases,
                        *(name for name, own in scaling.columns.items() if own is scale and name != column),
                        *scale.aliases,
                    ]
                )
            )
            scales[column], specs[column] = self._together(column, fits, aliases)
        return replace(self, saved=Fitted(Scaling(scales), specs))

    @cached_property
    def _robots(self) -> dict[str, EpisodeSet]:
        return self.train.set.robots()

    def _sources_of(self, column: str) -> list[str]:
        return [source for source, own in self._robots.items() if column in own.columns]

    def _relative(self, column: str, source: str) -> tuple[int, ...] | msgspec.UnsetType:
        if column != self.train.set.roles.get("action"):
            return msgspec.UNSET
        return tuple(self.recipe.pairs(source, self._robots[source])) if isinstance(self.recipe, Chunks) else ()

    def _misfit(self, column: str, whole: Scale, source: str) -> str | None:
        if not (scale := whole.by_source.get(source)):
            theirs = f"the sources {listing(whole.by_source)}" if whole.sources else "all episodes together"
            return f"it has numbers for {theirs}, and this needs some for {source or 'all episodes together'}"
        own, shape, relative = (
            self._robots[source].columns[column],
            scale.arrays()[0].shape,
            self._relative(column, source),
        )
        if shape != own.shape:
            return f"its numbers have the shape {shape_text(shape)}, and the column has {shape_text(own.shape)}"
        if scale.dimensions and own.dimensions and scale.dimensions != own.dimensions:
            return f"it is for {listing(scale.dimensions, 20)}, and the column has {listing(own.dimensions, 20)}"
        if scale.relative is not msgspec.UNSET and scale.relative != (relative or ()):
            theirs, ours = listing(scale.relative, 20), listing(relative or (), 20)
            return f"its relative dimensions are {theirs}, and those of this recipe {ours}"
        return None

    @cached_property
    def _samples(self) -> Samples:
        return self.recipe.samples(self.train)

    def _measure(self, column: str, source: str = "") -> Statistics:
        shape = (self._robots[source] if source else self.train.set).columns[column].shape
        return measure(partial(self._samples.unscaled_values, column, source), shape, self.train.seed)

    @cached_property
    def fitted(self) -> Fitted | None:
        if self.saved or not self.recipe.scale:
            return self.saved
        scales, specs = {}, {}
        for column, (method, aliases) in _scaled_columns(self.recipe, self.train.set).items():
            fits = {source: self._fit(column, method, source) for source in self._sources_of(column)}
            scales[column], specs[column] = self._together(column, fits, aliases)
        return Fitted(Scaling(scales), specs)

    def _together(
        self, column: str, fits: Mapping[str, tuple[Scale, ScaledSpec]], aliases: list[str]
    ) -> tuple[Scale, ScaledSpec]:
        if not fits:
            raise OptionError(f"No source in the training split has {column!r}. Leave it out of --scale.")
        (scale, spec), chosen = next(iter(fits.values())), self.train.set
        if not chosen.padded:
            return msgspec.structs.replace(scale, aliases=aliases), spec
        numbers = chosen.columns[SOURCE].texts.index
        scales = {source: msgspec.structs.replace(own, number=numbers(source)) for source, (own, _) in fits.items()}
        specs, width = (
            {source: own for source, (_, own) in fits.items()},
            chosen.columns[column].shape[0] if column in chosen.padded else msgspec.UNSET,
        )
        spec = ScaledSpec(
            method=spec.method, rows=sum(own.rows for own in specs.values()), given=spec.given, sources=specs
        )
        return Scale(method=scale.method, aliases=aliases, sources=scales, width=width), spec

    @property
    def scaling(self) -> Scaling | None:
        return self.fitted.scaling if self.fitted else None

    @cached_property
    def scales(self) -> dict[str, Scaler]:
        columns = self.scaling.columns if self.scaling else {}
        return {column: _scaler(scale, self.train.set, column) for column, scale in columns.items()}

    def check_covers(self, chosen: EpisodeSet) -> None:
        """Refuse episodes of a source that was not measured."""
        if not (chosen.padded and self.scaling):
            return
        for source, own in chosen.by_source().items():
            for column, scale in self.scaling.columns.items():
                if column in own.columns and source not in scale.by_source:
                    raise OptionError(
                        f"No episode of the source {source!r} was in the training split, so it has no scaling. "
                        "Build again, with some of its episodes in training, or without it."
                    )

    @np.errstate(over="ignore", invalid="ignore")
    def _fit(self, column: str, method: str, source: str) -> tuple[Scale, ScaledSpec]:
        found = self._measure(column, source)
        center, spread, flat = center_and_spread(method, found.figures)
        extremes = [((found.figures[end] - center) / spread).astype(np.float32) for end in ("min", "max")]
        if not np.isfinite([*extremes, *found.figures.values()]).all():
            raise DataError(
                f"The column {column!r} has values too large to scale. Look at them with `rl-prep inspect`."
            )
        scale = Scale(
            method=method,
            center=center.tolist(),
            spread=spread.tolist(),
            statistics={name: values.tolist() for name, values in found.figures.items()},
            dimensions=self._robots[source].columns[column].dimensions or msgspec.UNSET,
            relative=self._relative(column, source),
        )
        only_centred = np.flatnonzero(flat).tolist()
        return scale, msgspec.structs.replace(_account(scale, found), only_centred=only_centred)

    def statistics(self) -> dict[str, dict[str, Array]]:
        """Those of every column of numbers, under its name and its roles."""
        chosen, scaled = self.train.set, self.scaling.columns if self.scaling else {}
        found = {
            name: {key: np.array(values, np.float64) for key, values in scaled[name].statistics.items()}
            if name in scaled and not (self.is_given or chosen.padded)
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
            for source, own in (spec.sources or {"": spec}).items():
                said += self._remarks(name, source, own)
        return said

    def _remarks(self, name: str, source: str, spec: ScaledSpec) -> list[str]:
        said, what = [], f"{name!r} of {source}" if source else repr(name)
        labels = dict(enumerate(self._robots[source].columns[name].dimensions if source in self._robots else ()))
        if spec.far:
            far = listing(f"dimension {labels.get(int(at), at)} reaches {value:g}" for at, value in spec.far.items())
            remedy = f"For a dimension that seldom moves, --scale {name}=minmax stays within -1 to 1"
            remedy = "Check that --scaling was made on data like this" if spec.given else remedy
            said.append(f"Scaled by {spec.method}, {what} has very large values: {far}. {remedy}.")
        if spec.only_centred:
            dimensions = listing(labels.get(at, at) for at in spec.only_centred)
            said.append(f"Only centred, because they vary by under {LEAST_RANGE:g}: {what}, dimension {dimensions}.")
        if spec.not_finite:
            values = count(spec.not_finite, "NaN or infinite value")
            said.append(f"The column {what} has {values}, which its statistics leave out and the batches keep.")
        return said


def _scaler(scale: Scale, chosen: EpisodeSet, column: str) -> Scaler:
    if not scale.sources:
        arrays = scale.arrays()
        return lambda rows: arrays
    sources, shape = chosen.columns[SOURCE], chosen.columns[column].shape
    centers, spreads = np.zeros((len(sources.texts), *shape)), np.ones((len(sources.texts), *shape))
    for source, own in scale.by_source.items():
        part: tuple[int | slice, ...] = (sources.texts.index(source), *map(slice, own.arrays()[0].shape))
        centers[part], spreads[part] = own.arrays()

    def by_source(rows: Array) -> tuple[Array, Array]:
        """The rows along the last axis are of one episode. A recorded goal lies a whole store further on."""
        real = np.maximum(rows.max(-1, keepdims=True) if rows.ndim > 1 else rows, 0)
        numbers = sources.take(real % chosen.rows)
        return centers.take(numbers, 0), spreads.take(numbers, 0)

    return by_source


@np.errstate(over="ignore")
def _account(scale: Scale, found: Statistics) -> ScaledSpec:
    center, spread = scale.arrays()
    low, high = (((found.figures[end] - center) / spread).reshape(-1) for end in ("min", "max"))
    largest = np.where(-low > high, low, high)
    worst = [at for at in np.argsort(-np.abs(largest), kind="stable")[:8] if abs(largest[at]) > FAR]
    return ScaledSpec(
        method=scale.method,
        rows=found.rows,
        sampled_rows=found.quantile_rows if found.quantile_rows < found.rows else None,
        not_finite=found.not_finite,
        far={str(at): float(f"{largest[at]:.3g}") for at in worst},
    )


def _column_of(name: str, scale: Scale, chosen: EpisodeSet) -> str | None:
    """The column that an entry of a scaling file is for: the one with its role, or else with its name."""
    roles = _roles(chosen)
    by_role = [
        roles[own] for own in (*scale.aliases, name) if own in roles and (own != "state" or name not in chosen.columns)
    ]
    return by_role[0] if by_role else name if name in chosen.columns else None


def scaled_as(recipe: Recipe, scaling: Scaling, chosen: EpisodeSet) -> Recipe:
    """The recipe, scaling the columns of a file by its methods."""
    methods = {}
    for name, scale in scaling.columns.items():
        column = _column_of(name, scale, chosen)
        if column is None or column in methods:
            raise OptionError(
                f"--scaling has numbers for {name!r}, and the store has no column for them. Give a file that was made "
                f"for such data. The columns are: {listing(chosen.columns, 100)}."
            )
        methods[column] = scale.method
    if not methods or not set(methods.values()) <= set(SCALE_METHODS):
        raise OptionError(f"--scaling needs a file with a column, and with methods among {listing(SCALE_METHODS)}.")
    for column, (method, _) in _scaled_columns(recipe, chosen).items():
        if methods.get(column) != method:
            raise OptionError(
                f"--scale asks for {method} on {column!r}, which --scaling does not have. Leave out --scale."
            )
    return replace(recipe, scale=methods)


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
