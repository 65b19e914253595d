"""A dataset over another state of its store: a later one, with more episodes, or one that it had before."""

from dataclasses import replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.disk.folder import Folder, opening_again
from rl_prep.disk.journal import recorded_in
from rl_prep.disk.manifest import Later, Parent, StoreManifest
from rl_prep.recipes.samples import Split
from rl_prep.sets.choice import Choice
from rl_prep.sets.dataset import Dataset, split_of
from rl_prep.sets.measures import Measures
from rl_prep.sets.split import held_out
from rl_prep.sets.store import Store, open_store, opened, store_as_linked


def store_at(store: Store, contents: str | None = None) -> Store | None:
    """The same folder as it is now, or as it was with these contents. None where it never had them."""
    with opening_again():
        found = open_store(Folder(store.folder.path, contents), contents)
    return found if not contents or contents == found.contents else None


def earlier_state(store: Store, link: Parent) -> Store | None:
    """The store as a folder points to it, if it has that state or has grown from it."""
    with opening_again():
        then = store_as_linked(Folder(store.folder.path, link.contents), link)
        return opened(then) if then and then.spec.episodes <= store.spec.episodes else None


def has_been(store: Store, contents: str) -> bool:
    """Whether it has these contents, or has grown from them. It reads no file."""
    manifest, journal = store.folder.manifest, store.folder.journal
    if journal and (count := recorded_in(contents)):
        return count <= len(journal.entries) and contents == journal.fingerprint(count)
    earlier = [journal.manifest.store.fingerprint] if journal else []
    earlier += [then.fingerprint for then in store.merge.earlier] if store.merge else []
    earlier += [then.link.contents for then in manifest.earlier] if isinstance(manifest, StoreManifest) else []
    return contents in (store.contents, *earlier)


def _new_episodes(dataset: Dataset, store: Store) -> tuple[Array, Array]:
    """The ids that the dataset takes of those that the store has gained, and those of them that it holds out."""
    if (later := dataset.later) is None:
        raise FolderError(
            f"{dataset.folder.path} does not say how its episodes were chosen, so it cannot choose among new ones. Run "
            "its build command again, and open it anew."
        )
    new = store.chosen.where(store.chosen.episodes.starts >= dataset.store.spec.rows)
    for choice in later.choices:
        new = new.where(Choice(**choice).passed(new, store.set.episodes.ids)) if len(new.episodes) else new
    ids = new.episodes.ids
    if later.val is None:
        return ids, ids[np.isin(ids, store.selection.val)]
    if not later.val:
        return ids, ids[:0]
    kept = store.origins.of(np.append(dataset.set.episodes.ids, ids))
    return ids, ids[np.isin(ids, held_out(kept, later.val, later.seed))]


def _over(dataset: Dataset, store: Store, kept: Array | None, val_ids: Array) -> Dataset:
    """`kept` is None for all of the store's episodes."""
    chosen = store.set if kept is None else store.set.where(np.isin(store.set.episodes.ids, kept))
    folder = store.folder if isinstance(dataset.folder.manifest, StoreManifest) else dataset.folder
    is_narrowed = kept is not None
    return replace(
        dataset, folder=folder, store=store, set=chosen, val_ids=val_ids, is_narrowed=is_narrowed, saved={}, counts={}
    )


def grown(dataset: Dataset, store: Store) -> Dataset:
    """With the episodes that a later state of its store has gained. Its scaling and its decisions stay."""
    if store.spec.episodes == dataset.store.spec.episodes:
        return dataset
    if dataset.later == Later() and not dataset.is_narrowed and not store.selection.key:
        return _over(dataset, store, None, dataset.val_ids)
    ids, val_ids = _new_episodes(dataset, store)
    kept = np.append(dataset.set.episodes.ids, ids)
    is_narrowed = dataset.is_narrowed or len(kept) < store.spec.episodes
    return _over(dataset, store, kept if is_narrowed else None, np.sort(np.append(dataset.val_ids, val_ids)))


def as_made_on(dataset: Dataset, store: Store) -> Dataset:
    """As it would be, had it been built or opened on another state of its store: measured and decided there."""
    if store.spec.episodes == dataset.store.spec.episodes:
        return dataset
    if store.spec.episodes > dataset.store.spec.episodes:
        other = grown(dataset, store)
    else:
        ids = store.set.episodes.ids
        kept = dataset.set.episodes.ids if dataset.is_narrowed else None
        other = _over(dataset, store, kept, dataset.val_ids[np.isin(dataset.val_ids, ids)])
    recipe = dataset.recipe.decided_on(other.set)
    train = Split("train", split_of(other.set, other.val_ids, "train"), other.seed, pool=other.pool)
    given = dataset.measures.saved if dataset.measures.is_given else None
    return replace(other, recipe=recipe, measures=Measures(recipe, train, given))


def newest(dataset: Dataset, split: str, rows: int) -> Dataset:
    """With only the fewest last episodes of a split that hold so many rows. A critic set is evened out among those."""
    episodes = dataset.split(split).set.episodes
    count = int(np.cumsum(episodes.lengths[::-1]).searchsorted(rows)) + 1
    if count >= len(episodes):
        return dataset
    is_kept = dataset.set.episodes.starts >= episodes.starts[-count]
    return replace(dataset.without_labels().of_episodes(is_kept), counts={})
