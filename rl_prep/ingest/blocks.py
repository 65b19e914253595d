"""Reading a unit as its mapping says: its columns in blocks of rows, and its frames one by one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.episodes import Reader, Steps, Unit
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.views import block_rows
from rl_prep.sources.layout import Layout
from rl_prep.sources.offsets import find_bounds
from rl_prep.sources.roles import KEYS, OFFSETS
from rl_prep.sources.shaping import Shaped, flattened, rows_of, shaped, with_rewards_moved_up

# What a source says about each row, as the bits of one byte: its marks.
OPENS = 1  # the first row of a file of arrays, a group, a record or a recording, or one that offsets point to
STARTS = 2  # a start flag is set
AFTER_GAP = 4  # rows or frames were lost before it
TERMINAL, TRUNCATED, DONE = 8, 16, 32
NO_ACTION = 64
INVALID = 128
ENDED = TERMINAL | TRUNCATED | DONE


_FRAMES_AT_ONCE = 64


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a unit, without their frames."""

    columns: dict[str, Array]  # integers with nulls are masked arrays; text is an array of objects
    marks: Array
    part: int  # the id of the part that they are from, or -1
    environments: Array | None  # of each row, where the arrays have such an axis
    padded: frozenset[str]  # the columns that have nothing on a row without an action
    unread: dict[str, str]  # for wanted columns that these rows cannot have, the reason


def _respelled(steps: Steps, wanted: list[str]) -> Steps:
    if not (missing := [name for name in wanted if name not in steps.arrays and name not in steps.values]):
        return steps
    found = {name: own for name in missing if (own := names.first_of([name], steps.arrays.keys() - wanted))}
    return replace(steps, arrays={**steps.arrays, **{name: steps.arrays[own] for name, own in found.items()}})


def _check_lengths(found: Shaped, layout: Layout, where: str) -> None:
    acted = found.rows - len(found.fillers)
    expected = {name: (role, acted) for role in ("action", "reward") for name in layout.roles.get(role, ())}
    expected |= {name: ("terminal", acted) for name in layout.flags if name in found.unfit}
    expected |= dict.fromkeys(layout.cameras, ("frames", found.rows))
    for name, (role, length) in expected.items():
        has = len(found.arrays[name]) if name in found.arrays else found.unfit.get(name)
        if has != length:
            problem = f"no {name!r}" if has is None else f"{has} entries in {name!r}"
            raise DataError(
                f"{where} has {found.rows} observations but {problem}. Repair it, leave it out with --episodes, or say "
                f"--column {role}=none."
            )


def _shaped(steps: Steps, layout: Layout, where: str) -> Shaped:
    steps, environments = flattened(steps, layout.roles, layout.mapping.axes)
    if steps.is_file and layout.offsets:
        offsets = {role: layout.roles.get(role, ()) for role in (*OFFSETS, "state", "action", "reward")}
        if not (bounds := find_bounds(steps.part.file, steps.arrays, offsets)):
            raise DataError(
                f"{where} does not give its episodes' bounds, as other files do. Leave it out with --ignore."
            )
        steps = replace(steps, bounds=bounds)
    found = shaped(steps, layout.roles, environments)
    if steps.rows is None and found.rows:
        _check_lengths(found, layout, where)
    reward = layout.role("reward")
    return with_rewards_moved_up(found, reward, where) if reward and layout.mapping.reward_row == "next" else found


def _fill(columns: dict[str, Array], short: frozenset[str], fillers: Array, layout: Layout, steps: Steps) -> None:
    """A filler holds zeros. But its ids and texts stay those of its neighbour, and its step follows on."""
    keys = {name for role in KEYS for name in layout.roles.get(role, ())}
    for name in (name for name in short if columns[name].dtype.kind in "biuf"):
        if name == layout.role("step"):
            columns[name] = columns[name].astype(np.int64)
            columns[name][fillers] += -1 if steps.lacks_first else 1
        elif name not in keys:
            columns[name][fillers] = 0


def blocks(reader: Reader, layout: Layout, unit: Unit) -> Iterator[Block]:
    wanted = [*(name for name in layout.shapes if name not in layout.joined), *layout.videos]
    with reading(unit.file):
        for place, steps in enumerate(reader.read(unit.parts, wanted)):
            where = f"{unit.file}: episode {place if steps.part.id is None else steps.part.id}"
            found = _shaped(_respelled(steps, [*wanted, *layout.cameras]), layout, where)
            marks = np.zeros(found.rows, np.uint8)
            marks[found.starts if found.rows else []] = OPENS * steps.opens | AFTER_GAP * steps.after_gap
            marks[found.fillers] |= NO_ACTION
            arrays = {name: found.arrays[name] for name in wanted if name in found.arrays}
            short = frozenset(name for name, array in arrays.items() if len(array) < found.rows)
            unread = {name: reason for name, reason in steps.unread.items() if name in wanted}
            part = -1 if steps.part.id is None else steps.part.id
            start, each = 0, block_rows(list(arrays.values()), found.rows)
            while start < found.rows:
                stop = min(start + each, found.rows)
                stop += int(stop < found.rows and marks[stop] >= NO_ACTION)  # or the next block would have to go back
                columns = rows_of(found, wanted, slice(start, stop), layout.flags)
                if short:
                    _fill(columns, short, marks[start:stop] >= NO_ACTION, layout, steps)
                environments = (
                    np.arange(start, stop) % found.environments if layout.mapping.axes == "step,env" else None
                )
                yield Block(columns, marks[start:stop], part, environments, short, unread)
                start = stop


def frames(reader: Reader, layout: Layout, unit: Unit, camera: str) -> Iterator[Any]:
    """One value for each row of `blocks`, in any spelling that `as_frame` takes."""
    with reading(unit.file):
        for steps in reader.read(unit.parts, [camera]):
            steps = flattened(_respelled(steps, [camera]), layout.roles, layout.mapping.axes)[0]
            if (array := steps.arrays.get(camera)) is None:
                yield from [None] * (steps.rows or 0)
                continue
            each = min(block_rows([array], len(array)), _FRAMES_AT_ONCE)
            for start in range(0, len(array), each):
                yield from array[start : start + each]
