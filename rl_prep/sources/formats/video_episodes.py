"""Videos with tables beside them, as VPT and IRASim have them, and videos alone. Row i goes with frame i."""

from dataclasses import replace

from rl_prep.core.errors import OptionError
from rl_prep.disk.images import SUFFIXES
from rl_prep.sources.files.kinds import TABLE_KINDS
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.splits import select_split
from rl_prep.sources.readers.choose_layout import choose_layout
from rl_prep.sources.readers.footage.columns import ChosenColumns
from rl_prep.sources.readers.footage.videos import names as video_names
from rl_prep.sources.readers.footage.videos.choice import choose_videos
from rl_prep.sources.readers.footage.videos.document_steps import unfit_lists
from rl_prep.sources.readers.footage.videos.gathering import find_recordings
from rl_prep.sources.readers.footage.videos.pairing import Pairing, all_tables, find_pairing, of_other_splits
from rl_prep.sources.readers.footage.videos.readers import (
    DocumentsBesideVideos,
    EpisodeRows,
    PairedUnit,
    StepsBesideVideos,
    VideosAlone,
    paired_units,
)
from rl_prep.sources.readers.footage.videos.recordings import Recording
from rl_prep.sources.readers.layout import Layout
from rl_prep.sources.readers.source import Source
from rl_prep.sources.readers.survey import Survey

_OTHER_DATA = (".pkl", ".pickle", ".pt", ".pth", ".zip", ".7z", ".rar", ".npy")
_PICTURES_A_VIDEO = 2  # with more, the pictures are the data, not thumbnails


def _pairing(survey: Survey) -> tuple[Pairing | None, list[str]]:
    """How the chosen split's tables pair, and that split's videos."""
    files, videos, tables = survey.files, video_names.videos_among(survey.files.sizes), all_tables(survey)
    if not tables:
        return None, videos
    chosen = survey.data_files if survey.kind else select_split(files, tables, survey.options)
    others = of_other_splits(videos, chosen, tables)
    videos = [name for name in videos if name not in others]
    return find_pairing(survey, chosen, videos), videos


def _are_the_data(files: Files, videos: list[str]) -> bool:
    other = sum(size for name, size in files.sizes.items() if name.lower().endswith(_OTHER_DATA) or ".tfrecord" in name)
    pictures = sum(name.lower().endswith(SUFFIXES) for name in files.sizes)
    return pictures <= _PICTURES_A_VIDEO * len(videos) and other < sum(files.sizes[name] for name in videos)


def recognises(survey: Survey) -> bool:
    videos = video_names.videos_among(survey.files.sizes)
    if not videos or survey.options.roles.get("frames") == [] or survey.kind not in (None, "npz", *TABLE_KINDS):
        return False
    return (survey.kind is None and _are_the_data(survey.files, videos)) or _pairing(survey)[0] is not None


def _videos_alone(files: Files, options: FetchOptions) -> Source:
    episodes = video_names.alone(select_split(files, video_names.videos_among(files.sizes), options))
    ids = video_names.file_ids([next(iter(videos.values())) for videos in episodes])
    recordings = [Recording(videos, id=number) for videos, number in zip(episodes, ids, strict=True)]
    choice = choose_videos(files, recordings, options)
    layout = choose_layout("videos", {}, options, alignment="from", whole_episodes=True, videos=choice.found_cameras)
    units = [
        PairedUnit(each.videos[choice.cameras[0]], members=(EpisodeRows(1, each.id, each.frames),))
        for each in choice.recordings
    ]
    return Source(files, VideosAlone(files.root, layout), units, clips=choice.clips, fps=choice.fps, selected=True)


def _layout(columns: ChosenColumns, cameras: list[str], has_documents: bool, are_own: bool, has_last: bool) -> Layout:
    """`are_own` says whether the ids are those of the tables, and `has_last` whether a video has a frame more."""
    format = "videos, with a document an episode" if has_documents else "videos, with a step a row"
    layout = columns.layout(format, cameras, whole_episodes=has_documents)
    if has_last and layout.alignment == "into":
        raise OptionError(
            "The videos have a frame more than there are steps, so each action lies between its row's frame and the "
            "next. Leave out --alignment into."
        )
    roles = {role: columns for role, columns in layout.roles.items() if role != "episode" or are_own}
    return replace(layout, roles=roles, pads_all_columns=has_last and not has_documents)


def _with_tables(survey: Survey, pairing: Pairing, videos: list[str]) -> Source:
    files, options, has_documents = survey.files, survey.options, pairing.has_documents
    samples, recordings, are_own = find_recordings(survey, pairing, videos)
    choice = choose_videos(files, [each for each in recordings if each.videos], options)
    chosen = choice.recordings
    longer = frozenset(each.id for each in chosen if each.steps is not None and each.frames > each.steps)
    last_states = frozenset() if has_documents else longer  # a document's reader gives that row itself
    unfit = unfit_lists(chosen, options) if has_documents else ()
    columns = ChosenColumns(samples, unfit, (each.spans[0].task for each in chosen), options)
    layout = _layout(columns, choice.found_cameras, has_documents, are_own, bool(longer))
    reader = DocumentsBesideVideos if has_documents else StepsBesideVideos
    return Source(
        files,
        reader(files.root, layout, TextOptions.of(options), columns.keys),
        paired_units(recordings, chosen, columns.task_codes),
        lengths={each.id: each.frames - (each.id in last_states) for each in chosen},
        metadata="the tables",
        clips=choice.clips,
        last_states=last_states,
        texts=columns.texts,
        fps=choice.fps,
        dimensions=columns.dimensions(layout),
        selected=True,
    )


def open_source(survey: Survey) -> Source:
    pairing, videos = _pairing(survey)
    return _with_tables(survey, pairing, videos) if pairing else _videos_alone(survey.files, survey.options)
