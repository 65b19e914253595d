"""A look at a source's numbered pictures, and at the tables that may belong to them."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rl_prep.core.errors import OptionError
from rl_prep.sources.files.tables import Columns, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.splits import select_split
from rl_prep.sources.readers.footage.documents import array_column, first_lists
from rl_prep.sources.readers.footage.file_names import families
from rl_prep.sources.readers.footage.pictures.episodes import PictureEpisode
from rl_prep.sources.readers.footage.pictures.names import Parts, numbered_pictures, sort_pictures
from rl_prep.sources.readers.footage.pictures.pairing import folder_numbers, own_tables
from rl_prep.sources.readers.footage.pictures.tables import Table, row_count
from rl_prep.sources.readers.survey import Survey
from rl_prep.sources.readers.table_samples import head

FEW = 8  # pictures beside a much longer table, which only illustrate it
NAMES_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)")


def _pictures(survey: Survey) -> list[str]:
    """Those of the chosen split. Where only the tables are split, they decide."""
    pictures = numbered_pictures(survey.files.sizes)
    if not pictures or (survey.kind and not any(map(NAMES_SPLIT.search, pictures))):
        return pictures
    try:
        return select_split(survey.files, pictures, survey.options)
    except OptionError:
        if survey.kind:
            return pictures
        raise


def _in_split_of(pictures: Sequence[str], files: Iterable[str]) -> Iterator[str]:
    """The files whose paths name no other split than those of the pictures do."""
    splits = {split for name in pictures for split in NAMES_SPLIT.findall(name)}
    return (name for name in files if splits.issuperset(NAMES_SPLIT.findall(name)))


def _arrays(episodes: Sequence[Parts], files: Iterable[str]) -> dict[Parts, list[str]]:
    """Each episode's .npy files that are named for what they hold. Those with a file for each step are not read."""
    arrays = [name for name in files if name.lower().endswith(".npy") and array_column(name)]
    owned = own_tables(episodes, arrays) if len(episodes) > 1 else dict.fromkeys(episodes, arrays)
    return {parts: [alike[0] for alike in families(own) if len(alike) == 1] for parts, own in owned.items()}


def _episodes(pictures: Sequence[str], tables: Sequence[str], files: Iterable[str]) -> dict[Parts, PictureEpisode]:
    found = sort_pictures(pictures)
    if len(found) > 1:
        found.pop((), None)  # pictures that lie beside the episodes' folders
    owned = own_tables(list(found), tables) if len(found) > 1 else {}
    arrays = _arrays(list(found), files)
    ids = folder_numbers(found) or range(len(found))
    episodes = {}
    for id, (parts, cameras) in zip(ids, found.items(), strict=True):
        own = {camera: [name for _, name in numbered] for camera, numbered in cameras.items()}
        folder = posixpath.commonpath([posixpath.dirname(names[0]) for names in own.values()])
        folder = folder if not parts or parts[-1] in folder else "/".join(parts)
        own_files = families(owned.get(parts, ()))
        episodes[parts] = PictureEpisode(id, folder or "The top folder", own, own_files, arrays=arrays.get(parts, ()))
    return episodes


@dataclass(frozen=True)
class PictureSurvey:
    """The pictures by episode, each with its own tables, and the other tables with their first rows."""

    survey: Survey
    episodes: dict[Parts, PictureEpisode]
    loose: dict[Table, Columns]

    @classmethod
    def of(cls, survey: Survey) -> "PictureSurvey":
        pictures = _pictures(survey)
        tables = survey.data_files if pictures and survey.kind else []
        episodes = _episodes(pictures, tables, _in_split_of(pictures, survey.files.sizes))
        owned = {name for episode in episodes.values() for name in episode.files}
        loose = families(name for name in tables if name not in owned) if episodes else []
        if len(pictures) <= FEW < len(loose):
            return cls(survey, {}, {})
        text = TextOptions.of(survey.options)
        return cls(survey, episodes, {table: head(survey.files, table[0], text) for table in loose})

    @property
    def text(self) -> TextOptions:
        return TextOptions.of(self.survey.options)

    def column(self, table: Table, *roles: str) -> str | None:
        columns = [*self.loose[table], *first_lists(self.loose[table])]
        return next((name for name in columns if self.text.role(name) in roles), None)

    @property
    def main(self) -> Table | None:
        """The table of steps among the loose ones. A JSON file of one object without lists only describes the set."""
        tables = [table for table, rows in self.loose.items() if row_count(rows) + len(table) > 2 or first_lists(rows)]
        sizes = self.survey.files.sizes
        return max(tables, key=lambda table: (bool(self.column(table, "action")), sizes[table[0]]), default=None)

    def steps_in(self, table: Table) -> int:
        """Judged by the table's first file."""
        rows = 0
        for size, columns in table_batches(self.survey.files.path(table[0]), table[0], None, self.text):
            rows += max([size, *map(len, first_lists(columns).values())]) if size == 1 and len(table) == 1 else size
        return rows * len(table)
