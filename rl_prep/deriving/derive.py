"""`derive`: a new store that points to its parent, and holds one more stream."""

from contextlib import ExitStack
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from rl_prep.core import names
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, size_text
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import note
from rl_prep.deriving.computed import Computed
from rl_prep.deriving.kept import INPUT_HASH, check_finished, check_unfinished
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.rewards import REWARD_SUFFIX, ask_alignment, check_reward, write_rewards
from rl_prep.deriving.values import Values
from rl_prep.disk.folder import Folder, checked_reading, size_faults
from rl_prep.disk.manifest import MANIFEST, StoreManifest, digest, read_manifest
from rl_prep.disk.specs import ColumnFile, ColumnSpec, StoreSpec
from rl_prep.jobs.engine import Engine, Threads, open_engine
from rl_prep.jobs.job import Job, Task, check_output, explaining, settle, start_job, unfinished_key
from rl_prep.sets.split import Selection
from rl_prep.sets.store import Store, open_store


def derive(store: StrPath, out: StrPath, **options: Any) -> Path:
    """Add a stream to a store, from a `function`, a `model` or a `table`. Returns `out`, which points to `store`.

    The options are those of `rl-prep derive`, with underscores. Calling it again resumes an interrupted job.
    """
    chosen, store, out = DeriveOptions.of(options), as_path("store", store), as_path("out", out)
    parent = open_store(Folder(store))
    check_output(out, [store, *parent.paths])
    name = str(chosen.name)
    for own in (name, *[name + REWARD_SUFFIX] * bool(chosen.role)):
        if taken := names.first_of([own], parent.set.streams):
            raise OptionError(f"The store already has {taken!r}. Choose another --name.")
    observed = [parent.set.streams[parent.set.find(own, "--obs", cameras=True)] for own in chosen.obs]
    if chosen.table or (chosen.function is not None and any(stream.filler for stream in observed)):
        ask_alignment(store, out, parent.chosen.episodes, chosen)
    with checked_reading(), ExitStack() as stack:
        if chosen.table:
            from rl_prep.deriving.tables import from_table

            with explaining(out):
                values = from_table(parent.chosen, chosen, out)
        else:
            values = stack.enter_context(Computed(store, chosen).values())
        if chosen.role:
            check_reward(values)
        _store(out, parent, values, chosen)
    return out


def _finished(out: Path, key: str, parent: Store, options: DeriveOptions) -> StoreManifest | None:
    """The manifest in `out`, if it is whole and of this parent and these options, whichever release wrote it."""
    found = read_manifest(out) if (out / MANIFEST).exists() else None
    if not isinstance(found, StoreManifest) or found.merge or size_faults(out, found.files):
        return None
    saved = {name: value for name, value in found.options.items() if name != INPUT_HASH}
    pointers = [(own.path, own.checksum) for own in (*found.parents, parent.pointer(out))]
    is_same = pointers[:-1] == pointers[-1:] and digest(saved) == digest(options.saved())
    is_same = is_same and Selection.of(Folder(out)).key == parent.selection.key
    return found if is_same or found.job == key else None


def _store(out: Path, parent: Store, values: Values, options: DeriveOptions) -> None:
    pointer, first = parent.pointer(out), xxhash.xxh3_128_hexdigest(values.first.tobytes())
    key = digest(
        ["derive", pointer.path, pointer.contents, *parent.selection.key, options.changed(), values.description, first]
    )
    settle(out)
    # --overwrite starts afresh, so an interrupted overwrite goes on without it.
    overwrite = options.overwrite or unfinished_key(out) == key
    if not overwrite and (found := _finished(out, key, parent, options)):
        check_finished(out, found, values, parent.set.episodes)
        key = found.job
    with open_engine(options) as engine, start_job(out, key, overwrite, "derive", options.overwrite) as job:
        if job:
            # On this machine, tasks take turns, so that the function sees the rows in order.
            is_spread = options.engine == "ray" and not options.table
            spec = _write(job, engine if is_spread else Threads(1), parent, values, options)
            job.finish(
                StoreManifest(
                    format_version=max(2, parent.format_version),
                    source=parent.folder.manifest.source,
                    options=options.saved() | ({INPUT_HASH: values.input_hash} if values.input_hash else {}),
                    store=spec,
                    parents=[pointer],
                )
            )


def _write_values(job: Job, engine: Engine, parent: Store, values: Values) -> list[ColumnFile]:
    files = [f"columns/000-{number:05d}.npy" for number in range(len(values.parts))]
    tasks = [
        Task(Path(file).stem, len(part.rows), partial(part.write, values.dtype, values.shape, file), values.input_hash)
        for file, part in zip(files, values.parts, strict=True)
    ]
    kept = [number for number, task in enumerate(tasks) if job.is_kept(task)]
    if job.has_work and not kept:
        note("The function or table has changed since the unfinished work was done, so that is done again.")
    check_unfinished(
        job.out, [(values.parts[at], job.space.root / files[at]) for at in kept], values, parent.set.episodes
    )
    return msgspec.convert(job.run(engine, "Deriving", "rows", tasks), list[ColumnFile])


def _write(job: Job, engine: Engine, parent: Store, values: Values, options: DeriveOptions) -> StoreSpec:
    size = parent.set.rows * prod(values.shape) * values.first.itemsize
    note(f"Size: {size_text(size)} for {count(parent.set.rows, 'row')} of {values.description}.")
    job.need_room(size, "Use a narrower --dtype, make the values smaller, or choose another disk.")
    files = _write_values(job, engine, parent, values)
    padding = values.padding()  # it comes last, where it cannot disturb a function that keeps a state
    column = ColumnSpec(
        name=str(options.name),
        dtype=values.dtype,
        shape=values.shape,
        filler=values.filler,
        texts=values.texts,
        derived=True,
        padding=None if padding is None else job.space.save("columns/000-padding.npy", padding),
        files=files,
    )
    columns, roles = [column], dict(parent.set.roles)
    if options.role:
        columns.append(write_rewards(job, parent.set, column, options.alignment or "into"))
        roles["reward"] = columns[-1].name
    parent.selection.save(job.space)
    spec = msgspec.structs.replace(parent.spec, columns=columns, cameras=[], roles=roles)
    spec.fingerprint = digest([spec.without_descriptions(), job.files])
    return spec
