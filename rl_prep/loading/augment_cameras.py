"""Augmentations that treat all the frames of one camera in a sample alike, whichever keys they are under."""

import math

import torch

from rl_prep.core.errors import OptionError
from rl_prep.core.options import number
from rl_prep.loading.augment import check_normalized, in_hand, normalizer_of, uniform
from rl_prep.loading.batcher import Batch, TorchNormalizer

_KINDS = ("pixel_values", "observations", "next_observations", "goals", "actor_goals", "low_goals", "subgoals")
_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]], dtype=torch.float64)


def _looks_like_frames(batch: Batch, key: str) -> bool:
    kinds = _KINDS if "next_observations" in {name.partition(".")[0] for name in batch} else _KINDS[:1]
    is_own_name = "action_is_pad" in batch and "depth" not in key  # LeRobot's keys
    return torch.is_tensor(batch[key]) and batch[key].ndim >= 4 and (is_own_name or key.partition(".")[0] in kinds)


def _cameras(batch: Batch, what: str) -> dict[str, Batch]:
    """Each camera's keys. A loader's transform knows them, and elsewhere they go by their names and shapes."""
    known = in_hand.get()
    keys = [key for key in batch if (key in known.keys if known else _looks_like_frames(batch, key))]
    by_key = {key: key.partition(".")[2] if key.partition(".")[0] in _KINDS else key for key in keys}
    names = {key: (known and known.keys[key]) or name for key, name in by_key.items()}
    if not keys:
        raise OptionError(f"{what} needs frames, and the batch has none. Observe a camera.")
    if len(named := set(names.values()) - {""}) == 1:  # a key that shows only one stream does not name it
        names = dict.fromkeys(keys, named.pop())
    elif named and (bare := [key for key in keys if not names[key]]):
        raise OptionError(
            f"{what} cannot tell which camera {bare[0]!r} shows. Give it as the transform of a Loader over a dataset "
            "or compact shards."
        )
    check_normalized({key: batch[key] for key in keys}, what)
    return {name: {key: batch[key] for key in keys if names[key] == name} for name in dict.fromkeys(names.values())}


def _each_sample(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(*values.shape, *[1] * (like.ndim - values.ndim))


def _line(normalizer: TorchNormalizer, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Black, and the distance from it to white, as [C, 1, 1]."""
    scale, shift = (
        torch.tensor(part, device=frames.device)[:, None, None] for part in normalizer.line(frames.shape[-3])
    )
    return shift, scale * 255


def _colour_matrices(saturation: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    """[B, 3, 3], which keep a pixel's brightness, and scale and turn its colour."""
    cosine, sine = saturation * turn.cos(), saturation * turn.sin()
    one, zero, to_yiq = torch.ones_like(turn), torch.zeros_like(turn), _TO_YIQ.to(turn)
    inside = torch.stack([one, zero, zero, zero, cosine, -sine, zero, sine, cosine], 1).view(-1, 3, 3)
    return torch.linalg.inv(_TO_YIQ).to(turn) @ inside @ to_yiq  # type: ignore[no-any-return]


def color_jitter(
    batch: Batch,
    generator: torch.Generator | None = None,
    *,
    brightness: float = 0.2,
    contrast: float = 0.2,
    saturation: float = 0.2,
    hue: float = 0.05,
    normalize: str | None = None,
) -> Batch:
    """Change each sample's colours at random, in the same way for all its frames of one camera.

    The first three scale by a factor between 1 - x and 1 + x, and `hue` turns by up to that share of the circle.
    Padding and missing cameras stay black, and depth is left alone.
    """
    reaches = [
        number(name, own, 0, 1)
        for name, own in (("brightness", brightness), ("contrast", contrast), ("saturation", saturation))
    ]
    reaches.append(number("hue", hue, 0, 0.5))
    result, stack = dict(batch), known.stack if (known := in_hand.get()) else 1
    for frames in _cameras(batch, "color_jitter").values():
        first = next(iter(frames.values()))
        draws = 2 * uniform((4, len(first)), generator, first.device) - 1
        lighter, steeper, richer, turned = (own * reach for own, reach in zip(draws, reaches, strict=True))
        matrices, normalizer = (
            _colour_matrices(1 + richer, math.tau * turned),
            normalizer_of(first, normalize, "color_jitter"),
        )
        for key, tensor in frames.items():
            black, span = _line(normalizer, tensor)
            channels, tensor = 1 if tensor.shape[-3] // stack % 3 else 3, tensor.contiguous()
            levels = ((tensor.float() - black) / span).view(len(tensor), -1, channels, math.prod(tensor.shape[-2:]))
            means = levels.mean((2, 3), keepdim=True)
            changed = (means + (levels - means) * _each_sample(1 + steeper, levels)) * _each_sample(1 + lighter, levels)
            changed = matrices[:, None] @ changed if channels == 3 else changed
            changed = (changed.clamp(0, 1).view(tensor.shape) * span + black).to(tensor.dtype)
            is_black = (tensor == black.to(tensor.dtype)).view(levels.shape).all(3, keepdim=True).all(2, keepdim=True)
            result[key] = torch.where(is_black, tensor.view(levels.shape), changed.view(levels.shape)).view(
                tensor.shape
            )
    return result


def drop_camera(
    batch: Batch, generator: torch.Generator | None = None, *, p: float = 0.1, normalize: str | None = None
) -> Batch:
    """Make each camera of each sample black with probability `p`, as one that a source lacks, and clear its
    `camera_valid`. That key is added where the batch has none."""
    result, cameras = dict(batch), _cameras(batch, "drop_camera")
    for name, frames in cameras.items():
        first = next(iter(frames.values()))
        dropped = uniform((len(first),), generator, first.device) < number("p", p, 0, 1)
        normalizer = normalizer_of(first, normalize, "drop_camera")
        for key, tensor in frames.items():
            result[key] = torch.where(
                _each_sample(dropped, tensor), _line(normalizer, tensor)[0].to(tensor.dtype), tensor
            )
        key = f"camera_valid.{name}" if len(cameras) > 1 else "camera_valid"
        result[key] = batch[key] & ~_each_sample(dropped, batch[key]) if key in batch else ~dropped
    return result
