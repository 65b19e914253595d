"""The second half of `fetch`: writing a store, testing its mapping against it, and writing it again if need be."""

from math import prod
from pathlib import Path

from rl_prep.core import names
from rl_prep.core.messages import listing, shell_word
from rl_prep.core.progress import note, warn
from rl_prep.disk.episode_table import EPISODES_FILE
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.manifest import Linked, digest
from rl_prep.disk.specs import EXTENTS_SUFFIX, ColumnSpec, StoreSpec
from rl_prep.ingest import checks
from rl_prep.ingest.columns import write_columns
from rl_prep.ingest.frames import expected_bytes, write_frames
from rl_prep.ingest.leftovers import account_for_arrays
from rl_prep.ingest.reading import Reading
from rl_prep.ingest.rows import StoreRows
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job
from rl_prep.sets.store import open_set
from rl_prep.sources.layout import Layout, split_slice
from rl_prep.sources.questions import Asked, Question


def _dimensions(column: ColumnSpec, reading: Reading) -> tuple[str, ...]:
    """The source's names for a column's components, if it has one for each. A joined column has those of its parts."""
    layout, parts = reading.layout, column.name.split("+")
    named: list[str] = []
    for name, part in map(split_slice, parts):
        is_single = len(parts) > 1 and layout.shapes.get(name) == ()
        named += reading.source.dimensions.get(name, [name] * is_single)[part or slice(None)]
    return tuple(named) if len(named) == prod(column.shape) and len(column.shape) < 2 else ()


def _write(
    job: Job, engine: Engine, reading: Reading, scratch: ScratchTable, rows: StoreRows, own_ids: bool, fingerprint: str
) -> StoreSpec:
    source, layout = reading.source, reading.layout
    source.files.get(reading.needed)
    job.need_room(
        expected_bytes(reading, scratch, rows, job.out), "Use --max-episodes or --camera, or choose another disk."
    )
    job.space.save(EPISODES_FILE, rows.table)
    columns, num_actions = write_columns(job, reading, scratch, rows, own_ids, reading.reading_key(fingerprint))
    for column in columns:
        column.dimensions, column.parts = _dimensions(column, reading), source.parts_of.get(column.name, {})
    cameras, fps = write_frames(job, engine, reading, scratch, rows, key := reading.frames_key(fingerprint)), None
    if layout.videos:
        from rl_prep.ingest.videos import write_videos  # av takes a while to import

        videos, fps = write_videos(job, engine, reading, scratch, rows, key)
        cameras |= videos
    terminal = (layout.role("terminal") or layout.role("done")) if rows.has_inner_terminals else None
    roles = {"action": layout.action, "reward": layout.role("reward"), "terminal": terminal}
    numbers = [column.name for column in columns if not column.texts]
    state = layout.state if layout.state in numbers else None
    return StoreSpec(
        episodes=len(rows.table),
        rows=len(rows.ranges),
        alignment=layout.mapping.alignment or "from",  # without fillers, the rows are the same either way
        num_actions=num_actions,
        roles={role: name for role, name in roles.items() if name},
        state=None if state == names.main_state(numbers) else state or "",
        columns=columns,
        cameras=[cameras[name] for name in layout.cameras],
        fps=layout.mapping.fps or fps,
    )


def links(job: Job, reading: Reading, store: StoreSpec, start: Path) -> Linked | None:
    """How a store in the folder `start` finds the videos that were left at the source."""
    names = {
        file.file: str(file.source) for camera in store.cameras for file in camera.files if file.file in job.linked
    }
    return reading.source.files.link(names, start) if names else None


