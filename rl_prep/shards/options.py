"""The options of `shard`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rl_prep.core.errors import OptionError
from rl_prep.core.options import (
    DRAWS_PER,
    DTYPES,
    FITS,
    NORMALIZATIONS,
    Resize,
    RunOptions,
    dtype_name,
    option,
    parse_bytes,
    parse_crop,
    resize_option,
)
from rl_prep.sets.split import Holdout


@dataclass(frozen=True, kw_only=True)
class ShardOptions(RunOptions, Holdout):
    compact: bool = option(False, "Keep each frame once, as uint8, for rl_prep.Loader, instead of finished batches.")
    batch_size: int | None = option(None, "Samples in a batch. Default: 32.", int, low=1)
    resize: Resize | None = resize_option()
    fit: str | None = option(None, "How --resize treats another aspect ratio. Default: stretch.", choices=FITS, since=2)
    crop: int | str | Sequence[int] | None = option(
        None,
        "Cut this out after resizing: at random in training, else the middle.",
        parse=parse_crop,
        metavar="HxW",
        since=2,
    )
    shift: int | None = option(
        None, "In training, move frames by up to N pixels, repeating the edge.", int, low=0, since=2
    )
    draw_per: str | None = option(
        None, "Whether a sample's keys share one crop and shift. Default: sample, they do.", choices=DRAWS_PER, since=2
    )
    normalize: str | None = option(
        None, "The range of the pixels. Default: symmetric, -1 to 1; with --keys lerobot, unit.", choices=NORMALIZATIONS
    )
    dtype: str | None = option(
        None, "The type of the pixels; uint8 is not normalized. Default: float32.", choices=DTYPES
    )
    codec: str = option(
        "raw", "How --compact keeps frames. jpeg is several times smaller, but lossy.", choices=("raw", "jpeg"), since=2
    )
    quality: int | None = option(None, "The quality of --codec jpeg. Default: 95.", int, low=1, high=100, since=2)
    shard_size: int | str = option(
        "256MB", "The size that a file stays below, such as 256MB or 1GiB.", parse=parse_bytes, metavar="SIZE"
    )
    max_samples: int | None = option(None, "Write only the first N samples of each split.", int, low=1)
    seed: int = option(0, "Decides the shuffle and the goals, and for a store the split.", low=0)
    shuffle: bool = option(True, "Shuffle the training split.")
    context: int | None = option(
        None, "Frames before the target of a window or a critic sample. Default for a store: 9.", int, low=0
    )

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtype_name(self.dtype))
        super().__post_init__()
        if self.compact and self.max_samples:
            raise OptionError(
                "--compact keeps every frame, so --max-samples cannot apply. Use fetch --max-episodes instead."
            )
        if self.codec == "jpeg" and not self.compact:
            raise OptionError("--codec jpeg needs --compact: ready-made shards hold finished tensors.")
        if self.quality is not None and self.codec != "jpeg":
            raise OptionError("--quality needs --codec jpeg. Raw shards lose nothing.")

    @property
    def jpeg_quality(self) -> int:
        return self.quality or 95
