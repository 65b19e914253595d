"""`derive`: a new store that points to its parent, and holds one more stream."""

import tempfile
from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, size_text
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import note
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.values import Values, from_function, from_table
from rl_prep.disk.column import Column, write_rows
from rl_prep.disk.folder import Folder, ListedFiles
from rl_prep.disk.manifest import StoreManifest, digest
from rl_prep.disk.specs import ColumnFile, ColumnSpec, StoreSpec
from rl_prep.jobs.engine import Engine, Threads, open_engine
from rl_prep.jobs.job import Job, Task, check_output, start_job
from rl_prep.sets.store import Store, open_store

_CHUNK_BYTES = 16 << 20
_REWARD_SUFFIX = ".as_reward"


def derive(store: StrPath, out: StrPath, **options: Any) -> Path:
    """Add a stream to a store, from a `function`, a `model` or a `table`. Returns `out`, which points to `store`.

    The options are those of `rl-prep derive`, with underscores. Calling it again resumes an interrupted job.
    """
    chosen, out = DeriveOptions.of(options), as_path("out", out)
    parent = open_store(Folder(as_path("store", store)))
    check_output(out, [as_path("store", store), *parent.paths])
    name = str(chosen.name)
    for own in (name, *[name + _REWARD_SUFFIX] * bool(chosen.role)):
        if taken := names.first_of([own], parent.set.streams):
            raise OptionError(f"The store already has {taken!r}. Choose another --name.")
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rl-prep-input-", dir=out.absolute().parent) as scratch:
        values = from_table(parent.set, chosen, Path(scratch)) if chosen.table else from_function(parent, chosen)
        if chosen.role and (prod(values.shape) != 1 or values.texts):
            raise OptionError(f"A reward is one number a row, but these values are {values.description}.")
        pointer = parent.pointer(out)
        key = digest(["derive", pointer, chosen.changed(), values.identity])
        with open_engine(chosen) as engine, start_job(out, key, chosen.overwrite, "derive") as job:
            if job:
                # On this machine, tasks take turns, so that the function sees the rows in order.
                spec = _write(
                    job, engine if chosen.engine == "ray" and not chosen.table else Threads(1), parent, values, chosen
                )
                source, saved = parent.folder.manifest.source, chosen.saved()
                version = max(2, parent.folder.manifest.format_version)
                job.finish(
                    StoreManifest(format_version=version, source=source, options=saved, store=spec, parents=[pointer])
                )
    return out


def _write_rewards(job: Job, parent: Store, column: ColumnSpec) -> ColumnSpec:
    """The same values where the store keeps its rewards: on the row of the action that earned them."""
    episodes, values = parent.set.episodes, Column(ListedFiles(job.space.root, job.files), column)
    if lost := int(((episodes.action_shifts == 0) & (episodes.action_stops == episodes.stops)).sum()):
        note(f"In {count(lost, 'episode')} the last state was not recorded, so the last action's reward is 0.")

    def chunks() -> Iterator[Array]:
        for own, rows in episodes.rows().chunks(_CHUNK_BYTES // 64):
            arrivals = rows + 1 - episodes.action_shifts[own]
            real = (rows >= episodes.action_starts[own]) & (rows < episodes.action_stops[own])
            real &= arrivals < episodes.stops[own]
            yield np.where(real, values.take(np.where(real, arrivals, 0)).reshape(-1), 0).astype(np.float32)

    file = write_rows(job.space, "columns/001-00000.npy", np.dtype(np.float32), (), parent.set.rows, chunks())
    return ColumnSpec(name=column.name + _REWARD_SUFFIX, dtype="<f4", shape=(), filler=True, derived=True, files=[file])


def _write(job: Job, engine: Engine, parent: Store, values: Values, options: DeriveOptions) -> StoreSpec:
    size = parent.set.rows * values.row_bytes
    note(f"Size: {size_text(size)} for {count(parent.set.rows, 'row')} of {values.description}.")
    job.need_room(size, "Use a narrower --dtype, make the values smaller, or choose another disk.")
    tasks = [
        Task(f"derive-{part}", rows, partial(write, f"columns/000-{part:05d}.npy"))
        for part, (rows, write) in enumerate(values.parts)
    ]
    column = ColumnSpec(
        name=str(options.name),
        dtype=values.dtype,
        shape=values.shape,
        filler=values.filler,
        texts=values.texts,
        derived=True,
        padding=None if values.padding is None else job.space.save("columns/000-padding.npy", values.padding),
        files=msgspec.convert(job.run(engine, "Deriving", "rows", tasks), list[ColumnFile]),
    )
    columns, roles = [column], dict(parent.set.roles)
    if options.role:
        columns.append(_write_rewards(job, parent, column))
        roles["reward"] = columns[-1].name
    spec = msgspec.structs.replace(parent.spec, columns=columns, cameras=[], roles=roles)
    spec.fingerprint = digest([spec.without_descriptions(), job.files])
    return spec
