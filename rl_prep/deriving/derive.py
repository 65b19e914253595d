"""`derive`: a new store that points to its parent, and holds more streams."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from rl_prep.core import names
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, size_text
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import note
from rl_prep.deriving.advantage import advantage
from rl_prep.deriving.computed import Computed
from rl_prep.deriving.kept import INPUT_HASH, check_finished, check_unfinished, earlier_output, kept_in
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.rewards import REWARD_SUFFIX, ask_alignment, check_reward, write_rewards
from rl_prep.deriving.values import Values
from rl_prep.disk.folder import Folder, checked_reading
from rl_prep.disk.manifest import Derivation, Parent, StoreManifest, contents, digest
from rl_prep.disk.specs import ColumnFile, ColumnSpec, StoreSpec
from rl_prep.jobs.engine import Engine, Threads, open_engine
from rl_prep.jobs.job import Job, Task, check_output, explaining, settle, start_job, unfinished_key
from rl_prep.sets.store import Store, open_store


def derive(store: StrPath, out: StrPath, **options: Any) -> Path:
    """Add a stream to a store, from a `function`, a `model`, a `table` or an `advantage`. Returns `out`.

    The options are those of `rl-prep derive`, with underscores. Calling it again resumes an interrupted job,
    and after the store has grown it computes only the new rows.
    """
    chosen, store, out = DeriveOptions.of(options), as_path("store", store), as_path("out", out)
    parent = open_store(Folder(store))
    check_output(out, [store, *parent.paths])
    _check_names(parent, [chosen.name] if chosen.name else [], chosen)
    observed = [parent.set.streams[parent.set.find(own, "--obs", cameras=True)] for own in chosen.obs]
    if chosen.source == "table" or (chosen.function is not None and any(stream.filler for stream in observed)):
        ask_alignment(store, out, parent.chosen.episodes, chosen)
    settle(out)
    found = None if chosen.overwrite else earlier_output(out, parent, chosen)
    kept = kept_in(found)
    with checked_reading(), ExitStack() as stack:
        if chosen.source == "advantage":
            with explaining(out):
                values = advantage(parent.chosen, chosen, kept)
        elif chosen.source == "table":
            from rl_prep.deriving.tables import from_table

            with explaining(out):
                values = from_table(parent.chosen, chosen, out, kept)
        else:
            values = stack.enter_context(Computed(store, parent.contents, chosen, kept).values())
        if chosen.role:
            check_reward(values)
        _check_names(parent, [output.name for output in values.outputs], chosen)
        _store(out, parent, values, chosen, found)
    return out


def _check_names(parent: Store, new: list[str], options: DeriveOptions) -> None:
    known = list(parent.set.streams)
    for name in (*new, *(name + REWARD_SUFFIX for name in new if options.role)):
        if taken := names.first_of([name], known):
            raise OptionError(f"The store already has {taken!r}. Choose another --name.")
        known.append(name)


def _store(out: Path, parent: Store, values: Values, options: DeriveOptions, found: StoreManifest | None) -> None:
    """`found` is what this command left in `out` before."""
    pointer = parent.pointer(out)
    first = xxhash.xxh3_128_hexdigest(b"".join(output.first.tobytes() for output in values.outputs))
    key = digest(
        ["derive", pointer.path, pointer.contents, *parent.selection.key, options.changed(), values.description, first]
    )
    # --overwrite starts afresh, so an interrupted overwrite goes on without it.
    overwrite = options.overwrite or unfinished_key(out) == key
    extended = found if found and found.store.rows < parent.spec.rows else None
    if found and (extended or not overwrite):
        check_finished(out, found, values, parent.chosen.episodes)
        key, overwrite = (digest([key, found.checksum]), True) if extended else (found.job, False)
    with open_engine(options) as engine, start_job(out, key, overwrite, "derive", options.overwrite) as job:
        if job:
            # On this machine, tasks take turns, so that the function sees the rows in order.
            is_spread = options.engine == "ray" and options.source in ("model", "function")
            spec = _write(job, engine if is_spread else Threads(1), parent, values, options, extended)
            job.finish(
                StoreManifest(
                    format_version=3 if extended else max(2, parent.format_version),
                    source=parent.folder.manifest.source,
                    options=options.saved() | ({INPUT_HASH: values.input_hash} if values.input_hash else {}),
                    store=spec,
                    parents=[pointer],
                    earlier=[*extended.earlier, _as_it_is(extended)] if extended else [],
                )
            )


def _as_it_is(manifest: StoreManifest) -> Derivation:
    link = Parent("", manifest.checksum, contents(manifest))
    return Derivation(link=link, parent=manifest.parents[0], **manifest.store.counts)


def _file(stream: int, part: int) -> str:
    return f"columns/{stream:03d}-{part:05d}.npy"


def _write_values(job: Job, engine: Engine, parent: Store, values: Values, first: int) -> list[list[ColumnFile]]:
    """Each stream's files, for the parts from the `first` on."""
    tasks, kept, parts = [], [], list(enumerate(values.parts))[first:]
    for number, part in parts:
        files = [(_file(at, number), output.dtype, output.shape) for at, output in enumerate(values.outputs)]
        inputs = f"{values.input_hash} {part.rows.start}-{part.rows.stop}"
        tasks.append(Task(f"000-{number:05d}", len(part.rows), partial(part.write, files), inputs))
        if job.is_kept(tasks[-1]):
            kept.append((part, [job.space.root / file for file, _, _ in files]))
    if job.has_work and not kept:
        note("The function or table has changed since the unfinished work was done, so that is done again.")
    check_unfinished(job.out, kept, values, parent.set.episodes)
    job.run(engine, "Deriving", "rows", tasks)
    streams = range(len(values.outputs))
    return [[ColumnFile(file=_file(at, number), count=len(part.rows)) for number, part in parts] for at in streams]


