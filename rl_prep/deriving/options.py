"""The options of `derive`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rl_prep.core.errors import OptionError
from rl_prep.core.options import FITS, NORMALIZATIONS, RunOptions, StrPath, as_path, dtype_name, option, parse_resize
from rl_prep.sources.options import FetchOptions

VALUE_TYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")

_UNUSABLE = {
    "table": ("obs", "context", "resize", "fit", "normalize"),
    "model": ("context", "normalize", "decimal", "names", "encoding"),
    "function": ("decimal", "names", "encoding"),
}


def _parse_function(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value.rpartition(":")[0].endswith(".py"))):
        raise ValueError(value)
    return value


@dataclass(frozen=True, kw_only=True)
class DeriveOptions(RunOptions):
    name: str | None = option(None, "The new stream's name. Required.", metavar="NAME")
    model: StrPath | None = option(
        None, "A vision model or an autoencoder, as a Hub id or a folder.", parse=os.fspath, metavar="ID", saved=False
    )
    function: Callable[..., Any] | str | None = option(
        None,
        "A function from a batch to a tensor [B, ...], as FILE.py:NAME.",
        parse=_parse_function,
        metavar="FILE.py:NAME",
        saved=False,
    )
    table: StrPath | None = option(
        None,
        "A table with the episode, the step and the value.",
        parse=lambda value: as_path("table", value),
        metavar="FILE",
        saved=False,
    )
    obs: Sequence[str] = option((), "A camera or column to pass in. Default: every camera, else the main state.")
    context: int = option(0, "Earlier frames to pass in with each row's own.", low=0)
    resize: int | str | Sequence[int] | None = option(
        None, "Height by width of the frames that go in.", parse=parse_resize, metavar="HxW"
    )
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
        if not (self.name and self.name.strip()):
            raise OptionError("Give the new stream a name, with --name.")
        if sum(source is not None for source in (self.model, self.function, self.table)) != 1:
            raise OptionError("Give exactly one of --model, --function and --table.")
        if self.alignment and not self.role:
            raise OptionError("--alignment says which action a reward belongs to. Add --role reward, or leave it out.")
        source = "table" if self.table else "model" if self.model else "function"
        if given := [name for name in _UNUSABLE[source] if name in self.changed()]:
            reason = ", which gets single frames and prepares them itself" * (source == "model")
            raise OptionError(f"--{given[0]} does not apply to a {source}{reason}. Leave it out.")
