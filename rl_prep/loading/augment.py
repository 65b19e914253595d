"""Augmentations for normalized batches, on any device. Each returns a new batch, and fits a loader's `transform`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import number
from rl_prep.loading.batcher import Batch, TorchNormalizer


class Frames(NamedTuple):
    """What a loader knows of the batch in hand."""

    normalize: str
    keys: Mapping[str, str]  # those of its normalized frames, with their cameras. Ready-made shards do not name these.
    stack: int  # the frames that lie along each channel axis


in_hand: ContextVar[Frames | None] = ContextVar("frames", default=None)


@contextmanager
def transforming(frames: Frames) -> Iterator[None]:
    """Tell the augmentations, also where the user's transform wraps them."""
    token = in_hand.set(frames)
    try:
        yield
    finally:
        in_hand.reset(token)


def _under(batch: Batch, key: str) -> Batch:
    """The tensor of a key, or those of its `key.NAME` forms."""
    return {name: tensor for name, tensor in batch.items() if key in (name, name.partition(".")[0])}


def check_normalized(frames: Batch, what: str) -> None:
    if not all(tensor.is_floating_point() for tensor in frames.values()):
        raise OptionError(f"{what} works on normalized frames, not on uint8. Load with a float dtype.")


def uniform(shape: tuple[int, ...], generator: torch.Generator | None, device: torch.device) -> torch.Tensor:
    return torch.rand(shape, generator=generator, device=generator.device if generator else device).to(device)


def _has_context(batch: Batch, name: str) -> bool:
    """Whether a key's second axis is time. Its shape alone cannot tell, since 3 may as well be red, green and blue."""
    shape, kind = batch[name].shape, name.partition(".")[0]
    if f"{name}_is_pad" in batch:  # LeRobot's keys, whose actions lie ahead
        return name != "action"
    if kind in ("pixel_values", "depth") or "valid" not in batch:
        return len(shape) == 5
    if shape[:2] != batch["valid"].shape:
        return False
    if kind in ("observations", "negatives", "valid"):
        return True
    is_one_slot = any(shape[1:] == other.shape[2:] for other in _under(batch, "pixel_values").values())
    return "labels" not in batch and not is_one_slot  # a critic set keeps columns only for its last row


def _windows(batch: Batch, keys: str | Sequence[str] | None) -> Batch:
    """The tensors [B, K, ...] that `drop_context` changes."""
    if keys is None:
        keys = [key for key in ("pixel_values", "depth") if _under(batch, key)] or "observations"
    found = [_under(batch, key) for key in ([keys] if isinstance(keys, str) else keys)]
    if not found or not all(found):
        raise OptionError(f"drop_context cannot find {keys!r} in the batch. Give keys= some of: {listing(batch, 30)}.")
    windows = {name: tensor for tensors in found for name, tensor in tensors.items()}
    check_normalized(_under(windows, "pixel_values"), "drop_context")
    for name, tensor in windows.items():
        if isinstance(tensor, list) or not _has_context(batch, name):
            raise OptionError(
                f"drop_context needs windows, [B, K, ...] beside their mask `valid`, but {name!r} has no axis of "
                "context. Use windows, a critic set with --context, or chunks with --history."
            )
    return windows


def drop_context(
    batch: Batch, generator: torch.Generator | None = None, *, p: float = 0.1, keys: str | Sequence[str] | None = None
) -> Batch:
    """Set all the context slots of a window to 0 with probability `p`, for classifier-free guidance.

    It changes `keys`: by default `pixel_values` and `depth`, or `observations` in a batch without those, such as one
    of latents.
    """
    windows = _windows(batch, keys)
    first = next(iter(windows.values()))
    dropped = uniform((len(first), 1), generator, first.device) < number("p", p, 0, 1)
    slots = dropped & (torch.arange(first.shape[1], device=first.device) < first.shape[1] - 1)
    return batch | {
        name: torch.where(slots.view(*slots.shape, *[1] * (tensor.ndim - 2)), tensor.new_zeros(()), tensor)
        for name, tensor in windows.items()
    }


def _sources_of_negatives(batch: Batch) -> Batch:
    """The batch's frames, under the keys that their negatives get."""
    if frames := _under(batch, "pixel_values"):
        return {name.replace("pixel_values", "negatives", 1): tensor for name, tensor in frames.items()}
    following = _under(batch, "next_observations")
    states = _under(batch, "observations") | following if following else {}
    frames = {name.replace("observations", "negatives", 1): part for name, part in states.items() if part.ndim >= 4}
    if not frames:
        raise OptionError(
            "noise_negatives needs frames, which windows, critic sets and transitions with a camera have."
        )
    return frames


def normalizer_of(frames: torch.Tensor, given: str | None, what: str) -> TorchNormalizer:
    """As the user or the loader says, or else the one whose 256 levels the frames have. A range cannot tell: bright
    frames may all be above 0."""
    if mode := given or ((known := in_hand.get()) and known.normalize):
        return TorchNormalizer.of(mode, "float32")
    some = torch.stack(frames.detach().flatten(0, -4).aminmax(dim=-1), -1).cpu()  # each row's darkest and brightest
    some = some[some.flatten(1).any(1)]  # drop_context writes 0, whatever the levels are
    for mode in ("symmetric", "imagenet", "unit", "none"):
        line = TorchNormalizer.of(mode, "float32")
        if torch.equal(line.apply(torch.from_numpy(line.undo(some))).to(some.dtype), some):
            return line
    raise OptionError(f'{what} cannot tell how these frames were normalized. Say it, as in normalize="symmetric".')


def noise_negatives(
    batch: Batch, generator: torch.Generator | None = None, *, strength: float = 0.1, normalize: str | None = None
) -> Batch:
    """Add `negatives`: frames of the batch, chosen at random and mixed with uniform noise, by less than `strength`.

    Transitions also get `next_negatives`, from the same samples. The noise covers the normalized range. Inside a
    loader's transform that range is known. Elsewhere it is read from the frames' levels, or given as `normalize`.
    """
    frames = _sources_of_negatives(batch)
    check_normalized(frames, "noise_negatives")
    first = next(iter(frames.values()))
    if first.ndim < 4:
        raise OptionError(f"noise_negatives needs a batch of frames, [B, C, H, W], not {list(first.shape)}.")
    size, device = len(first), first.device
    chosen = (uniform((size,), generator, device) * size).long().clamp(max=size - 1)
    share = uniform((size,) + (1,) * (first.ndim - 1), generator, device) * number("strength", strength, 0, 1)
    line = normalizer_of(first, normalize, "noise_negatives")
    result = dict(batch)
    for name, tensor in frames.items():
        noise = line.apply(uniform(tuple(tensor.shape), generator, device) * 255)
        mixed = (1 - share) * tensor[chosen] + share * noise
        result[name] = mixed.to(tensor.dtype)
    return result
