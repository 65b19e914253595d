"""`preview`: a contact sheet of samples, or an episode as a GIF."""

import io
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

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
from rl_prep.report.drawing import ACCENT, FAINT, INK, bar_tile, frame_tile, join, line_plot, outlined, text
from rl_prep.report.shown import MOST_GIF_FRAMES, Shown, for_gif, for_places, for_sheet

_SIDE, _GIF_SIDE = 128, 320
_CARDS_ACROSS = 8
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
    strip = join([_panel(shown, panel, peers) for panel in card.panels], across=True)
    plots = [line_plot(name, series, (strip.width, 80)) for name, series in card.series.items()]
    return join([text([card.title]), *plots, strip], across=False, gap=1)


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


def _gif_frames(shown: Shown) -> Iterator[Image.Image]:
    samples = list(map(shown.recipe.moment, shown.groups[""]))
    cameras = [name for name in under(samples[0], "pixel_values", "observations") if name in shown.frame_keys]
    cameras = cameras or [name for name in shown.frame_keys if name in samples[0]]  # under the source's own names
    plotted = under(samples[0], *(() if cameras else ("observations", "actions")), "rewards", "labels")
    size = _GIF_SIDE, 60 if cameras else 110
    plots = [line_plot(name, np.array([sample[name] for sample in samples]), size) for name in plotted]
    for number, sample in enumerate(samples):
        tiles = [frame_tile(sample[name], _GIF_SIDE) for name in cameras]
        marked = [plot.copy() for plot in plots]
        for plot in marked:
            across = (number + 0.5) * plot.width / len(samples)
            ImageDraw.Draw(plot).line([(across, 0), (across, plot.height)], ACCENT)
        caption = text([place(sample), ", ".join(signals(sample))], width=_GIF_SIDE)
        yield join([*([join(tiles, across=True)] if tiles else []), *marked, caption], across=False, margin=4)


def _check_target(out: Path, overwrite: bool) -> None:
    """An earlier preview is replaced freely, and any other file only on request."""
    if out.suffix.lower() not in (".png", ".gif"):
        raise OptionError(
            f"The output must end in .png, for a contact sheet, or .gif, for an episode, not {out.name!r}."
        )
    if out.exists() and not overwrite:
        with open(out, "rb") as file:
            if _SIGNATURE.encode() not in file.read(4096):
                raise FolderError(
                    f"{out} exists and is not an rl-prep preview. Choose another name, or add --overwrite."
                )


def _parse_places(value: Any) -> list[tuple[int, int]]:
    try:
        pairs = [map(int, item.split(":")) for item in value.split(",")] if isinstance(value, str) else value
        places = [(operator.index(episode), operator.index(step)) for episode, step in pairs]
    except (TypeError, ValueError):
        places = []
    if not places:
        raise OptionError(f"--at takes episodes with their steps, such as 3:17,5:0, not {value!r}.")
    return places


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
    """Draw what the model will get, as a sheet of samples in a .png, or as an episode in a .gif. Returns `out`.

    `at` names the samples by their episode and step, in either split.
    """
    folder, out = pinned(as_place("path", path)), as_path("out", out)
    _check_target(out, overwrite)
    if out.suffix.lower() == ".gif":
        if at is not None:
            raise OptionError("--at chooses the samples on a .png sheet. For a .gif, give --episode.")
        first, *rest = _gif_frames(for_gif(folder, split, episode))
        if len(rest) + 1 == MOST_GIF_FRAMES:
            note(f"The GIF stops after {MOST_GIF_FRAMES:,} steps.")
        with replacing(out) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=100, loop=0, comment=_SIGNATURE)
        return out
    if episode is not None:
        raise OptionError("--episode chooses what a .gif plays. For other samples on a sheet, use --seed or --at.")
    if at is None:
        shown = for_sheet(folder, split, whole("--samples", samples, 1), whole("--seed", seed))
    else:
        shown = for_places(folder, _parse_places(at), whole("--seed", seed))
    with replacing(out) as file:
        file.write(draw_sheet(shown))
    return out
