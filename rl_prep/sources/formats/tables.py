"""Tables with a step a row, tables with an episode a row, and WebDataset's tars, whose samples are rows."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice, pairwise

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.core.progress import note
from rl_prep.sources.account import leave_out
from rl_prep.sources.episodes import EPISODE_NUMBER, Part, Reader, Source, Steps, file_parts
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import encoded, first_value, is_camera, is_path
from rl_prep.sources.files.kinds import KEY_NUMBER, KEY_PREFIX, TABLE_KINDS
from rl_prep.sources.files.tables import Columns, as_arrays, table_batches
from rl_prep.sources.files.text_options import Remarks, TextOptions, usual_role
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.mapping import Mapping, roles_as_entries
from rl_prep.sources.offsets import Bounds
from rl_prep.sources.places.base import Files
from rl_prep.sources.questions import Answer, Asked, Question, first_rows
from rl_prep.sources.roles import FLAGS, MARKS, Roles, likely_roles
from rl_prep.sources.survey import OTHER_LENGTH, SAMPLE_ROWS

_SMALL_BYTES = 1 << 18
_LOOK_ROWS = 1024
_NUMBERED_PIECE = re.compile(r"(?i)(?:-(\d{5})-of-\d{5}|(?<![a-z])(?:part|shard|chunk)[-_]?(\d+))[^/]*$")


@dataclass(frozen=True)
class StepTables(Reader):
    text: TextOptions = field(default_factory=TextOptions)
    hidden: tuple[str, ...] = ()  # columns that are never read

    def _steps(self, part: Part, batches: Iterable[tuple[int, Columns]]) -> Iterator[Steps]:
        from rl_prep.sources.files.arrow_values import ArrowArray

        for rows, columns in batches:
            arrays = {name: ArrowArray(values) for name, values in columns.items() if name not in self.hidden}
            yield Steps(part, arrays, rows=rows, opens=False)

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        return self._steps(parts[0], table_batches(self.root.path(parts[0].file), parts[0].file, wanted, self.text))

    def look(self, part: Part, heads: dict[str, Columns] | None = None) -> Iterator[Steps]:
        """Begins with a head that is at hand, since even the first rows of a text file take parsing it whole."""
        known = [(max(map(len, own.values())), own) for name, own in (heads or {}).items() if name == part.file]
        every = table_batches(self.root.path(part.file), part.file, None, self.text, _LOOK_ROWS)
        return self._steps(part, chain(known, every))


def _lists(columns: Columns) -> tuple[Columns, dict[str, Array]]:
    """The items of each column of lists, end to end, and how many each row has.

    The fields of a list of objects called `steps` go by their own names.
    """
    from rl_prep.sources.files.arrow_values import is_list, leaves

    items, lengths = {}, {}
    for name, values in columns.items():
        if is_list(values.type) and values.null_count < len(values):
            for leaf, flat in leaves(name, values.flatten()):
                leaf = leaf.removeprefix("steps.") if leaf.removeprefix("steps.") not in columns else leaf
                items[leaf], lengths[leaf] = flat, values.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return items, lengths


def _episodes(part: Part, columns: Columns, rows: int, given: Roles) -> Iterator[Steps]:
    """All the rows at once where their lists agree, since short episodes would cost far more one by one."""
    from rl_prep.sources.files.arrow_values import ArrowArray, is_list

    items, lengths = _lists(columns)
    values = as_arrays({name: cells for name, cells in columns.items() if not is_list(cells.type)})
    roles = likely_roles(lengths, given)
    steps = next((lengths[roles[role][0]] for role in ("action", "reward") if role in roles), None)
    if rows == 1:
        yield Steps(part, {name: ArrowArray(own) for name, own in items.items()}, values)
        return
    if steps is not None and steps.all():
        fitting = [name for name, own in lengths.items() if (own == steps).all() or (own == steps + 1).all()]
        others = {name: own for name, own in lengths.items() if name not in fitting}
        if not likely_roles(others, given) and all(
            2 * np.isin(own - steps, (0, 1)).sum() < rows for own in others.values()
        ):
            bounds = Bounds(steps, np.max([lengths[name] for name in fitting], 0))
            arrays = {name: ArrowArray(items[name]) for name in fitting}
            yield Steps(part, arrays, values, dict.fromkeys(others, OTHER_LENGTH), bounds=bounds)
            return
    for row in range(rows):
        yield from _episodes(part, {name: cells[row : row + 1] for name, cells in columns.items()}, 1, given)


@dataclass(frozen=True)
class EpisodeRows(Reader):
    text: TextOptions

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        for rows, columns in table_batches(self.root.path(parts[0].file), parts[0].file, None, self.text):
            yield from _episodes(parts[0], columns, rows, dict(self.text.roles))


def head(files: Files, name: str, text: TextOptions | None = None, remarks: Remarks | None = None) -> Columns:
    """The first rows of a table; nothing where it has none."""
    with closing(table_batches(files.path(name), name, None, text, SAMPLE_ROWS, remarks)) as batches:
        return {column: values[:SAMPLE_ROWS] for column, values in next(batches, (0, {}))[1].items()}


def _is_pictures(items: Columns, name: str) -> bool:
    first = first_value(as_arrays({name: items[name][:1]})[name])
    return is_path(first) or (isinstance(first, str | bytes) and encoded(first) is not None)


def _holds_episodes(columns: Columns, given: Roles) -> bool:
    """Whether the first rows of a table are whole episodes, rather than steps with vectors in them."""
    from rl_prep.sources.files.arrow_values import is_list

    items, lengths = _lists(columns)
    roles = {role: own[0] for role, own in likely_roles({**columns, **items}, given).items()}
    pictured, action = [name for name in items if _is_pictures(items, name)], roles.get("action", "")
    if "step" in roles and roles["step"] not in items:
        if pictured and action in items and lengths[action][0] == lengths[pictured[0]][0]:
            raise DataError(
                f"Each row holds a window of {lengths[action][0]} frames beside one {roles['step']!r}, as in "
                "ViZDoom-Deathmatch-PPO. Such windows overlap, so reading them as episodes would repeat frames "
                "and leak across splits. Save a table with a step a row, from the last frame and action of each window."
            )
        return False
    signals = [roles[role] for role in ("reward", "step", *FLAGS) if role in roles]
    if pictured or signals:
        return bool(pictured) or any((lengths[name] > 1).any() for name in signals if name in lengths)
    state = names.main_state(items)
    if not state or action not in items:
        return False
    return lengths[state][0] - lengths[action][0] in (0, 1) and (is_list(items[state].type) or state not in columns)


class _Headers:
    """The names of each table's columns. Small CSV files that begin with the same plain line are parsed only once."""

    def __init__(self, files: Files, text: TextOptions) -> None:
        self._files, self._text, self.remarks = files, text, Remarks()
        self._by_line: dict[bytes, tuple[str, ...]] = {}
        self.of, self.first = cache(self._read), dict[str, Columns]()  # the head of the first table that has rows

    def _first_line(self, name: str) -> bytes:
        if not name.endswith((".csv", ".tsv")) or self._files.sizes[name] > _SMALL_BYTES:
            return b""
        with reading(name):
            content = self._files.path(name).read_bytes()
        return content.partition(b"\n")[0].strip() if content.isascii() else b""

    def _read(self, name: str) -> tuple[str, ...]:
        if (line := self._first_line(name)) in self._by_line:
            return self._by_line[line]
        found = tuple(rows := head(self._files, name, self._text, self.remarks))
        self.first = self.first or ({name: rows} if rows else {})
        if line and re.split(rb"[,;\t|]", line.replace(b'"', b"")) == [column.encode() for column in found]:
            self._by_line[line] = found
        return found


