"""Choosing the part of each frame that a batch shows. The kernel does the cutting."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array, Size
from rl_prep.core.draws import Draws
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing, shape_text
from rl_prep.core.names import depth_key
from rl_prep.core.options import DRAWS_PER, choice, parse_crop, whole
from rl_prep.core.plans import Crop, Keys, Plan, Read
from rl_prep.core.streams import Stream

_ANY_CAMERA = {"depth", "rgb", "color", "colour", "image", "images"}


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def _colour_of(depth: Stream, cameras: Iterable[Stream]) -> Stream | None:
    """The only colour camera, or the one whose name is most like its own."""
    colours = list({camera.name: camera for camera in cameras if not camera.is_depth}.values())
    apart = [len((_words(camera.name) ^ _words(depth.name)) - _ANY_CAMERA) for camera in colours]
    if colours and apart.count(min(apart)) > 1:
        raise OptionError(
            f"{depth.name!r} has to share the crop and shift of its colour camera, and its name does not tell which of "
            f"{listing(camera.name for camera in colours)} that is. Name it after that one, with `edit --rename`."
        )
    return colours[apart.index(min(apart))] if colours else None


def _leading_key(key: str, reads: Mapping[str, Read]) -> str:
    """The key whose draws this one takes: for depth, that which has its colour camera in the same role."""
    if not (
        reads[key].stream.is_depth and (colour := _colour_of(reads[key].stream, (own.stream for own in reads.values())))
    ):
        return key
    own = [other for other, read in reads.items() if read.stream.name == colour.name]
    return next((other for other in own if depth_key(other.partition(".")[0]) == key.partition(".")[0]), own[0])


@dataclass(frozen=True)
class Cropping:
    crop: Size | None = None
    shift: int = 0
    draw_per: str = "sample"

    def overridden(self, crop: Any, shift: Any, draw_per: Any) -> "Cropping":
        """With what the user gave. None keeps a setting, and `crop=False` turns the crop off."""
        return Cropping(
            self.crop if crop is None else None if crop is False else parse_crop(crop),
            self.shift if shift is None else whole("shift", shift),
            self.draw_per if draw_per is None else choice("draw_per", draw_per, DRAWS_PER),
        )

    def __bool__(self) -> bool:
        return bool(self.crop or self.shift)

    def check(self, cameras: list[Stream]) -> None:
        if self and not cameras:
            raise OptionError("--crop and --shift are for frames, and the recipe observes no camera. Leave them out.")
        for depth in (camera for camera in cameras if camera.is_depth and self):
            if (colour := _colour_of(depth, cameras)) and colour.shape[1:] != depth.shape[1:]:
                raise OptionError(
                    f"{depth.name!r} shares its crop and shift with {colour.name!r}, but the two are "
                    f"{shape_text(depth.shape[1:])} and {shape_text(colour.shape[1:])}. Give both one --resize."
                )
        for camera in cameras:
            size, frames = camera.shape[1:], f"the frames of {camera.name!r}, which are {shape_text(camera.shape[1:])}"
            if self.crop and (self.crop[0] > size[0] or self.crop[1] > size[1]):
                raise OptionError(
                    f"--crop {shape_text(self.crop)} is larger than {frames}. The crop comes after --resize, so make "
                    "the crop smaller, or the frames larger."
                )
            if self.shift >= min(size):
                raise OptionError(f"--shift {self.shift} could move {frames}, wholly out of sight. Lower it.")

    def _corners(self, spare: list[int], draws: Draws | None, purpose: str, samples: int) -> Array:
        """`spare` is the lines and columns that the crop leaves over."""
        if draws is None:
            return np.tile(np.array(spare) // 2, (samples, 1))
        sides = []
        for side, over in zip(("top", "left"), spare, strict=True):
            moved = draws.below(2 * self.shift + 1, f"shift {side} {purpose}") - self.shift if self.shift else 0
            sides.append(draws.below(over + 1, f"crop {side} {purpose}") + moved)
        return np.stack(sides, 1)

    def applied(self, plan: Plan, draws: Draws | None) -> Plan:
        """Without `draws`, as in validation, the crop is in the middle and nothing is shifted."""
        if not (self.crop or (self.shift and draws)):
            return plan
        cut: Keys = {}
        reads = plan.pictures
        for key, read in reads.items():
            height, width = read.stream.shape[1:]
            size = self.crop or (height, width)
            leader = _leading_key(key, reads)
            purpose = leader if self.draw_per == "key" else reads[leader].stream.name
            corners = self._corners([height - size[0], width - size[1]], draws, purpose, len(read.rows))
            cut[key] = replace(read, crop=Crop(corners, size))
        return plan | cut
