"""`edit`: a store that points to another, and has other rows, columns or parts of frames.

It holds its own copy of the small columns, so that it loads as fast as any store. Frames and large columns stay put.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.facts import reduced
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.names import SOURCE, SOURCE_EPISODE, SOURCE_STEP
from rl_prep.core.options import StrPath, as_path, parse_named
from rl_prep.core.ranges import in_chunks
from rl_prep.core.streams import Stream
from rl_prep.disk.column import SMALL_VALUES, column_spec, write_part
from rl_prep.disk.episode_table import EPISODES_FILE, table_of
from rl_prep.disk.folder import Folder, checked_reading
from rl_prep.disk.manifest import StoreManifest, array_digest, digest
from rl_prep.disk.runs import runs_of
from rl_prep.disk.specs import ColumnSpec, EditSpec, Region, StoreSpec
from rl_prep.editing.columns import (
    Computed,
    at_kept_rows,
    is_stepwise,
    stream_name,
    whole_column,
    with_selected,
    with_tasks,
)
from rl_prep.editing.options import EditOptions
from rl_prep.editing.rows import Kept, places_of
from rl_prep.jobs.engine import Threads
from rl_prep.jobs.job import Job, Task, check_output, start_job
from rl_prep.recipes.chunk_actions import delta_dimensions
from rl_prep.sets.edited import ROWS_FILE
from rl_prep.sets.origins import ORIGINS_FILE
from rl_prep.sets.split import Selection
from rl_prep.sets.store import Store, open_store

_CHUNK = 1 << 20


def _deltas(chosen: EpisodeSet, options: EditOptions) -> tuple[int, ...]:
    action, deltas = chosen.columns.get(chosen.roles.get("action", "")), tuple(map(int, options.delta or ()))
    if deltas and (not action or max(deltas) >= prod(action.shape)):
        has = f"the action has {count(prod(action.shape), 'dimension')}" if action else "the store has no actions"
        raise OptionError(f"--delta names dimension {max(deltas)}, but {has}. They are counted from 0.")
    if options.fps and options.delta is None and action and action.dtype.kind == "f":
        shown = delta_dimensions(chosen, chosen.columns[chosen.state], action) if chosen.state else []
        hint = f" The data suggests --delta {ids_text(shown)}." if shown else ""
        raise OptionError(
            f"--fps joins several steps into one, and has to know which dimensions of {action.name!r} say how far to "
            f"move, since those are summed. Give them as --delta 0-{prod(action.shape) - 1}, or say --delta none if "
            f"all are targets or speeds.{hint}"
        )
    return deltas


def _new_names(chosen: EpisodeSet, options: EditOptions) -> dict[str, str]:
    """For each stream that stays."""

    def find(name: str, flag: str) -> str:
        found = stream_name(chosen, name, flag, cameras=True)
        if found == SOURCE and chosen.padded:
            raise OptionError(f"A padded mix needs its column {SOURCE!r}. Leave that out of {flag}.")
        return found

    dropped = {find(name, "--drop") for name in options.drop}
    renamed = {find(old, "--rename"): new for old, new in (options.rename or {}).items()}
    found = {name: renamed.get(name, name) for name in chosen.streams if name not in dropped}
    if twice := [name for name in renamed.values() if [*found.values()].count(name) > 1]:
        raise OptionError(f"With --rename, two streams would be named {twice[0]!r}. Drop one, or choose another name.")
    return found


def _regions(chosen: EpisodeSet, given: Mapping[str, Any]) -> dict[str, Region]:
    regions = {}
    for name, text in given.items():
        if not (camera := chosen.cameras.get(names.match(name, chosen.cameras) or "")):
            raise OptionError(f"There is no camera {name!r}. Give --region one of: {listing(chosen.cameras, 30)}.")
        height, width = map(min, zip(*camera.sizes, strict=True))
        ends = zip(text.replace(",", ":").split(":"), (0, height, 0, width), strict=True)
        top, bottom, left, right = (int(end or usual) for end, usual in ends)
        if not (top < bottom <= height and left < right <= width):
            raise OptionError(
                f"--region {text} is empty, or reaches outside the frames of {camera.name!r}, which are "
                f"{listing(map(shape_text, camera.sizes))}. Give a part of 0:{height},0:{width}."
            )
        regions[camera.name] = top, bottom, left, right
    return regions


def _with_origins(chosen: EpisodeSet, has_pieces: bool) -> EpisodeSet:
    """A column that an earlier edit or a merge has added stays, so it leads back to the very first store."""
    episodes = chosen.episodes
    added = {SOURCE_STEP: whole_column(SOURCE_STEP, lambda rows: rows - episodes.starts.take(episodes.holding(rows)))}
    if has_pieces:
        added[SOURCE_EPISODE] = whole_column(SOURCE_EPISODE, lambda rows: episodes.ids.take(episodes.holding(rows)))
    return replace(
        chosen, columns={**chosen.columns, **{name: own for name, own in added.items() if name not in chosen.streams}}
    )


def _row_table(kept: Kept) -> Array:
    tables = []
    for rows in in_chunks(range(len(kept.ticks)), _CHUNK):
        tables.append(runs_of(kept.rows(rows)))
        tables[-1]["row"] += rows[0]
    return np.concatenate(tables)


def _write_columns(job: Job, columns: list[Stream], episodes: Episodes) -> list[ColumnSpec]:
    rows, specs, tasks = episodes.rows(), [], []
    job.need_room(len(rows) * sum(column.row_bytes for column in columns), "Use --drop, or choose another disk.")
    for number, column in enumerate(columns):
        spec, spans = column_spec(job.space, column, number, len(rows))
        specs.append(spec)
        tasks += [
            Task(Path(file).stem, len(span), partial(write_part, column, rows, span, file))
            for file, span in spans.items()
        ]
    job.run(Threads(), "Copying steps", "values", tasks)
    return specs


def _num_actions(
    parent: Store, chosen: EpisodeSet, options: EditOptions, action: Stream | None, episodes: Episodes
) -> int | None:
    if action is None or action.dtype.kind == "f":
        return None
    if not options.delta and not isinstance(chosen.columns[chosen.roles["action"]], Computed):
        return parent.spec.num_actions  # a model's outputs stay the same, whichever actions are left
    return int(reduced(episodes, action, "max").max()) + 1


def edit(store: StrPath, out: StrPath, **options: Any) -> Path:
    """Trim, cut or slow down a store's episodes, or change its columns and cameras, without copying a frame.

    Returns `out`. The options are those of `rl-prep edit`, with underscores. A dataset or compact shards keep their
    split and their choice of episodes.
    """
    asked, store, out = EditOptions.of(options), as_path("store", store), as_path("out", out)
    parent = open_store(Folder(store))
    check_output(out, [store, *parent.paths])
    with checked_reading():
        _edit(parent, out, asked)
    return out


def _edit(parent: Store, out: Path, options: EditOptions) -> None:
    chosen = with_selected(parent.chosen, parse_named(options.select or {}))
    chosen = chosen if options.tasks is None else with_tasks(chosen, options.tasks)
    regions, deltas = _regions(chosen, parse_named(options.region or {})), _deltas(chosen, options)
    kept = Kept.of(chosen, options)
    episodes = kept.episodes(int(parent.set.episodes.ids.max()))
    chosen = _with_origins(chosen, bool((episodes.ids != kept.whole.ids).any()))
    named, columns = _new_names(chosen, options), {}
    for old, column in chosen.columns.items():
        if old in named and (
            prod(column.shape) <= SMALL_VALUES or isinstance(column, Computed) or is_stepwise(chosen, old)
        ):
            columns[named[old]] = made = at_kept_rows(chosen, old, kept, deltas)
            made.name = named[old]
    roles, state = (
        {role: named[own] for role, own in chosen.roles.items() if own in named},
        named.get(chosen.state or ""),
    )
    numbers = [named[old] for old, column in chosen.columns.items() if old in named and not column.texts]
    origins = parent.origins.with_contents(parent.chosen)
    table = origins.table[places_of(parent.set.episodes, kept.whole.ids, "The edit")]
    table["id"] = episodes.ids
    selection = Selection(None, np.sort(episodes.ids[np.isin(kept.whole.ids, parent.selection.val)]))
    views = EditSpec(
        sources=list(origins.names),
        streams={new: None if new in columns else old for old, new in named.items()},
        regions={named[camera]: region for camera, region in regions.items() if camera in named},
    )
    pointer, rows, task = parent.pointer(out), _row_table(kept), chosen.task if options.tasks is not None else None
    tasks = task and [task.texts, array_digest(task.take(chosen.episodes.starts))]
    made_of = [
        pointer.contents,
        *selection.key,
        options.changed(),
        tasks,
        *map(array_digest, (rows, kept.whole.starts, kept.whole.stops)),
    ]
    with start_job(out, digest(["edit", pointer.path, chosen.fps, made_of]), options.overwrite, "edit") as job:
        if not job:
            return
        job.space.save(EPISODES_FILE, table_of(episodes, parent.spec.alignment))
        job.space.save(ROWS_FILE, rows)
        job.space.save(ORIGINS_FILE, table)
        selection.save(job.space)
        spec = StoreSpec(
            episodes=len(episodes),
            rows=len(kept.ticks),
            alignment=parent.spec.alignment,
            num_actions=_num_actions(parent, chosen, options, columns.get(roles.get("action", "")), episodes),
            roles=roles,
            state=None if state == names.main_state(numbers) else state or "",
            columns=_write_columns(job, list(columns.values()), episodes),
            cameras=[],
            padded={named[name]: list(own) for name, own in chosen.padded.items() if name in named},
            fps=options.fps or chosen.fps,
        )
        spec.fingerprint = digest([spec.without_descriptions(), views, job.files, pointer.contents])
        source = parent.folder.manifest.source
        job.finish(
            StoreManifest(
                format_version=3, source=source, options=options.saved(), store=spec, parents=[pointer], edit=views
            )
        )
