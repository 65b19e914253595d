"""The options of `fetch`. Most are entries of the mapping, which a file can give as well."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.ids import among, id_ranges, parse_ids
from rl_prep.core.messages import shell_word
from rl_prep.core.options import RunOptions, StrPath, as_path, choice, flag_of, option
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.mapping import Entries, checked_entry, read_mapping, roles_as_entries
from rl_prep.sources.roles import ROLES, Roles, find_column

# The entries that have a flag of their own. The roles go through --column, and all others through --set.
_FLAGS = "ignore encoding names decimal fill_missing axes autoreset alignment done trim_end colors flip fps".split()  # noqa: SIM905


def _pairs(value: Any, flag: str) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    pairs = [item.split("=", 1) for item in ([value] if isinstance(value, str) else value)]
    if len(found := dict(pairs)) < len(pairs):
        raise OptionError(f"{flag} names a role twice. Give each role once; ROLE=A,B takes several columns.")
    return found


def _parse_columns(value: Any) -> dict[str, list[str]]:
    return {
        choice("The role in --column", role, ROLES): list(checked_entry(f"columns.{role}", given, "--column"))
        for role, given in _pairs(value, "--column").items()
    }


def _parse_entries(value: Any) -> Entries:
    if not isinstance(value, Mapping):  # a key that comes again makes a list
        listed: dict[str, list[str]] = {}
        for key, text in (item.split("=", 1) for item in ([value] if isinstance(value, str) else value)):
            listed.setdefault(key, []).append(text)
        value = {key: texts if len(texts) > 1 else texts[0] for key, texts in listed.items()}
    entries = {key: checked_entry(key, given, "--set") for key, given in value.items()}
    if own := [key for key in entries if key in _FLAGS or key.startswith("columns.")]:
        raise OptionError(f"--set is for entries without a flag. Say {' '.join(as_flags({own[0]: entries[own[0]]}))}.")
    return entries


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


def _parse_axes(value: Any) -> str:
    return str(checked_entry("axes", value.replace(" ", "") if isinstance(value, str) else ",".join(value), "--axes"))


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Options, or entries of a mapping, as the words of a command."""
    words = []
    for key, value in values.items():
        flag, items = flag_of(key), list(value) if isinstance(value, tuple | list) else [value]
        if key in ("column", "set"):
            words += as_flags(roles_as_entries(value) if key == "column" else value)
        elif key.startswith("columns."):
            words += ["--column", shell_word(f"{key.removeprefix('columns.')}={','.join(items) or 'none'}")]
        elif key not in FetchOptions.__dataclass_fields__:
            texts = [str(item).lower() if isinstance(item, bool) else str(item) for item in items] or ["none"]
            words += [word for text in texts for word in ("--set", shell_word(f"{key}={text}"))]
        elif value is True:
            words.append(flag)
        else:
            texts = [",".join(items)] if key == "names" else list(map(str, items))
            words += [word for text in texts for word in (flag, shell_word(text))]
    return words


@dataclass(frozen=True, kw_only=True)
class FetchOptions(RunOptions):
    plan: bool = option(False, "Print how the source would be read, as a mapping, and write nothing.", saved=False)
    mapping: StrPath | None = option(
        None,
        "A file with such a mapping. Flags overrule it.",
        parse=lambda value: as_path("--mapping", value),
        metavar="FILE",
        saved=False,
    )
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
    axes: str | Sequence[str] | None = option(
        None,
        "The leading axes of the arrays: step, episode, episode,step or step,env.",
        parse=_parse_axes,
        metavar="A,B",
        since=3,
    )
    autoreset: str | None = option(
        None, "When the recorded environment reset itself.", choices=("next-step", "same-step", "none"), since=3
    )
    done: str | None = option(
        None,
        "What a lone end flag means, or every end where there is none. Default: a flag is a time-out on the longest "
        "episodes, if three are equally long.",
        choices=("terminal", "truncated", "by-length"),
    )
    colors: str | None = option(None, "The order of the frames' channels.", choices=("rgb", "bgr"), since=3)
    flip: bool = option(False, "Turn the frames upside down, for rows that run bottom up.", since=3)
    link: bool = option(False, "Leave videos where they are, and keep only their indexes.", since=3)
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
    set: Mapping[str, Any] | Sequence[str] | None = option(
        None,
        "Any other entry of the mapping, such as gaps=end.",
        list,
        parse=_parse_entries,
        metavar="KEY=VALUE",
        since=3,
    )
    lines: Mapping[str, str] = field(default_factory=dict)  # where the mapping's file has each entry that it gave

    @cached_property
    def roles(self) -> Roles:
        return {role: tuple(own) for role, own in _parse_columns(self.column or {}).items()}

    @property
    def text(self) -> TextOptions:
        return TextOptions(self.decimal, tuple(self.names or ()), self.encoding, tuple(self.roles.items()))

    @cached_property
    def entries(self) -> Entries:
        """All that the user said about the mapping."""
        flags = {key: value for key, value in self.changed().items() if key in _FLAGS}
        return flags | roles_as_entries(self.roles) | _parse_entries(self.set or {})

    def with_entries(self, entries: Entries) -> "FetchOptions":
        """These replace the present ones, but add to --ignore."""
        ignore = tuple(dict.fromkeys((*self.ignore, *entries.get("ignore", ()))))
        every: Entries = self.entries | entries | {"ignore": ignore}
        roles = {key.removeprefix("columns."): every.pop(key) for key in list(every) if key.startswith("columns.")}
        flags = {key: every.pop(key) for key in _FLAGS if key in every}
        return replace(self, column=roles or None, set=every or None, **flags)

    def with_mapping(self) -> "FetchOptions":
        """With the entries of the mapping's file, where no flag overrules them."""
        if not self.mapping:
            return self
        entries, lines = read_mapping(as_path("--mapping", self.mapping))
        overruled = [*self.entries.keys() - {"ignore"}, *["columns.frames"] * bool(self.camera)]
        entries = {key: value for key, value in entries.items() if key not in overruled}
        for key, value in entries.items():
            try:
                self.with_entries({key: value})
            except OptionError as error:
                raise OptionError(f"{lines[key]}: {error.args[0]}") from None
        return replace(self.with_entries(entries), lines={key: lines[key] for key in entries})

    def where(self, key: str) -> str:
        """The line or the flag that gave an entry."""
        flag = f"--column {key.removeprefix('columns.')}=" if key.startswith("columns.") else f"--set {key}="
        return self.lines.get(key, flag)

    def cameras_among(self, known: Collection[str]) -> tuple[str, ...]:
        """Those that the user chose, in the source's spelling."""
        named = dict.fromkeys(self.roles.get("frames", ()), self.where("columns.frames"))
        named |= dict.fromkeys(self.camera, "--camera")
        return tuple(dict.fromkeys(find_column(name, known, where) for name, where in named.items()))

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
