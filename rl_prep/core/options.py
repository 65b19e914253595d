"""Options are declared once, as fields of frozen dataclasses, and shared by the functions and the commands."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from rl_prep.core import keywords
from rl_prep.core.arrays import Sizes
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing

StrPath = str | os.PathLike[str]
Resize = int | str | Sequence[int] | Sequence[str] | Mapping[str, Any]
TableSource = Any  # a Path, or a pyarrow Table

NORMALIZATIONS = ("symmetric", "unit", "imagenet", "none")
FITS = ("stretch", "crop", "pad")
SCALE_METHODS = ("standard", "minmax", "quantile")
DRAWS_PER = ("sample", "key")
DTYPES = ("float32", "float16", "bfloat16", "uint8")

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # Path("s3://bucket") has only one slash left


@dataclass(frozen=True)
class Rule:
    """How a field is checked, and how the command line shows it."""

    help: str
    kind: type = str  # on the command line: str, int, float, bool, or list for a repeatable option
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    parse: Callable[[Any], Any] | None = None
    metavar: str | None = None
    saved: bool = True  # False where the option cannot change what is written
    since: int = 1  # the format version that a folder needs if the option is used

    def check(self, name: str, value: Any) -> Any:
        label = flag_of(name)
        if self.parse:
            try:
                return self.parse(value)
            except OptionError:
                raise
            except (ValueError, TypeError):
                raise OptionError(f"{label} cannot be {value!r}. {self.help}") from None
        if self.kind is int:
            return whole(label, value, self.low, self.high)
        if self.kind is float:
            return number(label, value, self.low, self.high)
        if self.kind is list:
            return as_names(label, value)
        if self.choices:
            return choice(label, value, self.choices)
        if not isinstance(value, self.kind):
            raise OptionError(f"{label} must be a {self.kind.__name__}, not {value!r}.")
        return value


def option(default: Any, help: str, kind: type | None = None, **rule: Any) -> Any:
    kind = kind or {type(None): str, tuple: list}.get(type(default), type(default))
    return field(default=default, metadata={"rule": Rule(help, kind, **rule)})


@dataclass(frozen=True)
class Options:
    def __init_subclass__(cls) -> None:
        for name, spec in vars(cls).items():
            if rule := isinstance(spec, Field) and spec.metadata.get("rule"):
                keywords.declare(
                    name, rule.kind is bool, rule.kind is list and "=" in (rule.metavar or ""), rule.choices
                )

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if "rule" in spec.metadata and not (value is None and spec.default is None):
                value = spec.default if value is None and spec.default == () else value
                object.__setattr__(self, spec.name, spec.metadata["rule"].check(spec.name, value))

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        known = [spec.name for spec in fields(cls)]
        if unknown := [name for name in values if name not in known]:
            raise OptionError(f"There is no option {unknown[0]!r}. The options are: {listing(known, 30)}.")
        return cls(**values)

    def _rules(self) -> dict[str, Rule]:
        return {spec.name: rule for spec in fields(self) if (rule := spec.metadata.get("rule")) and rule.saved}

    def changed(self) -> dict[str, Any]:
        """The options that decide the output and differ from their defaults. They identify a job in every release."""
        defaults = {spec.name: spec.default for spec in fields(self)}
        return {name: getattr(self, name) for name in self._rules() if getattr(self, name) != defaults[name]}

    def saved(self) -> dict[str, Any]:
        """For the manifest. A later option is there only if it is used, because older readers would refuse it."""
        changed = self.changed()
        return {name: getattr(self, name) for name, rule in self._rules().items() if rule.since == 1 or name in changed}

    @property
    def format_version(self) -> int:
        return max((self._rules()[name].since for name in self.changed()), default=1)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    workers: int | None = option(None, "Tasks to run at once. Default: one a core.", int, low=1, saved=False)
    engine: str = option("local", "Where the tasks run.", choices=("local", "ray"), saved=False)
    ray_address: str | None = option(None, "A Ray cluster to use. Default: a local instance.", saved=False)
    overwrite: bool = option(False, "Replace what rl-prep wrote in the output folder.", saved=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray_address and self.engine != "ray":
            raise OptionError("--ray-address needs --engine ray.")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(label: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    if not _is_whole(value) or not low <= int(value) <= high:
        limits = f"of at least {low}" if high == math.inf else f"between {low} and {high}"
        raise OptionError(f"{label} must be a whole number {limits}, not {value!r}.")
    return int(value)


def number(label: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise OptionError(f"{label} must be a finite number, not {value!r}.")
    if not low <= float(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise OptionError(f"{label} must be {limits}, not {value!r}.")
    return float(value)


def choice(label: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in tuple(choices):
        raise OptionError(f"{label} must be one of {listing(choices)}, not {value!r}.")
    return str(value)


def as_names(label: str, value: Any) -> tuple[str, ...]:
    """One name or several, each once."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in names):
        raise OptionError(f"{label} takes names, not {value!r}.")
    return tuple(dict.fromkeys(names))


