"""Finding the tables that belong to folders of numbered pictures."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing, natural
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.file_names import families, last_number, own_numbers, path_parts
from rl_prep.sources.readers.footage.frame_counts import fits, mismatch
from rl_prep.sources.readers.footage.pictures.episodes import PictureEpisode
from rl_prep.sources.readers.footage.pictures.names import Parts
from rl_prep.sources.readers.footage.pictures.tables import Table, joined, table_parts
from rl_prep.sources.readers.footage.samples import as_steps

_SHARD = re.compile(r"\d-of-\d|(^|/)(part|shard|file|train)[-_]?\d+\.")


def folder_numbers(episodes: Iterable[Parts]) -> list[int] | None:
    return own_numbers("/".join(episode) for episode in episodes)


def _owners_by_name(episodes: Sequence[Parts], tables: Iterable[str]) -> Iterator[tuple[str, Parts]]:
    common, by_name = set.intersection(*map(set, episodes)), defaultdict(list)
    for episode in filter(None, episodes):
        by_name[episode[-1]].append(episode)
    for name in tables:
        *folders, stem = path_parts(name)
        starts = [stem[: found.start()] for found in re.finditer(r"[-_.]\D+$", stem)]  # as in episode_1_actions.csv
        parts = [*folders, stem, *starts]
        near = (episode for part in parts for episode in by_name.get(part, ()))
        if owner := next((episode for episode in near if set(episode) - common <= set(parts)), None):
            yield name, owner


def _owners_by_number(episodes: Sequence[Parts], tables: Iterable[str]) -> Iterator[tuple[str, Parts]]:
    """Only where a family of tables has the numbers of most episodes."""
    by_number: dict[int | None, Parts] = dict(zip(folder_numbers(episodes) or (), episodes, strict=False))
    for alike in families(name for name in tables if not _SHARD.search(name)):
        owners = {name: own for name in alike if (own := by_number.get(last_number(posixpath.splitext(name)[0])))}
        if 2 * len(set(owners.values())) > len(episodes) > 1:
            yield from owners.items()


def own_tables(episodes: Sequence[Parts], tables: Sequence[str]) -> dict[Parts, list[str]]:
    """The tables that are in an episode's folder, have its name, or have its number."""
    owners = dict(_owners_by_name(episodes, tables))
    owners.update(_owners_by_number(episodes, [name for name in tables if name not in owners]))
    owned = defaultdict(list)
    for name, owner in owners.items():
        owned[owner].append(name)
    return dict(owned)


def _rows_by_label(files: Files, name: str, column: str, text: TextOptions) -> Iterable[tuple[str, Array]]:
    """The rows of one file that each episode id has."""
    with reading(name):
        ids = joined(list(table_parts(files.root, (name,), text, [column]))).get(column)
        if ids is None or ids.null_count:
            raise DataError(f"{name} has rows without {column!r}, so their pictures are not known. Repair it.")
        labels, codes = np.unique(as_steps(ids).reshape(len(ids)), return_inverse=True)
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return zip((str(label).strip().removesuffix(".0") for label in labels.tolist()), rows, strict=True)


class SharedTable:
    """A table of many episodes, and which of its rows each has."""

    def __init__(self, files: Files, table: Table, column: str, text: TextOptions) -> None:
        self.table, self._starts = table, [0]
        files.get(table)
        found: dict[str, list[Array]] = defaultdict(list)
        for name in table:
            start = stop = self._starts[-1]
            for label, rows in _rows_by_label(files, name, column, text):
                found[label].append(start + rows)
                stop += len(rows)
            self._starts.append(stop)
        self.rows = {label: np.sort(np.concatenate(found[label])) for label in sorted(found, key=natural)}
        self.length = self._starts[-1]

    def with_rows(self, episode: PictureEpisode, label: str) -> PictureEpisode:
        return with_rows(episode, self.table, self._starts, self.rows[label])

    def labels_of(self, episodes: Sequence[Parts]) -> dict[Parts, str]:
        """The table's id for each folder that it has: the folder's name or path, or else its number."""
        found = {
            episode: label
            for episode in episodes
            for label in ("/".join(episode[start:]) for start in reversed(range(len(episode))))
            if label in self.rows
        }
        if found and len(set(found.values())) == len(found):
            return found
        numbered = [label for label in self.rows if last_number(label) is not None]
        labels = dict(zip(own_numbers(numbered) or (), numbered, strict=False))
        numbers = folder_numbers(episodes) or ()
        return {episode: labels[number] for episode, number in zip(episodes, numbers, strict=False) if number in labels}

    def cut(self, whole: PictureEpisode) -> list[PictureEpisode]:
        """The episodes of one folder whose pictures are numbered through, as the table's rows are."""
        for pictures in whole.pictures.values():
            if not fits(len(pictures), self.length):
                raise mismatch(
                    whole.folder, len(pictures), "picture", listing(self.table, 2), count(self.length, "row")
                )
        episodes = []
        for id, label in zip(own_numbers(list(self.rows)) or range(len(self.rows)), self.rows, strict=True):
            rows = self.rows[label].tolist()
            places = rows + [self.length] * (rows[-1] == self.length - 1)
            own = {name: [found[at] for at in places if at < len(found)] for name, found in whole.pictures.items()}
            episodes.append(self.with_rows(replace(whole, id=id, pictures=own), label))
        return episodes

    def check_complete(self, labels: Mapping[Parts, str]) -> None:
        if lacking := sorted(self.rows.keys() - set(labels.values()), key=natural):
            raise DataError(
                f"{listing(self.table, 2)} has {count(len(self.rows[lacking[0]]), 'row')} for episode {lacking[0]}, "
                "which has 0 pictures. Add its folder, or choose the others with --episodes."
            )


def with_rows(episode: PictureEpisode, table: Table, starts: Sequence[int], rows: Array) -> PictureEpisode:
    """The episode with these rows of a table whose files begin at `starts`. It keeps only the files that it needs."""
    first, last = np.searchsorted(starts, rows[[0, -1]], side="right") - 1
    return replace(episode, shared=table[first : last + 1], rows=rows - starts[first])
