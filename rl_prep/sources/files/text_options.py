"""What the parsers of text tables are told, and what they give."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from rl_prep.core import names
from rl_prep.sources.roles import USUAL

if TYPE_CHECKING:
    import pyarrow as pa

_USUAL_ROLES = {names.plain(name): role for role, usual in USUAL.items() for name in usual.split()}
_USUAL_ROLES |= {names.plain(name): "state" for name in names.MAIN_STATE}


@lru_cache(4096)
def usual_role(column: str) -> str | None:
    """The role that a column's name suggests, where "state" counts as one."""
    return _USUAL_ROLES.get(names.plain(column))


@dataclass(frozen=True)
class TextOptions:
    decimal: str | None = None
    names: tuple[str, ...] = ()
    encoding: str | None = None
    roles: tuple[tuple[str, tuple[str, ...]], ...] = ()  # from --column

    def role(self, column: str) -> str | None:
        for role, chosen in self.roles:
            if any(names.match(name, [column]) for name in chosen):
                return role
        usual = usual_role(column)
        return None if self.roles and usual in dict(self.roles) else usual


@dataclass
class Remarks:
    """What reading text tables passed over or assumed, for the caller to report."""

    unnamed: list[int] = field(default_factory=list)  # the numbers of columns that have values but no name
    western: list[str] = field(default_factory=list)  # files that were taken to be in Windows-1252


@dataclass(frozen=True)
class Cells:
    """Rows whose cells may still be text."""

    lines: Sequence[int]  # where each row is in its file
    columns: dict[str, "pa.Array"]
    delimiter: str = ""  # none in JSON
    unnamed: tuple[int, ...] = ()  # the numbers of the columns that were dropped for having no name
