"""A store together with a recipe and a split: what a dataset folder, or compact shards, stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
import xxhash

from rl_prep.core.arrays import Array, Size
from rl_prep.core.counts import SplitCounts
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import FITS, StrPath, as_path, choice
from rl_prep.core.progress import warn
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import SamplesSpec, StoreManifest, digest
from rl_prep.disk.workspace import Workspace
from rl_prep.recipes.base import Recipe, Samples, Split
from rl_prep.recipes.registry import RECIPES
from rl_prep.recipes.windows import Windows
from rl_prep.sets.choice import Choice
from rl_prep.sets.measures import Fitted, Measures
from rl_prep.sets.scaling import SCALING_FILE, Scaling
from rl_prep.sets.split import held_out
from rl_prep.sets.store import Store, open_store


def _hash(array: Array) -> str:
    return f"{array.shape}{xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data)}"


def _part(chosen: EpisodeSet, val_ids: Array, split: str) -> EpisodeSet:
    return chosen.where(np.isin(chosen.episodes.ids, val_ids) == (split == "val"))


def _within(fixed: Mapping[str, Array], episodes: Episodes) -> Mapping[str, Array]:
    """Those of the fixed samples that are in the episodes."""
    if not fixed:
        return fixed
    inside = episodes.starts.searchsorted(fixed["rows"], "right") > episodes.stops.searchsorted(fixed["rows"], "right")
    return {name: array[inside] for name, array in fixed.items()}


def _packed(fixed: dict[str, Array], episodes: Episodes) -> dict[str, Array]:
    """With the rows counted through these episodes alone."""
    if not fixed:
        return fixed
    gaps = episodes.stops - np.cumsum(episodes.lengths)
    return fixed | {"rows": fixed["rows"] - gaps[episodes.stops.searchsorted(fixed["rows"], "right")]}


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

    @property
    def splits(self) -> list[str]:
        return ["train", "val"] if len(self.val_ids) else ["train"]

    @property
    def fingerprint(self) -> str:
        pool = {name: _hash(array) for name, array in self.pool.items()}
        recipe = [self.recipe.name, self.recipe.changed()]
        scaled_by = [_hash(self.measures.train.set.episodes.ids)] if self.recipe.scale else []
        kept = [{"kept": _hash(self.set.episodes.ids)}] if self.is_narrowed else []
        return digest([self.store.spec.fingerprint, *recipe, _hash(self.val_ids), self.seed, pool, *scaled_by, *kept])

    @property
    def format_version(self) -> int:
        return max(self.store.folder.manifest.format_version, self.recipe.format_version, 1 + self.is_narrowed)

    def with_recipe(self, recipe: Recipe) -> "Dataset":
        if not isinstance(recipe, Recipe):
            known = listing(f"{kind.__name__}()" for kind in RECIPES.values())
            raise OptionError(f"A recipe is one of {known}, not {recipe!r}.")
        pool = self.pool if recipe.name == self.recipe.name else {}
        if recipe.pool_path:
            from rl_prep.sources.goal_pools import read_goal_pool

            pool = read_goal_pool(as_path("goal_pool", recipe.pool_path))
        measures = self.measures.with_recipe(recipe, dict(pool))
        return replace(self, recipe=recipe, measures=measures, saved={}, counts={}, pool=pool)

    def narrowed(self, chosen: Choice, split: str | None = None) -> "Dataset":
        """With only the chosen episodes of one split, or of all."""
        if (kept := chosen.kept(self.split(split).set if split else self.set, self.store.set.episodes.ids)) is None:
            return self
        episodes = self.set.where(np.isin(self.set.episodes.ids, kept))
        saved = {name: _within(fixed, episodes.episodes) for name, fixed in self.saved.items()}
        return replace(self, set=episodes, saved=saved, is_narrowed=True)

    def with_split(self, val: float, seed: int) -> "Dataset":
        val_ids = held_out(self.set.episodes.ids, val, seed)
        measures = Measures(self.recipe, Split("train", _part(self.set, val_ids, "train"), seed, pool=self.pool))
        return replace(self, measures=measures, val_ids=val_ids, val=float(val), seed=seed, saved={}, counts={})

    def resized(self, size: Size | None, fit: str | None = None) -> "Dataset":
        """`fit` defaults to what compact shards were made with."""
        remembered = self.store.batches.fit
        if fit is not None and choice("fit", fit, FITS) != remembered and size is None:
            raise OptionError("--fit says how --resize treats another aspect ratio. Give --resize too.")
        return replace(self, set=self.set.resized(size, fit or remembered))

    def split(self, name: str) -> Split:
        if choice("split", name, ("train", "val")) not in self.splits:
            raise OptionError(f"{self.folder.path} has no val split. Make one with --val, such as --val 0.1.")
        episodes, scales = _part(self.set, self.val_ids, name), self.measures.scales
        return Split(name, episodes, self.seed, self.saved.get(name, {}), self.counts.get(name), self.pool, scales)

    def samples(self, split: str) -> Samples:
        return self.recipe.samples(self.split(split))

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
            with space.create(SCALING_FILE) as writer:
                writer.write(scaling.to_json())

    def save(self, space: Workspace, samples: Mapping[str, Samples], packed: bool = False) -> SamplesSpec:
        """Also write the split, the pool, and what the recipe has fixed. `packed` leaves out the other rows."""
        fixed = {}
        for split, chosen in samples.items():
            arrays = _packed(chosen.fixed(), self.set.episodes) if packed else chosen.fixed()
            fixed[split] = {name: space.save(f"samples/{split}-{name}.npy", array) for name, array in arrays.items()}
        kept = space.save("samples/episodes.npy", self.set.episodes.ids) if self.is_narrowed else None
        pool = {name: space.save(f"pool/{at:03d}.npy", array) for at, (name, array) in enumerate(self.pool.items())}
        val_episodes = space.save("samples/val-episodes.npy", self.val_ids)
        return msgspec.structs.replace(
            self.describe(samples), episodes=kept, val_episodes=val_episodes, fixed=fixed, pool=pool
        )


def saved_recipe(spec: SamplesSpec) -> Recipe:
    return RECIPES[spec.recipe].of(spec.options)


def open_dataset(path: StrPath, seed: int = 0) -> Dataset:
    """Open a store, a dataset or compact shards. `seed` serves a bare store, which has none of its own."""
    folder = Folder(path)
    store, no_ids = open_store(folder), np.empty(0, np.int64)
    if isinstance(folder.manifest, StoreManifest):
        measures = Measures(Windows(), Split("train", store.set, seed))
        return Dataset(folder, store, store.set, measures.recipe, measures, no_ids, seed=seed)

    def arrays(files: Mapping[str, str] | None) -> dict[str, Array]:
        return {name: folder.array(file) for name, file in (files or {}).items()}

    spec = folder.manifest.selection
    saved = {split: arrays(files) for split, files in (spec.fixed or {}).items()}
    val_ids = folder.array(spec.val_episodes) if spec.val_episodes else no_ids
    recipe, pool = saved_recipe(spec), arrays(spec.pool)
    kept = store.set.where(np.isin(store.set.episodes.ids, folder.array(spec.episodes))) if spec.episodes else store.set
    train = Split("train", _part(kept, val_ids, "train"), spec.seed, saved.get("train", {}), pool=pool)
    fitted = Fitted(Scaling.load(folder.file(SCALING_FILE)), spec.scaled) if spec.scaled else None
    measures = Measures(recipe, train, fitted)
    return Dataset(
        folder,
        store,
        kept,
        recipe,
        measures,
        val_ids,
        spec.val,
        spec.seed,
        saved,
        spec.splits,
        pool,
        bool(spec.episodes),
    )
