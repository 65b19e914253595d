"""From episodes of pictures to a source: the cameras, the columns, and the files that those need."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import encoded
from rl_prep.sources.files.limits import MOST_ROW_BYTES
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.choose_layout import choose_layout
from rl_prep.sources.readers.footage.pictures.episodes import (
    PictureEpisode,
    PictureReader,
    episode_steps,
    picture_units,
)
from rl_prep.sources.readers.source import SAMPLE_ROWS, Source, Unit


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


def _sample(files: Files, units: Sequence[Unit], text: TextOptions) -> dict[str, Array]:
    """Some values of each column of any episode. This also checks the counts before the pictures are downloaded."""
    sample: dict[str, Array] = {}
    left: dict[str, None] = {}
    for unit in units:
        for _, steps in episode_steps(files.root, unit, text):
            left |= dict.fromkeys(steps.left)
            for name, values in steps.columns.items():
                own = name if name in sample else names.first_of([name], sample) or name
                if own not in sample or np.ma.getmaskarray(sample[own]).all():
                    sample[own] = values[:SAMPLE_ROWS].copy()
    leave_out("array", [name for name in left if name not in sample], "not one entry for each picture")
    return sample


def picture_source(format: str, files: Files, episodes: Sequence[PictureEpisode], options: FetchOptions) -> Source:
    """The episodes and their cameras are the chosen ones."""
    text, units = TextOptions.of(options), picture_units(episodes)
    files.get(name for episode in episodes for name in episode.files)
    layout = choose_layout(
        format,
        _sample(files, units, text),
        options,
        alignment="from",
        whole_episodes=True,
        videos=list(episodes[0].pictures),
        use_next=False,
    )
    layout = replace(layout, cameras=tuple(episodes[0].pictures))
    pictures = [name for episode in episodes for found in episode.pictures.values() for name in found]
    return Source(files, PictureReader(files.root, layout, text), units, pictures, selected=episodes[0].id is not None)
