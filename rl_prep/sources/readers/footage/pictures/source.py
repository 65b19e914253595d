"""From episodes of pictures to a source: the cameras, the columns, and the files that those need."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import encoded
from rl_prep.sources.files.kinds import TABLE_KINDS, is_metadata, kind_of_name
from rl_prep.sources.files.limits import MOST_ROW_BYTES
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.choose_layout import choose_layout
from rl_prep.sources.readers.footage.columns import ChosenColumns
from rl_prep.sources.readers.footage.pictures.episodes import (
    PictureEpisode,
    PictureReader,
    PictureUnit,
    episode_steps,
    picture_units,
)
from rl_prep.sources.readers.footage.samples import ColumnSamples
from rl_prep.sources.readers.source import Source


def chosen_episodes(episodes: Sequence[PictureEpisode], options: FetchOptions) -> list[PictureEpisode]:
    ids = [episode.id for episode in episodes if episode.id is not None]
    return [episodes[place] for place in options.choose(ids)] if ids else list(episodes)


def with_chosen_cameras(
    files: Files, episodes: Sequence[PictureEpisode], options: FetchOptions
) -> tuple[list[PictureEpisode], tuple[str, ...]]:
    """Unless the user named the cameras, the first picture of each shows whether it holds depth."""
    firsts = {camera: found[0] for episode in reversed(episodes) for camera, found in episode.pictures.items()}
    sample = {}
    for camera, name in firsts.items():
        with reading(name):
            looks = not options.cameras and 0 < files.sizes.get(name, 0) <= MOST_ROW_BYTES
            content = encoded(files.path(name).read_bytes()) if looks else None
        sample[camera] = np.array([content or name], object)
    only_cameras = replace(options, column=None, camera=options.cameras)
    cameras = choose_layout("pictures", sample, only_cameras).cameras
    others = (name for each in episodes for own, found in each.pictures.items() if own not in cameras for name in found)
    leave_out("file", others, "not of a chosen camera", warning=False)
    return [
        replace(
            episode, pictures={camera: episode.pictures[camera] for camera in cameras if camera in episode.pictures}
        )
        for episode in episodes
    ], cameras


def _read_steps(files: Files, units: Sequence[PictureUnit], text: TextOptions) -> tuple[ColumnSamples, list[set[str]]]:
    """The columns of all episodes, and each unit's tasks. This checks the counts before the pictures are downloaded."""
    samples, unfit, tasks = ColumnSamples(), set[str](), [set[str]() for _ in units]
    for unit, own_tasks in zip(units, tasks, strict=True):
        for episode, steps in episode_steps(files.root, unit, text):
            samples.add(f"{episode.folder}/{episode.id}", steps.document)
            unfit.update(steps.unfit)
            own_tasks.add(steps.document.task)
    leave_out("array", sorted(unfit.difference(samples.lists, samples.values)), "not one entry for each step")
    return samples, tasks


def _tables_with_other_episodes(files: Files, episodes: Sequence[PictureEpisode]) -> list[str]:
    own = {name for episode in episodes for table in episode.tables for name in table}
    suffixes = {posixpath.splitext(name)[1] for episode in episodes for name in episode.files}
    alike = (name for name in files.sizes if name.endswith(tuple(suffixes)) and kind_of_name(name) in TABLE_KINDS)
    return [name for name in alike if name not in own and not is_metadata(name)]


def picture_source(format: str, files: Files, episodes: Sequence[PictureEpisode], options: FetchOptions) -> Source:
    """The episodes and their cameras are the chosen ones."""
    text, units, cameras = TextOptions.of(options), picture_units(episodes), tuple(episodes[0].pictures)
    files.get(name for episode in episodes for name in episode.files)
    samples, tasks = _read_steps(files, units, text)
    spares_tables = files.remote and options.selects and bool(episodes[0].tables)
    samples.add_keys_of(files, _tables_with_other_episodes(files, episodes), options, may_download=not spares_tables)
    columns = ChosenColumns(samples, (), chain(*tasks), options)
    layout = replace(columns.layout(format, cameras, whole_episodes=True), cameras=cameras)
    if codes := columns.task_codes:
        units = [
            replace(unit, task_codes={task: codes[task] for task in own})
            for unit, own in zip(units, tasks, strict=True)
        ]
    return Source(
        files,
        PictureReader(files.root, layout, text, columns.keys),
        units,
        [name for episode in episodes for found in episode.pictures.values() for name in found],
        texts=columns.texts,
        dimensions=columns.dimensions(layout),
        selected=episodes[0].id is not None,
    )
