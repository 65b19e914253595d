"""A store together with a recipe and a split: what a dataset folder, or compact shards, stand for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from rl_prep.core.arrays import Array, Sizes
from rl_prep.core.counts import SplitCounts
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.ids import Ids, among, ids_text
from rl_prep.core.messages import count, listing
from rl_prep.core.options import FITS, StrPath, as_path, choice
from rl_prep.core.progress import note, warn
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import (
    BatchSpec,
    CompactManifest,
    DatasetManifest,
    ExportManifest,
    Later,
    SamplesSpec,
    StoreManifest,
    array_digest,
    digest,
)
from rl_prep.disk.workspace import Workspace
from rl_prep.recipes.base import Recipe
from rl_prep.recipes.registry import RECIPES
from rl_prep.recipes.samples import Samples, Split
from rl_prep.recipes.windows import Windows
from rl_prep.remote.address import Address
from rl_prep.sets.choice import Choice
from rl_prep.sets.measures import Fitted, Measures, scaled_as
from rl_prep.sets.scaling import SCALING_FILE, Scaling, saved_scaling
from rl_prep.sets.split import KEPT_FILE, VAL_FILE, Holdout, held_out, with_other_pieces
from rl_prep.sets.store import Store, open_store


def split_of(chosen: EpisodeSet, val_ids: Array, split: str) -> EpisodeSet:
    if split == "train" and not len(val_ids):
        return chosen
    return chosen.where(np.isin(chosen.episodes.ids, val_ids) == (split == "val"))


def _within(fixed: Mapping[str, Array], episodes: Episodes) -> Mapping[str, Array]:
    """Those of the fixed samples that are in the episodes."""
    if not fixed:
        return fixed
    inside = episodes.has_row(fixed["rows"])
    return {name: array[inside] for name, array in fixed.items()}


def _packed(fixed: dict[str, Array], episodes: Episodes) -> dict[str, Array]:
    """With the rows counted through these episodes alone."""
    if not fixed:
        return fixed
    gaps = episodes.stops - np.cumsum(episodes.lengths)
    return fixed | {"rows": fixed["rows"] - gaps[episodes.holding(fixed["rows"])]}


def check_finite(chosen: EpisodeSet, names: Iterable[str], verb: str, otherwise: str) -> None:
    """Refuse NaN and infinity in these streams. `derive` has checked its own columns."""
    episodes, found = chosen.episodes, dict[str, Array]()
    for name in (name for name in names if name in chosen.columns):
        if (column := chosen.columns[name]).dtype.kind == "f" and not (column.derived and column.shape):
            chunks = ((rows, np.isfinite(values)) for rows, values in column_chunks(chosen, name))
            if bad := [rows[~finite.all(1)] for rows, finite in chunks if not finite.all()]:
                found[name] = np.concatenate(bad)
    if found:
        places = listing(f"{name!r}, first at {episodes.place(int(rows[0]))}" for name, rows in found.items())
        ids = np.unique(episodes.ids[episodes.holding(np.concatenate(list(found.values())))])
        remedy = f"{verb} without those episodes, by adding --exclude {ids_text(ids)}"
        if len(ids) == len(episodes):
            remedy = f"Every episode has some, so repair the source, or {otherwise}."
        raise DataError(f"NaN or infinite values would reach the batches: {places}.", remedy)


@dataclass(frozen=True)
class Dataset:
    folder: Folder  # the one that was opened
    store: Store
    set: EpisodeSet  # the store's, as this dataset reads it
    recipe: Recipe
    measures: Measures  # `with_split` renews its episodes; narrowing `set` afterwards leaves them
    val_ids: Array
    val: float = 0.0
    seed: int = 0
    saved: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    counts: Mapping[str, SplitCounts] = field(default_factory=dict)
    pool: Mapping[str, Array] = field(default_factory=dict)
    is_narrowed: bool = False  # whether `set` holds a choice of the store's episodes
    later: Later | None = None  # None where an earlier release did not save its choice

    @property
    def paths(self) -> list[Path]:
        """Every folder on this machine that it reads."""
        return [self.folder.path, *self.store.paths] if isinstance(self.folder.path, Path) else []

    @property
    def splits(self) -> list[str]:
        return ["train", "val"] if len(self.val_ids) else ["train"]

    @property
    def fingerprint(self) -> str:
        pool = {name: array_digest(array) for name, array in self.pool.items()}
        recipe = [self.recipe.name, self.recipe.changed()]
        scaled_by = [array_digest(self.measures.train.set.episodes.ids)] if self.recipe.scale else []
        scaled_by = [digest(self.measures.scaling)] if self.measures.is_given else scaled_by
        kept = [{"kept": array_digest(self.set.episodes.ids)}] if self.is_narrowed else []
        return digest(
            [self.store.spec.fingerprint, *recipe, array_digest(self.val_ids), self.seed, pool, *scaled_by, *kept]
        )

    @property
    def format_version(self) -> int:
        own = 3 if self.measures.is_given else 1 + self.is_narrowed
        return max(self.store.folder.manifest.format_version, self.recipe.format_version, own)

    @property
    def batches(self) -> BatchSpec:
        """The loader's defaults: what compact shards were told, else what the recipe's readers expect."""
        made, manifest = self.store.batches, self.store.folder.manifest
        was_told = isinstance(manifest, CompactManifest) and manifest.options.get("normalize")
        wanted = self.recipe.decisions.get("normalize")
        return msgspec.structs.replace(made, normalize=wanted) if wanted and not was_told else made

    def with_recipe(self, recipe: Recipe) -> "Dataset":
        if not isinstance(recipe, Recipe):
            known = listing(f"{kind.__name__}()" for kind in RECIPES.values())
            raise OptionError(f"A recipe is one of {known}, not {recipe!r}.")
        recipe = recipe.decided_on(self.set)
        pool = self.pool if recipe.name == self.recipe.name else {}
        if recipe.pool_path:
            from rl_prep.sources.goal_pools import read_goal_pool

            pool = read_goal_pool(as_path("goal_pool", recipe.pool_path))
        elif recipe.pool_table is not None:
            from rl_prep.sources.files.tables import number_columns

            pool = number_columns(recipe.pool_table, recipe.pool_columns)
        measures = self.measures.with_recipe(recipe, dict(pool))
        return replace(self, recipe=recipe, measures=measures, saved={}, counts={}, pool=pool)

    def on_every_row(self) -> "Dataset":
        """With one sample for each row, scaled as before. Labels are made again, since only some may be saved."""
        return replace(self.without_labels(), recipe=self.recipe.on_every_row())

    def without_labels(self) -> "Dataset":
        return replace(self, saved={split: fixed for split, fixed in self.saved.items() if "labels" not in fixed})

    def of_episodes(self, chosen: Array) -> "Dataset":
        episodes = self.set.where(chosen)
        saved = {name: _within(fixed, episodes.episodes) for name, fixed in self.saved.items()}
        return replace(self, set=episodes, saved=saved, is_narrowed=True)

    def narrowed(self, chosen: Choice, split: str | None = None) -> "Dataset":
        """With only the chosen episodes of one split, or of all."""
        if (kept := chosen.kept(self.split(split).set if split else self.set, self.store.set.episodes.ids)) is None:
            return self
        later = self.later and msgspec.structs.replace(self.later, choices=[*self.later.choices, chosen.changed()])
        return replace(self.of_episodes(np.isin(self.set.episodes.ids, kept)), later=later)

    def with_split(self, val: float | None, seed: int, val_episodes: Ids | None = None) -> "Dataset":
        """With neither `val` nor `val_episodes`, the folder's own split stands."""
        ids = self.set.episodes.ids
        if val is not None:
            val_ids = held_out(self.store.origins.of(ids), val, seed) if val else ids[:0]
        else:
            val_ids = np.intersect1d(self.val_ids if val_episodes is None else self._named(str(val_episodes)), ids)
        if val and not len(val_ids):
            raise OptionError("--val holds out none of the chosen episodes. Raise it, or use --val-episodes.")
        if len(val_ids) == len(ids):
            raise OptionError("Every chosen episode would be in validation. Hold out fewer, with --val-episodes.")
        train = Split("train", split_of(self.set, val_ids, "train"), seed, pool=self.pool)
        measures = Measures(self.recipe, train)
        share = len(val_ids) / len(ids) if val is None else val
        later = self.later
        if later and (val is not None or val_episodes is not None):
            later = Later(choices=later.choices, val=val or 0.0, seed=seed)
        return replace(self, measures=measures, val_ids=val_ids, val=share, seed=seed, saved={}, counts={}, later=later)

    def split_as(self, asked: Holdout, seed: int) -> "Dataset":
        """`with_split` for a command, which says what became of the folder's own."""
        split = self.with_split(asked.val, seed, asked.val_episodes)
        if asked.flag and len(self.val_ids):
            held = len(np.setdiff1d(split.val_ids, self.val_ids))
            freed = len(np.setdiff1d(np.intersect1d(self.val_ids, self.set.episodes.ids), split.val_ids))
            (warn if held or freed else note)(
                f"{asked.flag} replaces the split that {self.folder.path} has. It moves {count(held, 'episode')} from "
                f"training to validation, and {freed:,} the other way."
            )
        elif len(self.val_ids):
            note(f"Keeping the split of {self.folder.path}: {count(len(split.val_ids), 'episode')} in validation.")
        return split

    def _named(self, text: str) -> Array:
        known = self.store.set.episodes.ids
        named = np.intersect1d(known[among(known, text, "--val-episodes") if text else []], self.set.episodes.ids)
        if text and not len(named):
            raise OptionError("--val-episodes names only episodes that are left out. Name some of those that are kept.")
        whole = with_other_pieces(self.store.origins.of(self.set.episodes.ids), named)
        if len(others := np.setdiff1d(whole, named)):
            note(f"Holding out {listing(others)} too, since the pieces of one episode stay on one side.")
        return whole

    def with_scaling(self, scaling: Scaling) -> "Dataset":
        """Scaled by another's numbers. It comes after `with_split`, which measures afresh."""
        scaled = self.with_recipe(scaled_as(self.recipe, scaling, self.set))
        return replace(scaled, measures=scaled.measures.given(scaling))

    def check_finite(self) -> None:
        """For what a model observes or is to predict."""
        samples = self.samples("train")
        used = [*samples.observed, *(name for name in self.set.roles.values() if name in samples.batch_columns)]
        check_finite(self.set, used, "Build", "choose other columns with --obs")

    def resized(self, size: Sizes | None, fit: str | None = None) -> "Dataset":
        """`fit` defaults to what compact shards were made with."""
        remembered = self.store.batches.fit
        if fit is not None and choice("fit", fit, FITS) != remembered and size is None:
            raise OptionError("--fit says how --resize treats another aspect ratio. Give --resize too.")
        return replace(self, set=self.set.resized(size, fit or remembered))

    def split(self, name: str) -> Split:
        if choice("split", name, ("train", "val")) not in self.splits:
            raise OptionError(f"{self.folder.path} has no val split. Make one with --val, such as --val 0.1.")
        episodes, scales = split_of(self.set, self.val_ids, name), self.measures.scales
        self.measures.check_covers(episodes)
        saved = self.saved.get(name, {})
        others = self.val_ids if name == "train" else split_of(self.set, self.val_ids, "train").episodes.ids
        return Split(name, episodes, self.seed, saved, self.counts.get(name), self.pool, scales, others)

    def samples(self, split: str) -> Samples:
        return self.recipe.samples(self.split(split))

    def natural_samples(self, split: str) -> Samples:
        """Each row that passes --rows, once."""
        return self.on_every_row().samples(split).passing(self.recipe.rows)

    def describe(self, samples: Mapping[str, Samples]) -> SamplesSpec:
        """The manifest's account of the recipe and the splits. Says the recipe's warnings."""
        messages = [message for chosen in samples.values() for message in chosen.warnings]
        for message in dict.fromkeys([*messages, *self.measures.warnings(samples["train"])]):
            warn(message)
        splits = {name: chosen.counts for name, chosen in samples.items()}
        return SamplesSpec(
            recipe=self.recipe.name,
            options=self.recipe.saved(),
            val=self.val,
            seed=self.seed,
            splits=splits,
            scaled=self.measures.fitted.specs if self.measures.fitted else {},
        )

    def save_scaling(self, space: Workspace) -> None:
        if scaling := self.measures.scaling:
            space.put(SCALING_FILE, scaling.to_json())

    def save(self, space: Workspace, samples: Mapping[str, Samples], packed: bool = False) -> SamplesSpec:
        """Also write the split, the pool, and what the recipe has fixed. `packed` leaves out the other rows."""
        fixed = {}
        for split, chosen in samples.items():
            arrays = _packed(chosen.fixed(), self.set.episodes) if packed else chosen.fixed()
            fixed[split] = {name: space.save(f"samples/{split}-{name}.npy", array) for name, array in arrays.items()}
        kept = space.save(KEPT_FILE, self.set.episodes.ids) if self.is_narrowed else None
        pool = {name: space.save(f"pool/{at:03d}.npy", array) for at, (name, array) in enumerate(self.pool.items())}
        val_episodes = space.save(VAL_FILE, self.val_ids)
        return msgspec.structs.replace(
            self.describe(samples), episodes=kept, val_episodes=val_episodes, fixed=fixed, pool=pool
        )


