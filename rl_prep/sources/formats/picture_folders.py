"""Folders of numbered pictures, with or without tables. Row i belongs to picture i."""

from dataclasses import replace

from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import note
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.kinds import TABLE_KINDS, kind_of_name
from rl_prep.sources.files.tables import Columns, as_arrays
from rl_prep.sources.readers.footage.documents import first_lists
from rl_prep.sources.readers.footage.file_names import family
from rl_prep.sources.readers.footage.pictures.episodes import PictureEpisode
from rl_prep.sources.readers.footage.pictures.numbers import check_numbers
from rl_prep.sources.readers.footage.pictures.pairing import SharedTable, folder_numbers
from rl_prep.sources.readers.footage.pictures.source import chosen_episodes, picture_source, with_chosen_cameras
from rl_prep.sources.readers.footage.pictures.survey import FEW, NAMES_SPLIT, PictureSurvey
from rl_prep.sources.readers.footage.pictures.tables import Table
from rl_prep.sources.readers.source import Source
from rl_prep.sources.readers.survey import Survey
from rl_prep.sources.readers.table_samples import head
from rl_prep.sources.roles import FLAGS


def _has_frames(name: str, columns: Columns) -> bool:
    with reading(name):
        return any(is_camera(*pair) for own in (columns, first_lists(columns)) for pair in as_arrays(own).items())


def _fit_own_tables(found: PictureSurvey) -> bool:
    """Whether the first episodes that have tables show the pictures to be their frames."""
    options, paired = found.survey.options, [episode for episode in found.episodes.values() if episode.tables]
    chosen = options.choose([episode.id or 0 for episode in paired], strict=False)
    for episode in [paired[place] for place in chosen[:3]] or paired[:1]:
        if any(_has_frames(own[0], head(found.survey.files, own[0], found.text)) for own in episode.tables):
            return False
        if episode.length > FEW or 2 * episode.length >= max(map(found.steps_in, episode.tables)):
            return 2 * len(paired) >= len(found.episodes) or not found.main
    return False


def _fit_one_table(found: PictureSurvey, table: Table) -> bool:
    pictures = sum(episode.length for episode in found.episodes.values())
    column = found.column(table, "episode")
    if len(found.episodes) > 1 and not column:
        return not found.column(table, "action", "reward", "state") and found.steps_in(table) <= len(found.episodes)
    if 2 * pictures < (steps := found.steps_in(table)):
        names = (name for each in found.episodes.values() for own in each.pictures.values() for name in own)
        leave_out("file", names, f"{count(pictures, 'picture')} cannot be the frames of {count(steps, 'row')}")
        return False
    return True


def recognises(survey: Survey) -> bool:
    """Tables that have frames of their own, or far more rows than there are pictures, are read as tables."""
    if survey.kind not in (None, *TABLE_KINDS) or (survey.kind and survey.options.roles.get("frames") == []):
        return False
    found = PictureSurvey.of(survey)
    if not found.episodes or any(_has_frames(table[0], rows) for table, rows in found.loose.items()):
        return False
    if any(episode.tables for episode in found.episodes.values()):
        return _fit_own_tables(found)
    return not (table := found.main) or _fit_one_table(found, table)


def _shared_table(found: PictureSurvey) -> SharedTable | None:
    if not ((table := found.main) and (column := found.column(table, "episode"))):
        return None
    alike = [name for other, rows in found.loose.items() if rows.keys() == found.loose[table].keys() for name in other]
    return SharedTable(found.survey.files, tuple(alike), column, found.text)


def _in_one_folder(found: PictureSurvey, whole: PictureEpisode) -> list[PictureEpisode]:
    """All the tables are this folder's, and may say that it holds several episodes."""
    if (shared := _shared_table(found)) and len(shared.rows) > 1:
        labels = shared.labels_of(list(found.episodes))
        if labels and found.survey.options.selects and whole.length < shared.length:  # the others were not copied
            return [shared.with_rows(whole, *labels.values())]
        return shared.cut(whole)
    is_cut = not whole.id and found.main and found.column(found.main, "episode", "step", *FLAGS)
    return [replace(whole, id=None if is_cut else whole.id, tables=list(found.loose))]


def _orphan(found: PictureSurvey) -> str | None:
    """A table that is named like the episodes' own, but has no pictures."""
    owned = {family(name) for episode in found.episodes.values() for table in episode.tables for name in table}
    return next((table[0] for table in found.loose if family(table[0]) in owned), None)


def _with_shared_table(found: PictureSurvey, shared: SharedTable) -> list[PictureEpisode]:
    labels = shared.labels_of(list(found.episodes))
    if found.survey.options.episodes is None:
        shared.check_complete(labels)
    return [shared.with_rows(own, labels[parts]) if parts in labels else own for parts, own in found.episodes.items()]


def _with_tables(found: PictureSurvey) -> list[PictureEpisode]:
    """Beside the episodes' own tables, a shared one counts only if it has the actions."""
    episodes = list(found.episodes.values())
    if len(episodes) == 1:
        return _in_one_folder(found, episodes[0])
    if orphan := _orphan(found):
        if found.survey.options.episodes is None:
            raise DataError(
                f"{orphan} has {count(found.steps_in((orphan,)), 'row')}, but 0 pictures, though other episodes have "
                "theirs. Add them, or choose the others with --episodes."
            )
        return episodes
    is_needed = not any(episode.tables for episode in episodes) or (found.main and found.column(found.main, "action"))
    shared = _shared_table(found) if is_needed else None
    return _with_shared_table(found, shared) if shared else episodes


def _of_this_split(survey: Survey, episodes: list[PictureEpisode]) -> list[PictureEpisode]:
    """Where the tables are split and the pictures are not, an episode without rows is in another split."""
    split = {name for name in survey.files.sizes if NAMES_SPLIT.search(name) and kind_of_name(name) in TABLE_KINDS}
    if survey.kind and split - set(survey.data_files):
        return [episode for episode in episodes if episode.files] or episodes
    return episodes


def _check_all_have_steps(episodes: list[PictureEpisode]) -> None:
    if bare := [each for each in episodes if each.pictures and not each.files]:
        raise DataError(
            f"{bare[0].folder} has {count(bare[0].length, 'picture')}, but 0 rows in any table, though other episodes "
            "have theirs. Add them, or leave it out with --episodes."
        )


def open_source(survey: Survey) -> Source:
    files, options, found = survey.files, survey.options, PictureSurvey.of(survey)
    every = _of_this_split(survey, _with_tables(found))
    episodes, cameras = with_chosen_cameras(files, chosen_episodes(every, options), options)
    if any(each.files for each in every):
        _check_all_have_steps(episodes)
    is_cut = len(found.episodes) < len(every)  # then the numbers run through all the episodes
    check_numbers(with_chosen_cameras(files, [*found.episodes.values()], options)[0] if is_cut else episodes, cameras)
    if len(found.episodes) > 1 and not folder_numbers(found.episodes):
        note(f"The episodes get running numbers, in the order {listing((episode.folder for episode in every), 4)}.")
    first = episodes[0].pictures[cameras[0]]
    note(f"The first pictures that belong together are {first[0]} to {first[-1]}.")
    return picture_source("numbered pictures", files, episodes, options)