def _strays(files: Files, columns: dict[str, tuple[str, ...]]) -> list[str]:
    """Leave out tables, such as notes or summaries, that share few of the columns of the largest one."""
    roles = {own: set(map(usual_role, own)) - {None, "state", "time"} for own in set(columns.values())}
    main = max(columns, key=lambda name: (bool(roles[columns[name]]), files.sizes[name]))
    usual = set(map(names.plain, columns[main]))
    odd = {own for own in roles if 2 * len(usual & set(map(names.plain, own))) < len(usual)}
    strays = [name for name, own in columns.items() if own in odd and "action" not in roles[own]]
    leave_out("file", strays, f"other columns than {main} has", warning=True)
    return strays


def _by_keys(file: str, sample: dict[str, Array], given: Roles) -> Roles:
    """A tar's samples are often shuffled, or sorted as text. Where no field gives their order, their keys must."""
    roles = likely_roles(sample, given).keys() | given.keys()
    has_cameras = any(is_camera(name, rows) for name, rows in sample.items())
    if not (has_cameras or roles & {*MARKS, "action", "state"}):
        raise DataError(f"{file} is an archive, but holds no WebDataset steps. Unpack it, and fetch the folder.")
    prefixes, numbers = sample[KEY_PREFIX], sample[KEY_NUMBER]
    if "step" in roles:
        return {}
    if np.ma.is_masked(numbers):
        integers = [name for name, rows in sample.items() if rows.dtype.kind == "i" and not usual_role(name)]
        counters = [name for name in integers if len(np.unique(sample[name])) == sample[name].size == len(numbers)]
        answers = [Answer(f"{name!r} counts the steps", {"columns.step": (name,)}) for name in counters[:3]]
        raise Asked(
            Question(
                f"Neither a field nor the keys give the order of the samples in {file}. Tars are often shuffled, and "
                "may hold ready-made windows, which are not steps.",
                [*answers, Answer("The samples are steps, in the order in which they lie", {"columns.step": ()})],
                [first_rows(name, sample[name]) for name in counters[:3]],
            )
        )
    has_prefix = prefixes.dtype == object
    if has_prefix and roles.isdisjoint(MARKS):
        return {"episode": (KEY_PREFIX,), "step": (KEY_NUMBER,)}
    strides = np.diff(numbers)[prefixes[1:] == prefixes[:-1] if has_prefix else slice(None)]
    if (strides > 0).all() and (strides < 9).all():  # as text, 10 comes right after 1
        return {}
    return {"step": (KEY_NUMBER,), **({"environment": (KEY_PREFIX,)} if has_prefix else {})}


