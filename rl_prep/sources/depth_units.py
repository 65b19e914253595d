"""What a depth camera's numbers stand for. Integers are millimetres and floats metres, unless the data objects."""

from collections.abc import Mapping as ByName
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.disk import images
from rl_prep.disk.specs import DepthCode
from rl_prep.sources.files.frames import as_depth, encoded
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.questions import Answer, Question

_NEAREST, _FARTHEST = 0.03, 100  # metres, between which the middle of a picture's readings is believed
_BUFFER_FROM = 0.9  # a renderer's raw depth buffer crowds just below 1


def _numbers(name: str, first: Any) -> Array:
    if first is None:
        raise OptionError(
            f"{name!r} is a video, whose depth is read only from LeRobot's sets. Leave it out of --column depth."
        )
    try:
        frame = as_depth(encoded(first) or first, lambda _: b"")
        return images.decode_deep(frame) if isinstance(frame, bytes) else frame
    except images.BadFrame as problem:
        raise OptionError(
            f"{name!r} cannot be read as depth: {problem}. Repair it, or say --column depth=none."
        ) from None


def _doubt(name: str, numbers: Array, scale: float) -> Question | None:
    if not len(readings := numbers[np.isfinite(numbers) & (numbers > 0)].astype(np.float64)):
        return None
    middle = float(np.median(readings))
    is_buffer = scale == 1 and middle > _BUFFER_FROM and readings.max() <= 1
    if _NEAREST <= middle * scale <= _FARTHEST and not is_buffer:
        return None
    doubt = "as in a renderer's depth buffer, which has no unit" if is_buffer else "which leaves their unit in doubt"
    units = [
        Answer(f"They are {unit}", {"depth_scale": own}) for unit, own in (("metres", 1.0), ("millimetres", 0.001))
    ]
    return Question(
        f"The numbers of the depth {name!r} lie around {middle:g}, {doubt}. Any other unit is given in metres too.",
        [*units, Answer("They are no distances", {"columns.depth": ()})],
    )


def depth_codes(
    firsts: ByName[str, Any], stated: ByName[str, DepthCode | None], mapping: Mapping
) -> tuple[dict[str, DepthCode], list[Question]]:
    """`firsts` has each camera's first picture, or None for a video. `stated` has what the format says."""
    codes, doubts = {}, []
    for name, first in firsts.items():
        if (code := stated.get(name)) and (first is None or not mapping.depth_scale):
            codes[name] = code
            continue
        numbers = _numbers(name, first)
        codes[name] = DepthCode(mapping.depth_scale or (1 if numbers.dtype.kind == "f" else 0.001))
        if not (mapping.depth_scale or name in stated):
            doubts.append(_doubt(name, numbers, codes[name].scale))
    return codes, [doubt for doubt in doubts if doubt]