def _say_how(layout: Layout, rows: StoreRows) -> None:
    mapping, flag = layout.mapping, layout.lone_flag
    chosen = [f"{role}={','.join(own) or 'none'}" for role, own in mapping.columns.items() if own or role == "frames"]
    note(f"Format: {layout.title}. Columns: {', '.join(chosen)}.")
    if mapping.axes not in (None, "step", "episode"):
        note(f"The arrays' leading axes are {mapping.axes}.")
    if flag and mapping.done == "by-length" and (timeouts := int((~rows.table["terminal"] & rows.are_flagged).sum())):
        note(
            f"The lone flag {flag!r} is taken as a time-out on the {timeouts:,} longest episodes, and as terminal on "
            "any other; --done says otherwise."
        )
    elif flag:
        taken, other = ("truncated", "terminal") if mapping.done == "truncated" else ("terminal", "truncated")
        note(f"The lone flag {flag!r} is taken as {taken}; --done {other} says otherwise.")
    if layout.next_columns:
        note(f"Each episode's last state is taken from {listing(layout.next_columns.values())}.")
    for name, code in layout.depths.items() if mapping.basis.get("columns.depth") != "format" else ():
        unit = {1: "metres", 0.001: "millimetres"}.get(code.scale, f"steps of {code.scale:g} metres")
        note(f"The depth {name!r} is read as {unit}; --set depth_scale=METRES says what else a step of 1 is.")
    if mapping.one_hot:
        note(f"One-hot actions become integers; --column {shell_word(f'action={layout.action}')} keeps them.")
    if not layout.action:
        parts = ",".join(name for name in layout.shapes if names.plain(name).startswith("action"))
        advice = f" To join its parts, say --column {shell_word(f'action={parts}')}" if parts else ""
        note(f"There is no action column.{advice}")


def _say_alignment(layout: Layout, store: StoreSpec) -> None:
    stated = {"you": "You said so", "format": f"That is the convention of {layout.title}"}
    if reason := stated.get(layout.mapping.basis["alignment"]):
        reason += ". The data agrees" * (store.evidence == store.alignment)
    reason = reason or f"That is known because {layout.mapping.reasons['alignment']}"
    note(f"Alignment: {store.alignment}, so {checks.MEANINGS[store.alignment]}. {reason}.")
    if store.evidence and store.evidence != store.alignment:
        warn(
            f"The data goes against that alignment: its changes are best explained if {checks.MEANINGS[store.evidence]}"
            f". Check the recorder, and if the actions are a step off, say --alignment {store.evidence}."
        )


def write_store(job: Job, engine: Engine, reading: Reading, fingerprint: str) -> StoreSpec:
    """Each pass keeps the tasks of the last where they are the same. It ends when the data shows nothing new."""
    evidence: dict[str, str | None] = {}  # for each arrangement of the rows that was tested
    while True:
        job.space.written.clear()
        job.linked.clear()
        scratch, cut, rows = reading.rows(job, engine, fingerprint)
        questions = list(checks.check_colors(reading, None if reading.options.plan else job.work / "colors.png"))
        if questions and not reading.options.plan:
            raise Asked(*questions)
        found: list[checks.Fact | Question] = list(filter(None, [checks.alignment_of_fillers(reading, rows)]))
        if not found:
            store = _write(job, engine, reading, scratch, rows, cut.own_ids, fingerprint)
            written = open_set(
                ListedFiles(job.space.root, job.files, links(job, reading, store, job.space.root)), store
            )
            if (tested := job.files[EPISODES_FILE].hash) not in evidence:
                found += checks.check_bounds(reading, rows, written)
                evidence[tested] = checks.evidence_of(written) if not found or reading.options.plan else None
            if not found or (reading.options.plan and isinstance(found[0], Question)):
                found += checks.check_alignment(reading, rows, written, evidence[tested])
        if facts := [fact for fact in found[:1] if isinstance(fact, checks.Fact)]:
            reading.learn(facts[0].entries, facts[0].reason)
            continue
        if questions := questions + [question for question in found if isinstance(question, Question)]:
            raise Asked(*questions)
        break
    mapping = reading.layout.mapping
    mapping.offer({"end_flags": "runs"} if cut.flags_in_runs else {}, "data", "the flag stays set from row to row")
    store.evidence = evidence[tested]
    is_by_evidence = mapping.basis["alignment"] == "data" and not len(rows.fillers) and store.evidence
    store.aligned_by = "user" if mapping.basis["alignment"] == "you" else "evidence" if is_by_evidence else "format"
    contents = {name: entry for name, entry in job.files.items() if not name.endswith(EXTENTS_SUFFIX)}
    store.fingerprint = digest([store.without_descriptions(), contents])
    _say_how(reading.layout, rows)
    _say_alignment(reading.layout, store)
    if reading.options.link and not job.linked:
        warn("--link leaves videos where they are, and this source has none. Everything is in the store.")
    account_for_arrays(reading)
    checks.check_last_states(reading, rows)
    for message in reading.notes:
        note(message)
    for message in reading.warnings:
        warn(message)
    return store
