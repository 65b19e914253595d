"""The options of `derive`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rl_prep.core.errors import OptionError
from rl_prep.core.options import (
    FITS,
    NORMALIZATIONS,
    Resize,
    RunOptions,
    StrPath,
    TableSource,
    dtype_name,
    flag_of,
    option,
    parse_table,
    resize_option,
)
from rl_prep.sources.options import FetchOptions

VALUE_TYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")

_OF_FRAMES, _OF_TABLES = ("obs", "context", "resize", "fit", "normalize"), ("decimal", "names", "encoding", "fill")
_OF_ADVANTAGES = ("horizon", "with_rewards")
_UNUSABLE = {
    "model": ("context", "normalize", *_OF_TABLES, *_OF_ADVANTAGES),
    "function": (*_OF_TABLES, *_OF_ADVANTAGES),
    "table": (*_OF_FRAMES, *_OF_ADVANTAGES),
    "advantage": (*_OF_FRAMES, *_OF_TABLES, "role"),
}


def _parse_function(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value.rpartition(":")[0].endswith(".py"))):
        raise ValueError(value)
    return value


@dataclass(frozen=True, kw_only=True)
class DeriveOptions(RunOptions):
    name: str | None = option(None, "The new stream's name, or what a dict's keys get in front.", metavar="NAME")
    model: StrPath | None = option(
        None, "A vision model or an autoencoder, as a Hub id or a folder.", parse=os.fspath, metavar="ID", saved=False
    )
    function: Callable[..., Any] | str | None = option(
        None,
        "A function from a batch to a tensor [B, ...] or a dict of them, as FILE.py:NAME.",
        parse=_parse_function,
        metavar="FILE.py:NAME",
        saved=False,
    )
    table: TableSource | None = option(
        None,
        "A table with a value for each episode, for each step, or for spans from start to stop.",
        parse=parse_table,
        metavar="FILE",
        saved=False,
    )
    advantage: str | None = option(
        None, "A column of values V, of which to take V(t + N) - V(t).", metavar="COLUMN", since=3
    )
    horizon: int = option(1, "The steps N of --advantage.", low=1, since=3)
    with_rewards: bool = option(False, "Add the rewards of those steps to the advantage.", since=3)
    fill: str | float | None = option(
        None, "The value of the rows that the table leaves out.", parse=str, metavar="VALUE", since=3
    )
    obs: Sequence[str] = option((), "A camera or column to pass in. Default: every camera, else the main state.")
    context: int = option(0, "Earlier frames to pass in with each row's own.", low=0)
    resize: Resize | None = resize_option()
    fit: str | None = option(None, "How --resize treats another aspect ratio. Default: stretch.", choices=FITS)
    normalize: str | None = option(
        None, "The range of a function's pixels. Default: symmetric, -1 to 1.", choices=NORMALIZATIONS
    )
    dtype: str | None = option(None, "The type to store. Default: that of the values.", choices=VALUE_TYPES)
    batch_size: int = option(64, "Rows in a batch.", low=1)
    device: str = option("cpu", "Where the batches go, and the model runs.", saved=False)
    role: str | None = option(None, "Make it the reward.", choices=("reward",))
    alignment: str | None = option(
        None,
        "Whether a row's reward is that of the action which led into its frame, or of the one taken from it.",
        choices=("into", "from"),
        since=2,
    )
    decimal: str | None = option(
        None, "The decimal mark of a text table, where it is ambiguous.", choices=("point", "comma"), since=2
    )
    names: str | Sequence[str] | None = option(
        None,
        "The columns' names, for a text table without a header line.",
        parse=lambda value: FetchOptions(names=value).names,
        metavar="A,B,C",
        since=2,
    )
    encoding: str | None = option(
        None,
        "The encoding of a text table, such as cp1251, where it is ambiguous.",
        parse=lambda value: FetchOptions(encoding=value).encoding,
        metavar="NAME",
        since=2,
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", None if self.dtype is None else dtype_name(self.dtype))
        object.__setattr__(self, "device", str(self.device))
        super().__post_init__()
        may_lack_name = self.name is None and (self.function is not None or self.advantage is not None)
        if not (may_lack_name or (self.name and self.name.strip())):
            raise OptionError("Give the new stream a name, with --name.")
        if sum(getattr(self, source) is not None for source in _UNUSABLE) != 1:
            raise OptionError("Give exactly one of --model, --function, --table and --advantage.")
        if self.alignment and not self.role:
            raise OptionError("--alignment says which action a reward belongs to. Add --role reward, or leave it out.")
        if given := [name for name in _UNUSABLE[self.source] if name in self.changed()]:
            source = "an advantage" if self.source == "advantage" else f"a {self.source}"
            reason = ", which gets single frames and prepares them itself" * (self.source == "model")
            raise OptionError(f"{flag_of(given[0])} does not apply to {source}{reason}. Leave it out.")

    @property
    def source(self) -> str:
        """The option that says where the values come from."""
        return next(source for source in _UNUSABLE if getattr(self, source) is not None)
