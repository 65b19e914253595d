"""The mapping: what each file, array and column of a source is, and how each of those facts is known.

An *entry* has a key such as `alignment` or `columns.action`. It is absent until something gives it a basis.
"""

import json
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing, near_matches, printable
from rl_prep.sources.files.text_bytes import decode
from rl_prep.sources.roles import ROLES, SEVERAL, Roles

Basis = Literal["you", "format", "data", "name"]
Format = Literal["lerobot", "rlds", "zarr", "minari", "donkey", "footage", "groups", "arrays", "tables"]
Names = tuple[str, ...]
Entries = dict[str, Any]

_TABLES = ("columns", "frame_files")


class Mapping(msgspec.Struct, kw_only=True, omit_defaults=True):
    """docs/sources.md says what each entry means."""

    format: Format | None = None
    ignore: Names = ()
    step_files: Names | None = None
    encoding: str | None = None
    names: Names | None = None
    decimal: Literal["point", "comma"] | None = None
    fill_missing: Names = ()
    axes: Literal["step", "episode", "episode,step", "env,step", "step,env"] | None = None
    bounds: Literal["whole", "marked", "continued"] | None = None
    end_flags: Literal["each", "runs"] | None = None
    gaps: Literal["end", "ignore"] | None = None
    time_limit: Annotated[int, msgspec.Meta(gt=0)] | None = None
    padding: Literal["zeros", "none"] | None = None
    autoreset: Literal["next-step", "same-step", "none"] | None = None
    alignment: Literal["into", "from"] | None = None
    done: Literal["terminal", "truncated", "by-length"] | None = None
    first_row: Literal["step", "reset"] | None = None
    last_row: Literal["step", "state", "by-reward", "drop"] | None = None
    reward_row: Literal["own", "next"] | None = None
    one_hot: bool = False
    trim_end: Annotated[int, msgspec.Meta(ge=0)] = 0
    colors: Literal["rgb", "bgr"] | None = None
    flip: bool = False
    depth_scale: Annotated[float, msgspec.Meta(gt=0)] | None = None
    fps: Annotated[float, msgspec.Meta(gt=0)] | None = None
    columns: Roles = {}
    frame_files: dict[str, Names] = {}
    basis: dict[str, Basis] = {}
    reasons: dict[str, str] = {}

    def __getitem__(self, key: str) -> Any:
        table, _, name = key.partition(".")
        return getattr(self, table)[name] if name else getattr(self, key)

    def offer(self, entries: Entries, basis: Basis, reason: str = "") -> "Mapping":
        """Take the entries that have no basis yet. So the strongest basis is offered first."""
        for key in [key for key in entries if key not in self.basis]:
            table, _, name = key.partition(".")
            if name:
                getattr(self, table)[name] = entries[key]
            else:
                setattr(self, key, entries[key])
            self.basis[key] = basis
            if reason:
                self.reasons[key] = reason
        return self

    def adopt(self, other: "Mapping") -> None:
        for key, basis in other.basis.items():
            self.offer({key: other[key]}, basis, other.reasons.get(key, ""))

    def is_stated(self, key: str) -> bool:
        """Whether the user or the format gave this entry."""
        return self.basis.get(key) in ("you", "format")


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Mapping) if field.name not in ("basis", "reasons")}
_ORDER = [key for key in _TYPES if key not in _TABLES]


def roles_as_entries(roles: dict[str, Any]) -> Entries:
    return {f"columns.{role}": (own,) if isinstance(own, str) else tuple(own) for role, own in roles.items()}


def as_names(value: Any, separator: str | None = ",") -> Any:
    """A list may also be written as one text, and an empty one as `none`."""
    listed = (value.split(separator) if separator else [value]) if isinstance(value, str) else value or ()
    return () if listed in ([""], ["none"]) else listed


def checked_entry(key: str, value: Any, where: str) -> Any:
    """The value in the entry's own type. `where` is the line or the flag that gave it."""
    table, _, name = key.partition(".")
    known = [*_ORDER, *(f"columns.{role}" for role in ROLES), f"frame_files.{name or 'CAMERA'}"]
    if key not in known:
        raise OptionError(f"{where}: there is no entry {key!r}. {near_matches(key, known)}")
    kind = Names if name else _TYPES[key]
    if kind in (Names, Names | None):
        value = as_names(value, "," if table in ("columns", "names") else None)
    try:
        value = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        choices = listing(re.findall(r"'([^']+)'", str(kind).partition("Literal")[2]), 20)
        remedy = f"Give one of: {choices}" if "Literal" in str(kind) else error
        raise OptionError(f"{where}: {key} cannot be {value!r}. {remedy}.") from None
    if table == "columns" and len(value) > 1 and name not in SEVERAL:
        raise OptionError(f"{where}: {name} takes one column, not {listing(value)}.")
    return value


def _flattened(document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value


def _line_of(key: str, lines: list[str]) -> int:
    table, _, name = key.partition(".")
    start = next((at for at, line in enumerate(lines) if name and line.strip().startswith(f"[{table}]")), 0)
    assigns = re.compile(rf"""(^|[\s{{,.])["']?{re.escape(name or key)}["']?\s*=""")
    return next((at for at in range(start, len(lines)) if assigns.search(lines[at].partition("#")[0])), start) + 1


def read_mapping(path: Path) -> tuple[Entries, dict[str, str]]:
    """A file's entries, and the line of each, as messages name it."""
    try:
        text = decode(path.read_bytes(), str(path))
        document = tomllib.loads(text)
    except OSError as error:
        raise OptionError(f"Cannot read the mapping {path}: {error.strerror}. `fetch --plan` prints one.") from None
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"The mapping {path} is not TOML: {error}. Repair that line.") from None
    entries = dict(_flattened(document))
    lines = {key: f"{path}, line {_line_of(key, text.splitlines())}" for key in entries}
    return {key: checked_entry(key, value, lines[key]) for key, value in entries.items()}, lines


def _toml_value(value: Any) -> str:
    """JSON spells these as TOML does, once the characters that could not be shown are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _toml_line(mapping: Mapping, key: str, is_open: bool) -> str:
    name, value = key.partition(".")[2] or key, mapping[key]
    if "." in key and len(value) == 1 and (key.startswith("frame_files") or as_names(value[0]) == [value[0]]):
        value = value[0]
    entry = f"{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else _toml_value(name)} = {_toml_value(value)}"
    if is_open:
        return f"# {entry}  (in doubt: see below)"
    reason = mapping.reasons.get(key)
    return f"{entry:<44}  # {mapping.basis[key]}{f': {printable(reason)}' if reason else ''}"


def as_toml(mapping: Mapping, in_doubt: Collection[str] = ()) -> str:
    """A role that is empty is left out unless the user emptied it, so that the tests on the data still look for one."""
    lines = [_toml_line(mapping, key, key in in_doubt) for key in _ORDER if key in mapping.basis]
    for table, order in (("frame_files", mapping.frame_files), ("columns", ROLES)):
        keys = (f"{table}.{name}" for name in order)
        if shown := [key for key in keys if key in mapping.basis and (mapping[key] or mapping.basis[key] == "you")]:
            lines += ["", f"[{table}]", *(_toml_line(mapping, key, key in in_doubt) for key in shown)]
    return "\n".join(lines) + "\n"