def _write(
    job: Job, engine: Engine, parent: Store, values: Values, options: DeriveOptions, extended: StoreManifest | None
) -> StoreSpec:
    """The files of an `extended` store stay where they are."""
    before = extended.store.columns if extended else []
    rows = parent.set.rows - (extended.store.rows if extended else 0)
    size = rows * sum(output.first[:1].nbytes for output in values.outputs)
    note(f"Size: {size_text(size)} for {count(rows, 'new row' if extended else 'row')} of {values.description}.")
    job.need_room(size, "Use a narrower --dtype, make the values smaller, or choose another disk.")
    files = _write_values(job, engine, parent, values, len(before[0].files) if before else 0)
    padding = None if before else values.padding()  # it comes last, where it cannot disturb a function with a state
    columns = [
        ColumnSpec(
            name=output.name,
            dtype=output.dtype,
            shape=output.shape,
            filler=values.filler,
            texts=output.texts,
            derived=True,
            padding=None if padding is None else job.space.save(f"columns/{at:03d}-padding.npy", padding[at]),
            files=files[at],
        )
        for at, output in enumerate(values.outputs)
    ]
    roles, side = dict(parent.set.roles), options.alignment or "into"
    rewards = (
        [write_rewards(job, parent.set, columns[0], side, before[-1].files if before else [])] if options.role else []
    )
    for column, old in zip(columns, before, strict=False):
        column.padding, column.files = old.padding, [*old.files, *column.files]
    if extended:
        job.space.written.update({name: entry for name, entry in extended.files.items() if name.startswith("columns/")})
    parent.selection.save(job.space)
    roles |= {"reward": rewards[0].name} if rewards else {}
    spec = msgspec.structs.replace(parent.spec, columns=[*columns, *rewards], cameras=[], roles=roles)
    spec.fingerprint = digest([spec.without_descriptions(), job.files])
    return spec
