"""Values that an earlier run left count only if this run would give the same."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import FolderError
from rl_prep.core.progress import note, track
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.values import Kept, Part, Values
from rl_prep.disk.column import Column
from rl_prep.disk.folder import Folder, size_faults
from rl_prep.disk.manifest import MANIFEST, StoreManifest, digest, read_manifest
from rl_prep.disk.npy import load_array
from rl_prep.sets.growth import earlier_state
from rl_prep.sets.split import Selection
from rl_prep.sets.store import Store

INPUT_HASH = "input_hash"  # its key among a manifest's options

_SAMPLED_CHUNKS = 64  # in all, but each part gives at least one

_Reads = Sequence[tuple[Part, Callable[[Array], Sequence[Array]]]]  # each with the call that reads its rows


def earlier_output(out: Path, parent: Store, options: DeriveOptions) -> StoreManifest | None:
    """The manifest in `out`, if it is whole, of these options, and of this parent as it is or was before it grew."""
    found = read_manifest(out) if (out / MANIFEST).exists() else None
    if not isinstance(found, StoreManifest) or len(found.parents) != 1 or found.merge or size_faults(out, found.files):
        return None
    saved, (pointer,) = {name: value for name, value in found.options.items() if name != INPUT_HASH}, found.parents
    if pointer.path != parent.pointer(out).path or digest(saved) != digest(options.saved()):
        return None
    then = earlier_state(parent, pointer)
    if then is None:
        return None
    ids, own = then.set.episodes.ids, Selection.of(Folder(out))
    if parent.selection.kept is not None and own.kept is None and np.isin(ids, parent.selection.kept).all():
        own = replace(own, kept=ids)
    return found if own.within(ids).key == parent.selection.within(ids).key else None


def kept_in(found: StoreManifest | None) -> Kept:
    if found is None:
        return Kept()
    column = found.store.columns[0]
    return Kept(tuple(accumulate((file.count for file in column.files), initial=0)), column.texts)


def _refusal(out: Path, place: str) -> FolderError:
    return FolderError(
        f"{out} holds values from another function, model or table: they differ {place}. "
        "Add --overwrite to compute them all again, or choose another folder."
    )


def _compare(out: Path, kept: _Reads, chunks: int | None, episodes: Episodes) -> None:
    """Samples come from the start of each part, where a function that keeps a state starts afresh."""
    with track("Comparing", len(kept), "files") as advance:
        for part, read in kept:
            if (row := part.first_difference(read, chunks)) is not None:
                raise _refusal(out, f"at {episodes.place(row)}")
            advance(1)


def _sample(out: Path, kept: _Reads, episodes: Episodes) -> None:
    _compare(out, kept, max(_SAMPLED_CHUNKS // len(kept), 1), episodes)


def check_unfinished(out: Path, files: Sequence[tuple[Part, list[Path]]], values: Values, episodes: Episodes) -> None:
    """`files` are those of the finished tasks, which had the same first chunk and the same `input_hash`."""

    def read(part: Part, own: list[Path], rows: Array) -> list[Array]:
        return [load_array(file)[rows - part.rows.start] for file in own]

    if files and values.input_hash:
        _sample(out, [(part, partial(read, part, own)) for part, own in files], episodes)


def check_finished(out: Path, manifest: StoreManifest, values: Values, episodes: Episodes) -> None:
    """The store may have grown since. The same function then computes only its first batch again."""
    specs = manifest.store.columns[: -1 if manifest.options.get("role") else None]
    forms = [
        [(own.name, own.dtype, own.shape, own.texts[: len(specs[0].texts)]) for own in streams]
        for streams in (specs, values.outputs)
    ]
    if forms[0] != forms[1]:
        raise _refusal(out, "in their name, type or shape")
    folder = Folder(out)
    columns = [Column(folder, spec) for spec in specs]
    parts = values.parts[: len(specs[0].files)]
    kept = [(part, lambda rows: [own.to_carrier(own.take(rows)) for own in columns]) for part in parts]
    is_same = manifest.options.get(INPUT_HASH) == values.input_hash
    if not values.input_hash or (is_same and len(parts) < len(values.parts)):
        first = next(at for at, part in enumerate(parts) if part.rows.stop > episodes.starts[0])
        _compare(out, kept[first : first + 1], 1, episodes)
    elif is_same:
        _sample(out, kept, episodes)
    else:
        note(f"The function or table may have changed since {out} was made, so all its values are compared.")
        _compare(out, kept, None, episodes)
    for column, padding in zip(columns, values.padding() or [np.zeros(1)] * len(columns), strict=True):
        if np.any(column.to_carrier(column.padding[None]) != padding):
            raise _refusal(out, "for a black frame")
