"""A mapping, with what the survey found about the columns that it names. It is all that `ingest` knows of a format."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from rl_prep.disk.specs import DepthCode
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.roles import FLAGS, Roles


def split_slice(name: str) -> tuple[str, slice | None]:
    """`move[0:3]` is the first three values of the column `move`."""
    found = re.fullmatch(r"(.+)\[(\d*):(\d*)\]", name)
    return (found[1], slice(int(found[2] or 0), int(found[3]) if found[3] else None)) if found else (name, None)


@dataclass(frozen=True, kw_only=True)
class Layout:
    title: str
    mapping: Mapping
    shapes: dict[str, tuple[int, ...]]  # every column that is read, with the shape of a row
    videos: tuple[str, ...] = ()  # the cameras that are video
    twins: dict[str, str] = field(default_factory=dict)  # the column that records each observation's next value
    joined: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the parts of a state that is several columns
    offsets: tuple[str, ...] = ()  # the arrays that give the bounds within a file
    channels: dict[str, int] = field(default_factory=dict)  # for cameras whose image files are not read as RGB
    depths: dict[str, DepthCode] = field(default_factory=dict)  # the cameras that are depth

    @cached_property
    def roles(self) -> Roles:
        """The columns of each role that has any."""
        columns = self.mapping.columns | {"action": tuple(name for name, _ in self.action_parts)}
        return {role: own for role, own in columns.items() if own}

    @cached_property
    def action_parts(self) -> list[tuple[str, slice | None]]:
        parts = self.mapping.columns.get("action", ())
        return [(name, None) if name in self.shapes else split_slice(name) for name in parts]

    def role(self, role: str) -> str | None:
        return next(iter(self.roles.get(role, ())), None)

    @property
    def cameras(self) -> tuple[str, ...]:
        return self.roles.get("frames", ())

    @property
    def action(self) -> str | None:
        """The action's name in the store. Several columns that are joined go by a new name, as the state's do."""
        return "+".join(self.mapping.columns.get("action", ())) or None

    @property
    def state(self) -> str | None:
        return "+".join(self.roles.get("state", ())) or None

    @cached_property
    def flags(self) -> list[str]:
        return [name for role in FLAGS if (name := self.role(role))]

    @cached_property
    def next_columns(self) -> dict[str, str]:
        """The twins, where they give each episode a last state: the cameras must have them, or else the state."""
        observed = self.cameras or [self.state or ""]
        return self.twins if self.mapping.alignment == "from" and all(name in self.twins for name in observed) else {}

    @property
    def tells_ends(self) -> bool:
        return bool(self.flags or self.role("discount"))

    @property
    def lone_flag(self) -> str | None:
        """The only end flag, unless that marks time-outs alone."""
        is_lone = len(self.flags) == 1 and not self.role("discount") and not self.role("truncated")
        return self.flags[0] if is_lone else None


def with_joined_state(layout: Layout) -> Layout:
    """A state of several columns is one more column, and so is its twin."""
    if len(parts := layout.roles.get("state", ())) < 2:
        return layout
    joined, twins = {"+".join(parts): parts}, dict(layout.twins)
    if all(name in twins for name in parts):
        following = tuple(twins[name] for name in parts)
        joined["+".join(following)], twins["+".join(parts)] = following, "+".join(following)
    shapes = {name: (sum(prod(layout.shapes[part]) for part in own),) for name, own in joined.items()}
    return replace(layout, joined=joined, twins=twins, shapes=layout.shapes | shapes)