def as_path(label: str, value: Any) -> Path:
    """A path argument, with `~` as the home folder. Its result may be passed through it again."""
    if not isinstance(value, str | os.PathLike):
        raise OptionError(f"{label} must be one path, as a str or a Path, not a value of type {type(value).__name__}.")
    text = os.fsdecode(value)
    if "\0" in text:
        raise OptionError(f"{label} cannot be {text!r}, because no path holds a null character.")
    if _ADDRESS.match(text):
        raise OptionError(
            f"{text} is an address, but only a path on this machine will do. Use a local one: `rl-prep fetch` "
            "downloads a folder, and `rl-prep push` uploads one."
        )
    path = Path(os.path.expanduser(text))
    is_ambiguous = str(path).startswith("~") or _ADDRESS.match(str(path))  # Path drops the dot that protects ./~
    return path.absolute() if is_ambiguous else path


def parse_table(value: Any, flag: str = "--table") -> TableSource:
    """From a file's path, or from a DataFrame or a dict of columns."""
    if isinstance(value, str | os.PathLike):
        return as_path(flag, value)
    import pyarrow as pa

    try:
        return pa.table(value)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise OptionError(f"{flag} must be a file, a DataFrame or a dict of flat columns: {error}") from None


def dtype_name(value: Any) -> str:
    """The name of a type that is given as text, or as torch's or NumPy's own."""
    if isinstance(value, type) and issubclass(value, np.generic):
        return value.__name__
    return str(value).removeprefix("torch.")


def parse_resize(value: Any, flag: str = "--resize") -> tuple[int, int]:
    """(height, width) from `240x320`, `64` or a pair."""
    if isinstance(value, str) and re.fullmatch(r"\d+(x\d+)?", value.lower()):
        sides: list[Any] = [int(side) for side in value.lower().split("x")]
    else:
        sides = list(value) if isinstance(value, tuple | list) else [value]
    if len(sides) not in (1, 2) or not all(_is_whole(side) and 1 <= side <= 8192 for side in sides):
        raise OptionError(f"{flag} is height by width, each from 1 to 8192, such as 240x320 or 64, not {value!r}.")
    return int(sides[0]), int(sides[-1])


def parse_sizes(value: Any) -> Sizes:
    """From one size, from a dict by camera, or from a list of sizes and CAMERA=SIZE."""
    is_listed = isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value)
    if isinstance(value, Mapping):
        pairs = [(str(name), size) for name, size in value.items()]
    else:
        pairs = [
            item.rpartition("=")[::2] if isinstance(item, str) else ("", item)
            for item in (value if is_listed else [value])
        ]
    sizes = {name: parse_resize(size) for name, size in pairs}
    if not sizes:
        raise OptionError("--resize takes one size for each camera, as CAMERA=HxW, and one for all others.")
    return sizes[""] if [*sizes] == [""] else sizes


def resize_option() -> Any:
    help = "Height by width, such as 240x320, or 64 for a square. CAMERA=HxW is for one camera."
    return option(None, help, list, parse=parse_sizes, metavar="HxW")


def parse_named(value: Any) -> dict[str, str]:
    """From a dict, or from one or several NAME=VALUE."""
    texts = [value] if isinstance(value, str) else value
    pairs: list[Any] = list(
        value.items() if isinstance(value, Mapping) else (tuple(str.split(text, "=")) for text in texts)
    )
    if not all(isinstance(part, str) and part for pair in pairs for part in pair) or len(dict(pairs)) < len({*pairs}):
        raise ValueError(value)
    return dict(pairs)


def parse_crop(value: Any) -> tuple[int, int]:
    return parse_resize(value, "--crop")


def parse_bytes(value: Any) -> int:
    found = re.fullmatch(r"([\d.]+) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if not found:
        raise ValueError(value)
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if size < 1:
        raise ValueError(value)
    return size


def parse_scale(value: Any) -> dict[str, str] | None:
    """From a dict, or from one or several NAME=METHOD."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [_pair(text) for text in ([value] if isinstance(value, str) else value)]
    methods: dict[str, str] = {}
    for name, method in pairs:
        if not isinstance(name, str):
            raise OptionError(f"--scale takes names, not {name!r}.")
        if method not in SCALE_METHODS:
            raise OptionError(f"--scale has no method {method!r}. Give {name!r} one of: {listing(SCALE_METHODS)}.")
        if methods.setdefault(name, method) != method:
            raise OptionError(f"--scale gives {name!r} both {methods[name]} and {method}. Choose one.")
    return dict(sorted(methods.items())) or None


def _pair(text: object) -> tuple[str, str]:
    if not isinstance(text, str) or "=" not in text:
        raise OptionError(f"--scale takes NAME=METHOD, such as action=minmax, not {text!r}.")
    name, _, method = text.rpartition("=")
    return name, method
