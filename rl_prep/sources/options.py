"""The options of `fetch`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.ids import among, id_ranges, parse_ids
from rl_prep.core.messages import listing
from rl_prep.core.options import RunOptions, choice, option
from rl_prep.sources.roles import BOUNDS

ROLES = ("frames", "action", "reward", "episode", "step", "terminal", "truncated", "episode_starts", *BOUNDS)


def _parse_columns(value: Any) -> dict[str, list[str]]:
    if not isinstance(value, Mapping):
        pairs = [item.split("=", 1) for item in ([value] if isinstance(value, str) else value)]
        if len(value := dict(pairs)) < len(pairs):
            raise OptionError("--column names a role twice. Give each role once; ROLE=A,B takes several columns.")
    columns = {}
    for role, given in value.items():
        chosen = given.split(",") if isinstance(given, str) else list(given or ())
        if len(chosen) > 1 and role not in ("frames", "action", "episode"):
            raise OptionError(f"--column {role} takes one column, not {listing(chosen)}.")
        columns[choice("The role in --column", role, ROLES)] = [] if chosen in ([""], ["none"]) else chosen
    return columns


def _parse_names(value: Any) -> tuple[str, ...]:
    names = tuple(name.strip() for name in (value.split(",") if isinstance(value, str) else map(str, value)))
    if not all(names) or len(set(names)) < len(names):
        raise OptionError(
            f"--names needs a different name for each column, such as state,action,reward, not {value!r}."
        )
    return names


def _parse_encoding(value: Any) -> str:
    try:
        "".encode(value)
    except LookupError:
        raise ValueError(value) from None
    return str(value)


@dataclass(frozen=True, kw_only=True)
class FetchOptions(RunOptions):
    revision: str | None = option(None, "A branch, tag or commit on the Hub.")
    config: str | None = option(None, "Which of the data set's configurations to read.")
    split: str | None = option(None, "Which of the source's splits to read. Default: train.")
    subdir: str | None = option(None, "Read only this folder of the source.", metavar="PATH")
    episodes: str | int | Iterable[int] | None = option(
        None, "The ids to keep, such as 0-9,20.", parse=parse_ids, metavar="IDS"
    )
    max_episodes: int | None = option(None, "Keep only the first N episodes.", int, low=1)
    camera: Sequence[str] = option((), "A camera to keep. Default: all.")
    column: Mapping[str, str | Sequence[str] | None] | Sequence[str] | None = option(
        None,
        f"Give a column a role, or say ROLE=none. Roles: {', '.join(ROLES)}.",
        list,
        parse=_parse_columns,
        metavar="ROLE=NAME",
    )
    alignment: str | None = option(
        None, "Whether a row's action led into its frame, or followed from it.", choices=("into", "from")
    )
    done: str | None = option(
        None, "What a lone done flag means. Default: terminal.", choices=("terminal", "truncated")
    )
    trim_end: int = option(0, "Rows to drop from the end of each episode.", low=0)
    decimal: str | None = option(
        None, "The decimal mark of text files, where it is ambiguous.", choices=("point", "comma")
    )

    names: str | Sequence[str] | None = option(
        None, "The columns' names, for a text table without a header line.", parse=_parse_names, metavar="A,B,C"
    )
    encoding: str | None = option(
        None,
        "The encoding of text files, such as cp1251, where it is ambiguous.",
        parse=_parse_encoding,
        metavar="NAME",
    )
    fps: float | None = option(None, "Steps a second. Default: what the source says.", float, low=1e-6)
    ignore: Sequence[str] = option((), "Files to leave out, such as 'renders/*' or '*.mp4'.", metavar="GLOB")
    fill_missing: Sequence[str] = option(
        (), "A zarr array whose missing chunks are read as its fill value.", metavar="NAME", since=2
    )

    def check_format(self, format: str) -> None:
        """Refuse an option that is for another format."""
        if self.fill_missing and not format.startswith("zarr"):
            raise OptionError(
                f"--fill-missing is for zarr buffers, but this source's format is {format}. Leave it out."
            )

    @property
    def roles(self) -> dict[str, list[str]]:
        return _parse_columns(self.column or {})

    @property
    def cameras(self) -> list[str]:
        return [*self.roles.get("frames", ()), *self.camera]

    @property
    def selects(self) -> bool:
        return self.episodes is not None or self.max_episodes is not None

    @property
    def id_ranges(self) -> list[tuple[int, int]]:
        """--episodes as (first, last) pairs."""
        return id_ranges(str(self.episodes)) if self.episodes else []

    def choose(self, ids: Sequence[int] | Array, strict: bool = True) -> Array:
        """The places in `ids` of the episodes to keep. A range may have holes, but must not be empty."""
        ids = np.asarray(ids, np.int64)
        wanted = (
            np.ones(len(ids), bool) if self.episodes is None else among(ids, str(self.episodes), "--episodes", strict)
        )
        return np.flatnonzero(wanted)[: self.max_episodes]