def saved_recipe(spec: SamplesSpec) -> Recipe:
    return RECIPES[spec.recipe].of(spec.options)


def implied_later(spec: SamplesSpec) -> Later | None:
    """What holds for a dataset whose manifest does not say."""
    return None if spec.episodes else Later(val=spec.val or None, seed=spec.seed if spec.val else 0)


def open_dataset(path: StrPath | Address, seed: int = 0, contents: str | None = None) -> Dataset:
    """Open a store, a dataset or compact shards. `seed` and the `contents` that it had serve a bare store."""
    folder = Folder(path, contents)
    store = open_store(folder, contents)
    kept, val_ids, is_narrowed = store.chosen, store.selection.val, store.selection.kept is not None
    if isinstance(folder.manifest, StoreManifest):
        measures = Measures(Windows().decided_on(kept), Split("train", split_of(kept, val_ids, "train"), seed))
        return Dataset(
            folder, store, kept, measures.recipe, measures, val_ids, seed=seed, is_narrowed=is_narrowed, later=Later()
        )

    def arrays(files: Mapping[str, str] | None) -> dict[str, Array]:
        return {name: folder.array(file) for name, file in (files or {}).items()}

    assert not isinstance(folder.manifest, ExportManifest)
    spec = folder.manifest.selection
    saved = {split: arrays(files) for split, files in (spec.fixed or {}).items()}
    recipe, pool = saved_recipe(spec), arrays(spec.pool)
    train = Split("train", split_of(kept, val_ids, "train"), spec.seed, saved.get("train", {}), pool=pool)
    fitted = Fitted(saved_scaling(folder), spec.scaled) if spec.scaled else None
    measures = Measures(recipe, train, fitted)
    later = (folder.manifest.later if isinstance(folder.manifest, DatasetManifest) else None) or implied_later(spec)
    return Dataset(
        folder,
        store,
        kept,
        recipe,
        measures,
        val_ids,
        val=spec.val,
        seed=spec.seed,
        saved=saved,
        counts=spec.splits,
        pool=pool,
        is_narrowed=is_narrowed,
        later=later,
    )
