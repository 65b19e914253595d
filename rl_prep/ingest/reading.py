"""The first half of `fetch`: choosing a source's parts, drafting their mapping, and reading their rows."""

import logging
import re
from collections.abc import Collection, Sequence
from functools import cached_property

import msgspec
import numpy as np

from rl_prep.core import clocks, names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count
from rl_prep.core.progress import note, quiet
from rl_prep.core.ranges import Ranges
from rl_prep.disk.manifest import digest
from rl_prep.ingest import blocks
from rl_prep.ingest.cutting import Cut, cut, cut_at_time_limit, split
from rl_prep.ingest.next_states import follow_next_states
from rl_prep.ingest.rows import StoreRows, stated_episodes, store_rows, without_padding
from rl_prep.ingest.scratch import ScratchFile, ScratchTable, scratch_tasks
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job
from rl_prep.sources.account import accounting
from rl_prep.sources.drafting import Draft, draft
from rl_prep.sources.episodes import EPISODE_NUMBER, Part, Source, Unit, units_of
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import first_value, is_path
from rl_prep.sources.layout import Layout
from rl_prep.sources.mapping import Entries, Mapping
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.paths import NamedFiles
from rl_prep.sources.roles import FLAGS, MARKS
from rl_prep.sources.survey import Survey

# The entries that make no difference to the scratch files, which so outlive an answer about one of them.
_LATER = re.compile(
    "alignment|autoreset|bounds|colors|depth_scale|done|end_flags|flip|fps|gaps|last_row|padding|time_limit|trim_end"
)
# What --plan looks at.
_PLAN_BYTES, _PLAN_PARTS, _PLAN_VIDEOS, _PLAN_FRAMES = 128 << 20, 256, 8, 4096


def _holds_one_episode(source: Source, layout: Layout, part: Part) -> bool:
    """Whether the marks in the part's first rows are those of one episode, with the part's own id."""
    with reading(part.file):
        arrays = next(source.look(part) if source.look else source.reader.read([part], None)).arrays
        own = {role: np.ravel(arrays[name][:]) for role in MARKS if (name := layout.role(role) or "") in arrays}
    ids, ended = own.get("episode", np.array([part.id])), [own[role] == 1 for role in FLAGS if role in own]
    return (
        len(set(ids.tolist())) == 1
        and (ids.dtype == object or ids[0] == part.id)
        and ("step" not in own or len(set(own["step"].tolist())) == len(own["step"]))
        and ("episode" in own or not any((flags[:-2] & ~flags[1:-1]).any() for flags in ended))
    )


def _has_enough(found: Cut, newest: int, options: FetchOptions) -> bool:
    """Whether the episodes that were asked for are all there, and the newest file added nothing to them."""
    chosen = options.choose(found.ids, strict=False)
    wanted = min(sum(last - first + 1 for first, last in options.id_ranges) or 2**62, options.max_episodes or 2**62)
    added = set(found.runs["episode"][found.runs["unit"] == newest].tolist())
    return found.in_order and len(chosen) >= wanted and bool(added) and added.isdisjoint(chosen.tolist())


def _cut_at_pauses(found: Cut, scratch: ScratchTable, layout: Layout) -> Cut:
    if layout.mapping.gaps != "end" or not (time := layout.role("time")):
        return found
    run, addresses = Ranges(found.runs["address"], found.runs["length"]).locate(np.arange(scratch.rows))
    has_time = ~scratch.is_padded(time, addresses)
    inside = np.flatnonzero((np.diff(found.runs["episode"][run]) == 0) & has_time[1:] & has_time[:-1])
    times = scratch.numbers(time, addresses)
    return split(found, inside[clocks.breaks(times[inside + 1] - times[inside])] + 1)


