"""Testing a drafted mapping against the data. A test gives a fact, a question, or nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import warn
from rl_prep.disk import images
from rl_prep.ingest.blocks import NO_ACTION, STARTS
from rl_prep.ingest.reading import Reading
from rl_prep.ingest.rows import StoreRows
from rl_prep.sets.alignment import shown_alignment
from rl_prep.sets.jumps import Doubt, Jumps
from rl_prep.sources.files.frames import encoded, first_value
from rl_prep.sources.layout import Layout
from rl_prep.sources.mapping import Entries
from rl_prep.sources.options import as_flags
from rl_prep.sources.questions import Answer, Question, brief
from rl_prep.sources.roles import FLAGS, OFFSETS

MEANINGS = {"from": "a row's action followed its observation", "into": "a row's action led to its observation"}
_ANSWERS = {  # for each kind of doubt, what it means to act on it, and not to
    "hidden_bounds": ("They are the episodes' bounds", "The episodes are right as they are"),
    "late_reset": ("The environment reset itself a step late", "The rows are right"),
    "early_reset": ("Drop those rows", "The rows are right"),
    "false_bounds": ("Episodes go on from one file into the next", "Each file ends an episode"),
    "padding": ("Drop the rows at the ends whose state is all zeros", "They are steps"),
    "gaps": ("End an episode at each", "The rows follow each other all the same"),
}
_AS_IT_IS = {"autoreset": "none", "gaps": "ignore", "padding": "none"}


@dataclass(frozen=True)
class Fact:
    entries: Entries
    reason: str


def _jumps(layout: Layout, rows: StoreRows, found: EpisodeSet) -> Jumps:
    """End flags may be hidden bounds too, unless they are known to stay set."""
    roles = (own for role, own in layout.roles.items() if role not in FLAGS or rows.has_inner_terminals)
    taken = {layout.action, layout.state, *(name for own in roles for name in own)}
    return Jumps(found, [name for name in found.columns if name not in taken], rows.environments, frames=True)


def alignment_of_fillers(reading: Reading, rows: StoreRows) -> Fact | None:
    """A row without an action shows on which side of the observations the actions lie. A few nulls may be faults."""
    layout, firsts, lasts = reading.layout, rows.table["first_filler"], rows.table["last_filler"]
    if layout.mapping.alignment or layout.mapping.autoreset == "next-step" or (firsts.any() and lasts.any()):
        return None
    if not layout.action and not layout.role("reward"):
        return Fact({"alignment": "from"}, "there are no actions or rewards")
    if (share := (firsts | lasts).mean()) < 0.5 and not (share and reading.survey.has_last):
        return None
    side, edge = ("into", "first") if firsts.any() else ("from", "last")
    return Fact({"alignment": side}, f"the {edge} rows have no action")


def _both_readings(found: EpisodeSet) -> list[str]:
    episodes, name = found.episodes, found.roles.get("action") or found.roles["reward"]
    at = int((episodes.lengths > 2).argmax())
    rows = np.arange(episodes.starts[at], min(episodes.starts[at] + 3, episodes.stops[at]))
    state = found.columns[found.state] if found.state else None
    numbered = [f"{'frame' if found.cameras else 'row'} {step}" for step in range(len(rows))]
    seen = list(map(brief, state.take(rows))) if state else numbered
    acted = list(map(brief, found.columns[name].take(rows)))
    return [
        f"{side}:  {seen[0]}"
        + "".join(f"  --{name} {acted[step + shift]}-->  {seen[step + 1]}" for step in range(len(rows) - 1))
        for shift, side in enumerate(MEANINGS)
    ]


def evidence_of(found: EpisodeSet) -> str | None:
    try:
        return shown_alignment(found)
    except DataError as error:  # a frame that fails only in decoding does not stop a fetch, which only copies it
        warn(f"The alignment was not checked. {error.args[0]}")
        return None


def check_alignment(
    reading: Reading, rows: StoreRows, found: EpisodeSet, evidence: str | None
) -> Iterator[Fact | Question]:
    """A writer that is known only by the names of its columns must not be at odds with the data."""
    layout, mapping = reading.layout, reading.layout.mapping
    is_by_names = mapping.basis.get("alignment") == "format" and not reading.source.mapping.alignment
    acts_on_reset = mapping.first_row == "reset" and (rows.first_marks & (STARTS | NO_ACTION) == STARTS).any()
    if not mapping.alignment and mapping.autoreset == "next-step":
        shows_resets = any(doubt.kind == "early_reset" for doubt in _jumps(layout, rows, found).wrong_resets())
        yield Fact({"alignment": "into" if shows_resets else evidence or "from"}, "the rows after the ends fit that")
        return
    if not mapping.alignment and evidence and not len(rows.fillers):
        yield Fact({"alignment": evidence}, "that action explains each change best")
        return
    if not mapping.alignment:
        problem = "neither its format nor its data says"
    elif is_by_names and (acts_on_reset or (evidence not in (None, mapping.alignment) and not len(rows.fillers))):
        meaning = MEANINGS[mapping.alignment]
        problem = f"it is named like {layout.title}, where {meaning}, but its data goes against that"
    else:
        return
    yield Question(
        f"Did each row's action follow its observation, or lead to it? For {reading.survey.file}, {problem}.",
        [
            Answer("It followed, as when (obs, action) is saved before env.step", {"alignment": "from"}),
            Answer("It led to it, as when the action is saved with the obs that env.step gave", {"alignment": "into"}),
        ],
        _both_readings(found),
    )


def _question(doubt: Doubt, layout: Layout, file: str) -> Question:
    (yes, no), remedy = _ANSWERS[doubt.kind], doubt.remedy
    key = next(iter(remedy))
    refusal = {key: _AS_IT_IS[key]} if key in _AS_IT_IS else {"bounds": layout.mapping.bounds}
    if key == "columns.episode":
        remedy = {key: (*layout.roles.get("episode", ()), *remedy[key])}
    elif key == "columns.done":  # flags cut only where nothing else does
        others = (role for role in ("episode", "step", *OFFSETS) if layout.role(role))
        remedy = remedy | {f"columns.{role}": () for role in others} | {"bounds": "marked"}
    return Question(f"{file}: {doubt.message}", [Answer(yes, remedy), Answer(no, refusal)], doubt.shown)


def _doubts(jumps: Jumps, rows: StoreRows, layout: Layout) -> Iterator[Doubt]:
    """Only of what neither the user nor the format has stated."""
    mapping, is_counted = layout.mapping, bool(layout.role("episode") or layout.role("step"))
    is_given = any(mapping.basis.get(f"columns.{role}") == "you" for role in ("episode", *OFFSETS))
    if not mapping.padding and mapping.format in ("arrays", "tables"):
        yield from jumps.padding()
    if mapping.last_row in ("state", "by-reward") and mapping.basis["last_row"] != "you":
        yield from jumps.false_last_states()
    if not mapping.is_stated("bounds") and not is_given:
        yield from jumps.hidden_bounds()
    if not mapping.autoreset and not mapping.trim_end and mapping.basis["bounds"] != "format":
        yield from (own for own in jumps.wrong_resets() if own.kind != "late_reset" or mapping.alignment != "into")
    if not mapping.gaps and mapping.format != "lerobot":  # whose rows keep the stated rate by definition
        is_open = not is_counted and "time" not in mapping.columns and not mapping.is_stated("bounds")
        yield from jumps.gaps(layout.role("time"), any_column=is_open)
    if mapping.bounds == "marked" and not mapping.is_stated("bounds") and not layout.role("step"):
        yield from jumps.false_bounds(rows.file_ends & ~rows.table["last_filler"])


def check_bounds(reading: Reading, rows: StoreRows, found: EpisodeSet) -> Iterator[Fact | Question]:
    layout = reading.layout
    try:
        doubt = next(_doubts(_jumps(layout, rows, found), rows, layout), None)
    except DataError as error:
        warn(f"The episodes' bounds were not checked. {error.args[0]}")
        return
    if doubt and doubt.kind == "late_reset" and layout.mapping.bounds == "whole":
        raise DataError(
            f"{reading.survey.file}: {doubt.message} Each first row belongs to another episode. Drop it when "
            "you record, or say --autoreset none."
        )
    if doubt and doubt.is_sure and doubt.kind in ("late_reset", "false_last_state"):
        warn(f"{doubt.message} It is read as with {' '.join(as_flags(doubt.remedy))}.")
        implied = {"alignment": "from"} if doubt.kind == "late_reset" else {}
        yield Fact(doubt.remedy | implied, "the jumps in the observations show it")
    elif doubt:
        yield _question(doubt, layout, reading.survey.file)


def check_last_states(reading: Reading, rows: StoreRows) -> None:
    lacking, mapping = rows.table["id"][~rows.table["last_filler"]], reading.layout.mapping
    should_all = reading.survey.has_last and mapping.bounds == "whole" and not mapping.trim_end
    if should_all and 0 < len(lacking) < len(rows.table):
        warn(
            f"There are as many observations as actions in {count(len(lacking), 'episode')} ({listing(lacking)}), "
            "where the others have one more. The last state counts as not recorded. If it is the first that is "
            "missing, leave those out with --episodes."
        )


def check_colors(reading: Reading, picture: Path | None) -> Iterator[Question]:
    """Saves the first frame in both readings, side by side."""
    if not (cameras := reading.draft.unknown_colors):
        return
    if picture:
        pixels = images.decode(encoded(first_value(reading.survey.rows[cameras[0]])) or b"", 3)
        Image.fromarray(np.hstack([pixels, pixels[..., ::-1]])).save(picture)
    yield Question(
        f"{reading.layout.title} encodes its JPEGs with OpenCV, so red and blue may be swapped in {listing(cameras)}."
        + (f" Which half of {picture} looks right?" if picture else ""),
        [
            Answer("The left, as an image viewer shows them", {"colors": "rgb"}),
            Answer("The right, as OpenCV reads them back", {"colors": "bgr"}),
        ],
    )
