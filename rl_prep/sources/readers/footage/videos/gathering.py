"""Reading the paired tables that are needed, and accounting for the videos and tables that have no partner."""

import posixpath

from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.core.progress import warn
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.kinds import TABLE_KINDS
from rl_prep.sources.readers.footage.samples import ColumnSamples
from rl_prep.sources.readers.footage.videos.document_steps import count_steps
from rl_prep.sources.readers.footage.videos.names import file_ids, videos_among
from rl_prep.sources.readers.footage.videos.pairing import Pairing, all_tables
from rl_prep.sources.readers.footage.videos.recordings import Recording, gather, give_ids, own_id, place_in_videos
from rl_prep.sources.readers.footage.videos.scan import Scan, Span
from rl_prep.sources.readers.survey import Survey


def _is_episode(spans: list[Span], number: int) -> bool:
    """Whether a table holds one episode, and gives it no other number than its name does."""
    return len(spans) == 1 and own_id(spans[0]) in (None, number)


def _scan_chosen(survey: Survey, pairing: Pairing) -> tuple[Scan, list[Span]] | None:
    """Only the tables of the chosen episodes, where that spares downloads and the files' names tell which they are."""
    files, options, tables = survey.files, survey.options, pairing.tables
    ids = dict(zip(tables, file_ids(tables), strict=True))
    if not (files.remote and options.selects and _is_episode(pairing.first, ids[pairing.first[0].table])):
        return None
    needed = [tables[at] for at in options.choose(list(ids.values()))]
    scan = Scan(files, options, pairing.has_documents)
    spans = scan.spans(needed)
    if [each.table for each in spans] != needed or not all(_is_episode([one], ids[one.table]) for one in spans):
        return None
    spared = set(tables).difference(needed)
    leave_out("file", (name for name in tables if name in spared), "of other episodes", warning=False)
    return scan, spans


def _report_unpaired(survey: Survey, recordings: list[Recording], videos: list[str], is_whole: bool) -> None:
    files, paired = survey.files, {video for each in recordings for video in each.videos.values()}
    own = paired.union(videos)
    leave_out("file", (name for name in videos_among(files.sizes) if name not in own), "of another split", False)
    reason = "no table has its steps" if is_whole else "not of the chosen episodes"
    leave_out("file", (name for name in videos if name not in paired), reason, warning=is_whole)
    tables = {span.table for each in recordings if each.videos for span in each.spans}
    leave_out("file", (name for name in all_tables(survey) if name not in tables), "it has no video or no rows", True)
    if lost := [each.id for each in recordings if not each.videos and each.spans[0].table in tables]:
        warn(f"Leaving out episode {listing(lost)}: there is no video.")
    if not paired:
        raise DataError(f"The chosen episodes of {files.label} have no videos. Restore them, or choose others.")


def _tables_of_other_splits(survey: Survey, pairing: Pairing) -> list[str]:
    if survey.kind not in TABLE_KINDS:
        return []
    own, suffix = set(survey.data_files), posixpath.splitext(pairing.tables[0])[1]
    return [name for name in all_tables(survey) if name not in own and name.endswith(suffix)]


def find_recordings(survey: Survey, pairing: Pairing, videos: list[str]) -> tuple[ColumnSamples, list[Recording], bool]:
    """The tables' columns, their episodes, and whether the ids of those are the tables' own."""
    spared, whole = _scan_chosen(survey, pairing), Scan(survey.files, survey.options, pairing.has_documents)
    scan, spans = spared or (whole, whole.spans(pairing.tables))
    pairing.give_videos(survey.files, spans, videos)
    recordings = gather(spans, pairing.has_documents)
    are_own = give_ids(recordings, pairing.tables)
    _report_unpaired(survey, recordings, videos, is_whole=not spared)
    others = _tables_of_other_splits(survey, pairing)
    scan.samples.add_keys_of(survey.files, others, survey.options, may_download=not spared)
    if pairing.has_documents:
        for recording in recordings:
            count_steps(recording, survey.options)
    else:
        place_in_videos(recordings)
    return scan.samples, recordings, are_own
