"""`preview`: a contact sheet of samples, or an episode as a video."""

import io
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.options import StrPath, as_path, whole
from rl_prep.core.progress import note
from rl_prep.disk.workspace import replacing
from rl_prep.recipes.cards import Card, Panel, place, signals, under
from rl_prep.remote.address import Address, as_place
from rl_prep.remote.connect import pinned
from rl_prep.report.drawing import ACCENT, FAINT, INK, PAPER, bar_tile, frame_tile, join, line_plot, outlined, text
from rl_prep.report.shown import Played, Shown, open_samples, parse_spots

_SIDE, _SPARE = 256, 48
_PLAYED_SIDES = {".mp4": 512, ".gif": 320}  # a GIF is slow to make, and large
_CARDS_ACROSS, _WIDEST = 6, 1600
_MOST_GIF_FRAMES, _USUAL_FPS = 1000, 10
_COLOURS = {"plain": INK, "target": ACCENT, "padding": FAINT}
_SIGNATURE = "rl-prep preview"


def _panel(shown: Shown, panel: Panel, peers: list[Panel]) -> Image.Image:
    """Padding is outlined in grey, and a target in orange. Vectors share their scale with those of the `peers`."""
    tiles = []
    for name, value in panel.tiles.items():
        if name in shown.frame_keys:
            tiles.append(frame_tile(value, _SIDE))
        else:
            tiles.append(bar_tile(value, np.array([peer.tiles[name] for peer in peers if name in peer.tiles]), _SIDE))
    colour = _COLOURS[panel.mark]
    tiles = tiles if panel.mark == "plain" else [outlined(tile, colour) for tile in tiles]
    caption = text(panel.caption, colour, max([_SIDE, *(tile.width for tile in tiles)]))
    return join([*tiles, caption], across=False, gap=1)


def _card(shown: Shown, card: Card, peers: list[Panel]) -> Image.Image:
    panels = [_panel(shown, panel, peers) for panel in card.panels]
    each = math.ceil(len(panels) / math.ceil(sum(panel.width for panel in panels) / _WIDEST))
    strip = join([join(panels[at : at + each], across=True) for at in range(0, len(panels), each)], across=False)
    plots = [line_plot(name, series, (max(strip.width, 2 * _SIDE), 140)) for name, series in card.series.items()]
    return join(
        [text([card.title], width=max([strip.width, *(plot.width for plot in plots)])), *plots, strip],
        across=False,
        gap=1,
    )


def _sheet_rows(shown: Shown) -> Iterator[Image.Image]:
    groups = {
        heading: [card for sample in samples for card in shown.recipe.cards(sample)]
        for heading, samples in shown.groups.items()
        if samples
    }
    peers = [panel for cards in groups.values() for card in cards for panel in card.panels]
    for heading, cards in groups.items():
        if heading:
            yield text([heading], ACCENT)
        across, each = max(_CARDS_ACROSS // len(cards[0].panels), 1), len(cards) // len(shown.groups[heading])
        across -= across % each if across > each else 0  # a pair's cards stay together
        for start in range(0, len(cards), across):
            yield join([_card(shown, card, peers) for card in cards[start : start + across]], across=True, gap=16)


def draw_sheet(shown: Shown) -> bytes:
    """As a PNG."""
    file, details = io.BytesIO(), PngInfo()
    details.add_text("Software", _SIGNATURE)
    join(list(_sheet_rows(shown)), across=False, gap=8, margin=10).save(file, "PNG", pnginfo=details)
    return file.getvalue()


def _pictures(played: Played, side: int) -> Iterator[Image.Image]:
    """One for each step."""
    numbers, plots = list(map(played.recipe.moment, played.numbers)), []
    for number, sample in enumerate(map(played.recipe.moment, played.samples)):
        cameras = [name for name in under(sample, "pixel_values", "observations") if name in played.frame_keys]
        cameras = cameras or [name for name in played.frame_keys if name in sample]  # under the source's own names
        tiles = [join([frame_tile(sample[name], side) for name in cameras], across=True)] if cameras else []
        width, height = max([side, *(tile.width for tile in tiles)]), 80 if cameras else 140
        if not number:
            plotted = under(numbers[0], *(() if cameras else ("observations",)), "actions", "rewards", "labels")
            plots = [line_plot(name, np.array([own[name] for own in numbers]), (width, height)) for name in plotted]
        marked, across = [plot.copy() for plot in plots], (number + 0.5) * width / len(numbers)
        for plot in marked:
            ImageDraw.Draw(plot).line([(across, plot.height - height), (across, plot.height)], ACCENT, 2)
        yield join([*tiles, *marked, text([place(sample), *signals(sample)], width=width)], across=False, margin=4)


def _of_one_size(pictures: Iterator[Image.Image]) -> Iterator[Image.Image]:
    """The first one's, with even sides for the codec and room for captions that wrap further."""
    first = next(pictures)
    for picture in chain([first], pictures):
        sheet = Image.new("RGB", (first.width + first.width % 2, first.height + first.height % 2 + _SPARE), PAPER)
        sheet.paste(picture)
        yield sheet


def _write_mp4(pictures: Iterator[Image.Image], fps: float, file: BinaryIO) -> None:
    import av

    with av.open(file, "w", format="mp4") as video:
        video.metadata["comment"] = _SIGNATURE
        stream = video.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"preset": "veryfast", "crf": "20"})
        assert isinstance(stream, av.VideoStream)
        for number, picture in enumerate(pictures):
            if not number:
                stream.width, stream.height = picture.size
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")))
        video.mux(stream.encode())


