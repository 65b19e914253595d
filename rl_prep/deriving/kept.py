"""Values that an earlier run left count only if this run would give the same."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import FolderError
from rl_prep.core.progress import note, track
from rl_prep.deriving.values import Part, Values
from rl_prep.disk.column import Column
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import StoreManifest
from rl_prep.disk.npy import load_array

INPUT_HASH = "input_hash"  # its key among a manifest's options

_SAMPLED_CHUNKS = 64  # in all, but each part gives at least one

Kept = Sequence[tuple[Part, Callable[[Array], Sequence[Array]]]]  # each with the call that reads its rows


def _refusal(out: Path, place: str) -> FolderError:
    return FolderError(
        f"{out} holds values from another function, model or table: they differ {place}. "
        "Add --overwrite to compute them all again, or choose another folder."
    )


def _compare(out: Path, kept: Kept, chunks: int | None, episodes: Episodes) -> None:
    """Samples come from the start of each part, where a function that keeps a state starts afresh."""
    with track("Comparing", len(kept), "files") as advance:
        for part, read in kept:
            if (row := part.first_difference(read, chunks)) is not None:
                raise _refusal(out, f"at {episodes.place(row)}")
            advance(1)


def _sample(out: Path, kept: Kept, episodes: Episodes) -> None:
    _compare(out, kept, max(_SAMPLED_CHUNKS // len(kept), 1), episodes)


def check_unfinished(out: Path, files: Sequence[tuple[Part, list[Path]]], values: Values, episodes: Episodes) -> None:
    """`files` are those of the finished tasks, which had the same first chunk and the same `input_hash`."""

    def read(part: Part, own: list[Path], rows: Array) -> list[Array]:
        return [load_array(file)[rows - part.rows.start] for file in own]

    if files and values.input_hash:
        _sample(out, [(part, partial(read, part, own)) for part, own in files], episodes)


def check_finished(out: Path, manifest: StoreManifest, values: Values, episodes: Episodes) -> None:
    specs = manifest.store.columns[: -1 if manifest.options.get("role") else None]
    forms = [[(own.name, own.dtype, own.shape, own.texts) for own in streams] for streams in (specs, values.outputs)]
    if forms[0] != forms[1]:
        raise _refusal(out, "in their name, type or shape")
    columns = [Column(Folder(out), spec) for spec in specs]
    kept = [(part, lambda rows: [own.to_carrier(own.take(rows)) for own in columns]) for part in values.parts]
    if not values.input_hash:
        _compare(out, kept[:1], 1, episodes)
    elif manifest.options.get(INPUT_HASH) == values.input_hash:
        _sample(out, kept, episodes)
    else:
        note(f"The function or table may have changed since {out} was made, so all its values are compared.")
        _compare(out, kept, None, episodes)
    for column, padding in zip(columns, values.padding() or [np.zeros(1)] * len(columns), strict=True):
        if np.any(column.to_carrier(column.padding[None]) != padding):
            raise _refusal(out, "for a black frame")