class Reading:
    def __init__(self, source: Source, options: FetchOptions) -> None:
        self.source, self.options = source, options
        self.survey, self._shown = Survey(source, options), Mapping()
        self.by_part = self._parts_are_episodes()
        parts = source.parts
        if self.by_part:
            parts = [parts[at] for at in options.choose([part.id or 0 for part in parts])]
        self.parts = self._for_a_plan(parts) if options.plan else parts
        self.units = units_of(self.parts, source.per_unit)
        # On the Hub, a request for some episodes downloads one file at a time, and stops when it has them.
        self._spares = source.files.remote and options.selects and not self.by_part and source.lengths is None
        if self._spares:
            self._survey_first()
        else:
            if source.files.remote and not options.plan:
                source.files.check_room(self._foreseen())
            self.survey.add(self.parts if source.files.remote else parts)
        self.draft = self._drafted()
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def _foreseen(self) -> list[str]:
        """The tables and the videos, as far as they are known before any is downloaded."""
        source, asked = self.source, (*self.options.camera, *self.options.roles.get("frames", ()))
        chosen = {names.match(name, source.filmed) for name in asked}
        cameras = [name for name in source.filmed if name in chosen or not (asked or "frames" in self.options.roles)]
        with accounting(), quiet(logging.ERROR):  # what is left out is said once it is certain
            videos = source.needs(self.parts, cameras) if source.filmed or source.videos else ()
        return [*(name for part in self.parts for name in source.tables(part)), *videos]

    def _survey_first(self) -> None:
        for part in self.source.parts:
            if not self.survey.file:
                self.survey.add([part])

    def _drafted(self) -> Draft:
        return draft(self.source, self.survey, self.options, self._shown)

    @property
    def layout(self) -> Layout:
        return self.draft.layout

    def learn(self, entries: Entries, reason: str) -> None:
        """Take in what a test on the data has shown."""
        self._shown.offer(entries, "data", reason)
        self.draft = self._drafted()

    def _parts_are_episodes(self) -> bool:
        """Whether --episodes can choose among the parts, so that no other is read."""
        source, first = self.source, self.source.parts[0]
        is_cut_by_user = any(self.options.roles.get(role) for role in ("episode", "step"))
        if first.id is None or (source.listed and not is_cut_by_user):
            return first.id is not None
        if not self.options.selects:
            return False
        self._survey_first()
        layout = self._drafted().layout
        if layout.offsets or layout.mapping.axes not in (None, "step"):
            return False
        are_numbered = all(EPISODE_NUMBER.search(part.file) for part in source.parts)
        is_costly = bool(source.all_files) or (source.files.remote and are_numbered)
        return layout.mapping.bounds == "whole" or (is_costly and _holds_one_episode(source, layout, first))

    def _for_a_plan(self, parts: Sequence[Part]) -> Sequence[Part]:
        if self.source.lengths is not None:  # the metadata leaves nothing to test
            return parts[:1]
        parts = parts[: _PLAN_VIDEOS if self.source.videos else _PLAN_PARTS]
        files = list(dict.fromkeys(part.file for part in parts))
        sizes = np.cumsum([self.source.files.sizes.get(name, 0) for name in files])
        affordable = set(files[: max(int(sizes.searchsorted(_PLAN_BYTES)), 1)])
        return [part for part in parts if part.file in affordable]

    @cached_property
    def needed(self) -> Collection[str]:
        """The files beside the parts' own that the chosen cameras and columns are in, but for pictures."""
        layout = self.layout
        return self.source.needs(self.parts, [*layout.shapes, *layout.cameras, *layout.next_columns.values()])

    @cached_property
    def pictures(self) -> dict[tuple[int, str], list[str | None]]:
        """For each unit and each column of paths, the file of each row."""
        source, layout, finder = self.source, self.layout, NamedFiles(self.source.files)
        cameras = [name for name in layout.cameras if name not in layout.videos]
        columns = [*cameras, *(layout.twins[name] for name in cameras if name in layout.next_columns)]
        if not (columns := [name for name in columns if is_path(first_value(self.survey.rows[name]))]):
            return {}
        source.files.get(name for part in self.parts for name in source.tables(part))
        source.files.get(self.needed if layout.videos else ())
        return {
            (number, name): [
                finder.find(unit.file, path) if is_path(path) else None
                for path in blocks.frames(source.reader, layout, unit, name)
            ]
            for number, unit in enumerate(self.units)
            for name in columns
        }

    @property
    def inputs(self) -> set[str]:
        """Every file that is read."""
        tables = (name for part in self.parts for name in self.source.tables(part))
        pictures = (name for own in self.pictures.values() for name in own if name)
        return {*tables, *self.needed, *pictures, *self.source.files.used}

    def reading_key(self, fingerprint: str) -> str:
        """Changes with all that decides what a unit's rows are."""
        layout, options = self.layout, self.options
        entries = {key: layout.mapping[key] for key in layout.mapping.basis if not _LATER.fullmatch(key)}
        return digest([fingerprint, entries, layout.shapes, options.revision, options.config, options.split])

    def frames_key(self, fingerprint: str) -> str:
        """Changes with all that decides which frames a unit has, and in what order."""
        mapping = self.layout.mapping
        joins = [mapping.frame_files, mapping.step_files, mapping.columns] if mapping.format == "footage" else []
        return digest([fingerprint, mapping.format, mapping.axes, mapping.names, joins, self.layout.channels])

    def _scratch(self, job: Job, engine: Engine, units: Sequence[Unit], fingerprint: str) -> ScratchTable:
        source = self.source
        source.files.get(name for unit in units for part in unit.parts for name in source.tables(part))
        source.files.get(self.needed if not source.filmed else ())
        tasks = scratch_tasks(source, self.layout, units, self.reading_key(fingerprint))
        results = job.run(engine, "" if self._spares else "Reading steps", "files", tasks)
        files = [file for own in msgspec.convert(results, list[list[ScratchFile]]) for file in own]
        return ScratchTable(job.space.root, units, files)

    def _cut(self, job: Job, engine: Engine, fingerprint: str) -> tuple[ScratchTable, Cut]:
        found = None
        for read in range(1 if self._spares else len(self.units), len(self.units) + 1):
            if self._spares:
                self.survey.add(self.units[read - 1].parts)
                self.draft = self._drafted()
            scratch = self._scratch(job, engine, self.units[:read], fingerprint)
            found = cut(scratch.runs(), scratch.units, self.layout, self.by_part) if scratch.rows else None
            if found and read < len(self.units) and _has_enough(found, read - 1, self.options):
                files = f"{count(read, 'file')} of {len(self.units):,}"
                note(f"Found the episodes in the first {files}, and downloaded no more.")
                self.units, self._spares = self.units[:read], False
                break
        if found is None:
            raise DataError(f"{self.source.files.label} has no rows. Check that this is the right source and split.")
        return scratch, found

    def _chosen(self, found: Cut, scratch: ScratchTable) -> Array:
        source, options = self.source, self.options
        if source.lengths is not None:
            return stated_episodes(found, source.lengths, scratch, is_all=not source.omits_episodes)
        chosen = np.arange(len(found.ids)) if self.by_part or options.plan else options.choose(found.ids)
        if options.plan and self.layout.cameras:
            rows = np.cumsum(np.bincount(found.runs["episode"], found.runs["length"]))
            return chosen[: rows.searchsorted(_PLAN_FRAMES) + 1]
        return chosen

    def rows(self, job: Job, engine: Engine, fingerprint: str) -> tuple[ScratchTable, Cut, StoreRows]:
        scratch, found = self._cut(job, engine, fingerprint)
        layout = self.layout
        if layout.next_columns.keys() & set(layout.cameras):
            self.source.files.get(name for own in self.pictures.values() for name in own if name)
        found = _cut_at_pauses(without_padding(found, scratch, layout), scratch, layout)
        found = cut_at_time_limit(found, layout.mapping.time_limit)
        found = follow_next_states(found, self.source, layout, scratch, engine)
        rows, warnings = store_rows(found, self._chosen(found, scratch), scratch, layout)
        self.notes, self.warnings = found.notes, [*self.draft.warnings, *found.warnings, *warnings]
        return scratch, found, rows
