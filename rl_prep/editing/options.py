"""The options of `edit`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_prep.core.errors import OptionError
from rl_prep.core.options import Options, TableSource, option, parse_named, parse_table
from rl_prep.recipes.chunk_actions import parse_dimensions


def _parse_delta(value: Any) -> tuple[int, ...]:
    return () if isinstance(value, str | list | tuple) and value in ("none", [], ()) else parse_dimensions(value)


def _parse_cut(value: Any) -> tuple[tuple[int, ...], ...]:
    items = [item.split(":") for item in value.split(",")] if isinstance(value, str) else value
    return tuple((int(episode), int(start), int(stop)) for episode, start, stop in items)


def _parse_select(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        value = {name: parts if isinstance(parts, str) else ",".join(parts) for name, parts in value.items()}
    return parse_named(value)


def _parse_regions(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        value = {name: own if isinstance(own, str) else "{}:{},{}:{}".format(*own) for name, own in value.items()}
    if not all(re.fullmatch(r"\d*:\d*,\d*:\d*", region) for region in parse_named(value).values()):
        raise ValueError(value)
    return parse_named(value)


def _parse_tasks(value: Any) -> TableSource:
    is_by_id = isinstance(value, Mapping) and not any(isinstance(key, str) for key in value)
    return parse_table({"episode": [*value], "task": [*value.values()]} if is_by_id else value, "--tasks")


@dataclass(frozen=True, kw_only=True)
class EditOptions(Options):
    trim_idle: bool = option(False, "Cut the rows before the main state first moves, and after it last does.")
    spans: TableSource | None = option(
        None,
        "A table of episode, start and stop. Only those rows stay, each span as an episode.",
        parse=lambda value: parse_table(value, "--spans"),
        metavar="FILE",
        saved=False,
    )
    cut: str | Sequence[tuple[int, int, int]] | None = option(
        None,
        "Rows to take out, which parts their episode, such as 3:120:122.",
        parse=_parse_cut,
        metavar="EPISODE:START:STOP,...",
    )
    fps: float | None = option(None, "Lower the rate to so many steps a second.", float, low=1e-6)
    delta: str | Sequence[int] | None = option(
        None, "With --fps, the action's dimensions to sum, such as 0-5, or none.", parse=_parse_delta, metavar="DIMS"
    )
    select: Mapping[str, str | Sequence[str]] | Sequence[str] | None = option(
        None, "Make a column from parts, such as action=action[22:35].", list, parse=_parse_select, metavar="NEW=PARTS"
    )
    drop: Sequence[str] = option((), "A camera or column to leave out.")
    rename: Mapping[str, str] | None = option(
        None, "Give a camera or column another name.", list, parse=parse_named, metavar="OLD=NEW"
    )
    tasks: TableSource | None = option(
        None,
        "A table of episode and task, which gives those episodes a new text.",
        parse=_parse_tasks,
        metavar="FILE",
        saved=False,
    )
    region: Mapping[str, str | Sequence[int]] | Sequence[str] | None = option(
        None,
        "Keep only this part of a camera, such as front=0:200,40:280.",
        list,
        parse=_parse_regions,
        metavar="CAMERA=TOP:BOTTOM,LEFT:RIGHT",
    )
    overwrite: bool = option(False, "Replace what rl-prep wrote in the output folder.", saved=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delta is not None and self.fps is None:
            raise OptionError("--delta says how --fps joins actions. Give --fps too, or leave it out.")
        if self.spans is not None and self.cut:
            raise OptionError("--spans and --cut each say which rows stay. Give one, or edit twice.")
        if not self.changed() and self.spans is None and self.tasks is None:
            raise OptionError("Nothing would be edited. Give an option such as --trim-idle, --fps or --select.")
