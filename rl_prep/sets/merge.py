"""`merge`: a store that points to several others, and holds their episodes one after another."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import warn
from rl_prep.disk.episode_table import MIXED
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import StoreManifest, digest
from rl_prep.disk.specs import MergeSpec, Origin, StoreSpec
from rl_prep.jobs.job import check_output, start_job
from rl_prep.sets.matching import match_streams
from rl_prep.sets.merge_options import MergeOptions
from rl_prep.sets.store import Store, open_store


def _labelled(stores: list[Store]) -> dict[str, Store]:
    """By their folders' names, with as many of the folders above as it takes to tell them apart."""
    paths = [Path(os.path.abspath(store.folder.path)).parts for store in stores]
    depths = range(1, max(map(len, paths)) + 1)
    labels = (["/".join(parts[-depth:]) for parts in paths] for depth in depths)
    return dict(zip(next(found for found in labels if len(set(found)) == len(stores)), stores, strict=True))


def _check_distinct(stores: list[Store]) -> None:
    seen: set[Path] = set()
    for store in stores:
        paths = {path.resolve() for path in store.paths}
        if twice := seen & paths:
            raise OptionError(f"The episodes of {min(twice)} would be in the merge twice. Give each store only once.")
        seen |= paths
    if len({store.spec.fingerprint for store in stores}) < len(stores):
        warn("Two of the stores hold the very same episodes. `rl-prep inspect` lists the duplicates.")


def _id_shifts(stores: list[Store]) -> list[int]:
    shifts, largest = [0], int(stores[0].set.episodes.ids.max())
    for ids in (store.set.episodes.ids for store in stores[1:]):
        shifts.append(largest + 1 - min(int(ids.min()), 0))
        largest = shifts[-1] + int(ids.max())
    if largest >= 2**63:
        raise DataError(
            "The stores' episode ids are too large to be laid end to end. Fetch with --column episode=none."
        )
    return shifts


def _fps(stores: Mapping[str, Store]) -> float | None:
    rates = {store.spec.fps: label for label, store in stores.items() if store.spec.fps}
    if len(rates) > 1:
        found = listing(f"{label} has {rate:g}" for rate, label in rates.items())
        warn(f"The frame rates differ ({found}), so a step is not the same time in all the episodes.")
    return next(iter(rates)) if len(rates) == 1 else None


def _state(parents: Sequence[Store], streams: Mapping[str, list[str | None]]) -> str | None:
    """As in `StoreSpec.state`: the stream that is the main state of all the stores."""
    if all(parent.spec.state is None for parent in parents):
        return None
    return next((name for name, own in streams.items() if own == [parent.set.state for parent in parents]), "")


def merge(
    stores: Iterable[StrPath], out: StrPath, *, rename: Mapping[str, str] | None = None, overwrite: bool = False
) -> Path:
    """Join the episodes of several stores, without copying them. Returns `out`, which points to the stores."""
    options, out = MergeOptions(rename=rename or None, overwrite=overwrite), as_path("out", out)
    paths = [] if isinstance(stores, str | os.PathLike) else [as_path("Each store", path) for path in stores]
    if len(paths) < 2:
        raise OptionError("A merge takes a list of at least two stores.")
    parents = [open_store(Folder(path)) for path in paths]
    if built := [path for path, parent in zip(paths, parents, strict=True) if parent.folder.path != path.absolute()]:
        raise OptionError(
            f"{built[0]} is a dataset, whose recipe and split a merge would lose. Merge the stores, then build."
        )
    _check_distinct(parents)
    check_output(out, [path for parent in parents for path in parent.paths])
    labelled, pointers = _labelled(parents), [parent.pointer(out) for parent in parents]
    streams, roles, left_out = match_streams(
        {label: store.set for label, store in labelled.items()}, options.rename or {}
    )
    joining = MergeSpec(sources=list(labelled), id_shifts=_id_shifts(parents), streams=streams)
    alignments, actions = (
        {parent.spec.alignment for parent in parents},
        [parent.spec.num_actions or 0 for parent in parents],
    )
    fingerprint = digest([[parent.spec.fingerprint for parent in parents], joining, roles])
    spec = StoreSpec(
        episodes=sum(parent.spec.episodes for parent in parents),
        rows=sum(parent.spec.rows for parent in parents),
        alignment=alignments.pop() if len(alignments) == 1 else MIXED,
        num_actions=max(actions) or None,
        fingerprint=fingerprint,
        roles=roles,
        state=_state(parents, streams),
        columns=[],
        cameras=[],
        fps=_fps(labelled),
    )
    with start_job(out, digest(["merge", pointers, fingerprint]), overwrite) as job:
        if job:
            source = Origin(name=listing(labelled), format="merged", fingerprint=fingerprint)
            job.finish(
                StoreManifest(
                    format_version=max(2, *(parent.folder.manifest.format_version for parent in parents)),
                    source=source,
                    options=options.saved(),
                    store=spec,
                    parents=pointers,
                    merge=joining,
                    left_out=left_out,
                )
            )
    return out