def _parts(tables: list[str], are_pieces: bool) -> list[Part]:
    """A file named like train-00001-of-00004 goes on where the one before it stopped."""
    parts = file_parts(tables) if len(tables) > 1 or EPISODE_NUMBER.search(tables[0]) else [Part(tables[0], id=0)]
    numbers = [int(found[1] or found[2]) if (found := _NUMBERED_PIECE.search(name)) else None for name in tables]
    follows = [False, *(None is not before and after == before + 1 for before, after in pairwise(numbers))]
    return [replace(part, continues=own or are_pieces) for part, own in zip(parts, follows, strict=True)]


def open_source(contents: Contents) -> Source | None:
    if contents.kind not in (*TABLE_KINDS, "tar"):
        return None
    files, options, tables, mapping = contents.files, contents.options, contents.data_files, Mapping()
    headers = _Headers(files, options.text)
    files.get([] if contents.spares_downloads else tables)
    columns = dict(
        islice(((name, own) for name in tables if (own := headers.of(name))), 1 if contents.spares_downloads else None)
    )
    if not columns:
        raise DataError(f"{listing(tables, 3)}: there are no rows. Check that this is the right source and split.")
    leave_out("array", (f"column {number}" for number in headers.remarks.unnamed), "the header gives no name", False)
    if western := headers.remarks.western:
        note(f"Reading {listing(western, 3)} as Western Windows text. For another kind, give --encoding.")
    strays = set(_strays(files, columns))
    first = next(name for name in columns if name not in strays)
    parts = _parts([name for name in tables if name not in strays], are_pieces=contents.kind == "tar")
    reader: StepTables | EpisodeRows = StepTables(files.root, options.text)
    with reading(first):
        rows = headers.first.get(first) or head(files, first, options.text)
        if contents.kind == "tar":
            keys = _by_keys(first, as_arrays(rows), options.roles)
            named = {name for own in (keys | options.roles).values() for name in own}
            mapping.offer(roles_as_entries(keys), "data", "no field gives the order, and the samples' keys do")
            title, reader = "WebDataset", StepTables(files.root, hidden=tuple({KEY_PREFIX, KEY_NUMBER} - named))
        elif options.axes != "step" and (options.axes or _holds_episodes(rows, options.roles)):
            mapping.offer({"axes": "episode"}, "data", "each row has lists of steps")
            title, reader = "table, an episode a row", EpisodeRows(files.root, options.text)
            parts = [replace(part, id=None) for part in parts]
        else:
            title = "table, a step a row"
    return Source(
        title=title,
        files=files,
        reader=reader,
        parts=parts,
        mapping=mapping,
        look=partial(reader.look, heads=headers.first) if isinstance(reader, StepTables) else None,
        listing=lambda part: headers.of(part.file),
    )
