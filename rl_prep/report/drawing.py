"""Small drawing parts for previews: tiles, captions, plots, and putting them side by side."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rl_prep.core.arrays import Array
from rl_prep.disk.depth import as_grey

PAPER, INK, FAINT, ACCENT = "#ffffff", "#1f2328", "#9aa1a9", "#d9480f"
_COLOURS = ("#1c7ed6", "#e8590c", "#2f9e44", "#ae3ec9", "#f08c00", "#0c8599", "#e03131", "#5c6670")
_FONT = ImageFont.load_default(18)
_LINE = 23


def laid_out(frame: Array) -> Array:
    """RGB [H, W, 3] from uint8 or depth [H, W, C]. Stacked frames, in colour or grey, stand side by side."""
    frame = frame if frame.dtype == np.uint8 else as_grey(frame)
    if (channels := frame.shape[2]) == 3:
        return frame
    planes = np.split(frame, channels, 2)
    return np.concatenate(
        [plane.repeat(3, 2) for plane in planes] if channels % 3 else np.split(frame, channels // 3, 2), 1
    )


def frame_tile(frame: Array, side: int) -> Image.Image:
    """[C, H, W], scaled so that its longer side is `side`."""
    image = Image.fromarray(np.ascontiguousarray(laid_out(frame.transpose(1, 2, 0))))
    scale = side / max(frame.shape[1:])
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS)


def _scaled(values: Array, low: float, high: float, height: int) -> Array:
    scaled: Array = (
        height - 4 - (np.nan_to_num(values, posinf=high, neginf=low) - low) / (high - low or 1) * (height - _LINE - 8)
    )
    return scaled


def _limits(values: Array) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def _axes(low: float, high: float, size: tuple[int, int]) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", size, "#f6f8fa")
    draw = ImageDraw.Draw(image)
    zero = float(_scaled(np.zeros(1), low, high, size[1])[0])
    draw.line([(0, zero), (size[0], zero)], FAINT)
    draw.text((3, 1), f"{low:.3g} to {high:.3g}", INK, _FONT)
    return image, draw


def bar_tile(vector: Array, scale: Array, side: int) -> Image.Image:
    """A vector's components as bars, on the range of the values in `scale`."""
    low, high = _limits(scale)
    values, size = vector.reshape(-1)[: side // 2], (side, side * 3 // 4)
    image, draw = _axes(low, high, size)
    zero, width = _scaled(np.zeros(1), low, high, size[1])[0], side / len(values)
    for place, top in enumerate(_scaled(values, low, high, size[1])):
        draw.rectangle(
            [place * width, min(top, zero), (place + 0.8) * width, max(top, zero)], _COLOURS[place % len(_COLOURS)]
        )
    return image


def line_plot(title: str, series: Array, size: tuple[int, int]) -> Image.Image:
    """[steps, ...] with a line for each of its first components."""
    series = series.reshape(len(series), -1)[:, : 2 * len(_COLOURS)].astype(np.float64)
    low, high = _limits(series)
    image, draw = _axes(low, high, size)
    across = ((np.arange(len(series)) + 0.5) * size[0] / len(series)).tolist()
    for place, heights in enumerate(_scaled(series, low, high, size[1]).T.tolist()):
        draw.line(list(zip(across, heights, strict=True)), _COLOURS[place % len(_COLOURS)], 2)
    return join([text([title], width=size[0]), image], across=False, gap=0)


def _wrapped(line: str, width: int) -> list[str]:
    lines: list[str] = []
    for word in line.split(" "):
        if lines and _FONT.getlength(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def text(lines: Sequence[str], colour: str = INK, width: int = 1 << 16) -> Image.Image:
    """Wrapped between words at that width. A longer word makes it wider."""
    lines = [part for line in lines for part in _wrapped(line, width)]
    image = Image.new("RGB", (int(max(map(_FONT.getlength, lines), default=0)) + 2, _LINE * len(lines) + 1), PAPER)
    for place, line in enumerate(lines):
        ImageDraw.Draw(image).text((0, place * _LINE), line, colour, _FONT)
    return image


def outlined(image: Image.Image, colour: str) -> Image.Image:
    ImageDraw.Draw(image).rectangle([0, 0, image.width - 1, image.height - 1], outline=colour, width=2)
    return image


def join(images: Sequence[Image.Image], across: bool, gap: int = 4, margin: int = 0) -> Image.Image:
    along = sum(image.size[not across] for image in images) + gap * (len(images) - 1) + 2 * margin
    other = max(image.size[across] for image in images) + 2 * margin
    sheet, position = Image.new("RGB", (along, other) if across else (other, along), PAPER), margin
    for image in images:
        sheet.paste(image, (position, margin) if across else (margin, position))
        position += image.size[not across] + gap
    return sheet
