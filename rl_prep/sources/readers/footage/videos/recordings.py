"""The episodes that videos and their tables make up: their ids, and their places in the videos."""

import re
from collections import Counter
from dataclasses import dataclass, field

from rl_prep.core.errors import DataError
from rl_prep.sources.readers.footage.file_names import Cameras, as_ids
from rl_prep.sources.readers.footage.videos.names import file_ids
from rl_prep.sources.readers.footage.videos.scan import Span


@dataclass
class Recording:
    """An episode."""

    videos: Cameras
    spans: list[Span] = field(default_factory=list)
    id: int = 0
    steps: int | None = None  # None where only the video tells
    first_frame: int = 0  # these two are for a video that holds several episodes
    steps_after: int = 0
    frames: int = 0


def own_id(span: Span) -> int | None:
    return int(span.label) if span.label and re.fullmatch(r"\d{1,18}", span.label) else None


def gather(spans: list[Span], has_documents: bool) -> list[Recording]:
    found: dict[object, Recording] = {}
    for span in spans:
        table = span.table if has_documents or not span.videos else None
        key = table, span.label, span.part, tuple(span.videos.values())
        found.setdefault(key, Recording(span.videos)).spans.append(span)
    return list(found.values())


def give_ids(recordings: list[Recording], tables: list[str]) -> bool:
    """The tables' own numbers, else those of the files, else running ones. Says whether they are the tables' own."""
    own = as_ids([own_id(each.spans[0]) for each in recordings])
    files, by_file = [each.spans[0].table for each in recordings], dict(zip(tables, file_ids(tables), strict=True))
    ids = own or as_ids([by_file[name] for name in files]) or range(len(files))
    for recording, number in zip(recordings, ids, strict=True):
        recording.id = number
    return own is not None


def place_in_videos(recordings: list[Recording]) -> None:
    """Count the rows of step tables. Episodes that share a video follow each other in it."""
    totals: Counter[str] = Counter()
    shown = [(each, next(iter(each.videos.values()))) for each in recordings if each.videos]
    for recording, video in shown:
        recording.steps, recording.first_frame = sum(each.rows for each in recording.spans), totals[video]
        totals[video] += recording.steps
    for recording, video in shown:
        recording.steps_after = totals[video] - recording.first_frame - (recording.steps or 0)
        first, last = recording.spans[0].place, recording.spans[-1].place
        if recording.steps != totals[video] and last - first >= len(recording.spans):
            raise DataError(
                f"{video} holds several episodes, but their rows alternate in {recording.spans[0].table}. Put the "
                "rows in the order of the frames."
            )
