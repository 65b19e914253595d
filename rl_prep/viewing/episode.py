"""One episode for the page: its cameras' frames, and its columns as they are plotted."""

import io
import struct
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np
import simplejpeg
from PIL import Image

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError, RlPrepError
from rl_prep.core.streams import Stream
from rl_prep.disk.camera import Camera
from rl_prep.report.drawing import laid_out
from rl_prep.report.statistics import dimension_names

MOST_FRAMES = 64  # of one answer
_MOST_DIMENSIONS = 64
_ALWAYS_EXACT = 128 * 128  # pixels, up to which PNG is quick and small enough for playing too
_THUMBNAIL = (160, 88)
_PICTURE, _PROBLEM = 0, 1


def png(pixels: Array) -> bytes:
    Image.fromarray(np.ascontiguousarray(pixels)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _jpeg(pixels: Array) -> bytes:
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 88, "RGB", "420"))


def _shown(camera: Camera, rows: Array) -> Iterator[Array | str]:
    """Each row's picture, or why there is none. Decoding starts again after a frame that fails."""
    done = 0
    while done < len(rows):
        try:
            for frame in camera.decode(rows[done:]):
                done += 1
                yield laid_out(frame[:, :, : camera.channels])
        except RlPrepError as error:
            done += 1
            yield error.args[0]


class Episode:
    def __init__(self, chosen: EpisodeSet, place: int) -> None:
        """In a padded mix, it has only its own robot's cameras and widths."""
        (self._set,) = replace(chosen, episodes=chosen.episodes.where(np.array([place]))).robots().values()
        self._episodes = self._set.episodes
        self._rows = self._episodes.rows().numbers()

    def _camera(self, name: str) -> Camera:
        if name not in self._set.cameras:
            raise OptionError(f"This episode has no camera {name!r}.")
        return self._set.cameras[name]

    def _column(self, name: str) -> Stream:
        if name not in self._set.columns:
            raise OptionError(f"This episode has no column {name!r}.")
        return self._set.columns[name]

    def _about(self, name: str, column: Stream) -> Json:
        chosen, size = self._set, prod(column.shape)
        role = next((role for role, own in chosen.roles.items() if own == name), None)
        role = role or ("state" if name == chosen.state else "derived" if column.derived else None)
        names = dimension_names(column)[:_MOST_DIMENSIONS] if column.shape else [""]
        about: Json = {"name": name, "role": role, "size": size, "dimensions": list(map(str, names))}
        about["follows"] = name in chosen.roles.values() or chosen.arrives_with_step(name)
        if column.texts and size == 1:
            codes = np.unique(column.take(self._rows)).astype(np.int64).tolist()
            about["texts"] = {code: column.texts[code] for code in codes if 0 <= code < len(column.texts)}
        return about

    def about(self) -> Json:
        columns = [self._about(name, own) for name, own in self._set.columns.items() if prod(own.shape)]
        return {"cameras": list(self._set.cameras), "columns": columns}

    def values(self, name: str) -> bytes:
        """float64 [steps, 1 + dimensions], whose first is 1 where there is a value. An action follows its frame."""
        column, parts = self._column(name), []
        rows = self._set.value_rows(name, self._episodes, np.zeros_like(self._rows), self._rows, "from")
        for part in np.array_split(rows, len(rows) * column.row_bytes // (1 << 24) + 1):
            values = column.take(part).reshape(len(part), prod(column.shape))[:, :_MOST_DIMENSIONS]
            parts.append(np.column_stack([part >= 0, values]).astype("<f8"))
        return np.concatenate(parts).tobytes()

    def frames(self, name: str, start: int, count: int, exact: bool) -> bytes:
        """For each: a byte that tells a picture from a problem, its size in four bytes, and the file or the text."""
        records = []
        for frame in _shown(self._camera(name), self._rows[start : start + min(count, MOST_FRAMES)]):
            if isinstance(frame, str):
                kind, data = _PROBLEM, frame.encode()
            else:
                kind, data = _PICTURE, (png if exact or prod(frame.shape[:2]) <= _ALWAYS_EXACT else _jpeg)(frame)
            records += [struct.pack("<BI", kind, len(data)), data]
        return b"".join(records)

    def thumbnail(self) -> tuple[bytes, str]:
        """The first, the middle and the last frame, or else a plot of the state. With its media type."""
        if not (camera := next(iter((self._set.colour_cameras or self._set.cameras).values()), None)):
            return self._sparkline(), "image/svg+xml"
        tiles = []
        for frame in _shown(camera, self._rows[[0, len(self._rows) // 2, -1]]):
            tile = Image.new("RGB", _THUMBNAIL, "#c92a2a") if isinstance(frame, str) else Image.fromarray(frame)
            if camera.channels > 3 and not isinstance(frame, str):  # only the newest of a stack
                tile = tile.crop((tile.width - camera.sizes[0][1], 0, *tile.size))
            width = int(np.clip(tile.width * _THUMBNAIL[1] // tile.height, 1, _THUMBNAIL[0]))
            tiles.append(np.asarray(tile.resize((width, _THUMBNAIL[1]), reducing_gap=2)))
        return _jpeg(np.concatenate(tiles, 1)), "image/jpeg"

    def _sparkline(self) -> bytes:
        (width, height), lines = _THUMBNAIL, []
        if name := self._set.state or self._set.roles.get("action"):
            rows = self._rows[np.linspace(0, len(self._rows) - 1, 64).astype(np.int64)]
            values = np.nan_to_num(
                self._column(name).take(rows).reshape(64, -1)[:, :4].astype(np.float64), posinf=0, neginf=0
            )
            for heights in (
                height - 6 - (values - values.min(0)) / np.maximum(np.ptp(values, axis=0), 1e-30) * (height - 12)
            ).T:
                points = " ".join(
                    f"{x:.0f},{y:.1f}" for x, y in zip(np.linspace(0, 2 * width, 64), heights, strict=True)
                )
                lines.append(
                    f'<polyline points="{points}" fill="none" stroke="#4c8dd6" stroke-width="2" opacity=".75"/>'
                )
        head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * width}" height="{height}">'
        return f"{head}{''.join(lines)}</svg>".encode()