def _write_episode(played: Played, out: Path) -> None:
    pictures, fps = _of_one_size(_pictures(played, _PLAYED_SIDES[out.suffix.lower()])), played.fps or _USUAL_FPS
    with replacing(out) as file:
        if out.suffix.lower() == ".mp4":
            _write_mp4(pictures, fps, file)
            return
        if len(played.numbers) > _MOST_GIF_FRAMES:
            note(f"The GIF stops after {_MOST_GIF_FRAMES:,} steps. An .mp4 has them all.")
        first, *rest = islice(pictures, _MOST_GIF_FRAMES)
        duration = max(1000 / fps, 20)  # browsers slow down anything faster
        first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0, comment=_SIGNATURE)


def _check_target(out: Path, overwrite: bool) -> None:
    """An earlier preview is replaced freely, and any other file only on request."""
    if out.suffix.lower() not in (".png", *_PLAYED_SIDES):
        raise OptionError(
            f"The output must end in .png, for a contact sheet, or in .mp4 or .gif, for an episode, not {out.name!r}."
        )
    if out.exists() and not overwrite:
        with open(out, "rb") as file:
            head = file.read(4096)
            file.seek(max(out.stat().st_size - 4096, 0))
            if _SIGNATURE.encode() not in head + file.read():
                raise FolderError(
                    f"{out} exists and is not an rl-prep preview. Choose another name, or add --overwrite."
                )


def preview(
    path: StrPath | Address,
    out: StrPath,
    *,
    split: str = "train",
    samples: int = 6,
    episode: int | None = None,
    at: str | Iterable[tuple[int, int]] | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Draw what the model will get, as a sheet of samples in a .png, or an episode in an .mp4 or .gif. Returns `out`.

    `at` names the samples by their episode and step, in either split.
    """
    folder, out = pinned(as_place("path", path)), as_path("out", out)
    _check_target(out, overwrite)
    if out.suffix.lower() != ".png":
        if at is not None:
            raise OptionError(f"--at chooses the samples on a .png sheet. For a {out.suffix}, give --episode.")
        _write_episode(open_samples(folder).episode(split, episode), out)
        return out
    if episode is not None:
        raise OptionError("--episode chooses what a video plays. For other samples on a sheet, use --seed or --at.")
    if at is None:
        shown = open_samples(folder).some(split, whole("--samples", samples, 1), whole("--seed", seed))
    else:
        shown = open_samples(folder).at(parse_spots(at), whole("--seed", seed))
    with replacing(out) as file:
        file.write(draw_sheet(shown))
    return out
